//! The socket, and who may come through it.

use std::io;
use std::net::{TcpListener, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use engine::model::{Context, Result, bail, error};
use futures::stream::{self, Stream, StreamExt};
use http_body_util::BodyExt;
use nix::sys::resource::Resource::RLIMIT_NOFILE;
use nix::sys::resource::{getrlimit, setrlimit};
use subtle::ConstantTimeEq;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::{Connected, TcpIncoming};
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};
use tower::ServiceExt;

use super::flight::Flight;
use super::{ServeOptions, Shared};
use crate::address::Address;
use crate::peer::{User, can_tell_tcp_users, own_user, tcp_user, unix_user};
use crate::protocol::{
    CONNECTION_WINDOW_BYTES, FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT, STREAM_WINDOW_BYTES,
    authorization, innermost_cause,
};

const MOST_CALLS_PER_CONNECTION: u32 = 64;
const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_millis(100);
const WRONG_TOKEN: &str = "the token is missing or wrong; give the one that the server has";
const ANOTHER_USER: &str = "this server has no token, so it serves only the user who started it, \
    and this connection is not known to be that user's; start it with a token, and give that here";

type Checked = Result<Request<()>, Status>;

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub(super) struct Listener {
    socket: Socket,
    address: Address,
    transport: Server,
}

impl Listener {
    pub fn bind(address: &Address, options: &ServeOptions) -> Result<Self> {
        options.token.as_deref().map(authorization).transpose()?;
        let transport = transport(options)?;
        // Each client takes a descriptor, and the usual limit is 1,024.
        let _ = getrlimit(RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(RLIMIT_NOFILE, most, most));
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
                socket.set_nonblocking(true)?;
                (Socket::Tcp(socket), Address::Tcp { host_and_port, has_tls })
            }
            Address::Unix(path) => {
                remove_if_abandoned(path)?;
                let socket = UnixListener::bind(path)?;
                socket.set_nonblocking(true)?;
                (Socket::Unix(socket), address.clone())
            }
        };
        Ok(Self { socket, address, transport })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn serve(
        self,
        runtime: &Runtime,
        shared: &Arc<Shared>,
        options: &ServeOptions,
    ) -> Result<()> {
        let token = options.token.as_deref().map(authorization).transpose()?;
        let (transport, shared) = (self.transport, shared.clone());
        let door = Door { transport, shared, token };
        let _context = runtime.enter();
        match self.socket {
            Socket::Tcp(socket) => {
                let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(socket)?);
                door.open(incoming.with_nodelay(Some(true)), tcp_user);
            }
            Socket::Unix(socket) => {
                let socket = tokio::net::UnixListener::from_std(socket)?;
                let incoming = stream::poll_fn(move |context| {
                    socket.poll_accept(context).map(|accepted| Some(accepted.map(|both| both.0)))
                });
                door.open(incoming, unix_user);
            }
        }
        Ok(())
    }
}

trait Accepted: AsyncRead + AsyncWrite + Connected + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Connected + Send + Unpin + 'static> Accepted for T {}

struct Door {
    transport: Server,
    shared: Arc<Shared>,
    token: Option<AsciiMetadataValue>,
}

impl Door {
    /// Lets in the calls that have the token or, if there is none, the connections of the server's
    /// own user. The others are served too, but only with the reason.
    fn open<C: Accepted>(
        self,
        mut incoming: impl Stream<Item = io::Result<C>> + Send + Unpin + 'static,
        user_of: fn(&C) -> Option<User>,
    ) {
        if let Some(token) = self.token.clone() {
            return self.serve(incoming, move |request| {
                let given = request.metadata().get("authorization");
                match token.as_bytes().ct_eq(given.map_or(&[], |given| given.as_bytes())).into() {
                    true => Ok(request),
                    false => Err(Status::unauthenticated(WRONG_TOKEN)),
                }
            });
        }
        let own = self.queue(Ok);
        let others = self.queue(|_| Err(Status::unauthenticated(ANOTHER_USER)));
        tokio::spawn(async move {
            while let Some(accepted) = incoming.next().await {
                let (Ok(connection), own, others) = (accepted, own.clone(), others.clone()) else {
                    // It is out of descriptors, say.
                    tokio::time::sleep(PAUSE_AFTER_A_FAILURE).await;
                    continue;
                };
                tokio::task::spawn_blocking(move || {
                    let queue = if user_of(&connection) == Some(own_user()) { own } else { others };
                    drop(queue.send(connection));
                });
            }
        });
    }

    fn queue<C: Accepted>(
        &self,
        check: impl Fn(Request<()>) -> Checked + Clone + Send + Sync + 'static,
    ) -> UnboundedSender<C> {
        let (sender, mut connections) = unbounded_channel();
        self.serve(stream::poll_fn(move |context| connections.poll_recv(context)).map(Ok), check);
        sender
    }

    fn serve<C: Accepted>(
        &self,
        incoming: impl Stream<Item = io::Result<C>> + Send + 'static,
        check: impl Fn(Request<()>) -> Checked + Clone + Send + Sync + 'static,
    ) {
        let service = FlightServiceServer::new(Flight(self.shared.clone()))
            .max_decoding_message_size(self.shared.max_request_bytes);
        let service = InterceptedService::new(service, check).map_request(fail_if_cancelled);
        tokio::spawn(self.transport.clone().serve_with_incoming(service, incoming));
    }
}

/// tonic would pass off a request that its client has cancelled half-way as a whole one.
fn fail_if_cancelled(request: http::Request<Body>) -> http::Request<Body> {
    request.map(|body| Body::new(body.map_err(|status| Status::aborted(status.message()))))
}

fn transport(options: &ServeOptions) -> Result<Server> {
    let transport = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(MOST_CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT));
    let Some((certificate, key)) = &options.tls else { return Ok(transport) };
    let read = |path: &Path| std::fs::read(path).at(|| path.display());
    let identity = Identity::from_pem(read(certificate)?, read(key)?);
    transport.tls_config(ServerTlsConfig::new().identity(identity)).map_err(|cause| {
        let (certificate, key) = (certificate.display(), key.display());
        error!(
            InvalidInput,
            "{certificate} and {key} cannot serve TLS: {}",
            innermost_cause(&cause)
        )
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
