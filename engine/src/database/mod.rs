//! An open file: commits, checkpoints, runs, following a writer, backups and recovery.

mod attach;
mod background;
mod backup;
mod checkpoint;
mod commit;
mod compact;
mod engine;
mod follow;
mod naming;
mod options;
mod recovery;
mod restore;
mod rewind;
mod run;
mod session;
mod staged;

pub use backup::BackupOptions;

pub use compact::CompactOptions;

pub(crate) use engine::Engine;

pub use options::OpenOptions;
pub use recovery::{RecoveryOptions, salvage, verify};
pub use restore::{RestoreOptions, Resumed};
pub(crate) use session::Session;
pub(crate) use staged::StagedWrites;

pub(crate) use run::Exit;

use std::fmt::{self, Debug};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::model::{Author, Context, Result};
use crate::table::Freshness;

/// One file of tables, priorities, samplers and checkpoints.
///
/// It closes when [`Self::close`] is called, or else when it and all its tables and samplers have
/// been dropped. Either way it commits first, but only `close` can report a failure.
pub struct Database {
    pub(crate) session: Arc<Session>,
    pub(crate) author: Author,
}

impl Database {
    /// Opens or creates a database with the default [`OpenOptions`].
    ///
    /// # Errors
    /// As [`OpenOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(path)
    }

    /// The default settings, to change and then open with.
    pub fn options() -> OpenOptions {
        OpenOptions::default()
    }

    /// This database, for a tool that works beside the trainer, as the command does. No run
    /// resumes from its checkpoints, and its `keep_last` deletes none of the trainer's.
    pub fn outside_the_run(&self) -> Self {
        self.for_client(None)
    }

    /// This database on a client's behalf, or on that of a program that is none of replaydb's.
    #[doc(hidden)]
    pub fn for_client(&self, client: Option<u128>) -> Self {
        let author = client.map_or(Author::Outsider, Author::Client);
        Self { session: self.session.clone(), author }
    }

    /// Has this opening count as a run that died, although it is about to be closed. Call it when
    /// the trainer has failed, so that a run without a checkpoint starts over. A panic does the same.
    ///
    /// # Errors
    /// Only those that any call can have.
    pub fn abandon_run(&self) -> Result<()> {
        if self.session.check_writable().is_ok() { self.exit_run(Exit::Failure) } else { Ok(()) }
    }

    pub(crate) fn exit_run(&self, exit: Exit) -> Result<()> {
        let mut catalog = self.session.lock_catalog()?;
        if catalog.run() != Some(self.author) {
            return Ok(());
        }
        self.session.at_one_moment(|moment| moment.leave_run(&mut catalog, self.author, exit));
        self.session.commit_with(&mut catalog)
    }

    /// The file, as it was named when it was opened.
    pub fn path(&self) -> &Path {
        &self.session.path
    }

    /// Makes all tables, priorities and named samplers durable, as of one moment.
    ///
    /// # Errors
    /// `Io` if the disk refuses it. The last commit is safe, and the next write tries again.
    pub fn commit(&self) -> Result<()> {
        self.session.commit()
    }

    /// Rises whenever step ids are rewound, by a restore or a crash. An id from an earlier epoch
    /// may now mean another step.
    ///
    /// # Errors
    /// Only those that any call can have.
    pub fn epoch(&self) -> Result<u64> {
        self.session.catch_up(Freshness::Latest)?;
        Ok(self.session.epoch.load(SeqCst))
    }

    /// The bytes that the file takes on disk. Its length may be larger, since parts are sparse.
    ///
    /// # Errors
    /// `MissingFile` if the file has been moved or deleted.
    pub fn disk_bytes(&self) -> Result<u64> {
        let metadata = self.path().metadata().at(|| self.path().display())?;
        #[cfg(unix)]
        return Ok(std::os::unix::fs::MetadataExt::blocks(&metadata) * 512);
        #[cfg(not(unix))]
        return Ok(metadata.len());
    }

    /// Commits and closes. It, its tables and its samplers fail from then on, unless another open
    /// of the same file in this process still shares it. In a forked child this does nothing.
    ///
    /// # Errors
    /// `Io` if the last commit fails. It is closed all the same.
    pub fn close(&self) -> Result<()> {
        self.session.release()
    }
}

impl Debug for Database {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Database").field(&self.session.path).finish()
    }
}
