//! Carrying out one call. No call names a file.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::Shared;
use super::budget::Share;
use crate::data::{Field, Steps, Value};
use crate::database::{Database, Freshness, RestoreOptions, Resumed};
use crate::error::{Result, bail, error};
use crate::limits::check_name;
use crate::metrics::{Metrics, ServerMetrics};
use crate::read::Batch;
use crate::remote::frame::{Column, Frame};
use crate::remote::protocol::{
    Call, Failure, Hello, NewSampler, Reply, TableInfo, VERSION, duration, extras, to_json,
};
use crate::remote::results::{self, ID};
use crate::remote::specs::FieldSpec;
use crate::sample::{Mix, Sampler};
use crate::table::{Author, FIRST_CLIENT_STREAM, StatisticsOptions, Table};

pub(super) struct Answer {
    pub json: Vec<u8>,
    pub frame: Option<(Frame, Share)>,
}

/// One call under way.
pub(super) struct Job<'a> {
    pub shared: &'a Shared,
    pub client: Option<u128>,
    /// Read before the work, so that ids are never marked as newer than they are.
    pub epoch: u64,
    pub frame: Frame,
}

impl Job<'_> {
    pub fn run(&self, call: Call) -> Result<Answer, Failure> {
        let (shared, db) = (self.shared, &self.db());
        Ok(match call {
            Call::Hello | Call::Attend => self.answer(Hello {
                version: VERSION,
                run: shared.run,
                applied: self.client.map_or(Ok(0), |client| shared.applied(client))?,
                max_request_bytes: shared.max_request_bytes,
                probe: shared.blocks.probe(),
            }),
            Call::Leave => {
                self.answer(shared.forget(self.client()?).and_then(|()| db.leave_run())?)
            }
            Call::Metrics => self.answer(self.metrics()?),
            Call::Tables => self.answer(db.tables()?.iter().map(info).collect::<Vec<_>>()),
            Call::Table { table, settings } => {
                let table = db.table_with(&table, settings.into_options()?)?;
                // A client does not make its tables again after a crash.
                if !is_committed(&table)? {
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
                    Ok(((), Frame { rows: ids.len(), columns: vec![Column::extra(ID, &ids)] }))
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
                let len = table.read(Freshness::Latest, |state| {
                    let all = state.episodes();
                    Ok(all.episode_ids.number_of(id).map_or(0, |number| all.live_len(number)))
                })?;
                self.read(&table, len as usize, fields, |fields| table.episode(id, fields))
            }
            Call::Statistics { table, fields, episodes } => {
                let options = fields.into_iter().fold(StatisticsOptions::new(), |o, f| o.fields(f));
                let options = episodes.into_iter().fold(options, |o, ids| o.episodes(ids));
                let table = self.table(&table)?;
                self.answer_with(0, || Ok(results::from_statistics(&table.statistics(options)?)))
            }
            Call::Write { table, kind, sequence, timeout } => {
                let (writer, timeout) = ((&self.table(&table)?, self.client()?), duration(timeout));
                self.answer(shared.write(writer, (kind, sequence), &self.frame, timeout)?)
            }
            Call::AwaitRoom { table, steps, timeout } => {
                let (table, timeout) = (self.table(&table)?, duration(timeout));
                self.answer(table.change_when_admitted(timeout, |state| state.admit_write(steps))?)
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
            Call::Update { table, epoch } => self.update(&self.table(&table)?, epoch),
            Call::UpdatePriorities { table, epoch } => {
                let (ids, priorities) =
                    (self.frame.numbers(ID)?, self.frame.numbers(extras::PRIORITIES)?);
                let table = self.table(&table)?;
                self.answer(table.write(|state| {
                    self.check_epoch(epoch)
                        .and_then(|()| table.set_priorities(state, &ids, &priorities))
                })?)
            }
            Call::Sample { table, batch_size, options, timeout } => {
                let sampler =
                    self.table(&table)?.sampler(options.unwrap_or_default().into_options())?;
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
            Call::Draw { samplers, shares, batch_size, timeout, is_local, returned } => {
                shared.blocks.take_back(&returned);
                let samplers = samplers.into_iter().map(|number| self.sampler(number));
                let samplers = samplers.collect::<Result<_, _>>()?;
                self.draw((samplers, shares), batch_size, duration(timeout), is_local)
            }
            Call::Block { name } => self.answer_with(0, || Ok(((), shared.blocks.contents(name)?))),
            Call::Commit => self.answer(db.commit()?),
            Call::Checkpoint { name, keep_last } => {
                let has_state = !self.frame.columns.is_empty();
                let state = if has_state { self.frame.numbers(extras::STATE)? } else { Vec::new() };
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
            Call::Restore { name, tables, keep_open, or_begin } => self.answer_with(0, || {
                let options = RestoreOptions { name, tables, keep_open };
                let Resumed { state, notices } = match or_begin {
                    true => self.resume(options)?,
                    false => {
                        Resumed { state: Some(db.restore_with(&options)?), notices: Vec::new() }
                    }
                };
                shared.cut_episodes_of_the_departed()?;
                let result = (state.is_some(), notices);
                Ok((result, Frame::of_bytes(extras::STATE, &state.unwrap_or_default())))
            }),
            Call::UndoRestore => {
                self.answer(db.undo_restore().and_then(|()| shared.cut_episodes_of_the_departed())?)
            }
            Call::Compact => self.answer(db.compact(Default::default())?),
        }?)
    }

    fn answer(&self, result: impl Serialize) -> Result<Answer> {
        Ok(Answer { json: to_json(&Reply { epoch: self.epoch, result, rows: 0 })?, frame: None })
    }

    fn answer_with<T: Serialize>(
        &self,
        expected_bytes: usize,
        make: impl FnOnce() -> Result<(T, Frame)>,
    ) -> Result<Answer> {
        let share = self.shared.replies.take(expected_bytes, None)?;
        self.answer_in(share, make()?)
    }

    fn answer_in(
        &self,
        mut share: Share,
        (result, frame): (impl Serialize, Frame),
    ) -> Result<Answer> {
        share.correct(frame.bytes());
        let json = to_json(&Reply { epoch: self.epoch, result, rows: frame.rows })?;
        Ok(Answer { json, frame: Some((frame, share)) })
    }

    fn client(&self) -> Result<u128> {
        self.client
            .ok_or_else(|| error!(InvalidInput, "this call is only for replaydb's own clients"))
    }

    fn table(&self, name: &str) -> Result<Table> {
        check_name("table", name)?;
        let core = self.shared.db.session.find_table(name);
        Ok(self.db().handle_of(core.ok_or_else(|| error!(NotFound, "there is no table {name:?}"))?))
    }

    /// The database, which knows who is calling.
    fn db(&self) -> Database {
        self.shared.db.on_behalf_of(self.client.map_or(Author::Outsider, Author::Client))
    }

    /// Of the open episodes, only the caller's own are its to cut.
    fn resume(&self, options: RestoreOptions) -> Result<Resumed> {
        let (client, keep_open) = (self.client()?, options.keep_open);
        let is_connected = |other| self.shared.clients.is_connected(other);
        let resumed = self.db().resume_among(&options.keep_open(true), is_connected)?;
        if !keep_open {
            self.shared.free_streams_of(client)?;
        }
        Ok(resumed)
    }

    fn sampler(&self, number: u64) -> Result<Sampler, Failure> {
        self.shared.clients.sampler(self.client()?, number)
    }

    fn make_sampler(&self, number: u64, new: NewSampler) -> Result<()> {
        let options = new.options.into_options();
        let is_saved = options.name.is_some();
        let sampler = self.table(&new.table)?.sampler(options)?;
        if !is_saved {
            sampler.skip_batches(new.batches.into());
        }
        self.shared.clients.keep_sampler(self.client()?, number, sampler)
    }

    /// To be called while a table is held, when no restore can come in between.
    fn check_epoch(&self, given: u64) -> Result<()> {
        let epoch = self.shared.db.session.epoch.load(SeqCst);
        if given != epoch {
            bail!(
                StaleIds,
                "the ids are of epoch {given}, before a restore or a crash; it is now {epoch}"
            );
        }
        Ok(())
    }

    fn update(&self, table: &Table, epoch: u64) -> Result<Answer> {
        let Some(ids) = self.frame.extra(ID).filter(|_| self.frame.rows == 1) else {
            bail!(InvalidInput, "an update is one row, with the ids as an extra");
        };
        let (ids, values) = (ids.value(0..1, &ids.head.shape), self.frame.fields_at(0));
        self.answer(table.change_when_admitted(None, |state| {
            self.check_epoch(epoch).and_then(|()| state.update(&ids, &values, table.core.ids))
        })?)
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
        self.answer(table.extend(&steps).map(|ids| [ids.start, ids.end])?)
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
        let width = |(_, a): (_, &crate::Array)| Field::new("", a.dtype(), &a.shape()[1..]).width();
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
        let reserve = || self.shared.replies.take(first.expected_bytes(count), deadline);
        let (mut batch, share) = match &mix {
            // What a mix gathers is not yet its batch.
            Some(mix) => mix.sample_reserving(count, timeout, reserve),
            None if is_local => {
                blocks.gather_into(|| first.sample_reserving(count, timeout, reserve))
            }
            None => first.sample_reserving(count, timeout, reserve),
        }?;
        let lent = if is_local { blocks.lend(&mut batch) } else { Vec::new() };
        self.answer_in(share, (lent, results::from_batch(batch, true)))
    }

    fn metrics(&self) -> Result<Metrics> {
        let server = ServerMetrics {
            uptime_seconds: self.shared.started.elapsed().as_secs_f64(),
            clients: self.shared.clients.connected(),
            reply_bytes: self.shared.replies.taken() as u64,
            shared_bytes: self.shared.blocks.bytes() as u64,
        };
        Ok(Metrics { server: Some(server), ..self.shared.db.metrics()? })
    }
}

/// Whether the last commit has the table, with its settings and its schema.
fn is_committed(table: &Table) -> Result<bool> {
    let (catalog, state) = (table.session.lock_catalog()?, table.core.state.read());
    let saved = catalog.root.tables.get(table.core.ids.table_number());
    Ok(saved
        .is_some_and(|s| s.settings == state.settings && s.rows.is_some() == state.rows.is_some()))
}

fn info(table: &Table) -> TableInfo {
    let state = table.core.state.read();
    TableInfo {
        name: table.name().into(),
        number: table.core.ids.table_number(),
        capacity: table.capacity(),
        can_block_writes: state.settings.limiter.is_some_and(|limiter| limiter.can_block_writes()),
        is_metered: table.core.is_metered,
        steps: state.episodes().live_steps,
        episodes: state.episodes().live_episodes,
        fields: state.schema().map(FieldSpec::all_of),
    }
}
