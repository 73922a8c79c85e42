//! The socket, and who may come through it.

use std::io;
use std::net::{TcpListener, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use engine::model::{Context, Result, bail, error};
use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use socket2::Socket;
use subtle::ConstantTimeEq;
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::flight::{self, Arrivals};
use super::{LONGEST_STALL, ServeOptions, Shared, lines};
use crate::address::Address;
use crate::line::{Line, ciphers};
use crate::message::MAGIC;
use crate::peer::{can_tell_tcp_users, own_user, peer_user};
use crate::protocol::check_token;

const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_millis(100);
/// Connections that wait to be accepted. The system has a limit of its own.
const BACKLOG: i32 = 4096;
/// macOS refuses more.
const ENOUGH_DESCRIPTORS: u64 = 10_240;

/// What a connection may do.
#[derive(Clone)]
pub(super) enum Access {
    All,
    WithToken(Arc<str>),
    Nothing,
}

impl Access {
    pub fn check(&self, given: Option<&str>) -> Result<()> {
        let given = given.unwrap_or_default().as_bytes();
        match self {
            Self::All => Ok(()),
            Self::WithToken(token) if token.as_bytes().ct_eq(given).into() => Ok(()),
            Self::WithToken(_) => {
                bail!(Denied, "the token is missing or wrong; give the one that the server has")
            }
            Self::Nothing => bail!(
                Denied,
                "this server has no token, so it serves only the user who started it, and this \
                 connection is not known to be that user's; start it with a token, and give that here"
            ),
        }
    }
}

pub(super) struct Listener {
    socket: Socket,
    address: Address,
    token: Option<Arc<str>>,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn bind(address: &Address, options: &ServeOptions) -> Result<Self> {
        options.token.as_deref().map(check_token).transpose()?;
        let tls = options.tls.as_ref().map(tls_acceptor).transpose()?;
        // Each client takes some descriptors, and the usual limit is 1,024, or 256 on macOS.
        if let Ok((now, most)) = getrlimit(RLIMIT_NOFILE) {
            let raise = |to| setrlimit(RLIMIT_NOFILE, to, most);
            let _ = raise(most).or_else(|_| raise(now.max(ENOUGH_DESCRIPTORS)));
        }
        let (socket, address) = match address {
            Address::Tcp { has_tls: true, .. } | Address::Unix(_)
                if options.tls.is_some() == matches!(address, Address::Unix(_)) =>
            {
                bail!(InvalidInput, "TLS needs a certificate, its key and a TCP address")
            }
            Address::Tcp { host_and_port, .. } => {
                let candidates: Vec<_> = host_and_port.to_socket_addrs()?.collect();
                let is_local = candidates.iter().all(|c| c.ip().to_canonical().is_loopback());
                if !is_local && options.token.is_none() {
                    bail!(
                        InvalidInput,
                        "other machines can reach this address, so it needs a token"
                    );
                }
                if options.token.is_none() && !can_tell_tcp_users() {
                    bail!(
                        InvalidInput,
                        "this system does not tell which user has connected to a port; listen on \
                         unix:PATH, or give a token"
                    );
                }
                let socket = TcpListener::bind(&candidates[..])?;
                let (host_and_port, has_tls) =
                    (socket.local_addr()?.to_string(), options.tls.is_some());
                (Socket::from(socket), Address::Tcp { host_and_port, has_tls })
            }
            Address::Unix(path) => {
                remove_if_abandoned(path)?;
                (UnixListener::bind(path)?.into(), address.clone())
            }
        };
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, address, token: options.token.as_deref().map(Arc::from), tls })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn serve(self, runtime: &Runtime, shared: &Arc<Shared>) -> Result<()> {
        let (Self { socket, token, tls, .. }, _context) = (self, runtime.enter());
        let with_flight = |access: Access| (flight::serve(shared, access.clone()), access);
        let door = Arc::new(Door {
            shared: shared.clone(),
            tls,
            others: token.is_none().then(|| with_flight(Access::Nothing)),
            welcome: with_flight(token.map_or(Access::All, Access::WithToken)),
        });
        let (listening, watched) = (socket.try_clone()?, for_tokio(socket)?);
        runtime.spawn(async move {
            loop {
                match watched.async_io(tokio::io::Interest::READABLE, || listening.accept()).await {
                    Ok((socket, _)) => drop(tokio::spawn(door.clone().admit(socket))),
                    // It is out of descriptors, say.
                    Err(_) => tokio::time::sleep(PAUSE_AFTER_A_FAILURE).await,
                }
            }
        });
        Ok(())
    }
}

/// Waiting, reading and writing are the same for a Unix socket.
pub(super) fn for_tokio(socket: Socket) -> io::Result<TcpStream> {
    socket.set_nonblocking(true)?;
    TcpStream::from_std(socket.into())
}

/// It tells replaydb's own clients from Flight's.
struct Door {
    shared: Arc<Shared>,
    tls: Option<TlsAcceptor>,
    welcome: (Arrivals, Access),
    /// Without a token, other users are served too, but only with the reason.
    others: Option<(Arrivals, Access)>,
}

impl Door {
    async fn admit(self: Arc<Self>, socket: Socket) -> Option<()> {
        // A Unix socket has no such delay.
        let _ = socket.set_tcp_nodelay(true);
        let (socket, (flight, access)) = match &self.others {
            Some(others) => {
                let (user, socket) = spawn_blocking(|| (peer_user(&socket), socket)).await.ok()?;
                (socket, if user == Some(own_user()) { &self.welcome } else { others })
            }
            None => (socket, &self.welcome),
        };
        let (stream, mut first) = (for_tokio(socket).ok()?, [0]);
        let (stream, tls) = if let Some(tls) = &self.tls {
            let secured = timeout(LONGEST_STALL, tls.accept(stream)).await.ok()?.ok()?;
            if secured.get_ref().1.alpn_protocol().is_some() {
                return flight.send(Box::new(secured)).ok();
            }
            let (stream, tls) = secured.into_inner();
            (stream, Some(tls.into()))
        } else {
            timeout(LONGEST_STALL, stream.peek(&mut first)).await.ok()?.ok()?;
            if first[0] != MAGIC[0] {
                return flight.send(Box::new(stream)).ok();
            }
            (stream, None)
        };
        let line = Line::new(stream.into_std().ok()?.into(), tls).ok()?;
        lines::serve(self.shared.clone(), line, access.clone()).await
    }
}

fn tls_acceptor((certificate, key): &(PathBuf, PathBuf)) -> Result<TlsAcceptor> {
    let read = |path: &Path| std::fs::read(path).at(|| path.display());
    let (chain, secret) = (read(certificate)?, read(key)?);
    let configure = || -> Result<_, Box<dyn std::error::Error>> {
        let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
        let mut settings = rustls::ServerConfig::builder_with_provider(ciphers())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(&secret)?)?;
        // Flight's clients ask for it, and replaydb's own for nothing.
        settings.alpn_protocols = vec![b"h2".into()];
        Ok(Arc::new(settings).into())
    };
    configure().map_err(|cause| {
        let (certificate, key) = (certificate.display(), key.display());
        error!(InvalidInput, "{certificate} and {key} cannot serve TLS: {cause}")
    })
}

/// A server that was killed leaves its socket behind.
fn remove_if_abandoned(path: &Path) -> Result<()> {
    let is_socket = path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
