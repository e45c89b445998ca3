//! The flags that decide what clients share, and what they are shown.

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
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = filters)]
    disabled_resource_filters: Vec<Names>,
    /// Filters to turn on that are off by default: imagepullpolicy
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = filters)]
    extra_resource_filters: Vec<Names>,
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
    #[arg(long, value_name = "RESOURCES", value_delimiter = ',', value_parser = optional_resource)]
    pool_scope_resources: Vec<Option<Resource>>,
}

#[derive(Clone)]
pub enum Names {
    Known(Vec<Filter>),
    Unknown(String),
}

impl FilterFlags {
    pub fn also_shared(&self) -> Vec<Resource> {
        self.pool_scope_resources
            .iter()
            .flatten()
            .cloned()
            .collect()
    }

    pub fn remarks(&self) -> impl Iterator<Item = String> {
        self.disabled_resource_filters
            .iter()
            .filter_map(|names| match names {
                Names::Known(_) => None,
                Names::Unknown(name) => Some(format!("there is no filter {name:?} to turn off")),
            })
    }

    pub fn settings(&self, namespace: String, in_cloud: bool) -> Settings {
        let among = |lists: &[Names], filter| {
            let holds =
                |names: &Names| matches!(names, Names::Known(names) if names.contains(filter));
            lists.iter().any(holds)
        };
        let runs = |filter: &&'static Filter| {
            self.enable_resource_filter
                && (filter.suits_the_cloud() || !in_cloud)
                && (filter.is_on_by_default() || among(&self.extra_resource_filters, *filter))
                && !among(&self.disabled_resource_filters, *filter)
        };
        let pool = self.nodepool_name.as_deref().map(str::trim);
        Settings {
            namespace,
            filters: Filter::value_variants()
                .iter()
                .filter(runs)
                .copied()
                .collect(),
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
pub fn known_filters(text: &str) -> Result<Names, String> {
    Ok(filters(text).unwrap_or_else(|_| Names::Unknown(entry(text).into())))
}

fn filters(text: &str) -> Result<Names, String> {
    let all = Filter::value_variants();
    match (entry(text), Filter::named(entry(text))) {
        ("", _) => Ok(Names::Known(Vec::new())),
        ("*", _) => Ok(Names::Known(all.into())),
        (_, Some(filter)) => Ok(Names::Known(vec![filter])),
        (_, None) => {
            let names = all.iter().filter_map(ValueEnum::to_possible_value);
            let names: Vec<_> = names.map(|name| name.get_name().to_owned()).collect();
            Err(format!("the filters are {}", names.join(", ")))
        }
    }
}

fn optional_resource(text: &str) -> Result<Option<Resource>, String> {
    let text = Some(entry(text)).filter(|text| !text.is_empty());
    text.map(resource).transpose()
}

fn resource(text: &str) -> Result<Resource, String> {
    let plain = |part: &str| {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
        !part.is_empty() && part.chars().all(allowed)
    };
    match text.split('/').collect::<Vec<_>>()[..] {
        ["", version, plural] if plain(version) && plain(plural) => {
            Ok(Resource::new(version, plural))
        }
        [group, version, plural] if [group, version, plural].into_iter().all(plain) => {
            Ok(Resource::new(&format!("{group}/{version}"), plural))
        }
        _ => Err("write it like apps/v1/deployments, or /v1/nodes for the core group".into()),
    }
}
