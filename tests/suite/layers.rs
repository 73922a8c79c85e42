//! The engine's layers import only downwards. Between crates, Cargo sees to that.

use std::fs;
use std::path::{Path, PathBuf};

const ENGINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/engine/src");

/// From the bottom up.
const LAYERS: [&str; 10] = [
    "system", "model", "index", "storage", "output", "sampling", "table", "database", "handles",
    "seam",
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

/// What is wrong with a file, whose path starts with its layer.
fn faults(path: &str, text: &str) -> Vec<String> {
    let rank = |name: &str| LAYERS.iter().position(|&layer| layer == name);
    let own = rank(path.split('/').next().unwrap()).expect("every folder is a layer");
    let depth = path.trim_end_matches("/mod.rs").split('/').count();
    let mut faults = Vec::new();
    for line in text.lines().map(|line| line.split("//").next().unwrap()) {
        // A name from the crate's root could be of any layer, so only a layer may follow `crate`.
        let is_upward = |(at, start): (usize, &str)| {
            let rest = &line[at + start.len()..];
            let name = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            rank(name).is_none_or(|other| other > own) && !rest.starts_with("setters!")
        };
        if line.match_indices("crate::").any(is_upward) || line.contains(&"super::".repeat(depth)) {
            faults.push(format!("{path} imports from above its layer: {}", line.trim()));
        }
        let knows_the_file = line.contains("redb::") || line.contains("rkyv::");
        if knows_the_file && !path.starts_with("storage/store/") {
            faults.push(format!("{path} names what only the store may: {}", line.trim()));
        }
    }
    faults
}

#[test]
fn no_layer_imports_from_one_above_it() {
    let files = sources(ENGINE.as_ref());
    let in_layers = files.iter().filter(|file| !file.ends_with("src/lib.rs"));
    let check = |file: &PathBuf| {
        let path = file.strip_prefix(ENGINE).unwrap().to_str().unwrap();
        faults(path, &fs::read_to_string(file).unwrap())
    };
    assert!(files.len() > LAYERS.len());
    assert_eq!(Vec::from_iter(in_layers.flat_map(check)), [""; 0]);
}

#[test]
fn each_way_of_importing_upwards_is_found() {
    for (path, line, is_allowed) in [
        ("table/write.rs", "use crate::storage::Rows;", true),
        ("table/write.rs", "/// See [`crate::Table`].", true),
        ("storage/rows/mod.rs", "use super::column::Column;", true),
        ("table/write.rs", "use crate::database::Engine;", false),
        ("table/write.rs", "let table = crate::Table::default();", false),
        ("table/write.rs", "use crate::{index::Index, seam::Write};", false),
        ("table/write.rs", "use super::super::database::Engine;", false),
        ("table/mod.rs", "use super::database::Engine;", false),
        ("storage/catalog.rs", "use redb::Database;", false),
    ] {
        assert_eq!(faults(path, line).is_empty(), is_allowed, "{path}: {line}");
    }
}
