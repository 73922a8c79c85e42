use std::fmt::{self, Debug};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use engine::model::error::{Context, ErrorKind, Result, bail};
use engine::model::ids::{IdSpace, read_ids};
use engine::model::limits::check_priorities;
use engine::model::{Attributes, Batch, EpisodeInfo, NamedValue, Schema, Step, Steps, Value};
use engine::seam::{Input, check_outline};
use engine::{Autoreset, SamplerOptions, Statistics, StatisticsOptions};

use super::link::Payload;
use super::outbox::Write;
use super::sampler::Sampler;
use super::session::Handle;
use crate::frame::{Draft, Frame, Head, WireArray};
use crate::protocol::{Call, Doubt, Failure, TableInfo, Updated, WriteKind, extras};
use crate::results;
use crate::results::ID;

/// A [`Table`](engine::Table) on a server. Its methods do as those of the same names there.
///
/// A write returns `None` in place of its ids if it has been
/// [held back](super::ConnectOptions::write_batch).
#[derive(Clone)]
pub struct Table {
    pub(super) session: Arc<Handle>,
    /// Only what never changes is used.
    info: Arc<TableInfo>,
}

impl Table {
    pub(super) fn new(session: &Arc<Handle>, info: TableInfo) -> Self {
        Self { session: session.clone(), info: info.into() }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// The most steps that it keeps.
    pub fn capacity(&self) -> Option<u64> {
        self.info.capacity
    }

    fn current(&self) -> Result<TableInfo> {
        self.session.ask_for(&Call::Info { table: self.name().into() })
    }

    /// The fields, or `None` before the first write.
    pub fn schema(&self) -> Result<Option<Schema>> {
        Ok(self.current()?.fields)
    }

    /// The number of live steps.
    pub fn len(&self) -> Result<u64> {
        Ok(self.current()?.steps)
    }

    /// Whether there is no live step.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// The number of episodes that have a live step.
    pub fn num_episodes(&self) -> Result<u64> {
        Ok(self.current()?.episodes)
    }

    /// The ids of the live steps, oldest first.
    pub fn ids(&self) -> Result<Vec<u64>> {
        Ok(self.read(&Call::Ids { table: self.name().into() })?.ids)
    }

    /// The episodes that have a live step, in the order in which they began.
    pub fn episodes(&self) -> Result<Vec<EpisodeInfo>> {
        let call = Call::Episodes { table: self.name().into() };
        results::into_episodes(self.session.ask::<()>(&call, &Payload::default())?.1)
    }

    /// The stored fields of live steps, or only those in `fields`.
    pub fn get(&self, ids: &[u64], fields: Option<&[&str]>) -> Result<Batch> {
        let frame = Frame { rows: ids.len(), columns: vec![WireArray::extra(ID, ids)] };
        let call = Call::Get { table: self.name().into(), fields: owned(fields) };
        // Reading by stale ids does not make them fresh.
        results::into_batch(self.session.ask::<()>(&call, &Payload::of(&frame)?)?.1)
    }

    /// An episode's live steps in order.
    pub fn episode(&self, id: u64, fields: Option<&[&str]>) -> Result<Batch> {
        let call = Call::Episode { table: self.name().into(), id, fields: owned(fields) };
        self.read(&call)
    }

    fn read(&self, call: &Call) -> Result<Batch> {
        let (reply, arrays) = self.session.ask::<()>(call, &Payload::default())?;
        let batch = results::into_batch(arrays)?;
        self.session.ledger.lock().hand_over(reply.epoch, batch.ids.iter().copied());
        Ok(batch)
    }

    /// The mean, standard deviation, minimum and maximum of each element. It reports no progress.
    pub fn statistics(&self, options: StatisticsOptions<'_>) -> Result<Vec<Statistics>> {
        let call = Call::Statistics { table: self.name().into(), scope: options.scope };
        let (reply, arrays) = self.session.ask(&call, &Payload::default())?;
        results::into_statistics(reply.result, &arrays.into_frame())
    }

    /// Writes one step.
    pub fn add(&self, step: &Step<'_>) -> Result<Option<u64>> {
        let Step { values, priority, stream, timeout } = step;
        Input { values, has_time_axis: false, splits: false }.step_count().at(|| self.place())?;
        let priorities = priority.as_ref().map(std::slice::from_ref);
        let steps = Steps { priorities, stream: *stream, timeout: *timeout, ..Steps::new() };
        Ok(self.add_steps(WriteKind::Add, values, &steps, None)?.map(|ids| ids.start))
    }

    /// Writes consecutive steps, all or none.
    pub fn extend(&self, steps: &Steps<'_>) -> Result<Option<Range<u64>>> {
        self.check_rows(steps)?;
        self.add_steps(WriteKind::Extend { splits: steps.splits }, &steps.values, steps, None)
    }

    /// Writes one step of a vector environment.
    pub fn add_vector(
        &self,
        steps: &Steps<'_>,
        autoreset: Autoreset,
        mask: Option<&[bool]>,
    ) -> Result<Option<Range<u64>>> {
        self.check_rows(steps)?;
        let kind = WriteKind::AddVector { autoreset, splits: steps.splits };
        self.add_steps(kind, &steps.values, steps, mask)
    }

    fn check_rows(&self, steps: &Steps<'_>) -> Result<usize> {
        Input { values: &steps.values, has_time_axis: true, splits: false }
            .step_count()
            .at(|| self.place())
    }

    fn add_steps(
        &self,
        kind: WriteKind,
        fields: &[NamedValue<'_>],
        Steps { priorities, stream, timeout, .. }: &Steps<'_>,
        mask: Option<&[bool]>,
    ) -> Result<Option<Range<u64>>> {
        priorities
            .iter()
            .try_for_each(|all| check_priorities(all, all.len(), ""))
            .at(|| self.place())?;
        let mut extras = vec![(extras::STREAM, Value::from(*stream))];
        extras.extend(priorities.map(|priorities| (extras::PRIORITIES, priorities.into())));
        extras.extend(mask.map(|mask| (extras::MASK, mask.into())));
        // A write that a rate limiter holds back must hold back its caller.
        let (table, may_be_batched) = (self.name(), !self.info.can_block_writes);
        let write =
            Write { table, kind, fields, extras: &extras, timeout: *timeout, may_be_batched };
        let Some(([first, end], epoch)) = self.session.write(&write)? else { return Ok(None) };
        let ids = (0..end.saturating_sub(first) as usize).map(|offset| first + offset as u64);
        self.session.ledger.lock().hand_over(epoch, ids);
        Ok(Some(first..end))
    }

    /// Cuts the stream's open episode, if it has one, and adds `attributes` to it.
    pub fn end_episode(&self, stream: u32, attributes: Option<&Attributes>) -> Result<()> {
        let attributes = attributes.map(engine::seam::encode_attributes).transpose()?;
        self.mark(WriteKind::EndEpisode, stream, attributes.as_deref()).map(drop)
    }

    /// Removes the stream's open episode, if it has one, and returns how many steps that was.
    pub fn discard_episode(&self, stream: u32) -> Result<u64> {
        self.mark(WriteKind::DiscardEpisode, stream, None)
    }

    fn mark(&self, kind: WriteKind, stream: u32, attributes: Option<&[u8]>) -> Result<u64> {
        let mut extras = vec![(extras::STREAM, Value::from(stream))];
        extras.extend(attributes.map(|bytes| (extras::ATTRIBUTES, bytes.into())));
        let (table, fields) = (self.name(), &[]);
        let write =
            Write { table, kind, fields, extras: &extras, timeout: None, may_be_batched: false };
        Ok(self.session.write(&write)?.map_or(0, |([_, count], _)| count))
    }

    /// Removes every step, and commits.
    pub fn clear(&self) -> Result<()> {
        self.session.ask_once::<()>(&Call::Clear { table: self.name().into() }).map(drop)
    }

    /// Sets priorities, and returns how many of the ids were live. Ids that this client got before
    /// a restore or a crash refuse the whole call, with [`ErrorKind::StaleIds`]. The next
    /// [commit](super::Client::commit) reports a refusal too.
    pub fn update_priorities(&self, ids: &[u64], priorities: &[f32]) -> Result<usize> {
        check_priorities(priorities, ids.len(), "ids").at(|| self.place())?;
        let columns =
            vec![WireArray::extra(ID, ids), WireArray::extra(extras::PRIORITIES, priorities)];
        let call = |table, epoch, doubt| Call::UpdatePriorities { table, epoch, doubt };
        self.change_by_id(ids, call, &Frame { rows: ids.len(), columns })
    }

    /// Overwrites mutable fields. Ids are refused as by [`Self::update_priorities`].
    pub fn update<'a>(&self, ids: impl Into<Value<'a>>, values: &Steps<'_>) -> Result<usize> {
        values.check_only_values().at(|| self.place())?;
        let ids = ids.into();
        let numbers = read_ids(&ids).at(|| format!("{}: ids", self.place()))?;
        if let Some((name, _)) = values.values.iter().find(|(_, value)| !value.fills_its_shape()) {
            bail!(
                InvalidInput,
                "{}: field {name:?} has the wrong length for its shape",
                self.place()
            );
        }
        let column = |name, value: &Value<'_>, is_extra| {
            let mut draft = Draft::new(Head::of(name, value, is_extra));
            draft.push(value);
            draft.finish()
        };
        let fields = values.values.iter().map(|(name, value)| column(name, value, false));
        let frame = Frame { rows: 1, columns: fields.chain([column(ID, &ids, true)]).collect() };
        self.change_by_id(
            &numbers,
            |table, epoch, doubt| Call::Update { table, epoch, doubt },
            &frame,
        )
    }

