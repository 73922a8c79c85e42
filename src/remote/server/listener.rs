//! The socket, and who may come through it.

use std::net::{TcpListener, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;

use arrow_flight::flight_service_server::FlightServiceServer;
use http_body_util::BodyExt;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use subtle::ConstantTimeEq;
use tokio::runtime::Runtime;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Status};
use tower::ServiceExt;

use super::flight::Flight;
use super::{ServeOptions, Shared};
use crate::error::{Context, Result, bail, error};
use crate::remote::address::Address;
use crate::remote::protocol::{
    CONNECTION_WINDOW_BYTES, FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT, STREAM_WINDOW_BYTES,
    authorization, innermost_cause,
};

const MOST_CALLS_PER_CONNECTION: u32 = 64;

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
        let expected = options.token.as_deref().map(authorization).transpose()?;
        let check_token = move |request: Request<()>| {
            let given = request.metadata().get("authorization").map_or(&[][..], |t| t.as_bytes());
            match expected.as_ref().is_none_or(|token| token.as_bytes().ct_eq(given).into()) {
                true => Ok(request),
                false => Err(Status::unauthenticated("the token is missing or wrong")),
            }
        };
        let service = FlightServiceServer::new(Flight(shared.clone()))
            .max_decoding_message_size(options.max_request_bytes);
        let service = InterceptedService::new(service, check_token).map_request(fail_if_cancelled);
        let _context = runtime.enter();
        match self.socket {
            Socket::Tcp(socket) => {
                let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(socket)?);
                let incoming = incoming.with_nodelay(Some(true));
                runtime.spawn(self.transport.serve_with_incoming(service, incoming));
            }
            Socket::Unix(socket) => {
                let socket = tokio::net::UnixListener::from_std(socket)?;
                let incoming = futures::stream::poll_fn(move |context| {
                    socket.poll_accept(context).map(|accepted| Some(accepted.map(|both| both.0)))
                });
                runtime.spawn(self.transport.serve_with_incoming(service, incoming));
            }
        }
        Ok(())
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
    let is_refused = |error: std::io::Error| error.kind() == std::io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
