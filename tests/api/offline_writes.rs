//! Offline, a write is applied as the server would apply it, or refused.
