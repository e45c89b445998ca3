//! `--node-lifecycle`, under the chart's service account.

mod alone;
mod differential;
mod scale;
mod side;

const RIVAL_WARNING: &str = "is running too";
