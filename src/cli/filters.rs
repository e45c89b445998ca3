//! The flags that decide what clients share, and what they are shown.

use clap::builder::BoolishValueParser;
use clap::{ArgAction, ValueEnum};

use crate::api::path::Resource;
use crate::filter::Filter;
use crate::present::{PoolSource, Settings};

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct FilterFlags {
    /// Whether any filter runs
    #[arg(long, value_name = "BOOL", default_value = "true", num_args = 0..=1, require_equals = true, default_missing_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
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
    #[arg(long, value_name = "BOOL", default_value = "true", num_args = 0..=1, require_equals = true, default_missing_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    enable_node_pool: bool,
    /// Whether to find them in its NodeBuckets instead
    #[arg(long, value_name = "BOOL", default_value = "false", num_args = 0..=1, require_equals = true, default_missing_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    enable_pool_service_topology: bool,
    /// Resources that all clients share one copy of, besides Services and EndpointSlices, each as
    /// group/version/resource
    #[arg(long, value_name = "RESOURCES", value_delimiter = ',', value_parser = resource)]
    pub pool_scope_resources: Vec<Resource>,
}

#[derive(Clone)]
struct Names(Vec<Filter>);

impl FilterFlags {
    pub fn settings(&self) -> Settings {
        let among = |lists: &[Names], filter| lists.iter().any(|names| names.0.contains(filter));
        let runs = |filter: &&'static Filter| {
            self.enable_resource_filter
                && (filter.is_on_by_default() || among(&self.extra_resource_filters, *filter))
                && !among(&self.disabled_resource_filters, *filter)
        };
        let pool = self.nodepool_name.as_deref().map(str::trim);
        Settings {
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

fn filters(text: &str) -> Result<Names, String> {
    let all = Filter::value_variants();
    match (text.trim(), Filter::named(text)) {
        ("", _) => Ok(Names(Vec::new())),
        ("*", _) => Ok(Names(all.into())),
        (_, Some(filter)) => Ok(Names(vec![filter])),
        (_, None) => {
            let names = all.iter().filter_map(ValueEnum::to_possible_value);
            let names: Vec<_> = names.map(|name| name.get_name().to_owned()).collect();
            Err(format!("the filters are {}", names.join(", ")))
        }
    }
}

fn resource(text: &str) -> Result<Resource, String> {
    let plain = |part: &str| {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
        !part.is_empty() && part.chars().all(allowed)
    };
    match text.trim().split('/').collect::<Vec<_>>()[..] {
        ["", version, plural] if plain(version) && plain(plural) => {
            Ok(Resource::new(version, plural))
        }
        [group, version, plural] if [group, version, plural].into_iter().all(plain) => {
            Ok(Resource::new(&format!("{group}/{version}"), plural))
        }
        _ => Err("write it like apps/v1/deployments, or /v1/nodes for the core group".into()),
    }
}
