//! The client: the public handle here, and its tables, samplers and connection in the submodules.

mod backlog;
mod batches;
mod connection;
mod dial;
mod ledger;
mod link;
mod mapped;
mod sampler;
mod sending;
mod table;
mod updates;

pub use batches::Batches;
pub use sampler::{Mix, Sampler};
pub use table::Table;
pub(crate) use table::across_servers;

use std::fmt::{self, Debug};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use engine::model::{Context, Result, TableOptions};
use engine::{CheckpointInfo, Metrics, RestoreOptions, Resumed};
use serde::de::DeserializeOwned;

use super::message::Payload;
use super::protocol::{Call, PlainCall, TableInfo, Target, extras};
use super::sheet::Sheet;
use connection::{Connection, SharedConnection};

/// Settings for connecting a [`Client`].
#[derive(Clone)]
#[must_use]
pub struct ConnectOptions {
    token: Option<String>,
    ca_file: Option<PathBuf>,
    timeout: Duration,
    write_batch: usize,
}

impl ConnectOptions {
    engine::setters! {
        /// The server's token. Without one, only a server of this user's own is trusted.
        fn token(token: impl Into<String>) => token = Some(token.into());
        /// Uses TLS, and trusts only the certificates in this PEM file, not the system's.
        fn ca_file(path: impl Into<PathBuf>) => ca_file = Some(path.into());
        /// How long a call goes on trying while the server is away; 30 seconds by default.
        fn timeout(timeout: Duration) => timeout = timeout;
        /// Sends up to so many writes together, and at the latest after 50 ms. A write that is held
        /// back returns no ids, and if it is refused, a later write or commit fails for it.
        fn write_batch(writes: usize) => write_batch = writes;
    }

    /// Connects to `HOST:PORT`, `grpc+tls://HOST:PORT` or `unix:PATH`. The server must be there.
    ///
    /// # Errors
    /// `InvalidInput` for a wrong address or setting, `Disconnected` if no server is there, `Denied`
    /// if either side does not trust the other, and `Unsupported` if it speaks another protocol.
    pub fn connect(&self, address: &str) -> Result<Client> {
        Ok(Client(Arc::new(SharedConnection(Connection::open(address, self)?))))
    }
}

/// A [`Database`](engine::Database) on a [`Server`](super::Server). Its methods do as those of the
/// same names there.
///
/// It has streams of its own, numbered from 0. If the server restarts, calls wait for it, and the
/// writes that it has lost are sent again; each lands once. Any thread may use it.
///
/// # Errors
/// Each call fails as the embedded one does, and [as any call to a server can](crate#errors).
pub struct Client(Arc<SharedConnection>);

#[expect(clippy::missing_errors_doc, reason = "the type's docs say it for all its calls")]
impl Client {
    /// As [`ConnectOptions::connect`], with the default settings.
    pub fn connect(address: &str) -> Result<Self> {
        Self::options().connect(address)
    }

    /// The default settings, to change and then connect with.
    pub fn options() -> ConnectOptions {
        ConnectOptions {
            token: None,
            ca_file: None,
            timeout: Duration::from_secs(30),
            write_batch: 1,
        }
    }

    /// The server's address.
    pub fn address(&self) -> &str {
        &self.0.address
    }

