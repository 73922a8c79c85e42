//! Carrying out one call. No call names a file.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use engine::model::ids::{FIRST_CLIENT_STREAM, read_ids};
use engine::model::interrupt::with_interrupts;
use engine::model::limits::check_name;
use engine::model::{Array, Batch, ErrorKind, Field, Result, Steps, Value, bail, error, interrupt};
use engine::seam::{decode_attributes, encode_attributes};
use engine::system::panics;
use engine::{
    Database, GetOptions, Metrics, Mix, RestoreOptions, Sampler, ServerMetrics, StatisticsOptions,
    Table,
};
use serde::Serialize;

use super::Shared;
use super::budget::Reservation;
use crate::calls::{answer_for_database, answer_for_sampler, answer_for_table};
use crate::protocol::{
    Call, Doubt, Draw, Effect, Failure, Hello, NewSampler, Reply, TableInfo, Target, Updated,
    VERSION, duration, extras, to_json,
};
use crate::results::{self, ID};
use crate::sheet::{Sheet, WireArray};

/// Its weight and probability.
const BYTES_BESIDE_A_SAMPLE: usize = 12;

pub(super) struct Answer {
    pub json: Vec<u8>,
    pub sheet: Option<(Sheet, Reservation)>,
}

/// A batch's answer, apart from its reservation.
pub(super) type KeptAnswer = (Vec<u8>, Sheet);

impl Shared {
    /// Its waits end when `is_over` says that nobody wants the answer.
    pub fn carry_out(
        self: &Arc<Self>,
        client: Option<u128>,
        (call, sheet): (Call, Sheet),
        is_over: impl Fn() -> bool + 'static,
    ) -> Result<Answer, Failure> {
        let (job, shared) =
            (Job { shared: self, client, epoch: self.epoch().into(), sheet }, self.clone());
        let check = move || match is_over() || shared.check_running().is_err() {
            true => Err("nobody is waiting for it".into()),
            false => Ok(()),
        };
        let answer = with_interrupts(check, || panics::caught(|| job.run(call)));
        match answer.map_err(|cause| error!(Io, "the server failed: {cause}"))? {
            Err(Failure::Refused(error))
                if matches!(error.kind(), ErrorKind::Closed | ErrorKind::Interrupted) =>
            {
                Err(stopping())
            }
            other => other,
        }
    }

    pub fn check_running(&self) -> Result<(), Failure> {
        if self.is_stopping.load(SeqCst) { Err(stopping()) } else { Ok(()) }
    }
}

fn stopping() -> Failure {
    Failure::Unreachable("the server is stopping".into())
}

/// One call under way.
struct Job<'a> {
    shared: &'a Shared,
    client: Option<u128>,
    /// Read before the work and again after any wait, so that ids are never marked as newer than
    /// they are.
    epoch: Cell<u64>,
    sheet: Sheet,
}

