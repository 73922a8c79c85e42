//! The one error type.

use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The result of any fallible replaydb call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[doc(hidden)]
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a source file is wrong. Nothing was changed.
    InvalidInput,
    /// A table, checkpoint, episode or step does not exist.
    NotFound,
    /// A file or folder does not exist.
    MissingFile,
    /// The operating system refused a read or a write.
    Io,
    /// Stored bytes are damaged.
    Corrupt,
    /// The file was written by a newer replaydb.
    Unsupported,
    /// Another process is writing to the database.
    Locked,
    /// The database was opened read-only.
    ReadOnly,
    /// The database has been closed, or was opened before this process was forked.
    Closed,
    /// No step in the table fits the sampler.
    NothingToSample,
    /// A wait ran out of time.
    TimedOut,
    /// The caller stopped a long call. An import that is run again goes on where it was.
    Interrupted,
    /// The call is within the limits, but needs more memory than the process can get. Nothing was
    /// changed.
    OutOfMemory,
    /// An update through a server has ids from before a restore or a crash. Nothing was changed.
    StaleIds,
    /// The server cannot be reached.
    Disconnected,
    /// The server wants another token, or is another user's.
    Denied,
}

/// A failure, with a message that names the file, the place and the cause.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

#[doc(hidden)]
impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), source: None }))
    }

    /// A failure of the caller's own code.
    pub fn caused_by(kind: ErrorKind, what: &str, cause: Cause) -> Self {
        let mut error = Self::new(kind, what);
        error.0.source = Some(cause.into());
        error
    }

    /// Puts `place` in front of the message.
    #[cold]
    pub fn at(mut self, place: impl Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }

    pub(crate) fn with_salvage_advice(self) -> Self {
        match self.kind() {
            ErrorKind::Corrupt => self.advise("`replaydb salvage` copies what is intact"),
            _ => self,
        }
    }

    /// Puts `advice` after the message.
    #[cold]
    pub fn advise(mut self, advice: &str) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::MissingFile,
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        Self::new(kind, error.to_string())
    }
}

/// Names where a failure happened.
#[doc(hidden)]
pub trait Context<T> {
    fn at<P: Display>(self, place: impl FnOnce() -> P) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn at<P: Display>(self, place: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|error| error.into().at(place()))
    }
}

/// Builds an [`Error`] from a kind and a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::model::error::Error::new($crate::model::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] built from a kind and a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! bail {
    ($($arguments:tt)+) => {
        return Err($crate::model::error::error!($($arguments)+))
    };
}

#[doc(hidden)]
pub use {bail, error};
