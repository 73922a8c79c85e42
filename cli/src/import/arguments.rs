use std::num::{NonZeroU64, NonZeroUsize};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use replaydb::{DType, Import};

const FIELDS: &str = "Fields";
const EPISODES: &str = "Episodes";
const IMAGES: &str = "Images";

#[derive(Args)]
#[group(skip)]
pub struct Arguments {
    /// The database, which is created if need be
    pub db: PathBuf,
    /// Files, datasets' folders, or folders that are searched for them; as paths, or as hf://, s3://,
    /// gs:// or https:// URLs
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// The table, which is created if need be
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub table: String,
    /// Read every source as d4rl, npz, minari, rlds, lerobot, robomimic, d3rlpy, zarr, dqn-replay,
    /// ogbench, episode-npz, vd4rl, dreamerv3, sb-expert, aloha, arrays, parquet, jsonl, csv or replaydb
    /// [default: by content]
    #[arg(long, value_name = "F")]
    format: Option<String>,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Show the format, the fields and where each comes from, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Also import the sources and episodes that are already in the table
    #[arg(long)]
    again: bool,
    /// HDF5: also follow links to files outside the source's folder
    #[arg(long)]
    follow_links: bool,
    /// A replaydb database: take this table, instead of its only one or else `default`
    #[arg(long, value_name = "NAME")]
    from_table: Option<String>,
    /// A replaydb database: take only the episodes with these ids, such as 3,7-9
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = crate::arguments::ids)]
    episodes: Option<Vec<RangeInclusive<u64>>>,

    /// Take only these fields, and the flags
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = FIELDS)]
    fields: Option<Vec<String>>,
    /// Leave these fields out
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = FIELDS)]
    exclude: Vec<String>,
    /// CSV without a header: the names of its columns
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = FIELDS)]
    columns: Option<Vec<String>>,
    /// Give a field another name; may be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = pair, help_heading = FIELDS)]
    rename: Vec<(String, String)>,
    /// Store a field in another type, such as float32; may be repeated
    #[arg(long, value_name = "NAME=TYPE", value_parser = cast, help_heading = FIELDS)]
    cast: Vec<(String, DType)>,
    /// Take this column as each step's priority
    #[arg(long, value_name = "NAME", help_heading = FIELDS)]
    priority: Option<String>,

    /// Stop after the first N episodes
    #[arg(long, value_name = "N", help_heading = EPISODES)]
    pub max_episodes: Option<NonZeroU64>,
    /// Arrays and logs: end an episode where this column changes
    #[arg(long, value_name = "NAME", help_heading = EPISODES)]
    episode_column: Option<String>,
    /// Arrays and logs: truncate an episode at N steps
    #[arg(long, value_name = "N", help_heading = EPISODES)]
    step_limit: Option<NonZeroU64>,
    /// Logs: let episodes run on from one file to the next
    #[arg(long, help_heading = EPISODES)]
    join: bool,
    /// RLDS's splits, or all; robomimic's masks
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = EPISODES)]
    split: Option<Vec<String>>,
    /// Arrays: what their leading axes count [default: by their shapes and flags]
    #[arg(long, value_name = "WHAT", help_heading = EPISODES)]
    axes: Option<Axes>,
    /// RLDS and arrays: what an episode's last row is [default: by the data]
    #[arg(long, value_name = "WHAT", help_heading = EPISODES)]
    last_row: Option<LastRow>,
    /// What a single done flag means, in LeRobot, robomimic, DQN Replay, arrays and logs
    #[arg(long, value_name = "WHAT", help_heading = EPISODES)]
    done: Option<Done>,
    /// robomimic: pair each observation with the following row's action [default: for LIBERO]
    #[arg(long, help_heading = EPISODES)]
    realign: bool,
    /// LIBERO: take the rows as they are stored, each observation with the action that led to it
    #[arg(long, conflicts_with = "realign", help_heading = EPISODES)]
    no_realign: bool,

    /// Store JPEG and PNG frames and video as pixels, which are larger but faster to sample
    #[arg(long, help_heading = IMAGES)]
    decode_images: bool,
    /// Store every image, or one, at this height and width; may be repeated
    #[arg(long, value_name = "[NAME=]HxW", value_parser = resize, help_heading = IMAGES)]
    resize: Vec<(Option<String>, usize, usize)>,
    /// Store video frames and resized ones as JPEG, with a quality from 1 to 100
    #[arg(long, value_name = "Q", value_parser = value_parser!(u8).range(1..=100), help_heading = IMAGES)]
    jpeg_quality: Option<u8>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LastRow {
    Final,
    Step,
}

