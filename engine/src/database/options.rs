use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use super::Database;
use super::session::Session;
use crate::model::{Author, Result, bail};
use crate::system::container::memory_limit;

/// A container's limit is for the trainer and the page cache too.
static CACHE_BYTES: LazyLock<usize> =
    LazyLock::new(|| memory_limit().map_or(u64::MAX, |limit| limit / 4).min(2 << 30) as usize);

/// Settings for opening a [`Database`].
///
/// ```
/// use replaydb::Database;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.replay");
/// let writer = Database::options().cache_bytes(256 << 20).commit_interval(None).open(&path)?;
/// let follower = Database::options().read_only(true).open(&path)?;
/// # Ok::<(), replaydb::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct OpenOptions {
    pub(super) read_only: bool,
    pub(super) create: bool,
    pub(super) cache_bytes: usize,
    pub(super) commit_interval: Option<Duration>,
    pub(super) threads: Option<usize>,
    pub(super) keep_open: bool,
    pub(super) checkpoint: Option<String>,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self {
            read_only: false,
            create: true,
            cache_bytes: *CACHE_BYTES,
            commit_interval: Some(Duration::from_secs(1)),
            threads: None,
            keep_open: false,
            checkpoint: None,
        }
    }
}

impl OpenOptions {
    crate::setters! {
            /// Only reads, and follows the commits of the file's writer, if it has one.
            fn read_only(read_only: bool) => read_only = read_only;
            /// Whether a writer makes the database if there is none, which it does by default.
            fn create(create: bool) => create = create;
            /// The most private memory to spend on steps. It is taken only as needed. The default is
    /// 2 GiB, or a quarter of a container's limit if that is less.
            fn cache_bytes(bytes: usize) => cache_bytes = bytes;
            /// How often a background thread commits; every second by default. With `None`, only
            /// [`Database::commit`], checkpoints, restores, imports and closing do.
            fn commit_interval(interval: Option<Duration>) => commit_interval = interval;
            /// How many threads encode, decode and import; one for each core by default.
            fn threads(threads: usize) => threads = Some(threads);
            /// Leaves open episodes open. By default a table's are cut at its first write or batch,
            /// since a trainer that starts again has usually reset its environments.
            fn keep_open(keep_open: bool) => keep_open = keep_open;
        /// Only reads, and shows the tables as they were at this checkpoint, whatever the writer does
        /// next. Calls fail once the checkpoint has been deleted or replaced.
        fn checkpoint(name: impl Into<String>) => checkpoint = Some(name.into());
        }

    #[doc(hidden)]
    pub fn default_cache_bytes() -> usize {
        *CACHE_BYTES
    }

    /// Opens the database. After a crash it opens at its last commit.
    ///
    /// A second writable open of one file in one process shares the first, and fails if it asks for
    /// other settings than that or the defaults.
    ///
    /// # Errors
    /// `Locked` if another process writes to it, `MissingFile` if it is not there and may not be
    /// created, `InvalidInput` if it is no database, and `Unsupported` if it is a newer one.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Database> {
        let read_only = self.read_only || self.checkpoint.is_some();
        let session = Session::open(path.as_ref(), &Self { read_only, ..self.clone() })?;
        Ok(Database { session: session.into(), author: Author::Opener })
    }

    /// Fails if these would have no effect on a file that is open with the `first`.
    pub(super) fn check_can_share(&self, first: &Self) -> Result<()> {
        let [given, first, default] = [self, first, &Self::default()].map(|options| {
            [
                format!("cache_bytes {}", options.cache_bytes),
                format!("commit_interval {:?}", options.commit_interval),
                format!("threads {:?}", options.threads),
            ]
        });
        if let Some(n) = (0..given.len()).find(|&n| given[n] != first[n] && given[n] != default[n])
        {
            let (given, first) = (&given[n], &first[n]);
            bail!(
                InvalidInput,
                "this process has it open with {first}, so {given} would have no effect; give the \
                 same settings to both, or close it first"
            );
        }
        Ok(())
    }
}
