//! What a client asks and a server answers, beside any arrays. Both are JSON.

use std::io;
use std::time::Duration;

use engine::model::{Error, ErrorKind, Field, Result, Schema, TableOptions, bail, error};
use engine::seam::{ScanCursor, StatisticsScope, WriteKind};
use engine::{CheckpointInfo, GetOptions, SamplerOptions, Selection};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::block::BlockId;

pub(super) const VERSION: u32 = 2;
/// A peer that does not answer a ping in time has vanished.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(5);
pub(super) const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// The columns of a request that are no fields.
pub(super) mod extras {
    pub const STREAM: &str = "_stream";
    pub const PRIORITIES: &str = "_priority";
    pub const MASK: &str = "_mask";
    pub const ATTRIBUTES: &str = "_attributes";
    pub const STATE: &str = "_state";
    pub const FILES: &str = "_files";
    pub const BLOCK: &str = "_block";
}

/// A client's first message on a line. The answer is the server's launch.
#[derive(Deserialize, Serialize)]
pub(super) struct Greeting {
    pub version: u32,
    /// Names it across its lines.
    pub client: u128,
    pub token: Option<String>,
    /// Whether this is the line that has only pings, and lasts for as long as the client is there.
    pub is_watch: bool,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
#[rustfmt::skip]
pub(super) enum Call {
    Hello,
    Leave,
    Plain { on: Target, call: PlainCall },

    Metrics,
    Tables,
    Table { table: String, settings: Box<TableOptions> },
    Commit,
    Checkpoint { name: String, keep_last: usize },
    /// For other programs.
    Checkpoints,
    CheckpointState { checkpoint: CheckpointInfo },
    Restore { options: engine::RestoreOptions, or_begin: bool },
    UndoRestore,
    AbandonRun,
    Compact,

