//! A pod trusts the agent wherever it would trust the API server.
