//! One database for many processes and machines: a [`Server`] and its [`Client`]. Other programs
//! reach the server by Arrow Flight.
//!
//! ```
//! use replaydb::remote::{Client, ServeOptions, Server};
//! use replaydb::{Database, SamplerOptions, Step};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("run.replay");
//! let server = Server::start(path, Database::options(), ServeOptions::new().listen("127.0.0.1:0"))?;
//!
//! let actor = Client::connect(server.address())?;
//! actor.table("online")?.add(&Step::new().with("reward", 1.0f32))?;
//! actor.commit()?;
//!
//! let learner = Client::connect(server.address())?;
//! let batch = learner.table("online")?.sampler(SamplerOptions::new())?.sample(2)?;
//! assert_eq!(batch.values::<f32>("reward")?, [1.0, 1.0]);
//! # Ok::<(), replaydb::Error>(())
//! ```
//!
//! Every call blocks. `docs/distributed.md` has the protocol.
//!
//! # Errors
//!
//! A call fails as the embedded one of the same name does. Besides that, any call can fail with
//! `Disconnected` if the server stays away, `Denied` if either side does not trust the other,
//! `InvalidInput` if it is over the server's limits, and `Closed` after a close or a fork.

#![warn(missing_docs, clippy::missing_errors_doc)]

mod address;
mod block;
#[doc(hidden)]
pub mod calls;
mod client;
mod ipc;
mod line;
mod message;
mod peer;
mod protocol;
mod results;
mod server;
mod sheet;
mod spin;

pub use address::DEFAULT_ADDRESS;
pub use client::{Batches, Client, ConnectOptions, Mix, Sampler, Table};
pub use server::{ServeOptions, Server};
