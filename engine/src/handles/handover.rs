//! Drawing a batch and handing it over as two steps, for mixes, prefetching and rate limiters.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{RwLockReadGuard, RwLockWriteGuard};

use super::mix::Mix;
use super::sampler::{Receipt, Sampler};
use super::table::Table;
use crate::database::Engine;
use crate::model::{Batch, Context, ErrorKind, Result};
use crate::sampling::Size;
use crate::sampling::draw::Random;
use crate::storage::Cursor;
use crate::table::{Freshness, Side, TableState, Wait};

/// A batch that has not moved its samplers yet.
pub(super) struct Drawn {
    pub batch: Batch,
    receipts: Vec<Receipt>,
}

impl Drawn {
    pub fn cursors_after(&self) -> Vec<Cursor> {
        self.receipts.iter().map(|receipt| receipt.after).collect()
    }

    /// Whether this was drawn from the same tables as `earlier`, and from where that left off.
    pub fn continues(&self, earlier: &Self) -> bool {
        let mut pairs = self.receipts.iter().zip(&earlier.receipts);
        pairs.all(|(this, that)| (this.versions, this.before) == (that.versions, that.after))
    }
}

impl Mix {
    /// Each table once, in the order in which a commit locks them.
    pub(super) fn tables(&self) -> Vec<&Table> {
        let mut tables: Vec<&Table> = self.samplers.iter().map(Sampler::table).collect();
        tables.sort_by_key(|t| (std::ptr::from_ref::<Engine>(&t.session), t.shared.ids));
        tables.dedup_by_key(|table| Arc::as_ptr(&table.shared));
        tables
    }

    pub(super) fn check_process(&self) -> Result<()> {
        self.samplers.iter().try_for_each(|sampler| sampler.table().session.check_process())
    }

    /// Comes before accepting, so that a reward function that fails uses up nothing.
    fn set_rewards(&self, batch: &mut Batch) -> Result<()> {
        let mut samplers = self.samplers.iter().zip(0..);
        samplers.try_for_each(|(sampler, source)| sampler.set_rewards(batch, source))
    }

    fn cursors(&self) -> Vec<Cursor> {
        self.samplers.iter().map(|sampler| *sampler.cursor().lock()).collect()
    }

    /// Without a `timeout`, it waits for ever if a table has a rate limiter, and else not at all.
    #[inline]
    pub(super) fn draw_when_admitted<R>(
        &self,
        count: usize,
        timeout: Option<Duration>,
        reserve: impl Fn() -> Result<R>,
    ) -> Result<(Drawn, R)> {
        self.check_process()?;
        let try_once = || reserve().and_then(|reserved| Ok((self.sample_now(count)?, reserved)));
        let mut gates = self.samplers.iter().filter_map(|s| s.table().shared.gate());
        let (gate, is_alone) = (gates.next(), self.samplers.len() == 1);
        let Some(timeout) = timeout.or(gate.map(|_| Duration::MAX)) else {
            return try_once();
        };
        let gate = gate.filter(|_| is_alone);
        let mut wait = Wait::new(gate, Side::Samplers, timeout);
        loop {
            let turn = gate.map_or(0, |gate| gate.turn(Side::Samplers));
            match try_once() {
                Err(e) if matches!(e.kind(), ErrorKind::NothingToSample | ErrorKind::TimedOut) => {
                    wait.pause(count as u64, turn, e)?
                }
                other => return other,
            }
        }
    }

    fn sample_now(&self, count: usize) -> Result<Drawn> {
        let rationed = self.tables().into_iter().filter(|t| t.shared.max_times_sampled.is_some());
        let _turns: Vec<_> = rationed.clone().map(|table| table.shared.drawing.lock()).collect();
        for table in rationed {
            table.shared.load_if_due().at(|| table.place())?;
            table.shared.state.write().prepare_batch();
        }
        loop {
            let mut drawn = self.draw_at(&self.cursors(), count)?;
            self.set_rewards(&mut drawn.batch)?;
            if self.check_or_accept(&drawn, Unchanged::Cursor, true)? {
                return Ok(drawn);
            }
        }
    }

    pub(super) fn draw_at(&self, cursors: &[Cursor], count: usize) -> Result<Drawn> {
        let Some(shares) = &self.shares else {
            let (batch, receipt) = self.samplers[0].draw_at(cursors[0], count)?;
            return Ok(Drawn { batch, receipts: vec![receipt] });
        };
        let counts = apportion(shares, count, &cursors[0]);
        let mut total = Size::default();
        for (sampler, &count) in self.samplers.iter().zip(&counts).filter(|(_, n)| **n > 0) {
            total = total.plus(sampler.size(count)?);
        }
        // The parts, and the whole that they are joined into.
        total.check(2).at(|| "the mix")?;
        let (mut parts, mut receipts) = (Vec::new(), Vec::new());
        for (source, (sampler, &before)) in self.samplers.iter().zip(cursors).enumerate() {
            // A sampler with no share may have an empty table.
            if shares[source] == 0.0 {
                let versions = sampler.relevant_versions(&sampler.table().shared.state.read());
                let after = Cursor { batches: before.batches + 1, ..before };
                receipts.push(Receipt { versions, before, after, count: 0, spent: Vec::new() });
                continue;
            }
            let (batch, receipt) = sampler.draw_at(before, counts[source])?;
            parts.push((source as u32, batch));
            receipts.push(receipt);
        }
        Ok(Drawn { batch: Batch::interleave(&parts)?, receipts })
    }

