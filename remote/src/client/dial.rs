//! Making a line, and making sure that it leads to the right user's server before anything is sent.
//! Any user of a machine can listen on a port that is free.

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use engine::model::error::{Context, Result, bail, error};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use socket2::{Socket, TcpKeepalive};

use super::ConnectOptions;
use crate::address::Address;
use crate::line::{Line, ciphers};
use crate::peer::{User, own_user, peer_user};
use crate::protocol::{Failure, PING_INTERVAL, PING_TIMEOUT};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// It can read any process's memory anyway.
const ROOT: User = 0;

pub(super) struct Dialler {
    address: Address,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    has_token: bool,
    /// With a token the server may be anyone's, but it must stay the same user's.
    first_user: OnceLock<Option<User>>,
}

impl Dialler {
    pub fn new(address: &Address, options: &ConnectOptions) -> Result<Self> {
        let ca_file = options.ca_file.as_deref();
        let tls = match address {
            Address::Tcp { host_and_port, has_tls } if *has_tls || ca_file.is_some() => {
                Some((tls_settings(ca_file)?, server_name(host_and_port)?))
            }
            Address::Unix(_) if ca_file.is_some() => {
                bail!(InvalidInput, "a Unix socket has no TLS; leave out ca_file")
            }
            _ => None,
        };
        let (address, has_token) = (address.clone(), options.token.is_some());
        Ok(Self { address, tls, has_token, first_user: OnceLock::new() })
    }

    pub fn dial(&self) -> Result<Line, Failure> {
        let socket = match &self.address {
            Address::Tcp { host_and_port, .. } => dial_tcp(host_and_port)?,
            Address::Unix(path) => dial_unix(path)?,
        };
        if let Some((settings, name)) = self.tls.clone() {
            let tls = ClientConnection::new(settings, name).map_err(unusable)?;
            return Ok(Line::new(socket, Some(tls.into()))?);
        }
        if socket.peer_addr()?.as_socket().is_none_or(|far| far.ip().to_canonical().is_loopback()) {
            let user = peer_user(&socket);
            // A server that has just died is not another user's.
            socket.peer_addr()?;
            self.check_trust(user)?;
        }
        Ok(Line::new(socket, None)?)
    }

    fn check_trust(&self, user: Option<User>) -> Result<(), Failure> {
        let first = *self.first_user.get_or_init(|| user);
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
            return Err(Failure::Unreachable(refusal));
        }
        Err(error!(Denied, "{refusal}").into())
    }
}

fn tls_settings(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>> {
    let mut trusted = RootCertStore::empty();
    trusted.add_parsable_certificates(match ca_file {
        Some(path) => {
            let pem = std::fs::read(path).at(|| path.display())?;
            CertificateDer::pem_slice_iter(&pem).flatten().collect()
        }
        None => rustls_native_certs::load_native_certs().certs,
    });
    if trusted.is_empty() {
        let place = ca_file.map_or("this system".into(), |path| path.display().to_string());
        bail!(InvalidInput, "{place} has no certificate to trust; give a PEM file as ca_file");
    }
    let settings = ClientConfig::builder_with_provider(ciphers());
    let settings = settings.with_safe_default_protocol_versions().map_err(unusable)?;
    Ok(settings.with_root_certificates(trusted).with_no_client_auth().into())
}

fn server_name(host_and_port: &str) -> Result<ServerName<'static>> {
    let (host, _) = host_and_port.rsplit_once(':').unwrap_or_default();
    host.trim_matches(['[', ']']).to_owned().try_into().map_err(unusable)
}

fn unusable(cause: impl std::fmt::Display) -> engine::Error {
    error!(InvalidInput, "cannot connect with TLS: {cause}")
}

fn dial_tcp(host_and_port: &str) -> io::Result<Socket> {
    let mut dialled = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in host_and_port.to_socket_addrs()? {
        dialled = dialled.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    let socket = Socket::from(dialled?);
    socket.set_tcp_nodelay(true)?;
    // Only one line has pings, and a firewall may forget the others without telling either side.
    let probes = TcpKeepalive::new().with_time(PING_TIMEOUT).with_interval(PING_INTERVAL);
    socket.set_tcp_keepalive(&probes).map(|()| socket)
}

fn dial_unix(path: &Path) -> Result<Socket, Failure> {
    match UnixStream::connect(path) {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(error!(
            Denied,
            "this user may not open the socket; its owner can start the server with a token, and \
             let others write to the socket with chmod"
        )
        .into()),
        other => Ok(other?.into()),
    }
}