    fn change_by_id(
        &self,
        ids: &[u64],
        call: fn(String, u64, Option<Doubt>) -> Call,
        frame: &Frame,
    ) -> Result<usize> {
        let session = &self.session;
        session.check_size(frame.bytes())?;
        let payload = Payload::of(frame)?;
        session.check_size(payload.bytes())?;
        let attempt = || loop {
            let run = session.send_writes_for_reading()?;
            let mut ledger = session.ledger.lock();
            let epoch = ledger.epoch();
            let call = call(self.name().into(), epoch, ledger.doubt(ids));
            drop(ledger);
            match session.attempt::<Updated>(&call, &payload, run) {
                Ok((reply, _)) => {
                    session.updates.lock().note_made(run, reply.result.number);
                    return Ok(reply.result.live);
                }
                // A client that gets its ids from another process learns of a new epoch only here.
                Err(Failure::Refused(error)) if error.kind() == ErrorKind::StaleIds => {
                    session.greet()?;
                    if session.ledger.lock().epoch() == epoch {
                        return Err(error.into());
                    }
                }
                Err(failure) => return Err(failure),
            }
        };
        let outcome = session.persist(attempt);
        session.has_changes.store(true, SeqCst);
        outcome.inspect_err(|error| {
            if error.kind() != ErrorKind::Interrupted {
                session.updates.lock().note_refused(error);
            }
        })
    }

