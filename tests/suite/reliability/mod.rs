//! Crashes, kills and damage, against a plain model. `scripts/soak` runs them at full size.

mod backups;
mod damaged;
pub mod disk;
mod harm;
mod kills;
mod repacks;
mod simulation;
mod slow_reads;
mod steps;
mod upgrades;
mod workload;
mod world;
