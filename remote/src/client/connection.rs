//! Calls that outlast a lost connection or a restart of the server.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use engine::model::{Context, Error, Result, bail, error, interrupt};
use engine::system::process::Origin;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::ConnectOptions;
use super::backlog::Backlog;
use super::ledger::Ledger;
use super::link::{Link, RETRY_INTERVAL};
use super::mapped::Returns;
use super::updates::Updates;
use crate::address::Address;
use crate::message::Payload;
use crate::protocol::{Call, Effect, Failure, Hello, PlainCall, Reply, Target, VERSION, from_json};
use crate::sheet::Assembly;

/// The longest that a batched write waits for others.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);

pub(super) type Received<T> = (Reply<T>, Assembly);

pub(super) struct Connection {
    pub address: String,
    pub options: ConnectOptions,
    link: Arc<Link>,
    origin: Origin,
    /// What the server said when it was last greeted.
    pub server: Mutex<Hello>,
    /// Held while writes are sent, which keeps them in order.
    pub backlog: Mutex<Backlog>,
    /// Whether the backlog has batched writes that have not been sent.
    pub has_batched: AtomicBool,
    /// The launch of the server that has been sent all other writes.
    pub supplied_launch: AtomicU64,
    /// Whether there is anything for closing to commit.
    pub has_changes: AtomicBool,
    /// Whether it may be the run, which has to be told of a close.
    pub may_be_run: AtomicBool,
    pub ledger: Mutex<Ledger>,
    pub updates: Mutex<Updates>,
    pub next_draw: AtomicU64,
    pub settled_draws: Mutex<Vec<u64>>,
    pub next_sampler: AtomicU64,
    pub dropped_samplers: Mutex<Vec<u64>>,
    /// Whether it can open the server's blocks of shared memory.
    pub is_local: AtomicBool,
    pub returns: Returns,
    is_closed: AtomicBool,
}

impl Connection {
    pub fn open(address: &str, options: &ConnectOptions) -> Result<Arc<Self>> {
        let address = Address::parse(address)?;
        let connection = Arc::new(Self {
            link: Link::new(&address, options).at(|| &address)?,
            address: address.to_string(),
            options: options.clone(),
            origin: Origin::default(),
            server: Mutex::default(),
            backlog: Mutex::default(),
            has_batched: false.into(),
            supplied_launch: 0.into(),
            has_changes: false.into(),
            may_be_run: false.into(),
            ledger: Mutex::default(),
            updates: Mutex::default(),
            next_draw: 0.into(),
            settled_draws: Mutex::default(),
            next_sampler: 0.into(),
            dropped_samplers: Mutex::default(),
            is_local: false.into(),
            returns: Returns::default(),
            is_closed: false.into(),
        });
        connection.greet().map_err(|failure| connection.explain(failure))?;
        connection.ledger.lock().trust_if_unused();
        connection.link.attend()?;
        let weak = Arc::downgrade(&connection);
        std::thread::Builder::new()
            .name("replaydb-flush".into())
            .spawn(|| flush_when_idle(weak))?;
        Ok(connection)
    }

    fn launch(&self) -> u64 {
        self.server.lock().launch
    }

    pub fn is_inherited(&self) -> bool {
        self.origin.is_ancestor()
    }

    /// Comes before any lock is taken, since in a forked child it may never be free.
    pub fn check_usable(&self) -> Result<()> {
        if self.is_inherited() {
            bail!(
                Closed,
                "{}: it was connected before this process was forked; connect again",
                self.address
            );
        }
        if self.is_closed.load(SeqCst) {
            bail!(Closed, "{}: the connection is closed", self.address);
        }
        Ok(())
    }

    pub fn greet(&self) -> Result<(), Failure> {
        let (Reply::<Hello> { epoch, result, .. }, _) =
            self.attempt(&Call::Hello, &Payload::default(), 0)?;
        let mut server = self.server.lock();
        if server.version == VERSION && server.database != result.database {
            return Err(error!(
                Disconnected,
                "it now serves another database, so nothing is sent to it; serve the first one \
                 again, or make a new connection"
            )
            .into());
        }
        self.is_local.store(result.probe.is_some_and(|block| block.open().is_some()), SeqCst);
        self.updates.lock().meet(&result);
        let mut ledger = self.ledger.lock();
        // Only an older copy of the file can have an earlier epoch.
        if std::mem::replace(&mut *server, result).launch != result.launch || epoch > ledger.epoch()
        {
            ledger.move_to(epoch);
        }
        Ok(())
    }

    pub fn attempt<T: DeserializeOwned>(
        &self,
        call: &Call,
        payload: &Payload,
        launch: u64,
    ) -> Result<Received<T>, Failure> {
        let (json, arrays) = self.link.call(call, payload, launch)?;
        Ok((from_json("the reply", &json)?, arrays))
    }

