//! The server: its settings and its lifetime here, and its work in the submodules.

mod attendance;
mod blocks;
mod budget;
mod flight;
mod handouts;
mod job;
mod lines;
mod listener;
mod writes;

use std::fmt::{self, Debug};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use engine::model::ids::random_seed;
use engine::model::{Context, Result, bail};
use engine::{Database, OpenOptions, Table};
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Runtime;

use super::address::{Address, DEFAULT_ADDRESS};
use attendance::Attendance;
use blocks::Blocks;
use budget::Budget;
use handouts::Handouts;
use listener::Listener;

/// Each call that waits for a rate limiter holds a thread, as does each line that is busy.
const MOST_CALLS_AT_ONCE: usize = 8192;
/// A message of which nothing moves for this long is dropped, to make room for others.
const LONGEST_STALL: Duration = Duration::from_secs(15);
const TIME_TO_FINISH_CALLS: Duration = Duration::from_secs(5);
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(200);

/// Gives a table's files for LeRobot, by name. The formats are not this crate's to know.
type LeRobotMeta = fn(&Table, Option<f64>) -> Result<Vec<(String, Vec<u8>)>>;

/// Settings for [`Server::start`].
#[derive(Clone)]
#[must_use]
pub struct ServeOptions {
    listen: String,
    token: Option<String>,
    tls: Option<(PathBuf, PathBuf)>,
    max_request_bytes: usize,
    max_reply_bytes: usize,
    max_shared_bytes: usize,
    grace: Duration,
    lerobot_meta: Option<LeRobotMeta>,
}

impl Default for ServeOptions {
    fn default() -> Self {
        Self {
            listen: DEFAULT_ADDRESS.into(),
            token: None,
            tls: None,
            max_request_bytes: 128 << 20,
            max_reply_bytes: 512 << 20,
            max_shared_bytes: 256 << 20,
            grace: Duration::from_secs(3),
            lerobot_meta: None,
        }
    }
}

impl ServeOptions {
    /// On [`DEFAULT_ADDRESS`], with no token and no TLS.
    pub fn new() -> Self {
        Self::default()
    }

    engine::setters! {
        /// `HOST:PORT` or `unix:PATH`. Port 0 takes a free one. Any host but loopback needs a token.
        fn listen(address: impl Into<String>) => listen = address.into();
        /// What every call must present. Without one, only the server's own user is served. Without
        /// TLS it travels in the clear.
        fn token(token: impl Into<String>) => token = Some(token.into());
        /// Serves TLS, with a chain of certificates and its key from PEM files.
        fn tls(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>)
            => tls = Some((certificate.into(), key.into()));
        /// The largest request; 128 MiB by default.
        fn max_request_bytes(bytes: usize) => max_request_bytes = bytes;
        /// The most that all large replies on their way may take together; 512 MiB by default.
        fn max_reply_bytes(bytes: usize) => max_reply_bytes = bytes;
        /// The most memory to share with clients on this machine, which get large batches through
        /// it; 256 MiB by default. With 0, all goes through the socket.
        fn max_shared_bytes(bytes: usize) => max_shared_bytes = bytes;
        /// How long a client may be gone before its open episodes are cut; 3 seconds by default.
        fn grace(grace: Duration) => grace = grace;
        #[doc(hidden)]
        fn lerobot_meta(make: LeRobotMeta) => lerobot_meta = Some(make);
    }
}

/// What all calls share.
struct Shared {
    db: Database,
    /// Random, and different each time that a server starts.
    launch: u64,
    /// The identity of the file, or of the one that it is a backup of.
    database: u64,
    started: Instant,
    max_request_bytes: usize,
    lerobot_meta: Option<LeRobotMeta>,
    replies: Arc<Budget>,
    blocks: Arc<Blocks>,
    attendance: Attendance,
    handouts: Mutex<Handouts>,
    /// Keeps clients' writes from between a rewind and what it entails for their streams.
    rewinding: RwLock<()>,
    /// Set at the first write or batch, which cuts the episodes that nobody can go on with.
    first_use: OnceLock<()>,
    /// Whether any but replaydb's own clients have written.
    has_other_programs: AtomicBool,
    /// The bytes that clients have written since the keeper last committed for them.
    written_bytes: AtomicUsize,
    keeper: OnceLock<Thread>,
    is_stopping: AtomicBool,
}

