use std::ops::ControlFlow;
use std::path::PathBuf;

use engine::model::DType;

use super::options::Choices;
use super::waves::WAVE_BYTES;
use super::{Done, ImportProgress, LastRow};

type OnProgress<'a> = dyn Fn(ImportProgress) -> ControlFlow<()> + Send + Sync + 'a;

/// Datasets to import, and how.
///
/// Formats are recognised by their content, and the result does not depend on the number of
/// threads. A field is named as in the table or as in the source, and its name also takes what is
/// nested under it and its next values. An option that fits none of the sources is an error.
///
/// ```
/// use replaydb::{Database, Import};
///
/// # let folder = tempfile::tempdir()?;
/// let db = Database::open(folder.path().join("run.replay"))?;
/// let summary = db.import("demos", Import::new(["../datasets/cartpole.hdf5"]))?;
/// assert_eq!(db.table("demos")?.len()?, summary.steps());
/// # Ok::<(), replaydb::Error>(())
/// ```
#[must_use]
pub struct Import<'a> {
    pub(super) sources: Vec<PathBuf>,
    pub(super) choices: Choices,
    pub(super) threads: Option<usize>,
    pub(super) again: bool,
    pub(super) wave_bytes: usize,
    pub(super) on_progress: Box<OnProgress<'a>>,
}

impl<'a> Import<'a> {
    /// Files, datasets' folders, or folders that are searched for them.
    pub fn new<P: Into<PathBuf>>(sources: impl IntoIterator<Item = P>) -> Self {
        let sources = sources.into_iter().map(Into::into).collect();
        let on_progress = Box::new(|_| ControlFlow::Continue(()));
        Self {
            sources,
            choices: Choices::default(),
            threads: None,
            again: false,
            wave_bytes: WAVE_BYTES,
            on_progress,
        }
    }

    /// Reads every source as this format, such as `d4rl` or `csv`, instead of recognising each.
    pub fn format(mut self, name: impl Into<String>) -> Self {
        self.choices.format = Some(name.into());
        self
    }

    /// Takes only these fields, and the flags.
    pub fn fields<S: Into<String>>(mut self, fields: impl IntoIterator<Item = S>) -> Self {
        self.choices.fields = Some(names(fields));
        self
    }

    /// Leaves these fields out, without reading them.
    pub fn exclude<S: Into<String>>(mut self, fields: impl IntoIterator<Item = S>) -> Self {
        self.choices.exclude = names(fields);
        self
    }

    /// Gives a field another name. A flag with a new name is a plain field.
    pub fn rename(mut self, old: impl Into<String>, new: impl Into<String>) -> Self {
        self.choices.renames.push((old.into(), new.into()));
        self
    }

    /// Stores a field in another type. Floats are rounded; any other value must fit.
    pub fn cast(mut self, field: impl Into<String>, dtype: DType) -> Self {
        self.choices.casts.push((field.into(), dtype));
        self
    }

    /// Takes this column as each step's priority, and not as a field.
    pub fn priority(mut self, column: impl Into<String>) -> Self {
        self.choices.priority = Some(column.into());
        self
    }

    /// Stops after the first `count` episodes of all sources, with those that the table has.
    pub fn max_episodes(mut self, count: u64) -> Self {
        self.choices.max_episodes = Some(count);
        self
    }

    /// In D4RL's layout and in logs, ends an episode where this column changes.
    pub fn episode_column(mut self, column: impl Into<String>) -> Self {
        self.choices.episode_column = Some(column.into());
        self
    }

    /// In D4RL's layout and in logs, truncates an episode at this length.
    pub fn step_limit(mut self, steps: u64) -> Self {
        self.choices.step_limit = Some(steps);
        self
    }

    /// In logs, lets episodes run on from one file to the next.
    pub fn join(mut self, join: bool) -> Self {
        self.choices.join = join;
        self
    }

    /// Takes these splits of RLDS, or `all`; or the demos in these masks of robomimic.
    pub fn splits<S: Into<String>>(mut self, splits: impl IntoIterator<Item = S>) -> Self {
        self.choices.splits = Some(names(splits));
        self
    }

    /// Says what the last row of an RLDS episode is, instead of judging each episode.
    pub fn last_row(mut self, last_row: LastRow) -> Self {
        self.choices.last_row = Some(last_row);
        self
    }

    /// Says what a single `done` flag means, in LeRobot, robomimic, DQN Replay and logs.
    pub fn done(mut self, done: Done) -> Self {
        self.choices.done = Some(done);
        self
    }

    /// Whether to pair each observation with the following row's action and reward, in robomimic's
    /// layout. By default only LIBERO's are, since it records each after its row's action.
    pub fn realign(mut self, realign: bool) -> Self {
        self.choices.realign = Some(realign);
        self
    }

    /// In HDF5, also reads the files outside its folder that a source's links and virtual arrays
    /// name. A source can name any file, so this is for those that are trusted.
    pub fn follow_links(mut self, follow: bool) -> Self {
        self.choices.follow_links = follow;
        self
    }

    /// Stores JPEG and PNG frames as pixels, which are larger but faster to sample.
    pub fn decode_images(mut self, decode: bool) -> Self {
        self.choices.decode_images = decode;
        self
    }

    /// Stores video frames as JPEG, with a quality from 1 to 100.
    pub fn jpeg_quality(mut self, quality: u8) -> Self {
        self.choices.jpeg_quality = Some(quality);
        self
    }

    /// How many threads to use; as many as the database has by default.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Also imports the sources and episodes that are already in the table, instead of skipping them.
    pub fn again(mut self, again: bool) -> Self {
        self.again = again;
        self
    }

    /// Lets a small dataset take the paths of a large one.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn wave_bytes(mut self, bytes: usize) -> Self {
        self.wave_bytes = bytes;
        self
    }

    /// Calls `report` many times a second, from any thread. If it breaks, the import fails with
    /// [`ErrorKind::Interrupted`](engine::ErrorKind::Interrupted).
    pub fn on_progress(
        mut self,
        report: impl Fn(ImportProgress) -> ControlFlow<()> + Send + Sync + 'a,
    ) -> Self {
        self.on_progress = Box::new(report);
        self
    }
}

fn names<S: Into<String>>(names: impl IntoIterator<Item = S>) -> Vec<String> {
    names.into_iter().map(Into::into).collect()
}
