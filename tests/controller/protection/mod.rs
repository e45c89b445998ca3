//! What the controller does beside the stock lifecycle controller.

mod cloud;
mod outage;
mod replicas;
mod requests;
mod restarts;