    /// For a batch that was drawn ahead. It gets its rewards now, unless it has been overtaken.
    pub(super) fn hand_over(&self, drawn: &mut Drawn, unchanged: Unchanged) -> Result<bool> {
        if drawn.batch.relabelled.is_some() && !self.check_or_accept(drawn, unchanged, false)? {
            return Ok(false);
        }
        self.set_rewards(&mut drawn.batch)?;
        self.check_or_accept(drawn, unchanged, true)
    }

    /// Returns whether what must be `unchanged` is, and then, if it `accepts`, moves every sampler
    /// past `drawn`. Fails with `TimedOut` if a rate limiter does not admit it.
    fn check_or_accept(&self, drawn: &Drawn, unchanged: Unchanged, accepts: bool) -> Result<bool> {
        let tables = self.tables();
        for table in &tables {
            table.session.catch_up(Freshness::Recent)?;
        }
        // With all the tables held, no commit can see some samplers moved and others not.
        let mut states: Vec<_> = tables.iter().map(|table| Locked::new(table)).collect();
        let table_of = |sampler: &Sampler| {
            tables.iter().position(|t| Arc::ptr_eq(&t.shared, &sampler.table().shared)).unwrap_or(0)
        };
        let mut counts = vec![0; tables.len()];
        tables.iter().try_for_each(|table| table.session.check_usable())?;
        let mut members: Vec<_> = self.samplers.iter().zip(&drawn.receipts).collect();
        members.sort_by_key(|(sampler, _)| Arc::as_ptr(sampler.cursor()));
        let mut cursors: Vec<_> = members.iter().map(|member| member.0.cursor().lock()).collect();
        for ((sampler, receipt), cursor) in members.iter().zip(&cursors) {
            counts[table_of(sampler)] += receipt.count;
            let state = states[table_of(sampler)].state();
            // A queue would count a step twice that has been discarded since.
            if state.admission().is_consumed_queue()
                && !receipt.spent.iter().all(|&s| state.episodes().is_live(s))
            {
                return Ok(false);
            }
            let versions = sampler.relevant_versions(state);
            let (before, then) = (receipt.before, receipt.versions);
            let is_met = match unchanged {
                Unchanged::Cursor => **cursor == before,
                Unchanged::Batch => (**cursor, versions) == (before, then),
                Unchanged::History => cursor.batches == before.batches,
            };
            if !is_met || versions.layout != then.layout {
                return Ok(false);
            }
        }
        for ((state, count), table) in states.iter().zip(counts).zip(&tables) {
            if let Locked::Metered(state) = state {
                state.admit_batch(count).at(|| table.place())?;
            }
        }
        if !accepts {
            return Ok(true);
        }
        for ((sampler, receipt), cursor) in members.iter().zip(&mut cursors) {
            **cursor = Cursor { beta: cursor.beta, ..receipt.after };
            sampler.table().shared.sampled.fetch_add(receipt.count, Relaxed);
            if let Locked::Metered(state) = &mut states[table_of(sampler)] {
                state.count_batch(sampler.table().author, receipt.count, &receipt.spent);
            }
        }
        Ok(true)
    }

    /// Gives `cursors` the samplers' current betas.
    pub(super) fn refresh_betas(&self, cursors: &mut [Cursor]) {
        cursors.iter_mut().zip(self.cursors()).for_each(|(old, new)| old.beta = new.beta);
    }
}

/// What must still hold for a batch that was drawn earlier to be handed over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Unchanged {
    /// Nothing else has used the samplers, and no restore has rewound the ids.
    Cursor,
    /// Drawing now would give the same batch.
    Batch,
    /// Nothing else has drawn from the samplers, and no restore has rewound the ids.
    History,
}

/// Rounds the running total of the shares at one random offset, which keeps whole shares exact.
fn apportion(shares: &[f64], count: usize, first: &Cursor) -> Vec<usize> {
    let offset = Random::for_batch(!first.seed, first.batches).fraction().clamp(1e-6, 1.0 - 1e-6);
    let (mut running, mut given) = (0.0, 0);
    let rows = |share: &f64| {
        running += share;
        let until = ((running * count as f64 + offset) as usize).min(count);
        until - std::mem::replace(&mut given, until)
    };
    shares.iter().map(rows).collect()
}

/// A table, locked for writing if it counts its batches.
enum Locked<'a> {
    Still(RwLockReadGuard<'a, TableState>),
    Metered(RwLockWriteGuard<'a, TableState>),
}

impl<'a> Locked<'a> {
    fn new(table: &'a Table) -> Self {
        match table.shared.is_metered() {
            true => Self::Metered(table.shared.state.write()),
            false => Self::Still(table.shared.state.read()),
        }
    }

    fn state(&self) -> &TableState {
        match self {
            Self::Still(state) => state,
            Self::Metered(state) => state,
        }
    }
}
