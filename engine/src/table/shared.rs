//! A table as its handles share it: its state behind a lock, and what can be known without that.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};

use super::TableState;
use super::admission::Posted;
use super::gate::{Gate, Side};
use super::metrics::{Readings, TableMetrics};
use super::name::Name;
use super::poll::Freshness;
use crate::model::{IdSpace, Result, bail};
use crate::sampling::{Plan, Unfinished};
use crate::storage::Cursor;

pub(crate) struct SharedTable {
    pub name: Name,
    pub ids: IdSpace,
    posted: Arc<Posted>,
    /// A follower's batches count against nothing.
    is_writer: bool,
    pub max_times_sampled: Option<u32>,
    /// Held, before the state, from drawing a batch to removing what it has used up.
    pub drawing: Mutex<()>,
    pub sampled: AtomicU64,
    readings: Mutex<Readings>,
    pub state: RwLock<TableState>,
}

impl SharedTable {
    pub fn new(name: &str, ids: IdSpace, state: TableState, is_writer: bool) -> Self {
        Self {
            name: Name::new(name),
            ids,
            posted: state.admission.posted.clone(),
            is_writer,
            max_times_sampled: state.settings.max_times_sampled.filter(|_| is_writer),
            drawing: Mutex::default(),
            sampled: 0.into(),
            readings: Mutex::default(),
            state: state.into(),
        }
    }

    pub fn capacity(&self) -> Option<u64> {
        Some(self.posted.capacity.load(Relaxed)).filter(|&steps| steps > 0)
    }

    /// `None` unless there is a rate limiter to wait for.
    #[inline]
    pub fn gate(&self) -> Option<&Gate> {
        (self.is_writer && self.posted.has_limiter.load(Relaxed)).then_some(&self.posted.gate)
    }

    /// Whether batches count against a rate limiter or `max_times_sampled`.
    #[inline]
    pub fn is_metered(&self) -> bool {
        self.max_times_sampled.is_some() || self.gate().is_some()
    }

    /// Fails if it has been deleted, or its source is missing or has changed. `state` is its own.
    #[inline]
    pub fn check_present(&self, state: &TableState, freshness: Freshness) -> Result<()> {
        if self.name.is_deleted() {
            bail!(NotFound, "it has been deleted");
        }
        state.steps.check_source(freshness)
    }

    /// Comes before anything but the settings and the fields is looked at.
    pub fn load_if_due(&self) -> Result<()> {
        let is_loaded = self.state.read().is_loaded();
        if is_loaded { Ok(()) } else { self.state.write().load_if_due() }
    }

    /// Reads up to where `state`, which is this table's, is no longer needed. `None` if it has no
    /// fields.
    pub fn start_reading(
        &self,
        state: &TableState,
        plan: &Plan,
        steps: Vec<u64>,
    ) -> Result<Option<Unfinished>> {
        let Some(rows) = state.steps.rows() else { return Ok(None) };
        if plan.fields_key != rows.layout.key {
            bail!(InvalidInput, "its fields have changed while it was read; try again");
        }
        plan.check_size(steps.len())?;
        plan.start((rows, state.index(), self.ids), steps, &Cursor::default()).map(Some)
    }

    pub fn metrics(&self) -> TableMetrics {
        // A table that cannot be loaded says so wherever it is used.
        let _ = self.load_if_due();
        let state = self.state.read();
        let (inserted, sampled) = (state.admission.inserted(), self.sampled.load(Relaxed));
        let [inserted_per_second, sampled_per_second] =
            self.readings.lock().rates([inserted, sampled]);
        TableMetrics {
            steps: state.episodes().live_steps,
            inserted,
            sampled,
            priorities_updated: state.priorities.updated(),
            inserted_per_second,
            sampled_per_second,
            insert_waits: state.admission.gate().waits(Side::Writers),
            sample_waits: state.admission.gate().waits(Side::Samplers),
        }
    }
}
