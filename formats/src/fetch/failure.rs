//! Why a request failed. It keeps no URL and none of a server's prose, since either may repeat a
//! secret.

use engine::model::{Error, ErrorKind, error};
use reqwest::StatusCode;

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the server answered {status}{}", code.as_ref().map(|code| format!(" ({code})")).unwrap_or_default())]
    Refused {
        status: StatusCode,
        /// The service's own name for the cause.
        code: Option<String>,
        /// Where S3 says that the bucket is.
        region: Option<String>,
    },
    #[error("cannot connect: {0}")]
    Unreachable(String),
    #[error("the transfer failed: {0}")]
    Broken(String),
    #[error("it changed during the import; run that again once it has stopped changing")]
    Changed,
    #[error(transparent)]
    Other(#[from] Error),
}

pub(super) type Fetched<T> = Result<T, Failure>;

impl Failure {
    pub fn status(&self) -> Option<u16> {
        let Self::Refused { status, .. } = self else { return None };
        Some(status.as_u16())
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.status(), Some(401 | 403))
    }

    pub fn is_absence(&self) -> bool {
        matches!(self.status(), Some(404 | 410))
    }

    /// Whether the same request may succeed later.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Broken(_))
            || matches!(self.status(), Some(408 | 429 | 500 | 502..=504))
    }

    /// For a request for bytes that were listed.
    pub fn of_listed_file(self) -> Self {
        if self.is_absence() || self.status() == Some(416) { Self::Changed } else { self }
    }

    /// `access` says how the service is given credentials.
    pub fn explain(self, access: &str) -> Error {
        match self {
            Self::Other(error) => error,
            Self::Changed => error!(InvalidInput, "{self}"),
            _ if self.is_denial() => error!(Denied, "{self}; {access}"),
            _ if self.is_absence() => error!(MissingFile, "there is nothing at this URL: {self}"),
            _ if self.is_passing() => error!(
                Disconnected,
                "{self}; nothing was added, and the same import will go on from here"
            ),
            _ => Error::new(ErrorKind::Disconnected, self.to_string()),
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        match () {
            () if error.is_builder() => {
                error!(InvalidInput, "cannot make a request: {cause}").into()
            }
            () if error.is_connect() => Self::Unreachable(cause),
            () => Self::Broken(cause),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        super::folder::unwritable(error).into()
    }
}
