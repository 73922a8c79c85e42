//! Crashes, kills and damage, against a plain model. `scripts/soak` runs them at full size.

mod damaged;
mod disk;
mod kills;
mod repacks;
mod simulation;
mod steps;
mod workload;
mod world;
