//! What a database has done since it was opened.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::database::Database;
use crate::model::Result;
use crate::table::TableMetrics;

/// The result of [`Database::metrics`]. Counts are since the database was opened.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The memory that decoded steps take.
    pub cache_bytes: u64,
    /// Values, each one field of one step, that were read from the cache.
    pub cache_hits: u64,
    /// Values that had to be read from the file.
    pub cache_misses: u64,
    /// By name.
    pub tables: BTreeMap<String, TableMetrics>,
    /// `None` unless a client asked.
    pub server: Option<ServerMetrics>,
}

/// A server's part of [`Metrics`].
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ServerMetrics {
    /// Since it started.
    pub uptime_seconds: f64,
    /// Those that are connected.
    pub clients: u64,
    /// The memory of large replies that are on their way.
    pub reply_bytes: u64,
    /// The memory that is shared with clients on the server's machine.
    pub shared_bytes: u64,
}

impl Database {
    /// Counts and rates of writes and samples, cache hits, and waits for rate limiters.
    ///
    /// # Errors
    /// Only those that any call can have.
    pub fn metrics(&self) -> Result<Metrics> {
        let tables = self.tables()?.iter().map(|t| (t.name().into(), t.shared.metrics())).collect();
        let cache = &self.session.storage.cache;
        let ((cache_hits, cache_misses), bytes) = (cache.hits_and_misses(), cache.used_bytes());
        Ok(Metrics { cache_bytes: bytes as u64, cache_hits, cache_misses, tables, server: None })
    }
}
