//! What the controller does for nodes that ask for autonomy.

mod agents;
mod cloud;
mod eviction;
mod histories;
mod obstacles;
mod outage;
mod policies;
mod readiness;
mod replicas;
mod requests;
mod restarts;
mod writes;
