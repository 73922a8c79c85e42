use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use replaydb::limits::MAX_CHOSEN_EPISODES;

/// An embedded, transactional, on-disk replay database for reinforcement learning
#[derive(Parser)]
#[command(name = "replaydb", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON document
    #[arg(long, global = true)]
    pub json: bool,
    #[arg(long = crate::supervisor::CHILD_FLAG, hide = true)]
    pub is_child: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Add datasets to a table: all of them or none
    ///
    /// If it is interrupted or killed, the same command goes on where it was.
    Import(Box<crate::import::Arguments>),
    /// Write a table as D4RL HDF5, NPZ, Minari, LeRobot or Parquet
    Export(Export),
    /// Show the tables, their fields and the checkpoints
    Info(Info),
    /// Describe what is inside, as one HTML page
    Report(Report),
    /// Draw one uniform batch, and describe or save it
    Sample(Sample),
    /// List a table's episodes, as CSV
    Episodes(OneTable),
    /// Remove episodes from a table; checkpoints keep them
    Remove(Remove),
    /// Change a table's capacity, and evict what no longer fits
    Resize(Resize),
    /// Create, restore, list and delete checkpoints
    Checkpoint(Checkpoint),
    /// Copy the last commit and the checkpoints, while a trainer goes on
    Backup(Backup),
    /// Check every table, checkpoint and page, and name what is damaged
    Verify(Verify),
    /// Copy every intact episode to a new file, and list what is lost
    Salvage(Salvage),
    /// Return the file's free space to the file system
    Compact(Compact),
    /// Serve the database to actors and learners, until SIGTERM or Ctrl-C
    Serve(crate::serve::Arguments),
}

#[derive(Args)]
pub struct Verify {
    /// The database, which is only read
    pub db: PathBuf,
    /// Give up after this long without progress
    #[arg(long, value_name = "SECONDS", default_value = "120")]
    pub patience: NonZeroU32,
}

#[derive(Args)]
pub struct Salvage {
    #[command(flatten)]
    pub verify: Verify,
    /// The new database
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Compact {
    /// The database
    pub db: PathBuf,
}

#[derive(Args)]
pub struct Backup {
    /// The database
    pub db: PathBuf,
    /// The copy, which replaces an earlier backup of this database
    pub out: PathBuf,
    /// Copy only this checkpoint
    #[arg(long, value_name = "NAME")]
    pub checkpoint: Option<String>,
    /// Replace OUT even if it is another database
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Info {
    /// The database
    pub db: PathBuf,
    /// Show only this table
    #[arg(long, value_name = "NAME")]
    pub table: Option<String>,
}

#[derive(Args)]
pub struct Sample {
    /// The database
    pub db: PathBuf,
    /// The table
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub table: String,
    /// How many samples to draw
    #[arg(long, value_name = "N", default_value = "256")]
    pub batch_size: NonZeroUsize,
    /// Make the draw repeatable
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    /// Draw this many consecutive steps of an episode, instead of transitions
    #[arg(long, value_name = "L")]
    pub slice_length: Option<NonZeroUsize>,
    /// Save the batch, with its ids, as a NumPy .npz file
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Replace FILE even if it is not an earlier batch
    #[arg(long, requires = "out")]
    pub force: bool,
}

#[derive(Args)]
pub struct Checkpoint {
    /// The database
    pub db: PathBuf,
    #[command(subcommand)]
    pub action: CheckpointAction,
}

#[derive(Subcommand)]
pub enum CheckpointAction {
    /// Keep the present state of all tables under a name
    Create {
        /// Its name, which must be new
        name: String,
        /// Then keep only the newest N of the checkpoints that this command made with --keep-last
        #[arg(long, value_name = "N")]
        keep_last: Option<NonZeroUsize>,
    },
    /// Put the tables back as they were at a checkpoint
    Restore {
        /// The checkpoint
        name: String,
        /// Restore only this table; may be repeated
        #[arg(long, value_name = "NAME")]
        table: Vec<String>,
    },
    /// Go back to the state that the last restore displaced
    Undo,
    /// Delete a checkpoint, and free what only it held
    Delete {
        /// The checkpoint
        name: String,
    },
    /// List the checkpoints, oldest first
    List,
}

#[derive(Args)]
pub struct Export {
    /// The database, which is only read
    pub db: PathBuf,
    /// The file to write, or for Minari and LeRobot the dataset's folder
    pub out: PathBuf,
    /// The table
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub table: String,
    /// The format [default: by OUT's extension, .hdf5, .h5, .npz or .parquet]
    #[arg(long, value_name = "F", value_parser = ["d4rl", "npz", "minari", "lerobot", "parquet"])]
    pub format: Option<String>,
    /// LeRobot: the steps in a second [default: as in the dataset that was imported]
    #[arg(long, value_name = "RATE")]
    pub fps: Option<f64>,
    /// Replace OUT even if it is not an earlier export
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Report {
    /// The database, which is only read
    pub db: PathBuf,
    /// The page, which replaces an earlier report
    #[arg(value_name = "OUT.html")]
    pub out: PathBuf,
    /// Describe only this table
    #[arg(long, value_name = "NAME")]
    pub table: Option<String>,
    /// Replace OUT.html even if it is not an earlier report
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct OneTable {
    /// The database
    pub db: PathBuf,
    /// The table
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub table: String,
}

#[derive(Args)]
pub struct Remove {
    #[command(flatten)]
    pub from: OneTable,
    /// Their ids, as `replaydb episodes` shows them, such as 3,7-9
    #[arg(long, value_name = "IDS", required = true, value_delimiter = ',', value_parser = ids)]
    pub episodes: Vec<RangeInclusive<u64>>,
}

#[derive(Args)]
pub struct Resize {
    #[command(flatten)]
    pub of: OneTable,
    /// The most steps to keep, or `none`
    #[arg(value_parser = capacity)]
    pub capacity: Capacity,
}

#[derive(Clone, Copy)]
pub struct Capacity(pub Option<u64>);

pub fn ids(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().and_then(|first| Ok(first..=last.trim().parse()?));
    match range.ok().filter(|ids: &RangeInclusive<u64>| !ids.is_empty()) {
        Some(ids) if ids.end() - ids.start() < MAX_CHOSEN_EPISODES as u64 => Ok(ids),
        Some(_) => Err("it has more episodes than can be chosen at once"),
        None => Err("it is no id, and no rising range such as 7-9"),
    }
}

fn capacity(text: &str) -> Result<Capacity, &'static str> {
    let steps = (!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose();
    steps.map(Capacity).map_err(|_| "it is no whole number, and not `none`")
}
