//! What the controller does for nodes that ask for autonomy.

mod agents;
mod cloud;
mod eviction;
mod histories;
mod obstacles;
mod outage;
mod readiness;
mod replicas;
mod requests;
mod restarts;
mod writes;