    /// Makes a sampler, or takes up a named one where it was.
    pub fn sampler(&self, options: SamplerOptions) -> Result<Sampler> {
        Sampler::new(self.clone(), options)
    }

    /// As [`crate::Table::check_outline`].
    #[doc(hidden)]
    pub fn check_outline(&self, steps: &Steps<'_>, leading: &[usize]) -> Result<()> {
        check_outline(None, &steps.values, leading).at(|| self.place())?;
        let bytes = |(_, value): &NamedValue| {
            value
                .shape
                .iter()
                .fold(value.dtype.size().unwrap_or(8), |bytes, &side| bytes.saturating_mul(side))
        };
        self.session.check_size(steps.values.iter().map(bytes).fold(0, usize::saturating_add))
    }

    pub(super) fn is_metered(&self) -> bool {
        self.info.is_metered
    }

    pub(super) fn uses_up_steps(&self) -> bool {
        self.info.uses_up_steps
    }

    pub(super) fn id_space(&self) -> IdSpace {
        IdSpace::of_table(self.info.number)
    }

    pub(super) fn place(&self) -> String {
        format!("{}: table {:?}", self.session.address, self.name())
    }
}

fn owned(names: Option<&[&str]>) -> Option<Vec<String>> {
    names.map(|names| names.iter().map(|&name| name.into()).collect())
}

impl Debug for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.place())
    }
}
