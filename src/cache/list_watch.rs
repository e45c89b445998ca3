//! What every list and watch on the server starts from.

use std::sync::Arc;

use super::Cache;
use super::view::View;
use crate::auth::Caller;

/// A view, and the caller in whose name the server is asked for it.
#[derive(Clone, Copy)]
pub struct ListWatch<'a> {
    pub cache: &'a Arc<Cache>,
    pub view: &'a Arc<View>,
    pub caller: &'a Caller,
}

impl<'a> ListWatch<'a> {
    pub fn new(cache: &'a Arc<Cache>, view: &'a Arc<View>, caller: &'a Caller) -> Self {
        Self {
            cache,
            view,
            caller,
        }
    }
}
