//! Making a connection, and making sure that it leads to the right user's server before anything is
//! sent. Any user of a machine can listen on a port that is free.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use engine::model::error::{Cause, Context, Result, bail, error};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tower::service_fn;

use super::ConnectOptions;
use crate::address::Address;
use crate::peer::{User, own_user, tcp_user, unix_user};
use crate::protocol::{
    CONNECTION_WINDOW_BYTES, FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT, STREAM_WINDOW_BYTES,
    innermost_cause,
};

const CONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
/// It can read any process's memory anyway.
const ROOT: User = 0;

/// It connects at the first call, and again whenever the connection has been lost.
pub(super) fn channel(address: &Address, options: &ConnectOptions) -> Result<Channel> {
    let trust = Arc::new(Trust { has_token: options.token.is_some(), first: OnceLock::new() });
    Ok(match address.clone() {
        Address::Tcp { host_and_port, has_tls } if has_tls || options.ca_file.is_some() => {
            let trusted = match &options.ca_file {
                Some(path) => {
                    let pem = std::fs::read(path).at(|| path.display())?;
                    ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem))
                }
                None => ClientTlsConfig::new().with_native_roots(),
            };
            let endpoint = endpoint(format!("https://{host_and_port}"))?;
            endpoint.tls_config(trusted).map_err(unusable)?.connect_lazy()
        }
        Address::Tcp { host_and_port, .. } => endpoint(format!("http://{host_and_port}"))?
            .connect_with_connector_lazy(service_fn(move |_| {
                dial_tcp(host_and_port.clone(), trust.clone())
            })),
        Address::Unix(_) if options.ca_file.is_some() => {
            bail!(InvalidInput, "a Unix socket has no TLS; leave out ca_file")
        }
        Address::Unix(path) => endpoint("http://localhost".into())?.connect_with_connector_lazy(
            service_fn(move |_| dial_unix(path.clone(), trust.clone())),
        ),
    })
}

fn endpoint(uri: String) -> Result<Endpoint> {
    Ok((Endpoint::from_shared(uri).map_err(unusable)?)
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT))
}

fn unusable(cause: tonic::transport::Error) -> engine::Error {
    error!(InvalidInput, "cannot connect: {}", innermost_cause(&cause))
}

async fn dial_tcp(host_and_port: String, trust: Arc<Trust>) -> Result<TokioIo<TcpStream>, Cause> {
    let stream = TcpStream::connect(host_and_port).await?;
    stream.set_nodelay(true)?;
    if stream.peer_addr()?.ip().to_canonical().is_loopback() {
        let user = tcp_user(&stream);
        // A server that has just died is not another user's.
        if user.is_none() && stream.peer_addr().is_err() {
            return Err(io::Error::from(io::ErrorKind::ConnectionReset).into());
        }
        trust.check(user)?;
    }
    Ok(TokioIo::new(stream))
}

async fn dial_unix(path: PathBuf, trust: Arc<Trust>) -> Result<TokioIo<UnixStream>, Cause> {
    let stream = match UnixStream::connect(path).await {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(error!(
            Denied,
            "this user may not open the socket; its owner can start the server with a token, and \
             let others write to the socket with chmod"
        ))?,
        other => other?,
    };
    trust.check(unix_user(&stream))?;
    Ok(TokioIo::new(stream))
}

/// With a token the server may be anyone's, but it must stay the same user's.
struct Trust {
    has_token: bool,
    first: OnceLock<Option<User>>,
}

impl Trust {
    fn check(&self, user: Option<User>) -> Result<(), Cause> {
        let first = *self.first.get_or_init(|| user);
        let is_trusted = match user {
            Some(user) if user == own_user() || user == ROOT => true,
            _ => self.has_token && user == first,
        };
        let doubt = match user {
            _ if is_trusted => return Ok(()),
            Some(user) => format!("the server there is that of user {user}"),
            None => "this system does not tell which user's server is there".into(),
        };
        let remedy = match self.has_token {
            true => {
                "it was another's when this client connected, so connect again if that is right"
            }
            false => "use a server of your own on a Unix socket or another port, or give a token",
        };
        let refusal = format!("{doubt}, so nothing was sent; {remedy}");
        // It may have died just now, which is for the next attempt to find.
        if user.is_none() && first.is_some() {
            return Err(refusal.into());
        }
        Err(error!(Denied, "{refusal}").into())
    }
}
