//! Where a server listens.

use std::fmt::{self, Display};
use std::path::PathBuf;

use engine::model::{Result, bail};

/// Where a server listens unless it is told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7470";

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Address {
    Tcp { host_and_port: String, has_tls: bool },
    Unix(PathBuf),
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(path) = text.strip_prefix("grpc+unix:").or(text.strip_prefix("unix:")) {
            let path = path.strip_prefix("//").unwrap_or(path);
            if path.is_empty() {
                bail!(InvalidInput, "the address {text:?} names no socket");
            }
            return Ok(Self::Unix(std::path::absolute(path)?));
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("grpc", text));
        let is_whole = rest.rsplit_once(':').is_some_and(|(host, port)| {
            !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok()
        });
        if !is_whole || !["grpc", "grpc+tcp", "tcp", "grpc+tls"].contains(&scheme) {
            bail!(
                InvalidInput,
                "the address {text:?} is not HOST:PORT, grpc+tls://HOST:PORT or unix:PATH"
            );
        }
        Ok(Self::Tcp { host_and_port: rest.into(), has_tls: scheme == "grpc+tls" })
    }
}

/// As any Flight client takes it.
impl Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host_and_port, has_tls: false } => {
                write!(formatter, "grpc://{host_and_port}")
            }
            Self::Tcp { host_and_port, .. } => write!(formatter, "grpc+tls://{host_and_port}"),
            Self::Unix(path) => write!(formatter, "grpc+unix://{}", path.display()),
        }
    }
}
