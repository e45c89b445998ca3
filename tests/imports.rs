//! Imports point down the table of folders in docs/architecture.md.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};

const ARCHITECTURE: &str = include_str!("../docs/architecture.md");
/// The controller may use only this row and those below it.
const FIRST_SHARED: &str = "policy";

/// The names of each row's folders, from the top.
fn rows() -> Vec<Vec<&'static str>> {
    let lines = ARCHITECTURE
        .lines()
        .skip_while(|line| !line.starts_with("| In `src/`"));
    let rows = lines.skip(2).take_while(|line| line.starts_with('|'));
    let folders = |row: &'static str| {
        let names = row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
        names
            .map(|name| name.split(['/', '.']).next().unwrap())
            .collect()
    };
    rows.map(folders).collect()
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries
            .flat_map(|entry| files(entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path],
    }
}

/// The folders that a file names, apart from its tests and comments.
fn imports(source: &str) -> Vec<&str> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    let paths = lines.flat_map(|line| line.split("crate::").skip(1));
    let each = paths.flat_map(|path| match path.strip_prefix('{') {
        Some(group) => group.split(", ").collect(),
        None => vec![path],
    });
    let is_end = |c: char| !c.is_ascii_lowercase() && c != '_';
    each.map(|path| path.split(is_end).next().unwrap())
        .collect()
}

#[test]
fn no_folder_uses_one_above_it() {
    let (rows, src) = (rows(), Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let row_of = |folder: &str| rows.iter().position(|row| row.contains(&folder));
    let (mut wrong, mut checked) = (Vec::new(), 0);
    for file in files(src.clone()) {
        let path = file.strip_prefix(&src).unwrap().to_str().unwrap();
        let own = path.split(['/', '.']).next().unwrap();
        let highest = match own {
            _ if own == "lib" || path.ends_with("/tests.rs") => continue,
            "controller" => row_of(FIRST_SHARED),
            _ => row_of(own),
        };
        let highest = highest.unwrap_or_else(|| panic!("the table lacks src/{own}"));
        for used in imports(&fs::read_to_string(&file).unwrap()) {
            checked += 1;
            if used != own && row_of(used).is_none_or(|row| row < highest) {
                wrong.push(format!("src/{path} uses crate::{used}"));
            }
        }
    }
    assert!(checked > 500, "only {checked} imports were found");
    assert!(wrong.is_empty(), "{wrong:#?}");
}
