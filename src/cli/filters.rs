//! The flags that decide what clients share, and what they are shown.

use std::convert::Infallible;

use clap::ValueEnum;

use crate::api::path::Resource;
use crate::config::flag_values::entry;
use crate::render::filter::Filter;
use crate::render::{PoolSource, Settings};

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterFlags {
    /// Whether any filter runs
    #[arg(long, default_value = "true")]
    enable_resource_filter: bool,
    /// Filters to turn off, separated by commas, or * for all
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = filter_name)]
    disabled_resource_filters: Vec<String>,
    /// Filters to turn on that are off by default: imagepullpolicy
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = filter_name)]
    extra_resource_filters: Vec<String>,
    /// This node's pool [default: the Node's label apps.openyurt.io/nodepool]
    #[arg(long, value_name = "NAME")]
    nodepool_name: Option<String>,
    /// Whether to find the pool's nodes in its NodePool
    #[arg(long, default_value = "true")]
    enable_node_pool: bool,
    /// Whether to find them in its NodeBuckets instead
    #[arg(long, default_value = "false")]
    enable_pool_service_topology: bool,
    /// Resources that all clients share one copy of, besides Services and EndpointSlices, each as
    /// group/version/resource
    #[arg(long, value_name = "RESOURCES", value_delimiter = ',', value_parser = resource)]
    pool_scope_resources: Vec<Option<Resource>>,
}

impl FilterFlags {
    pub fn also_shared(&self) -> Vec<Resource> {
        let resources = self.pool_scope_resources.iter().flatten();
        resources.cloned().collect()
    }

    pub fn remarks(&self) -> impl Iterator<Item = String> {
        (self.disabled_resource_filters.iter())
            .filter(|name| !is_known(name))
            .map(|name| format!("there is no filter {name:?} to turn off"))
    }

    pub fn settings(&self, namespace: String, in_cloud: bool) -> Settings {
        let runs = |&filter: &Filter| {
            let names_it = |name: &String| name == "*" || Filter::named(name) == Some(filter);
            self.enable_resource_filter
                && (filter.suits_the_cloud() || !in_cloud)
                && (filter.is_on_by_default() || self.extra_resource_filters.iter().any(names_it))
                && !self.disabled_resource_filters.iter().any(names_it)
        };
        let all = Filter::value_variants().iter().copied();
        let pool = self.nodepool_name.as_deref().map(str::trim);
        Settings {
            namespace,
            filters: all.filter(runs).collect(),
            pool: pool.filter(|name| !name.is_empty()).map(String::from),
            pool_source: match (self.enable_pool_service_topology, self.enable_node_pool) {
                (true, _) => PoolSource::NodeBuckets,
                (false, true) => PoolSource::NodePool,
                (false, false) => PoolSource::Nothing,
            },
        }
    }
}

/// yurthub passes over a name that it does not know, so a node may have run with one for years.
pub fn any_filter_name(text: &str) -> Result<String, Infallible> {
    Ok(entry(text).into())
}

fn filter_name(text: &str) -> Result<String, String> {
    if is_known(entry(text)) {
        return Ok(entry(text).into());
    }
    let all = Filter::value_variants().iter();
    let names = all.filter_map(|filter| Some(filter.to_possible_value()?.get_name().to_owned()));
    let names: Vec<_> = names.collect();
    Err(format!("the filters are {}", names.join(", ")))
}

fn is_known(name: &str) -> bool {
    ["", "*"].contains(&name) || Filter::named(name).is_some()
}

/// `None` for an empty entry.
fn resource(text: &str) -> Result<Option<Resource>, &'static str> {
    let plain = |part: &str| {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
        !part.is_empty() && part.chars().all(allowed)
    };
    match entry(text).split('/').collect::<Vec<_>>()[..] {
        [""] => Ok(None),
        ["", version, plural] if plain(version) && plain(plural) => {
            Ok(Some(Resource::new(version, plural)))
        }
        [group, version, plural] if [group, version, plural].into_iter().all(plain) => {
            Ok(Some(Resource::new(&format!("{group}/{version}"), plural)))
        }
        _ => Err("write it like apps/v1/deployments, or /v1/nodes for the core group"),
    }
}
