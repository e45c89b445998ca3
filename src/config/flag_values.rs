//! Forms of value that several flags share. They are Go's, so that yurthub's arguments fit.

use std::convert::Infallible;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction};

/// Has a switch take `--name`, `--name=true` and `--name=false`.
pub fn switches(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    flag.value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .action(ArgAction::Set)
        .value_parser(BoolishValueParser::new())
}

/// One entry of a list, which Go reads as CSV.
pub fn entry(text: &str) -> &str {
    text.trim().trim_matches('"')
}

/// Takes the empty value too, which a chart leaves for one that is not set.
pub fn optional_path(text: &str) -> Result<PathBuf, Infallible> {
    Ok(text.into())
}