#[derive(Clone, Copy, ValueEnum)]
enum Axes {
    Step,
    #[value(name = "episode,time")]
    EpisodeTime,
    #[value(name = "env,time")]
    EnvTime,
    #[value(name = "time,episode")]
    TimeEpisode,
    #[value(name = "time,env")]
    TimeEnv,
}

#[derive(Clone, Copy, ValueEnum)]
enum Done {
    Terminated,
    Truncated,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.rsplit_once('=').map(|(a, b)| (a.into(), b.into())).ok_or("it has no '='")
}

fn cast(text: &str) -> Result<(String, DType), String> {
    let (name, dtype) = pair(text)?;
    Ok((name, DType::from_name(&dtype).ok_or(format!("{dtype:?} is not a type, such as float32"))?))
}

fn resize(text: &str) -> Result<(Option<String>, usize, usize), &'static str> {
    let (name, size) = pair(text).map_or((None, text.into()), |(name, size)| (Some(name), size));
    let sides = size.split_once(['x', 'X', ',']).unwrap_or((&size, &size));
    let sides = sides.0.trim().parse().ok().zip(sides.1.trim().parse().ok());
    sides
        .map(|(height, width)| (name, height, width))
        .ok_or("it is no height and width, such as 240x320")
}

impl Arguments {
    pub fn to_import<'a>(&self) -> Import<'a> {
        fn with<'a, T>(
            import: Import<'a>,
            values: impl IntoIterator<Item = T>,
            set: impl FnMut(Import<'a>, T) -> Import<'a>,
        ) -> Import<'a> {
            values.into_iter().fold(import, set)
        }
        let mut import = Import::new(&self.sources).again(self.again).exclude(&self.exclude);
        import = import.join(self.join).decode_images(self.decode_images);
        import = import.follow_links(self.follow_links);
        import = with(import, &self.from_table, Import::source_table);
        import = with(import, &self.episodes, |import, ids| {
            import.episodes(ids.iter().cloned().flatten())
        });
        let realign = (self.realign || self.no_realign).then_some(self.realign);
        import = with(import, realign, Import::realign);
        import = with(import, &self.format, Import::format);
        import = with(import, self.threads.map(NonZeroUsize::get), Import::threads);
        import = with(import, &self.fields, Import::fields);
        import = with(import, &self.rename, |import, (old, new)| import.rename(old, new));
        import = with(import, &self.cast, |import, (name, dtype)| import.cast(name, *dtype));
        import = with(import, &self.priority, Import::priority);
        import = with(import, self.max_episodes.map(NonZeroU64::get), Import::max_episodes);
        import = with(import, &self.episode_column, Import::episode_column);
        import = with(import, self.step_limit.map(NonZeroU64::get), Import::step_limit);
        import = with(import, &self.split, Import::splits);
        import = with(import, self.jpeg_quality, Import::jpeg_quality);
        import = with(import, &self.resize, |import, (name, height, width)| {
            import.resize(name.as_deref(), *height, *width)
        });
        import = with(import, &self.columns, Import::columns);
        import = with(import, self.axes, |import, axes| match axes {
            Axes::Step => import.axes(replaydb::Axes::Step),
            Axes::EpisodeTime => import.axes(replaydb::Axes::EpisodeTime),
            Axes::EnvTime => import.axes(replaydb::Axes::EnvTime),
            Axes::TimeEpisode => import.axes(replaydb::Axes::TimeEpisode),
            Axes::TimeEnv => import.axes(replaydb::Axes::TimeEnv),
        });
        import = with(import, self.last_row, |import, last_row| match last_row {
            LastRow::Final => import.last_row(replaydb::LastRow::Final),
            LastRow::Step => import.last_row(replaydb::LastRow::Step),
        });
        with(import, self.done, |import, done| match done {
            Done::Terminated => import.done(replaydb::Done::Terminated),
            Done::Truncated => import.done(replaydb::Done::Truncated),
        })
    }
}
