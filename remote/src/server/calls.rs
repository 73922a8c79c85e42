//! Carrying out one call. No call names a file.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use engine::model::error::{Result, bail, error};
use engine::model::ids::{FIRST_CLIENT_STREAM, read_ids};
use engine::model::limits::check_name;
use engine::model::{Batch, Field, Steps, Value, interrupt};
use engine::{Database, Metrics, Mix, Sampler, ServerMetrics, StatisticsOptions, Table};
use serde::Serialize;

use super::Shared;
use super::budget::Share;
use crate::frame::{Frame, WireArray};
use crate::protocol::{
    Call, Doubt, Failure, Hello, NewSampler, Reply, TableInfo, Updated, VERSION, duration, extras,
    to_json,
};
use crate::results;
use crate::results::ID;

/// Its weight and probability.
const BYTES_BESIDE_A_SAMPLE: usize = 12;

pub(super) struct Answer {
    pub json: Vec<u8>,
    pub frame: Option<(Frame, Share)>,
}

/// A batch's answer, apart from its share of the budget.
pub(super) type Drawn = (Vec<u8>, Frame);

/// One call under way.
pub(super) struct Job<'a> {
    pub shared: &'a Shared,
    pub client: Option<u128>,
    /// Read before the work and again after any wait, so that ids are never marked as newer than
    /// they are.
    pub epoch: Cell<u64>,
    pub frame: Frame,
}

