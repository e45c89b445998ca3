//! An upgrade from the last release in the middle of an outage.