    /// Gets a table, or creates it with no capacity.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.table_with(name, TableOptions::new())
    }

    /// Gets or creates a table, durably.
    pub fn table_with(&self, name: &str, options: TableOptions) -> Result<Table> {
        options.check().at(|| format!("{}: table {name:?}", self.address()))?;
        let call = Call::Table { table: name.into(), settings: options.into() };
        Ok(Table::new(&self.0, self.0.ask_for(&call)?))
    }

    /// Every table, oldest first.
    pub fn tables(&self) -> Result<Vec<Table>> {
        let all: Vec<TableInfo> = self.0.ask_for(&Call::Tables)?;
        Ok(all.into_iter().map(|info| Table::new(&self.0, info)).collect())
    }

    /// Whether it has been closed, or was connected before this process was forked.
    pub fn is_closed(&self) -> bool {
        self.0.check_usable().is_err()
    }

    /// Makes this client's writes and updates durable, and all else that the server has. It then
    /// fails, once, if any of those since the last commit was refused or was lost in a crash.
    pub fn commit(&self) -> Result<()> {
        self.0.commit_with(&Call::Commit, &Payload::default())?;
        self.0.updates.lock().report_refusal()
    }

    /// The server's counts, rates, cache hits and waits.
    pub fn metrics(&self) -> Result<Metrics> {
        self.0.ask_for(&Call::Metrics)
    }

    /// Commits, and keeps that moment under `name` with the trainer's own `state`.
    pub fn checkpoint(&self, name: &str, state: &[u8]) -> Result<()> {
        self.checkpoint_keeping_last(name, state, usize::MAX)
    }

    /// As [`Self::checkpoint`], and of those made in this way, deletes all but the newest `keep_last`.
    pub fn checkpoint_keeping_last(
        &self,
        name: &str,
        state: &[u8],
        keep_last: usize,
    ) -> Result<()> {
        self.0.check_size(state.len())?;
        self.0.may_be_run.store(true, SeqCst);
        let call = Call::Checkpoint { name: name.into(), keep_last };
        self.0.commit_with(&call, &Payload::of(&Sheet::of_bytes(extras::STATE, state))?)
    }

    /// The trainer's bytes in one of [`Self::checkpoints`]. Nothing is rewound.
    pub fn checkpoint_state(&self, checkpoint: &CheckpointInfo) -> Result<Vec<u8>> {
        let call = Call::CheckpointState { checkpoint: checkpoint.clone() };
        self.0.ask::<()>(&call, &Payload::default())?.1.into_sheet().numbers(extras::STATE)
    }

    /// Restores a checkpoint for all clients, and returns the trainer's bytes.
    pub fn restore(&self, name: &str) -> Result<Vec<u8>> {
        self.restore_with(&RestoreOptions::named(name))
    }

    /// As [`Self::restore`], with more choices.
    pub fn restore_with(&self, options: &RestoreOptions) -> Result<Vec<u8>> {
        Ok(self.go_back(options, false)?.state.unwrap_or_default())
    }

    /// Goes back to the trainer's last checkpoint and returns its bytes, or `None` on a first run.
    /// A table that another client has changed since is left as it is.
    pub fn resume(&self) -> Result<Option<Vec<u8>>> {
        self.resume_with(&RestoreOptions::newest())
    }

    /// As [`Self::resume`], with more choices.
    pub fn resume_with(&self, options: &RestoreOptions) -> Result<Option<Vec<u8>>> {
        self.resume_quietly(options).map(Resumed::print_notices)
    }

    /// As [`Self::resume_with`], but returns what that would print.
    pub fn resume_quietly(&self, options: &RestoreOptions) -> Result<Resumed> {
        self.go_back(options, true)
    }

    pub(crate) fn send<T: DeserializeOwned>(&self, call: PlainCall) -> Result<T> {
        self.0.send_plain(Target::Database, call)
    }

    fn go_back(&self, options: &RestoreOptions, or_begin: bool) -> Result<Resumed> {
        let (reply, arrays) =
            self.0.rewind(&Call::Restore { options: options.clone(), or_begin })?;
        let (has_state, notices): (bool, _) = reply.result;
        let state = has_state.then(|| arrays.into_sheet().numbers(extras::STATE)).transpose()?;
        let mut resumed = Resumed::default();
        (resumed.state, resumed.notices) = (state, notices);
        Ok(resumed)
    }

    /// Goes back to the state that the last restore displaced.
    pub fn undo_restore(&self) -> Result<()> {
        self.0.rewind::<()>(&Call::UndoRestore).map(drop)
    }

    /// Has this client count as a run that died, although it is about to close.
    pub fn abandon_run(&self) -> Result<()> {
        let may_be_run = !self.is_closed() && self.0.may_be_run.load(SeqCst);
        if may_be_run { self.0.ask_for(&Call::AbandonRun) } else { Ok(()) }
    }

    /// Returns the file's free space to the server's file system.
    pub fn compact(&self) -> Result<()> {
        self.0.ask_for(&Call::Compact)
    }

    /// Commits if it has changed anything, cuts its open episodes, and disconnects. Dropping it and
    /// all its tables and samplers does the same, but cannot report a failure.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }
}

impl Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Client").field(&self.address()).finish()
    }
}