impl Job<'_> {
    pub fn run(&self, call: Call) -> Result<Answer, Failure> {
        let (shared, db) = (self.shared, &self.db());
        Ok(match call {
            Call::Hello | Call::Attend => {
                let [applied, updated] =
                    self.client.map_or(Ok([0; 2]), |client| db.last_numbers(client))?;
                self.answer(Hello {
                    version: VERSION,
                    run: shared.run,
                    database: shared.database,
                    applied,
                    updated,
                    max_request_bytes: shared.max_request_bytes,
                    probe: shared.blocks.probe(),
                })
            }
            Call::Leave => self.answer(shared.db.forget_client(self.client()?)?),
            Call::AbandonRun => self.answer(db.abandon_run()?),
            Call::Metrics => self.answer(self.metrics()?),
            Call::Tables => self.answer(db.tables()?.iter().map(info).collect::<Vec<_>>()),
            Call::Table { table, settings } => {
                let table = db.table_with(&table, *settings)?;
                // A client does not make its tables again after a crash.
                if !table.is_committed()? {
                    db.commit()?;
                }
                self.answer(info(&table))
            }
            Call::Info { table } => {
                let table = self.table(&table)?;
                table.len().and_then(|_| self.answer(info(&table)))
            }
            Call::Ids { table } => {
                let table = self.table(&table)?;
                self.answer_with(8 * table.len()? as usize, || {
                    let ids = table.ids()?;
                    self.hand_out(&ids);
                    Ok(((), Frame { rows: ids.len(), columns: vec![WireArray::extra(ID, &ids)] }))
                })
            }
            Call::Episodes { table } => {
                let table = self.table(&table)?;
                self.answer_with(0, || Ok(((), results::from_episodes(&table.episodes()?)?)))
            }
            Call::Get { table, fields } => {
                let (table, ids) = (self.table(&table)?, self.frame.numbers::<u64>(ID)?);
                self.read(&table, ids.len(), fields, |fields| table.get(&ids, fields))
            }
            Call::Episode { table, id, fields } => {
                let table = self.table(&table)?;
                let len = table.hold(|held| {
                    let all = held.episodes;
                    Ok(all.episode_ids.number_of(id).map_or(0, |number| all.live_len(number)))
                })?;
                self.read(&table, len as usize, fields, |fields| {
                    table.episode(id, fields).inspect(|steps| self.hand_out(&steps.ids))
                })
            }
            Call::Statistics { table, scope } => {
                let table = self.table(&table)?;
                let names =
                    scope.fields.as_ref().map(|all| Vec::from_iter(all.iter().map(|f| &**f)));
                let outline = table.get(&[], names.as_deref()).unwrap_or_default();
                let elements =
                    outline.iter().map(|(_, a)| a.shape()[1..].iter().product::<usize>());
                let bytes = 4 * size_of::<f64>() * elements.sum::<usize>();
                let mut options = StatisticsOptions::new();
                options.scope = scope;
                self.answer_with(bytes, || {
                    Ok(results::from_statistics(&table.statistics(options)?))
                })
            }
            Call::Write { table, kind, sequence, timeout } => {
                let (writer, timeout) = ((&self.table(&table)?, self.client()?), duration(timeout));
                let (written, epoch) =
                    shared.write(writer, (kind, sequence), &self.frame, timeout)?;
                self.epoch.set(epoch);
                self.answer(written)
            }
            Call::AwaitRoom { table, steps, timeout } => {
                let (table, timeout) = (self.table(&table)?, duration(timeout));
                self.answer(table.await_room(steps, timeout)?)
            }
            Call::Extend { table, stream, priorities, timeout } => self.extend(
                &self.table(&table)?,
                stream.unwrap_or(0),
                priorities,
                duration(timeout),
            ),
            // A crash would otherwise undo it, but not the writes that follow it.
            Call::Clear { table } => {
                self.answer(self.table(&table)?.clear().and_then(|()| db.commit())?)
            }
            Call::Update { table, epoch, doubt } => self.update(&self.table(&table)?, epoch, doubt),
            Call::UpdatePriorities { table, epoch, doubt } => {
                let (ids, priorities) =
                    (self.frame.numbers(ID)?, self.frame.numbers(extras::PRIORITIES)?);
                let table = self.table(&table)?;
                self.answer_update(table.update_priorities_if(&ids, &priorities, || {
                    self.check_ids(&ids, epoch, doubt)
                })?)
            }
            Call::Sample { table, batch_size, options, timeout } => {
                let sampler = self.table(&table)?.sampler(*options.unwrap_or_default())?;
                self.draw((vec![sampler], None), batch_size, duration(timeout), false)
            }
            Call::Sampler { number, new, beta, dropped } => {
                shared.clients.drop_samplers(self.client()?, &dropped);
                new.into_iter().try_for_each(|new| self.make_sampler(number, *new))?;
                let sampler = self.sampler(number)?;
                beta.into_iter().try_for_each(|beta| sampler.set_beta(beta))?;
                self.answer(sampler.beta()?)
            }
            Call::Eligible { sampler } => self.answer(self.sampler(sampler)?.num_eligible()?),
            Call::Draw {
                samplers,
                shares,
                batch_size,
                timeout,
                is_local,
                returned,
                number,
                settled,
            } => {
                shared.blocks.take_back(&returned);
                let samplers = samplers.into_iter().map(|number| self.sampler(number));
                let samplers = samplers.collect::<Result<_, _>>()?;
                let draw =
                    || self.draw((samplers, shares), batch_size, duration(timeout), is_local);
                match number {
                    Some(number) => self.draw_once(number, &settled, draw),
                    None => draw(),
                }
            }
            Call::Block { name } => self.answer_with(0, || Ok(((), shared.blocks.contents(name)?))),
            Call::Commit => self.answer(db.commit()?),
            Call::Checkpoint { name, keep_last } => {
                let has_state = !self.frame.columns.is_empty();
                let state = if has_state { self.frame.numbers(extras::STATE)? } else { Vec::new() };
                self.client
                    .map_or(Ok(()), |client| shared.db.note_trainer(client, !state.is_empty()))?;
                self.answer(db.checkpoint_keeping_last(
                    &name,
                    &state,
                    keep_last.unwrap_or(usize::MAX),
                )?)
            }
            Call::Checkpoints => {
                let all = db.checkpoints()?.into_iter();
                self.answer(Vec::from_iter(
                    all.map(|c| (c.name, c.created, c.state_bytes, c.is_resume_point)),
                ))
            }
            Call::DeleteCheckpoint { name } => self.answer(db.delete_checkpoint(&name)?),
            Call::Restore { options, or_begin } => self.answer_with(0, || {
                let (state, notices) = shared.rewind(|db, is_connected| match or_begin {
                    true => db.resume_for(self.client()?, &options, is_connected).map(
                        |(resumed, has_rewound)| ((resumed.state, resumed.notices), has_rewound),
                    ),
                    false => Ok((
                        (Some(db.restore_for(self.client, &options, is_connected)?), Vec::new()),
                        true,
                    )),
                })?;
                self.epoch.set(shared.epoch());
                let result = (state.is_some(), notices);
                Ok((result, Frame::of_bytes(extras::STATE, &state.unwrap_or_default())))
            }),
            Call::UndoRestore => {
                shared.rewind(|db, _| Ok((db.undo_restore_for(self.client)?, true)))?;
                self.epoch.set(shared.epoch());
                self.answer(())
            }
            Call::Compact => self.answer(db.compact(Default::default())?),
        }?)
    }

    fn answer(&self, result: impl Serialize) -> Result<Answer> {
        Ok(Answer {
            json: to_json(&Reply { epoch: self.epoch.get(), result, rows: 0 })?,
            frame: None,
        })
    }

    fn answer_with<T: Serialize>(
        &self,
        expected_bytes: usize,
        make: impl FnOnce() -> Result<(T, Frame)>,
    ) -> Result<Answer> {
        let share = self.reserve(expected_bytes, None)?;
        self.answer_in(share, make()?)
    }

    fn reserve(&self, bytes: usize, deadline: Option<Instant>) -> Result<Share> {
        self.shared.replies.take(bytes, deadline).inspect(|_| self.epoch.set(self.shared.epoch()))
    }

    fn hand_out(&self, ids: &[u64]) {
        self.shared.handouts.lock().note_read(self.epoch.get(), ids);
    }

    fn answer_in(
        &self,
        mut share: Share,
        (result, frame): (impl Serialize, Frame),
    ) -> Result<Answer> {
        share.correct(frame.bytes());
        let json = to_json(&Reply { epoch: self.epoch.get(), result, rows: frame.rows })?;
        Ok(Answer { json, frame: Some((frame, share)) })
    }

    fn client(&self) -> Result<u128> {
        self.client
            .ok_or_else(|| error!(InvalidInput, "this call is only for replaydb's own clients"))
    }

    fn table(&self, name: &str) -> Result<Table> {
        check_name("table", name)?;
        self.db().find_table(name).ok_or_else(|| error!(NotFound, "there is no table {name:?}"))
    }

    /// The database, which knows who is calling.
    fn db(&self) -> Database {
        self.shared.db.for_client(self.client)
    }

    fn sampler(&self, number: u64) -> Result<Sampler, Failure> {
        self.shared.clients.sampler(self.client()?, number)
    }

    fn make_sampler(&self, number: u64, new: NewSampler) -> Result<()> {
        let options = new.options;
        let is_saved = options.name.is_some();
        let sampler = self.table(&new.table)?.sampler(options)?;
        if !is_saved {
            sampler.skip_batches(new.batches.into());
        }
        self.shared.clients.keep_sampler(self.client()?, number, sampler)
    }

    /// To be called while a table is held, when no restore can come in between.
    fn check_ids(&self, ids: &[u64], given: u64, doubt: Option<Doubt>) -> Result<()> {
        let epoch = self.shared.epoch();
        let stands = |doubt| !self.shared.handouts.lock().dispel(doubt, epoch, ids);
        if given != epoch || doubt.is_some_and(stands) {
            bail!(
                StaleIds,
                "the ids are from before a restore or a crash, which began epoch {epoch}; get them \
                 anew, from a batch or from `ids`"
            );
        }
        Ok(())
    }

    fn answer_update(&self, (live, number): (usize, u64)) -> Result<Answer> {
        if self.client.is_some() {
            self.answer(Updated { live, number })
        } else {
            self.answer(live)
        }
    }

    fn update(&self, table: &Table, epoch: u64, doubt: Option<Doubt>) -> Result<Answer> {
        let Some(ids) = self.frame.extra(ID).filter(|_| self.frame.rows == 1) else {
            bail!(InvalidInput, "an update is one row, with the ids as an extra");
        };
        let (ids, values) = (ids.value(0..1, &ids.head.shape), self.frame.fields_at(0));
        let doubted = doubt.map_or(Ok(Vec::new()), |_| read_ids(&ids))?;
        self.answer_update(
            table.update_if(&ids, &values, || self.check_ids(&doubted, epoch, doubt))?,
        )
    }

    fn extend(
        &self,
        table: &Table,
        stream: u32,
        priority_column: Option<String>,
        timeout: Option<Duration>,
    ) -> Result<Answer> {
        if stream >= FIRST_CLIENT_STREAM {
            bail!(InvalidInput, "streams from {FIRST_CLIENT_STREAM} on are those of clients");
        }
        let priorities =
            priority_column.as_ref().map(|name| self.frame.numbers(name)).transpose()?;
        let mut values: Vec<(&str, Value)> = self.frame.whole_fields();
        values.retain(|(name, _)| Some(*name) != priority_column.as_deref());
        let steps =
            Steps { values, priorities: priorities.as_deref(), splits: false, stream, timeout };
        self.shared.begin_use()?;
        self.shared.has_other_programs.store(true, SeqCst);
        let ids = table.extend(&steps)?;
        self.shared.handouts.lock().note_written(self.shared.epoch(), ids.clone());
        self.answer([ids.start, ids.end])
    }

    fn read(
        &self,
        table: &Table,
        steps: usize,
        fields: Option<Vec<String>>,
        read: impl FnOnce(Option<&[&str]>) -> Result<Batch>,
    ) -> Result<Answer> {
        let fields: Option<Vec<&str>> =
            fields.as_ref().map(|all| all.iter().map(|f| &**f).collect());
        let empty = table.get(&[], fields.as_deref())?;
        let width =
            |(_, a): (_, &engine::Array)| Field::new("", a.dtype(), &a.shape()[1..]).width();
        let bytes = steps.saturating_mul(empty.iter().filter_map(width).sum());
        self.answer_with(bytes, || Ok(((), results::from_batch(read(fields.as_deref())?, false))))
    }

    fn draw(
        &self,
        (samplers, shares): (Vec<Sampler>, Option<Vec<f64>>),
        count: usize,
        timeout: Option<Duration>,
        is_local: bool,
    ) -> Result<Answer> {
        let Some(first) = samplers.first().cloned() else {
            bail!(InvalidInput, "it names no sampler")
        };
        let mix = shares.map(|shares| Mix::new(samplers.into_iter().zip(shares))).transpose()?;
        let (blocks, deadline) =
            (&self.shared.blocks, timeout.and_then(|all| Instant::now().checked_add(all)));
        self.shared.begin_use()?;
        let extras = count.saturating_mul(BYTES_BESIDE_A_SAMPLE);
        let reserve = || self.reserve(first.expected_bytes(count).saturating_add(extras), deadline);
        let (mut batch, share) = match &mix {
            // What a mix gathers is not yet its batch.
            Some(mix) => mix.sample_reserving(count, timeout, reserve),
            None if is_local => {
                blocks.gather_into(|| first.sample_reserving(count, timeout, reserve))
            }
            None => first.sample_reserving(count, timeout, reserve),
        }?;
        batch.step_ids.iter().chain([&batch.ids]).for_each(|ids| self.hand_out(ids));
        let lent = if is_local { blocks.lend(&mut batch) } else { Vec::new() };
        self.answer_in(share, (lent, results::from_batch(batch, true)))
    }

    /// A client that has lost its connection asks again for the steps that it has used up.
    fn draw_once(
        &self,
        number: u64,
        settled: &[u64],
        draw: impl FnOnce() -> Result<Answer>,
    ) -> Result<Answer> {
        let kept = self.shared.clients.kept_draw(self.client()?, number, settled);
        let mut kept = loop {
            match kept.try_lock_for(interrupt::TURN) {
                Some(kept) => break kept,
                None => interrupt::check()?,
            }
        };
        if let Some((json, frame)) = kept.clone() {
            let share = self.reserve(frame.bytes(), None)?;
            return Ok(Answer { json, frame: Some((frame, share)) });
        }
        draw().inspect(|Answer { json, frame }| {
            *kept = frame.as_ref().map(|(frame, _)| (json.clone(), frame.clone()));
        })
    }

    fn metrics(&self) -> Result<Metrics> {
        let mut metrics = self.shared.db.metrics()?;
        let server = metrics.server.insert(ServerMetrics::default());
        server.uptime_seconds = self.shared.started.elapsed().as_secs_f64();
        server.clients = self.shared.clients.connected();
        server.reply_bytes = self.shared.replies.taken() as u64;
        server.shared_bytes = self.shared.blocks.bytes() as u64;
        Ok(metrics)
    }
}

fn info(table: &Table) -> TableInfo {
    let ((steps, episodes, fields), limiter) = (table.outline(), table.rate_limiter());
    let uses_up_steps = table.max_times_sampled().is_some();
    TableInfo {
        name: table.name().into(),
        number: table.id_space().table_number(),
        capacity: table.capacity(),
        can_block_writes: limiter.is_some_and(|limiter| limiter.can_block_writes()),
        is_metered: uses_up_steps || limiter.is_some(),
        uses_up_steps,
        steps,
        episodes,
        fields,
    }
}
