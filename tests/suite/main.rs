//! Tests of the public API. They share one binary, to be linked once.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod attached;
mod backup;
mod bad_input;
mod boundaries;
mod checkpoints;
mod compact;
mod costs;
mod cuts;
mod damage;
mod edits;
mod erasure;
mod export;
mod fields;
mod format;
mod frequencies;
mod fuzz;
mod golden;
mod hindsight;
mod import;
mod index;
mod large_writes;
mod layers;
mod limiters;
mod mix;
mod model;
mod other;
mod prefetch;
mod priorities;
mod processes;
mod readers;
mod reliability;
mod removal;
mod resumed_imports;
mod salvaged_removals;
mod space;
mod speed;
mod support;
mod tags;
mod threads;
mod usage;

#[global_allocator]
static ALLOCATOR: replaydb::Allocator = replaydb::Allocator;
