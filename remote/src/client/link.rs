//! A client's lines: one for each call that is under way, and one by which each side knows that the
//! other is there.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use engine::model::ids::random_seed;
use engine::model::{Result, error, interrupt};
use parking_lot::Mutex;

use super::ConnectOptions;
use super::dial::Dialler;
use crate::address::Address;
use crate::line::{End, Line, Patience};
use crate::message::{self, Contents, MAGIC, Payload, Receiver};
use crate::protocol::{
    Call, Failure, Greeting, PING_INTERVAL, PING_TIMEOUT, VERSION, check_token, from_json, to_json,
};

/// A write is not interrupted sooner, since it would then be unknown whether it has landed.
const WRITE_TURN: Duration = Duration::from_secs(1);
const TIME_TO_CANCEL: Duration = Duration::from_secs(1);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Link {
    dialler: Dialler,
    client: u128,
    token: Option<String>,
    /// Each with the launch of the server that it leads to.
    idle: Mutex<Vec<(Line, u64)>>,
    watch: Mutex<Option<End>>,
    connections: AtomicU64,
    /// How often the server has not answered in time. Each ends the calls that are waiting for it.
    silences: AtomicU64,
    is_closed: AtomicBool,
}

impl Link {
    pub fn new(address: &Address, options: &ConnectOptions) -> Result<Arc<Self>> {
        options.token.as_deref().map(check_token).transpose()?;
        Ok(Arc::new(Self {
            dialler: Dialler::new(address, options)?,
            client: u128::from(random_seed()?) << 64 | u128::from(random_seed()?),
            token: options.token.clone(),
            idle: Mutex::default(),
            watch: Mutex::default(),
            connections: 0.into(),
            silences: 0.into(),
            is_closed: false.into(),
        }))
    }

    /// How often it has got through to a server.
    pub fn connections(&self) -> u64 {
        self.connections.load(SeqCst)
    }

    /// Keeps a line open from now on, by which the server knows that this client is there.
    pub fn attend(self: &Arc<Self>) -> Result<()> {
        let link = self.clone();
        let attend = move || {
            while link.check_open().is_ok() {
                let _ = link.watch_the_server();
                link.watch.lock().take();
                link.idle.lock().clear();
                thread::sleep(RETRY_INTERVAL);
            }
        };
        Ok(thread::Builder::new().name("replaydb-client".into()).spawn(attend).map(drop)?)
    }

    /// Returns when the server or the client has gone.
    fn watch_the_server(&self) -> Result<(), Failure> {
        let patience = |waited| self.check_open().and_then(|()| self.check_silence(waited));
        let mut line = self.dialler.dial()?;
        *self.watch.lock() = Some(line.end().clone());
        self.greet(&mut line, true, &patience)?;
        self.connections.fetch_add(1, SeqCst);
        loop {
            let since = Instant::now();
            while since.elapsed() < PING_INTERVAL && !line.has_input()? {
                self.check_open()?;
            }
            Self::exchange(&mut line, (&[], &Payload::default()), &patience)??;
        }
    }

    /// Returns the reply's JSON and its rows. `launch` is that of the server that it is meant for.
    pub fn call(
        self: &Arc<Self>,
        call: &Call,
        payload: &Payload,
        launch: u64,
    ) -> Result<Contents, Failure> {
        let (json, start, silences) = (to_json(call)?, Instant::now(), self.silences.load(SeqCst));
        let patience = |waited| {
            self.check_open()?;
            // Only pings tell a server that is busy from one that has gone.
            let is_unwatched = waited >= PING_TIMEOUT && self.watch.lock().is_none();
            if is_unwatched || self.silences.load(SeqCst) != silences {
                return Err(silent());
            }
            let is_spared = matches!(call, Call::Write { .. }) && start.elapsed() < WRITE_TURN;
            Ok(if is_spared { Ok(()) } else { interrupt::check() }?)
        };
        let idle = self.idle.lock().pop();
        let (mut line, its_launch) = idle.map_or_else(|| self.open(&patience), Ok)?;
        let exchanged = match its_launch == launch || matches!(call, Call::Hello) {
            true => Self::exchange(&mut line, (&json, payload), &patience),
            false => Ok(Err(Failure::Restarted)),
        };
        match &exchanged {
            Ok(_) => {
                let mut idle = self.idle.lock();
                idle.extend(self.check_open().map(|()| (line, its_launch)));
            }
            Err(Failure::Refused(_)) => line.cancel(TIME_TO_CANCEL),
            Err(_) => self.idle.lock().clear(),
        }
        exchanged?
    }

    /// It dials on a thread, since neither looking up a name nor connecting can be interrupted.
    fn open(self: &Arc<Self>, patience: Patience<'_>) -> Result<(Line, u64), Failure> {
        let (link, (sender, dialled)) = (self.clone(), sync_channel(1));
        thread::Builder::new().spawn(move || drop(sender.send(link.dialler.dial())))?;
        let mut line = loop {
            match dialled.recv_timeout(interrupt::TURN) {
                Ok(line) => break line?,
                Err(RecvTimeoutError::Timeout) => patience(Duration::ZERO)?,
                Err(RecvTimeoutError::Disconnected) => return Err(silent()),
            }
        };
        let patience = |waited| patience(waited).and_then(|()| self.check_silence(waited));
        self.greet(&mut line, false, &patience).map(|launch| (line, launch))
    }

    /// Returns the server's launch.
    fn greet(&self, line: &mut Line, is_watch: bool, wait: Patience<'_>) -> Result<u64, Failure> {
        let (client, token, mut magic) = (self.client, self.token.clone(), [0; MAGIC.len()]);
        let greeting = to_json(&Greeting { version: VERSION, client, token, is_watch })?;
        line.write(&mut [IoSlice::new(&MAGIC)], wait)?;
        message::send(line, Ok((&greeting, &Payload::default())), wait)?;
        line.read(&mut magic, wait)?;
        if magic != MAGIC {
            return Err(error!(
                Unsupported,
                "what answers there does not speak protocol {VERSION}; run the same version of \
                 replaydb on both sides, with no proxy for HTTP between them"
            )
            .into());
        }
        let (json, _) = Receiver::default().receive(line, wait)??;
        Ok(from_json("the greeting", &json)?)
    }

    fn exchange(
        line: &mut Line,
        request: (&[u8], &Payload),
        patience: Patience<'_>,
    ) -> Result<Result<Contents, Failure>, Failure> {
        message::send(line, Ok(request), patience)?;
        if !line.has_input_soon()? {
            patience(interrupt::TURN)?;
        }
        Receiver::of_reply_to(request.1).receive(line, patience)
    }

    fn check_silence(&self, waited: Duration) -> Result<(), Failure> {
        if waited < PING_TIMEOUT {
            return Ok(());
        }
        self.silences.fetch_add(1, SeqCst);
        Err(silent())
    }

    fn check_open(&self) -> Result<(), Failure> {
        match self.is_closed.load(SeqCst) {
            true => Err(error!(Closed, "the connection is closed").into()),
            false => Ok(()),
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.watch.lock().take().inspect(End::hang_up);
        self.idle.lock().clear();
    }
}

fn silent() -> Failure {
    Failure::Unreachable("it does not answer".into())
}