    /// Runs `attempt` until the server has answered it, or has been away for too long.
    pub fn persist<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        self.check_usable()?;
        let (mut away_since, mut connections) = (None, self.link.connections());
        loop {
            let failure = match attempt() {
                Ok(result) => return Ok(result),
                Err(Failure::Restarted) => match self.greet() {
                    Ok(()) => {
                        away_since = None;
                        continue;
                    }
                    Err(failure) => failure,
                },
                Err(failure) => failure,
            };
            if std::mem::replace(&mut connections, self.link.connections()) != connections {
                away_since = None;
            }
            let away = away_since.get_or_insert_with(Instant::now).elapsed();
            if !matches!(failure, Failure::Unreachable(_)) || away >= self.options.timeout {
                return Err(self.explain(failure));
            }
            std::thread::sleep(RETRY_INTERVAL.min(away + Duration::from_millis(5)));
            interrupt::check().and_then(|()| self.check_usable())?;
        }
    }

    pub fn explain(&self, failure: Failure) -> Error {
        match failure {
            Failure::Refused(error) => error,
            Failure::Unreachable(cause) => error!(Disconnected, "cannot reach the server: {cause}"),
            _ => error!(Disconnected, "the server has restarted"),
        }
        .at(&self.address)
    }

    /// One attempt at a call that is to see this client's own writes.
    pub fn attempt_after_writes<T: DeserializeOwned>(
        &self,
        call: &Call,
        payload: &Payload,
    ) -> Result<Received<T>, Failure> {
        self.attempt(call, payload, self.send_writes_for_reading()?)
    }

    /// For a call that does no harm if it is made twice.
    pub fn ask<T: DeserializeOwned>(&self, call: &Call, payload: &Payload) -> Result<Received<T>> {
        self.check_size(payload.bytes())?;
        self.persist(|| self.attempt_after_writes(call, payload))
    }

    pub fn ask_for<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        Ok(self.ask(call, &Payload::default())?.0.result)
    }

    pub fn send_plain<T: DeserializeOwned>(&self, on: Target, call: PlainCall) -> Result<T> {
        match call.effect {
            Effect::Read => self.ask_for(&Call::Plain { on, call }),
            Effect::Change => self.change_once(&Call::Plain { on, call }, &Payload::default()),
        }
    }

    pub fn change_once<T: DeserializeOwned>(&self, call: &Call, payload: &Payload) -> Result<T> {
        self.check_size(payload.bytes())?;
        Ok(self.ask_once(call, payload)?.0.result)
    }

    /// For a call that must not be made twice, and that comes after every write so far.
    fn ask_once<T: DeserializeOwned>(&self, call: &Call, payload: &Payload) -> Result<Received<T>> {
        self.check_usable()?;
        let mut backlog = self.lock_backlog()?;
        self.persist(|| {
            self.greet()?;
            let launch = self.send_writes(&mut backlog)?;
            self.attempt(call, payload, launch).map_err(|failure| match failure {
                Failure::Unreachable(cause) => Failure::Refused(error!(
                    Disconnected,
                    "the connection was lost, so the call may or may not have been made: {cause}"
                )),
                other => other,
            })
        })
    }

    /// For a call that may begin a new epoch.
    pub fn rewind<T: DeserializeOwned>(&self, call: &Call) -> Result<Received<T>> {
        self.may_be_run.store(true, SeqCst);
        let answer = self.ask_once::<T>(call, &Payload::default())?;
        let mut ledger = self.ledger.lock();
        ledger.catch_up(answer.0.epoch);
        ledger.trust_if_unused();
        Ok(answer)
    }

    pub fn check_size(&self, bytes: usize) -> Result<()> {
        self.check_usable()?;
        let (address, limit) = (&self.address, self.server.lock().max_request_bytes);
        if bytes > limit {
            bail!(
                InvalidInput,
                "{address}: the request has {bytes} bytes; this server's limit is {limit}"
            );
        }
        Ok(())
    }

    pub fn close(&self) -> Result<()> {
        if self.check_usable().is_err() {
            return Ok(());
        }
        let (has_changes, may_be_run) =
            (self.has_changes.load(SeqCst), self.may_be_run.load(SeqCst));
        let committed = match has_changes {
            true => self.commit_with(&Call::Commit, &Payload::default()),
            false => Ok(()),
        };
        // The server forgets which writes it has made, so none may be left to resend.
        let is_known = |backlog: &Backlog| may_be_run || backlog.numbered > 0 || has_changes;
        if self.backlog.try_lock().is_some_and(|backlog| backlog.is_settled() && is_known(&backlog))
        {
            let leave = || self.attempt::<()>(&Call::Leave, &Payload::default(), self.launch());
            if let Err(Failure::Restarted) = leave() {
                let _ = self.greet().and_then(|()| leave());
            }
        }
        self.is_closed.store(true, SeqCst);
        self.link.close();
        committed
    }
}

/// Sends batched writes that no other call has, and resends what a restarted server has lost.
fn flush_when_idle(connection: Weak<Connection>) {
    let mut connections = 1;
    loop {
        std::thread::sleep(FLUSH_INTERVAL);
        let Some(connection) = connection.upgrade().filter(|s| s.check_usable().is_ok()) else {
            return;
        };
        if std::mem::replace(&mut connections, connection.link.connections().max(1)) != connections
        {
            let _ = connection.greet();
        }
        // The next call meets any failure again, and reports it.
        if let Some(mut backlog) = connection.backlog.try_lock() {
            let _ = connection.send_writes(&mut backlog);
        }
    }
}

/// Held by a client, its tables and its samplers. The last to go closes the connection.
pub(super) struct SharedConnection(pub Arc<Connection>);

impl std::ops::Deref for SharedConnection {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl Drop for SharedConnection {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.0.clone());
        }
        // There is nobody left to tell. `Client::close` reports this.
        let _ = self.0.close();
    }
}