impl Job<'_> {
    fn run(&self, call: Call) -> Result<Answer, Failure> {
        let (shared, db) = (self.shared, &self.db());
        Ok(match call {
            Call::Hello => {
                let [applied, updated] =
                    self.client.map_or(Ok([0; 2]), |client| db.last_numbers(client))?;
                self.answer(Hello {
                    version: VERSION,
                    launch: shared.launch,
                    database: shared.database,
                    applied,
                    updated,
                    max_request_bytes: shared.max_request_bytes,
                    probe: shared.blocks.probe(),
                })
            }
            Call::Leave => self.answer(shared.db.forget_client(self.client()?)?),
            Call::Plain { on, call } => {
                let result = match on {
                    Target::Database => answer_for_database(db, &call),
                    Target::Table(name) => answer_for_table(&self.table(&name)?, &call),
                    Target::Sampler(number) => answer_for_sampler(&self.sampler(number)?, &call),
                }?;
                if call.effect == Effect::Change {
                    db.commit()?;
                }
                self.answer(result)
            }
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
            Call::Ids { table } => {
                let table = self.table(&table)?;
                self.answer_with(8 * table.len()? as usize, || {
                    let ids = table.ids()?;
                    self.hand_out(&ids);
                    Ok(((), Sheet { rows: ids.len(), columns: vec![WireArray::extra(ID, &ids)] }))
                })
            }
            Call::Episodes { table } => {
                let table = self.table(&table)?;
                self.answer_with(0, || Ok(((), results::from_episodes(&table.episodes()?)?)))
            }
            Call::Get { table, fields, options } => {
                let (table, ids) = (self.table(&table)?, self.sheet.numbers::<u64>(ID)?);
                let options = fields.into_iter().fold(*options, GetOptions::fields);
                self.read(&table, ids.len(), &options, || table.get_with(&ids, &options))
            }
            Call::Attributes { table } => {
                let encoded = [encode_attributes(&self.table(&table)?.attributes()?)?];
                let column =
                    WireArray::copy_of("attributes", &Value::byte_strings(&encoded), false);
                self.answer_with(encoded[0].len(), || {
                    Ok(((), Sheet { rows: 1, columns: vec![column] }))
                })
            }
            Call::Capacity { table } => self.answer(self.table(&table)?.capacity()),
            Call::Priorities { table } => {
                let (table, ids) = (self.table(&table)?, self.sheet.numbers::<u64>(ID)?);
                self.answer_with(size_of::<f32>() * ids.len(), || {
                    Ok(((), results::from_columns([("priority", table.priorities(&ids)?)])))
                })
            }
            Call::Locate { table } => {
                let (table, ids) = (self.table(&table)?, self.sheet.numbers::<u64>(ID)?);
                self.answer_with(2 * size_of_val(&ids[..]), || {
                    let (episodes, positions) = table.locate(&ids)?;
                    Ok((
                        (),
                        results::from_columns([("episode", episodes), ("position", positions)]),
                    ))
                })
            }
            Call::Episode { table, id, fields } => {
                let table = self.table(&table)?;
                let len = table.hold(|held| {
                    let all = held.episodes;
                    Ok(all.episode_ids.number_of(id).map_or(0, |number| all.live_len(number)))
                })?;
                let names =
                    fields.as_ref().map(|all| Vec::from_iter(all.iter().map(|name| &**name)));
                self.read(&table, len as usize, &GetOptions::only(names.as_deref()), || {
                    table.episode(id, names.as_deref()).inspect(|steps| self.hand_out(&steps.ids))
                })
            }
            Call::Scan { table, selection, cursor } => self.answer_with(0, || {
                let (batch, cursor) =
                    self.table(&table)?.scan_block(&selection, cursor.as_ref())?;
                self.hand_out(&batch.ids);
                Ok((cursor, results::from_batch(batch, false)))
            }),
            Call::Statistics { table, scope } => {
                let table = self.table(&table)?;
                let only = scope.fields.iter().fold(GetOptions::new(), GetOptions::fields);
                let (outline, rows) = (table.get_with(&[], &only), 4 + scope.quantiles.len());
                let elements = |(_, a): (_, &Array)| {
                    a.shape()[1..]
                        .iter()
                        .filter(|&&side| side != Field::VARIABLE)
                        .product::<usize>()
                };
                let elements: usize = outline.unwrap_or_default().iter().map(elements).sum();
                let mut options = StatisticsOptions::new();
                options.scope = scope;
                let compute = || Ok(results::from_statistics(&table.statistics(options)?));
                self.answer_with(rows * size_of::<f64>() * elements, compute)
            }
            Call::LeRobotMeta { table, fps } => self.answer_with(0, || {
                let Some(make) = shared.lerobot_meta else {
                    bail!(InvalidInput, "only `replaydb serve` describes tables to LeRobot");
                };
                let (names, files): (Vec<_>, Vec<_>) =
                    make(&self.table(&table)?, fps)?.into_iter().unzip();
                let column = WireArray::copy_of(extras::FILES, &Value::byte_strings(&files), false);
                Ok((names, Sheet { rows: files.len(), columns: vec![column] }))
            }),
            Call::Write { to, sequence, timeout } => {
                let (table, client) = (self.table(&to.table)?, self.client()?);
                let (written, epoch) = shared.write(
                    (&table, client),
                    (&to, sequence),
                    &self.sheet,
                    duration(timeout),
                )?;
                self.epoch.set(epoch);
                self.answer(written)
            }
            Call::AwaitRoom { table, steps, timeout } => {
                self.answer(self.table(&table)?.await_room(steps, duration(timeout))?)
            }
            Call::Extend { table, stream, priorities, timeout } => {
                let (table, timeout) = (self.table(&table)?, duration(timeout));
                self.extend(&table, stream.unwrap_or(0), priorities, timeout)
            }
            Call::Update { table, epoch, doubt } => self.update(&self.table(&table)?, epoch, doubt),
            Call::UpdatePriorities { table, epoch, doubt } => {
                let (ids, priorities) =
                    (self.sheet.numbers(ID)?, self.sheet.numbers(extras::PRIORITIES)?);
                let (table, check) = (self.table(&table)?, || self.check_ids(&ids, epoch, doubt));
                self.answer_update(table.update_priorities_if(&ids, &priorities, check)?)
            }
            Call::Remove { table, epoch, doubt } => {
                let (table, ids) = (self.table(&table)?, self.sheet.numbers(ID)?);
                let live = table.remove_if(&ids, || self.check_ids(&ids, epoch, doubt))?;
                // It has been committed, so there is no number by which to miss it later.
                self.answer_update((live as usize, 0))
            }
            Call::SetAttributes { table, episode } => {
                let attributes = decode_attributes(&self.sheet.numbers::<u8>(extras::ATTRIBUTES)?)?;
                self.answer(self.table(&table)?.set_attributes(episode, &attributes)?)
            }
            Call::AddField { table, is_mutable } => {
                let given = (self.sheet.rows == 1).then(|| self.sheet.fields_at(0));
                let Some([(name, default)]) = given.as_deref() else {
                    return Err(error!(InvalidInput, "a new field is one row of one column").into());
                };
                self.answer(self.table(&table)?.add_field(name, default.clone(), is_mutable)?)
            }
            Call::CopyFrom { table, source, selection } => {
                self.answer(self.table(&table)?.copy_from(&self.table(&source)?, &selection)?)
            }
            Call::Sample { table, batch_size, options, timeout } => {
                let sampler = self.table(&table)?.sampler(*options.unwrap_or_default())?;
                self.draw((vec![sampler], None), batch_size, duration(timeout), false)
            }
            Call::NewSampler(new) => self.answer(self.make_sampler(*new)?),
            Call::SetBeta { sampler, beta } => self.answer(self.sampler(sampler)?.set_beta(beta)?),
            Call::Draw(request) => {
                let Draw { samplers, shares, batch_size, timeout, is_local, .. } = request;
                shared.blocks.take_back(&request.returned);
                let samplers = samplers.into_iter().map(|number| self.sampler(number));
                let samplers = samplers.collect::<Result<_, _>>()?;
                let draw =
                    || self.draw((samplers, shares), batch_size, duration(timeout), is_local);
                match request.number {
                    Some(number) => self.draw_once(number, &request.settled, draw),
                    None => draw(),
                }
            }
            Call::Block { name } => self.answer_with(0, || Ok(((), shared.blocks.contents(name)?))),
            Call::Commit => self.answer(db.commit()?),
            Call::Checkpoint { name, keep_last } => {
                let state = self.sheet.numbers(extras::STATE)?;
                shared.db.note_trainer(self.client()?, !state.is_empty())?;
                self.answer(db.checkpoint_keeping_last(&name, &state, keep_last)?)
            }
            Call::Checkpoints => {
                let all = db.checkpoints()?.into_iter();
                self.answer(Vec::from_iter(
                    all.map(|c| (c.name, c.created, c.state_bytes, c.is_resume_point)),
                ))
            }
            Call::CheckpointState { checkpoint } => self.answer_with(0, || {
                Ok(((), Sheet::of_bytes(extras::STATE, &db.checkpoint_state(&checkpoint)?)))
            }),
            Call::Restore { options, or_begin } => {
                self.answer_with(0, || self.restore(&options, or_begin))
            }
            Call::UndoRestore => {
                shared.rewind(|db, _| Ok((db.undo_restore_for(self.client)?, true)))?;
                self.epoch.set(shared.epoch());
                self.answer(())
            }
            Call::Compact => self.answer(db.compact(Default::default())?),
        }?)
    }

    /// The result is whether the sheet has the trainer's bytes, and the notices.
    fn restore(&self, options: &RestoreOptions, or_begin: bool) -> Result<(impl Serialize, Sheet)> {
        let (state, notices) = self.shared.rewind(|db, is_connected| {
            if !or_begin {
                let state = db.restore_for(self.client, options, is_connected)?;
                return Ok(((Some(state), Vec::new()), true));
            }
            let (resumed, has_rewound) = db.resume_for(self.client()?, options, is_connected)?;
            Ok(((resumed.state, resumed.notices), has_rewound))
        })?;
        self.epoch.set(self.shared.epoch());
        Ok(((state.is_some(), notices), Sheet::of_bytes(extras::STATE, &state.unwrap_or_default())))
    }

    fn answer(&self, result: impl Serialize) -> Result<Answer> {
        let json = to_json(&Reply { epoch: self.epoch.get(), result, rows: 0 })?;
        Ok(Answer { json, sheet: None })
    }

    fn answer_with<T: Serialize>(
        &self,
        expected_bytes: usize,
        make: impl FnOnce() -> Result<(T, Sheet)>,
    ) -> Result<Answer> {
        let reserved = self.reserve(expected_bytes, None)?;
        self.answer_in(reserved, make()?)
    }

    fn reserve(&self, bytes: usize, deadline: Option<Instant>) -> Result<Reservation> {
        self.shared.replies.take(bytes, deadline).inspect(|_| self.epoch.set(self.shared.epoch()))
    }

    fn hand_out(&self, ids: &[u64]) {
        self.shared.handouts.lock().note_read(self.epoch.get(), ids);
    }

    fn answer_in(
        &self,
        mut reserved: Reservation,
        (result, sheet): (impl Serialize, Sheet),
    ) -> Result<Answer> {
        reserved.correct(sheet.bytes());
        let json = to_json(&Reply { epoch: self.epoch.get(), result, rows: sheet.rows })?;
        Ok(Answer { json, sheet: Some((sheet, reserved)) })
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
        self.shared.attendance.sampler(self.client()?, number)
    }

    fn make_sampler(&self, new: NewSampler) -> Result<()> {
        let (client, is_saved) = (self.client()?, new.options.name.is_some());
        self.shared.attendance.drop_samplers(client, &new.dropped);
        let sampler = self.table(&new.table)?.sampler(new.options)?;
        if !is_saved {
            sampler.skip_batches(new.batches.into());
        }
        new.beta.into_iter().try_for_each(|beta| sampler.set_beta(beta))?;
        self.shared.attendance.keep_sampler(client, new.number, sampler)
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
        let Some(ids) = self.sheet.extra(ID).filter(|_| self.sheet.rows == 1) else {
            bail!(InvalidInput, "an update is one row, with the ids as an extra");
        };
        let (ids, values) = (ids.value(0..1, &ids.head.shape), self.sheet.fields_at(0));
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
            priority_column.as_ref().map(|name| self.sheet.numbers(name)).transpose()?;
        let mut values: Vec<(&str, Value)> = self.sheet.whole_fields();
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
        options: &GetOptions,
        read: impl FnOnce() -> Result<Batch>,
    ) -> Result<Answer> {
        let empty = table.get_with(&[], options)?;
        let width = |(_, a): (_, &Array)| Field::new("", a.dtype(), &a.shape()[1..]).width();
        let bytes = steps.saturating_mul(empty.iter().filter_map(width).sum());
        self.answer_with(bytes, || Ok(((), results::from_batch(read()?, false))))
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
        let (mut batch, reserved) = match &mix {
            // What a mix gathers is not yet its batch.
            Some(mix) => mix.sample_reserving(count, timeout, reserve),
            None if is_local => {
                blocks.gather_into(|| first.sample_reserving(count, timeout, reserve))
            }
            None => first.sample_reserving(count, timeout, reserve),
        }?;
        batch.step_ids.iter().chain([&batch.ids]).for_each(|ids| self.hand_out(ids));
        let lent = if is_local { blocks.lend(&mut batch) } else { Vec::new() };
        self.answer_in(reserved, (lent, results::from_batch(batch, true)))
    }

    /// A client that has lost its connection asks again for the steps that it has used up.
    fn draw_once(
        &self,
        number: u64,
        settled: &[u64],
        draw: impl FnOnce() -> Result<Answer>,
    ) -> Result<Answer> {
        let kept = self.shared.attendance.kept_draw(self.client()?, number, settled);
        let mut kept = loop {
            match kept.try_lock_for(interrupt::TURN) {
                Some(kept) => break kept,
                None => interrupt::check()?,
            }
        };
        if let Some((json, sheet)) = kept.clone() {
            let reserved = self.reserve(sheet.bytes(), None)?;
            return Ok(Answer { json, sheet: Some((sheet, reserved)) });
        }
        draw().inspect(|Answer { json, sheet }| {
            *kept = sheet.as_ref().map(|(sheet, _)| (json.clone(), sheet.clone()));
        })
    }

    fn metrics(&self) -> Result<Metrics> {
        let mut metrics = self.shared.db.metrics()?;
        let server = metrics.server.insert(ServerMetrics::default());
        server.uptime_seconds = self.shared.started.elapsed().as_secs_f64();
        server.clients = self.shared.attendance.connected();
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
