//! A line: one connection between replaydb's own client and a server. It carries one call at a
//! time, and the threads that make and answer the call read and write it themselves.
//!
//! Through gRPC a call passes between threads four times, and an array is copied three times more.

use std::io::ErrorKind::{Interrupted, TimedOut, UnexpectedEof, WouldBlock};
use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::model::interrupt::TURN;
use nix::libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK};
use socket2::Socket;

use crate::protocol::Failure;
use crate::spin::Spinner;

/// A small message takes one system call, and a large array passes by the buffer.
const BUFFER_BYTES: usize = 16 << 10;
/// What one system call takes, on Linux and on macOS.
const MOST_SLICES: usize = 1024;

/// Asked at every [`TURN`] in which nothing moves, with how long that has lasted. An error ends
/// the wait.
pub(super) type Patience<'a> = &'a dyn Fn(Duration) -> Result<(), Failure>;

#[allow(deprecated, reason = "the other provider takes minutes more to build, and may need CMake")]
pub(super) fn ciphers() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub(super) struct Line {
    transport: BufReader<Transport>,
    spinner: Spinner,
}

impl Line {
    pub fn new(socket: Socket, tls: Option<rustls::Connection>) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(TURN))?;
        socket.set_write_timeout(Some(TURN))?;
        let transport = Transport { end: End(socket.into()), tls: tls.map(Box::new) };
        let transport = BufReader::with_capacity(BUFFER_BYTES, transport);
        Ok(Self { transport, spinner: Spinner::default() })
    }

    pub fn end(&self) -> &End {
        &self.transport.get_ref().end
    }

    /// For when the other side is likely to send at once: as [`Self::has_input`], but sooner.
    pub fn has_input_soon(&mut self) -> io::Result<bool> {
        let end = &self.transport.get_ref().end;
        let _waiting = self.spinner.begin(|| end.peek().is_some());
        self.has_input()
    }

    /// Waits one [`TURN`] for something to read.
    pub fn has_input(&mut self) -> io::Result<bool> {
        match self.transport.fill_buf() {
            Ok([]) => Err(UnexpectedEof.into()),
            Ok(_) => Ok(true),
            Err(cause) if is_pause(&cause) => Ok(false),
            Err(cause) => Err(cause),
        }
    }

    pub fn read(&mut self, mut rest: &mut [u8], patience: Patience<'_>) -> Result<(), Failure> {
        while !rest.is_empty() {
            match patiently(patience, || self.transport.read(rest))? {
                0 => return Err(io::Error::from(UnexpectedEof).into()),
                count => rest = &mut rest[count..],
            }
        }
        Ok(())
    }

    pub fn write(
        &mut self,
        mut rest: &mut [IoSlice<'_>],
        patience: Patience<'_>,
    ) -> Result<(), Failure> {
        let transport = self.transport.get_mut();
        while !rest.is_empty() {
            let count = patiently(patience, || transport.write_vectored(rest))?;
            IoSlice::advance_slices(&mut rest, count);
        }
        patiently(patience, || transport.flush())
    }

    /// Gives up the call that is under way. It waits for the other side to notice, for up to
    /// `longest`, so that the call has ended before a later one begins.
    pub fn cancel(mut self, longest: Duration) {
        let (start, _) = (Instant::now(), self.end().0.shutdown(Shutdown::Write));
        while start.elapsed() < longest && matches!(self.has_input(), Ok(false)) {}
    }
}

impl Drop for Line {
    /// Closing is not enough, since a forked child may have the socket too.
    fn drop(&mut self) {
        self.end().hang_up();
    }
}

fn is_pause(cause: &io::Error) -> bool {
    matches!(cause.kind(), WouldBlock | TimedOut | Interrupted)
}

fn patiently<T>(
    patience: Patience<'_>,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> Result<T, Failure> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(cause) if is_pause(&cause) => patience(start.elapsed())?,
            other => return Ok(other?),
        }
    }
}

/// This side's socket, for any thread to look at or shut.
#[derive(Clone)]
pub(super) struct End(pub Arc<Socket>);

impl End {
    pub fn hang_up(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }

    pub fn is_hung_up(&self) -> bool {
        self.peek() == Some(0)
    }

    /// `None` if a read would wait.
    fn peek(&self) -> Option<usize> {
        let peeked = self.0.recv_with_flags(&mut [MaybeUninit::uninit()], MSG_PEEK | MSG_DONTWAIT);
        peeked.map_or_else(|cause| (!is_pause(&cause)).then_some(0), Some)
    }
}

impl Read for End {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(bytes)
    }
}

impl Write for End {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.send_vectored_with_flags(&slices[..slices.len().min(MOST_SLICES)], MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// rustls has such a stream, but its `flush` can return with bytes left when a socket times out.
struct Transport {
    end: End,
    tls: Option<Box<rustls::Connection>>,
}

impl Read for Transport {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.end.read(bytes) };
        loop {
            match tls.reader().read(bytes) {
                Err(cause) if cause.kind() == WouldBlock => tls.complete_io(&mut self.end)?,
                other => return other,
            };
        }
    }
}

impl Transport {
    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write_vectored(slices),
            None => self.end.write_vectored(slices),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let Some(tls) = &mut self.tls else { return Ok(()) };
        while tls.wants_write() || tls.is_handshaking() {
            tls.complete_io(&mut self.end)?;
        }
        Ok(())
    }
}
