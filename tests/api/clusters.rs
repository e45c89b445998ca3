//! A store belongs to one cluster and one node.
