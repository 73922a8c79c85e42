use std::ops::ControlFlow;
use std::path::PathBuf;

use engine::model::limits::MAX_CHOSEN_EPISODES;
use engine::model::{DType, Result, bail};

use super::source::{Axes, Choices, Done};
use super::waves::WAVE_BYTES;
use super::{ImportProgress, LastRow};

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
    on_progress: Box<OnProgress<'a>>,
}

impl<'a> Import<'a> {
    /// Files, datasets' folders, or folders that are searched for them.
    pub fn new<P: Into<PathBuf>>(sources: impl IntoIterator<Item = P>) -> Self {
        Self {
            sources: sources.into_iter().map(Into::into).collect(),
            choices: Choices::default(),
            threads: None,
            again: false,
            wave_bytes: WAVE_BYTES,
            on_progress: Box::new(|_| ControlFlow::Continue(())),
        }
    }

    engine::setters! {
        /// Reads every source as this format, such as `d4rl` or `csv`, instead of recognising each.
        fn format(name: impl Into<String>) => choices.format = Some(name.into());
        /// Takes only these fields, and the flags.
        fn fields(fields: impl IntoIterator<Item = impl Into<String>>)
            => choices.fields = Some(names(fields));
        /// Leaves these fields out, without reading them.
        fn exclude(fields: impl IntoIterator<Item = impl Into<String>>)
            => choices.exclude = names(fields);
        /// Takes these splits of RLDS, or `all`; or the demos in these masks of robomimic.
        fn splits(splits: impl IntoIterator<Item = impl Into<String>>)
            => choices.splits = Some(names(splits));
        /// Takes this column as each step's priority, and not as a field.
        fn priority(column: impl Into<String>) => choices.priority = Some(column.into());
        /// Stops after the first `count` episodes of all sources, with those that the table has.
        fn max_episodes(count: u64) => choices.max_episodes = Some(count);
        /// In D4RL's layout, other arrays and logs, ends an episode where this column changes.
        fn episode_column(column: impl Into<String>)
            => choices.episode_column = Some(column.into());
        /// In D4RL's layout, other arrays and logs, truncates an episode at this length.
        fn step_limit(steps: u64) => choices.step_limit = Some(steps);
        /// In logs, lets episodes run on from one file to the next.
        fn join(join: bool) => choices.join = join;
        /// Says what the leading axes of arrays in no named format count, where that is ambiguous.
        fn axes(axes: Axes) => choices.axes = Some(axes);
        /// Names the columns of a CSV file that has no header.
        fn columns(columns: impl IntoIterator<Item = impl Into<String>>)
            => choices.columns = Some(names(columns));
        /// Says what an episode's last row is, in RLDS and in arrays of no named format.
        fn last_row(last_row: LastRow) => choices.last_row = Some(last_row);
        /// Says what a single `done` flag means, in LeRobot, robomimic, DQN Replay, arrays and logs.
        fn done(done: Done) => choices.done = Some(done);
        /// Whether to pair each observation with the following row's action and reward, in
        /// robomimic's layout. By default only LIBERO's are, since it records each after its row's
        /// action.
        fn realign(realign: bool) => choices.realign = Some(realign);
        /// Takes this table of a replaydb database, instead of its only one or else `default`.
        fn source_table(name: impl Into<String>) => choices.source_table = Some(name.into());
        /// Takes only these episodes of a replaydb database, by their ids there.
        fn episodes(ids: impl IntoIterator<Item = u64>)
            => choices.episodes = Some(ids.into_iter().take(MAX_CHOSEN_EPISODES + 1).collect());
        /// In HDF5, also reads the files outside its folder that a source's links and virtual
        /// arrays name. A source can name any file, so this is for those that are trusted.
        fn follow_links(follow: bool) => choices.follow_links = follow;
        /// Stores JPEG and PNG frames and video as pixels, which are larger but faster to sample.
        fn decode_images(decode: bool) => choices.decode_images = decode;
        /// Stores the frames of video, and any that are resized, as JPEG, with a quality from 1 to 100.
        fn jpeg_quality(quality: u8) => choices.jpeg_quality = Some(quality);
        /// How many threads to use; as many as the database has by default.
        fn threads(threads: usize) => threads = Some(threads);
        /// Also imports the sources and episodes that are already in the table, instead of skipping
        /// them.
        fn again(again: bool) => again = again;
        /// Lets a small dataset take the paths of a large one.
        #[cfg(feature = "testing")]
        #[doc(hidden)]
        fn wave_bytes(bytes: usize) => wave_bytes = bytes;
        /// Calls `report` many times a second, from any thread. If it breaks, the import fails with
        /// [`ErrorKind::Interrupted`](engine::ErrorKind::Interrupted).
        fn on_progress(report: impl Fn(ImportProgress) -> ControlFlow<()> + Send + Sync + 'a)
            => on_progress = Box::new(report);
    }

    /// Stores an image, or all that are nested under `name`, at this size: as pixels, or with
    /// [`Self::jpeg_quality`] as JPEG. Without a name it is for every image.
    pub fn resize(mut self, name: Option<&str>, height: usize, width: usize) -> Self {
        self.choices.resizes.push((name.map(Into::into), (height, width)));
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

    pub(super) fn report(&self, progress: ImportProgress) -> Result<()> {
        if (self.on_progress)(progress).is_break() {
            bail!(
                Interrupted,
                "interrupted; nothing was added, and the same import will go on from here"
            );
        }
        Ok(())
    }
}

fn names<S: Into<String>>(names: impl IntoIterator<Item = S>) -> Vec<String> {
    names.into_iter().map(Into::into).collect()
}