    Ids { table: String },
    Episodes { table: String },
    Get { table: String, fields: Option<Vec<String>>, #[serde(default)] options: Box<GetOptions> },
    Episode { table: String, id: u64, fields: Option<Vec<String>> },
    Attributes { table: String },
    Capacity { table: String },
    Priorities { table: String },
    Locate { table: String },
    /// Without a cursor it begins a scan. The result is the cursor to go on with.
    Scan { table: String, #[serde(default)] selection: Selection, cursor: Option<ScanCursor> },
    Statistics { table: String, scope: StatisticsScope },
    /// The result is the files' names, and each has a row.
    LeRobotMeta { table: String, fps: Option<f64> },

    /// Each row is one write, and they are numbered from `sequence` on. It may wait `timeout` for a
    /// rate limiter, and has none if that has admitted it before a crash.
    Write { to: Destination, sequence: u64, timeout: Option<f64> },
    /// Returns when the rate limiter would admit a write of so many steps.
    AwaitRoom { table: String, steps: u64, timeout: Option<f64> },
    /// For other programs: each row is one step.
    Extend { table: String, stream: Option<u32>, priorities: Option<String>, timeout: Option<f64> },
    Update { table: String, epoch: u64, doubt: Option<Doubt> },
    UpdatePriorities { table: String, epoch: u64, doubt: Option<Doubt> },
    Remove { table: String, epoch: u64, doubt: Option<Doubt> },
    SetAttributes { table: String, episode: Option<u64> },
    /// Its one column is the field, whose one row is the default.
    AddField { table: String, is_mutable: bool },
    CopyFrom { table: String, source: String, selection: Selection },

    /// For other programs: a batch from a sampler that is not kept, unless it is named.
    Sample {
        table: String,
        batch_size: usize,
        options: Option<Box<SamplerOptions>>,
        timeout: Option<f64>,
    },
    NewSampler(Box<NewSampler>),
    SetBeta { sampler: u64, beta: f64 },
    Draw(Draw),
    /// The contents of a block that the client has been lent, but cannot map.
    Block { name: u64 },
}

/// What the writes of one request have in common.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Destination {
    pub table: String,
    pub kind: WriteKind,
    /// Whether episodes are cut at discontinuities.
    pub splits: bool,
}

/// One of the plain calls that [`crate::calls`] lists.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct PlainCall {
    pub method: String,
    pub arguments: Json,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(super) enum Effect {
    /// It is sent again if the connection is lost.
    Read,
    /// It is sent once, after the client's writes, and then committed. A crash would otherwise undo
    /// it, but not the writes that follow it.
    Change,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Target {
    Database,
    Table(String),
    Sampler(u64),
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Draw {
    pub samplers: Vec<u64>,
    pub shares: Option<Vec<f64>>,
    pub batch_size: usize,
    pub timeout: Option<f64>,
    /// Whether large fields may come as [`LentField`]s.
    pub is_local: bool,
    /// The names of blocks that the client is done with. Each is sent at most once.
    pub returned: Vec<u64>,
    /// For a draw that may use up steps. If it comes again, it gets the same batch.
    pub number: Option<u64>,
    /// The numbers of draws that will not come again.
    #[serde(default)]
    pub settled: Vec<u64>,
}

/// With an update whose ids the client does not know to be of this epoch.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Doubt {
    /// Of those that it was given in an earlier epoch, and not since.
    pub newest_suspect: Option<u64>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Updated {
    pub live: usize,
    /// It rises from update to update, and a commit has all up to some number.
    pub number: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct NewSampler {
    pub number: u64,
    pub table: String,
    pub options: SamplerOptions,
    /// How many batches it drew before the server lost it, and what its `beta` was set to.
    pub batches: u32,
    pub beta: Option<f64>,
    /// The numbers of samplers that the client is done with.
    pub dropped: Vec<u64>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Reply<T> {
    /// That of any ids that come with it.
    pub epoch: u64,
    pub result: T,
    /// How many follow.
    pub rows: usize,
}

/// The defaults let a client get as far as the version of any server.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Hello {
    pub version: u32,
    /// A client of any version must find this key, to get as far as saying that it cannot go on.
    #[serde(rename = "run")]
    pub launch: u64,
    /// The same for a file, its copies and its backups.
    pub database: u64,
    /// The number of the client's last write that has been made.
    pub applied: u64,
    /// The same for its updates.
    pub updated: u64,
    pub max_request_bytes: usize,
    /// A client that can open this is local.
    pub probe: Option<BlockId>,
}

/// A field of a batch that is in shared memory, and not among the reply's columns.
#[derive(Deserialize, Serialize)]
pub(super) struct LentField {
    pub position: usize,
    pub field: Field,
    pub block: BlockId,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct TableInfo {
    pub name: String,
    pub number: usize,
    pub capacity: Option<u64>,
    pub can_block_writes: bool,
    /// Whether a batch changes it.
    pub is_metered: bool,
    /// Whether it has `max_times_sampled`.
    pub uses_up_steps: bool,
    pub steps: u64,
    pub episodes: u64,
    pub fields: Option<Schema>,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Written {
    /// Of the last write: the range of its ids, or from 0 to the count of what it removed.
    pub result: [u64; 2],
    /// The number of the client's last write that is known to be committed.
    pub durable: u64,
    /// The first write that was refused. The others were made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<(ErrorKind, String)>,
    /// The steps of a write that the rate limiter has held back. It must get a new number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_back: Option<u64>,
    /// As in [`TableInfo`], since a table's rate limiter can change.
    pub can_block_writes: bool,
}

pub(super) fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|cause| error!(InvalidInput, "cannot encode: {cause}"))
}

pub(super) fn from_json<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|cause| error!(InvalidInput, "{what} is malformed: {cause}"))
}

pub(super) fn to_value(value: impl Serialize) -> Result<Json> {
    serde_json::to_value(value).map_err(|cause| error!(InvalidInput, "cannot encode: {cause}"))
}

pub(super) fn from_value<'a, T: Deserialize<'a>>(json: &'a Json) -> Result<T> {
    T::deserialize(json).map_err(|cause| error!(InvalidInput, "the request is malformed: {cause}"))
}

pub(super) fn duration(seconds: Option<f64>) -> Option<Duration> {
    seconds.map(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX))
}

/// Flight's clients present it in a header.
pub(super) fn check_token(token: &str) -> Result<()> {
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!(InvalidInput, "a token must be printable ASCII, without spaces, and not empty");
    }
    Ok(())
}

/// Why a call has no result.
#[derive(Deserialize, Serialize)]
pub(super) enum Failure {
    #[serde(with = "kind_and_message")]
    Refused(Error),
    /// The client must greet the server again, and resend what that has lost.
    Restarted,
    UnknownSampler,
    /// It may or may not have been carried out.
    Unreachable(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Unreachable(match cause.kind() {
            io::ErrorKind::UnexpectedEof => "the connection was closed".into(),
            _ => cause.to_string(),
        })
    }
}

mod kind_and_message {
    use serde::{Deserializer, Serializer};

    use super::{Deserialize, Error, ErrorKind, Serialize};

    pub fn serialize<S: Serializer>(error: &Error, to: S) -> Result<S::Ok, S::Error> {
        (error.kind(), error.to_string()).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Error, D::Error> {
        <(ErrorKind, String)>::deserialize(from).map(|(kind, message)| Error::new(kind, message))
    }
}