/// Serves one database on threads of its own, until it is stopped or dropped.
pub struct Server {
    shared: Arc<Shared>,
    address: String,
    socket: Option<PathBuf>,
    running: Option<(Runtime, JoinHandle<()>)>,
}

impl Server {
    /// Listens, and opens the database. The open episodes of clients stay open for them to go on.
    ///
    /// It raises the process's limit on open files as far as is allowed.
    ///
    /// # Errors
    /// `InvalidInput` for a wrong or unsafe setting, `Io` if the address is taken, and as
    /// [`OpenOptions::open`].
    pub fn start(path: impl AsRef<Path>, open: OpenOptions, options: ServeOptions) -> Result<Self> {
        if !(4 << 10..=i32::MAX as usize).contains(&options.max_request_bytes) {
            bail!(InvalidInput, "the largest request must be from 4 KiB to 2 GiB");
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("replaydb-serve")
            .max_blocking_threads(MOST_CALLS_AT_ONCE)
            .enable_all()
            .build()?;
        let address = Address::parse(&options.listen)?;
        let listener = Listener::bind(&address, &options).at(|| &options.listen)?;
        let db = open.read_only(false).keep_open(true).open(path)?;
        let ((database, has_crashed), epoch) = (db.identity()?, db.current_epoch());
        let shared = Arc::new(Shared {
            db,
            launch: random_seed()?,
            database,
            started: Instant::now(),
            max_request_bytes: options.max_request_bytes,
            lerobot_meta: options.lerobot_meta,
            replies: Budget::new(options.max_reply_bytes),
            blocks: Blocks::new(options.max_shared_bytes),
            attendance: Attendance::new(options.grace),
            handouts: Handouts::new(epoch, has_crashed).into(),
            rewinding: RwLock::default(),
            first_use: OnceLock::new(),
            has_other_programs: false.into(),
            written_bytes: 0.into(),
            keeper: OnceLock::new(),
            is_stopping: false.into(),
        });
        let address = listener.address().clone();
        listener.serve(&runtime, &shared)?;
        let keeper = shared.clone();
        let keep_house = move || {
            while !keeper.is_stopping.load(SeqCst) {
                // What fails here also fails the clients' own calls, which report it.
                let _ = keeper.keep_house();
                thread::park_timeout(HOUSEKEEPING_INTERVAL);
            }
        };
        let keeper = thread::Builder::new().name("replaydb-keeper".into()).spawn(keep_house)?;
        shared.keeper.get_or_init(|| keeper.thread().clone());
        let socket = if let Address::Unix(path) = &address { Some(path.clone()) } else { None };
        Ok(Self { shared, address: address.to_string(), socket, running: Some((runtime, keeper)) })
    }

    /// Where it listens, in the form that any Flight client takes.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Drops its connections, commits and closes the database. Clients go on with the next server.
    ///
    /// # Errors
    /// As [`Database::close`].
    pub fn stop(mut self) -> Result<()> {
        self.shut_down()
    }

    fn shut_down(&mut self) -> Result<()> {
        let Some((runtime, keeper)) = self.running.take() else { return Ok(()) };
        self.shared.is_stopping.store(true, SeqCst);
        keeper.thread().unpark();
        let _ = keeper.join();
        // Before the database is free, since the next server may take the socket's name then.
        let _ = self.socket.as_ref().map(std::fs::remove_file);
        runtime.shutdown_timeout(TIME_TO_FINISH_CALLS);
        self.shared.db.close()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // There is nobody left to tell. `Server::stop` reports this.
        let _ = self.shut_down();
    }
}

impl Debug for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Server").field(&self.address).finish()
    }
}
