//! A write that has been taken on is seen through to the API server.
