use std::fmt::{self, Debug};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use engine::model::ids::{IdSpace, read_ids};
use engine::model::limits::check_priorities;
use engine::model::{
    Attributes, Batch, Context, EpisodeInfo, Error, ErrorKind, NamedValue, Result, Step, Steps,
    Value, bail, error,
};
use engine::seam::{Input, WriteKind, check_outline, decode_attributes, encode_attributes};
use engine::{
    Autoreset, GetOptions, SamplerOptions, Scan, Selection, Statistics, StatisticsOptions,
};
use serde::de::DeserializeOwned;

use super::backlog::WriteRow;
use super::connection::SharedConnection;
use super::sampler::Sampler;
use crate::message::Payload;
use crate::protocol::{Call, Doubt, Failure, PlainCall, TableInfo, Target, Updated, extras};
use crate::results::{self, ID};
use crate::sheet::{Sheet, WireArray};

/// A [`Table`](engine::Table) on a server. Its methods do as those of the same names there.
///
/// A write returns `None` in place of its ids if it has been
/// [held back](super::ConnectOptions::write_batch).
///
/// # Errors
/// Each call fails as the embedded one does, and [as any call to a server can](crate#errors).
#[derive(Clone)]
pub struct Table {
    pub(super) connection: Arc<SharedConnection>,
    /// Only what never changes is used.
    pub(super) info: Arc<TableInfo>,
}

#[expect(clippy::missing_errors_doc, reason = "the type's docs say it for all its calls")]
impl Table {
    pub(super) fn new(connection: &Arc<SharedConnection>, info: TableInfo) -> Self {
        Self { connection: connection.clone(), info: info.into() }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.info.name
    }

    /// The most steps that it keeps. If the server cannot tell, as it was when this table was got.
    pub fn capacity(&self) -> Option<u64> {
        let call = Call::Capacity { table: self.name().into() };
        self.connection.ask_for(&call).unwrap_or(self.info.capacity)
    }

    pub(crate) fn send<T: DeserializeOwned>(&self, call: PlainCall) -> Result<T> {
        self.connection.send_plain(Target::Table(self.name().into()), call)
    }

    /// The ids of the live steps, oldest first.
    pub fn ids(&self) -> Result<Vec<u64>> {
        Ok(self.read::<()>(&Call::Ids { table: self.name().into() })?.0.ids)
    }

    /// The episodes that have a live step, in the order in which they began.
    pub fn episodes(&self) -> Result<Vec<EpisodeInfo>> {
        let call = Call::Episodes { table: self.name().into() };
        results::into_episodes(self.connection.ask::<()>(&call, &Payload::default())?.1)
    }

    /// The stored fields of live steps, or only those in `fields`.
    pub fn get(&self, ids: &[u64], fields: Option<&[&str]>) -> Result<Batch> {
        self.get_with(ids, &GetOptions::only(fields))
    }

    /// As [`Self::get`], with windows and with images of other shapes.
    pub fn get_with(&self, ids: &[u64], options: &GetOptions) -> Result<Batch> {
        let options = options.clone().into();
        self.read_by_id(ids, &Call::Get { table: self.name().into(), fields: None, options })
    }

    /// The priorities of live steps.
    pub fn priorities(&self, ids: &[u64]) -> Result<Vec<f32>> {
        let sent = self.read_by_id(ids, &Call::Priorities { table: self.name().into() })?;
        Ok(sent.values("priority")?.to_vec())
    }

    /// The episode of each live step, and its position there.
    pub fn locate(&self, ids: &[u64]) -> Result<(Vec<u64>, Vec<u64>)> {
        let sent = self.read_by_id(ids, &Call::Locate { table: self.name().into() })?;
        Ok((sent.values("episode")?.to_vec(), sent.values("position")?.to_vec()))
    }

    /// Reading by stale ids does not make them fresh.
    fn read_by_id(&self, ids: &[u64], call: &Call) -> Result<Batch> {
        results::into_batch(self.connection.ask::<()>(call, &Payload::of(&sheet_of(ids))?)?.1)
    }

    /// Removes steps, and commits. Ids are refused as by [`Self::update_priorities`].
    pub fn remove(&self, ids: &[u64]) -> Result<u64> {
        let call = |table, epoch, doubt| Call::Remove { table, epoch, doubt };
        Ok(self.change_by_id(ids, call, &sheet_of(ids))? as u64)
    }

    /// Adds attributes to an episode or, with `None`, to the table, and commits.
    pub fn set_attributes(&self, episode: Option<u64>, attributes: &Attributes) -> Result<()> {
        let sheet = Sheet::of_bytes(extras::ATTRIBUTES, &encode_attributes(attributes)?);
        let call = Call::SetAttributes { table: self.name().into(), episode };
        self.connection.ask::<()>(&call, &Payload::of(&sheet)?).map(drop)
    }

    /// Adds a field whose every step has `default`, and commits.
    pub fn add_field<'a>(
        &self,
        name: &str,
        default: impl Into<Value<'a>>,
        is_mutable: bool,
    ) -> Result<()> {
        let default = default.into();
        if !default.fills_its_shape() {
            bail!(InvalidInput, "{}: the default has the wrong length for its shape", self.place());
        }
        let sheet = Sheet { rows: 1, columns: vec![WireArray::one_row(name, &default, false)] };
        let call = Call::AddField { table: self.name().into(), is_mutable };
        self.connection.change_once(&call, &Payload::of(&sheet)?)
    }

    /// Adds episodes of a table of the same server, and commits. Returns how many steps that was.
    pub fn copy_from(&self, source: &Self, selection: &Selection) -> Result<u64> {
        if source.connection.address != self.connection.address {
            return Err(across_servers());
        }
        let (table, selection) = (self.name().into(), selection.clone());
        source.connection.persist(|| source.connection.send_writes_for_reading())?;
        let call = Call::CopyFrom { table, source: source.name().into(), selection };
        self.connection.change_once(&call, &Payload::default())
    }

    /// The live steps in order, a few megabytes at a time.
    pub fn scan(&self, selection: &Selection) -> Result<Scan> {
        let (own, selection) = (self.clone(), selection.clone());
        Scan::new(Box::new(move |cursor| {
            let (table, selection, cursor) =
                (own.name().into(), selection.clone(), cursor.cloned());
            own.read(&Call::Scan { table, selection, cursor })
        }))
    }

    /// The table's own attributes.
    pub fn attributes(&self) -> Result<Attributes> {
        let call = Call::Attributes { table: self.name().into() };
        let sent = results::into_batch(self.connection.ask::<()>(&call, &Payload::default())?.1)?;
        let encoded = sent.get("attributes").and_then(|array| array.items().first());
        decode_attributes(encoded.map_or(&[][..], Vec::as_slice))
    }

    /// An episode's live steps in order.
    pub fn episode(&self, id: u64, fields: Option<&[&str]>) -> Result<Batch> {
        let call = Call::Episode { table: self.name().into(), id, fields: owned(fields) };
        Ok(self.read::<()>(&call)?.0)
    }

    fn read<T: DeserializeOwned>(&self, call: &Call) -> Result<(Batch, T)> {
        let (reply, arrays) = self.connection.ask(call, &Payload::default())?;
        let batch = results::into_batch(arrays)?;
        self.connection.ledger.lock().hand_over(reply.epoch, batch.ids.iter().copied());
        Ok((batch, reply.result))
    }

    /// The mean, standard deviation, minimum and maximum of each element. It reports no progress.
    pub fn statistics(&self, options: StatisticsOptions<'_>) -> Result<Vec<Statistics>> {
        let call = Call::Statistics { table: self.name().into(), scope: options.scope };
        let (reply, arrays) = self.connection.ask(&call, &Payload::default())?;
        results::into_statistics(reply.result, &arrays.into_sheet())
    }

    /// The files, by name, through which the Python package lets LeRobot read this table.
    #[doc(hidden)]
    pub fn lerobot_meta(&self, fps: Option<f64>) -> Result<Vec<(String, Vec<u8>)>> {
        let call = Call::LeRobotMeta { table: self.name().into(), fps };
        let (sent, names) = self.read::<Vec<String>>(&call)?;
        let files = sent.get(extras::FILES).into_iter().flat_map(|array| array.items());
        Ok(names.into_iter().zip(files.cloned()).collect())
    }

    /// Writes one step.
    pub fn add(&self, step: &Step<'_>) -> Result<Option<u64>> {
        let Step { values, priority, stream, timeout } = step;
        let priorities = priority.as_ref().map(std::slice::from_ref);
        let steps = Steps { priorities, stream: *stream, timeout: *timeout, ..Steps::new() };
        Ok(self.add_steps(WriteKind::Add, values, &steps, None)?.map(|ids| ids.start))
    }

    /// Writes consecutive steps, all or none.
    pub fn extend(&self, steps: &Steps<'_>) -> Result<Option<Range<u64>>> {
        self.add_steps(WriteKind::Extend, &steps.values, steps, None)
    }

    /// Writes one step of a vector environment.
    pub fn add_vector(
        &self,
        steps: &Steps<'_>,
        autoreset: Autoreset,
        mask: Option<&[bool]>,
    ) -> Result<Option<Range<u64>>> {
        self.add_steps(WriteKind::AddVector(autoreset), &steps.values, steps, mask)
    }

    fn add_steps(
        &self,
        kind: WriteKind,
        values: &[NamedValue<'_>],
        steps: &Steps<'_>,
        mask: Option<&[bool]>,
    ) -> Result<Option<Range<u64>>> {
        let &Steps { priorities, stream, timeout, splits, .. } = steps;
        let input = Input { values, has_time_axis: kind != WriteKind::Add, splits: false };
        let check = |all: &[f32]| check_priorities(all, all.len(), "");
        input.step_count().and_then(|_| priorities.map_or(Ok(()), check)).at(|| self.place())?;
        let mut extras = vec![(extras::STREAM, Value::from(stream))];
        extras.extend(priorities.map(|priorities| (extras::PRIORITIES, priorities.into())));
        extras.extend(mask.map(|mask| (extras::MASK, mask.into())));
        let (table, may_be_batched) = (self.name(), true);
        let (fields, extras) = (values, &extras[..]);
        let write = WriteRow { table, kind, splits, fields, extras, timeout, may_be_batched };
        let Some(([first, end], epoch)) = self.connection.write(&write)? else { return Ok(None) };
        let ids = (0..end.saturating_sub(first) as usize).map(|offset| first + offset as u64);
        self.connection.ledger.lock().hand_over(epoch, ids);
        Ok(Some(first..end))
    }

    /// Cuts the stream's open episode, if it has one, and adds `attributes` to it.
    pub fn end_episode(&self, stream: u32, attributes: Option<&Attributes>) -> Result<()> {
        let attributes = attributes.map(encode_attributes).transpose()?;
        self.mark(WriteKind::EndEpisode, stream, attributes.as_deref()).map(drop)
    }

    /// Removes the stream's open episode, if it has one, and returns how many steps that was.
    pub fn discard_episode(&self, stream: u32) -> Result<u64> {
        self.mark(WriteKind::DiscardEpisode, stream, None)
    }

    fn mark(&self, kind: WriteKind, stream: u32, attributes: Option<&[u8]>) -> Result<u64> {
        let mut extras = vec![(extras::STREAM, Value::from(stream))];
        extras.extend(attributes.map(|bytes| (extras::ATTRIBUTES, bytes.into())));
        let (table, fields, extras, timeout) = (self.name(), &[], &extras[..], None);
        let write =
            WriteRow { table, kind, splits: false, fields, extras, timeout, may_be_batched: false };
        Ok(self.connection.write(&write)?.map_or(0, |([_, count], _)| count))
    }

    /// Sets priorities, and returns how many of the ids were live. Ids that this client got before
    /// a restore or a crash refuse the whole call, with [`ErrorKind::StaleIds`]. The next
    /// [commit](super::Client::commit) reports a refusal too.
    pub fn update_priorities(&self, ids: &[u64], priorities: &[f32]) -> Result<usize> {
        check_priorities(priorities, ids.len(), "ids").at(|| self.place())?;
        let columns =
            vec![WireArray::extra(ID, ids), WireArray::extra(extras::PRIORITIES, priorities)];
        let call = |table, epoch, doubt| Call::UpdatePriorities { table, epoch, doubt };
        self.change_by_id(ids, call, &Sheet { rows: ids.len(), columns })
    }

    /// Overwrites mutable fields. Ids are refused as by [`Self::update_priorities`].
    pub fn update<'a>(&self, ids: impl Into<Value<'a>>, values: &Steps<'_>) -> Result<usize> {
        values.check_only_values().at(|| self.place())?;
        let ids = ids.into();
        let numbers = read_ids(&ids).at(|| format!("{}: ids", self.place()))?;
        if let Some((name, _)) = values.values.iter().find(|(_, value)| !value.fills_its_shape()) {
            let place = self.place();
            bail!(InvalidInput, "{place}: field {name:?} has the wrong length for its shape");
        }
        let fields =
            values.values.iter().map(|(name, value)| WireArray::one_row(name, value, false));
        let columns = fields.chain([WireArray::one_row(ID, &ids, true)]).collect();
        let call = |table, epoch, doubt| Call::Update { table, epoch, doubt };
        self.change_by_id(&numbers, call, &Sheet { rows: 1, columns })
    }

    fn change_by_id(
        &self,
        ids: &[u64],
        call: fn(String, u64, Option<Doubt>) -> Call,
        sheet: &Sheet,
    ) -> Result<usize> {
        let connection = &self.connection;
        connection.check_size(sheet.bytes())?;
        let payload = Payload::of(sheet)?;
        connection.check_size(payload.bytes())?;
        let attempt = || loop {
            let launch = connection.send_writes_for_reading()?;
            let mut ledger = connection.ledger.lock();
            let epoch = ledger.epoch();
            let call = call(self.name().into(), epoch, ledger.doubt(ids));
            drop(ledger);
            match connection.attempt::<Updated>(&call, &payload, launch) {
                Ok((reply, _)) => {
                    connection.updates.lock().note_made(launch, reply.result.number);
                    return Ok(reply.result.live);
                }
                // A client that gets its ids from another process learns of a new epoch only here.
                Err(Failure::Refused(error)) if error.kind() == ErrorKind::StaleIds => {
                    connection.greet()?;
                    if connection.ledger.lock().epoch() == epoch {
                        return Err(error.into());
                    }
                }
                Err(failure) => return Err(failure),
            }
        };
        let outcome = connection.persist(attempt);
        connection.has_changes.store(true, SeqCst);
        outcome.inspect_err(|error| {
            if error.kind() != ErrorKind::Interrupted {
                connection.updates.lock().note_refused(error);
            }
        })
    }

    /// Makes a sampler, or takes up a named one where it was.
    pub fn sampler(&self, options: SamplerOptions) -> Result<Sampler> {
        Sampler::new(self.clone(), options)
    }

    /// As [`engine::Table::check_outline`].
    #[doc(hidden)]
    pub fn check_outline(&self, steps: &Steps<'_>, leading: &[usize]) -> Result<()> {
        check_outline(None, &steps.values, leading).at(|| self.place())?;
        let bytes = |(_, Value { dtype, shape, .. }): &NamedValue| {
            engine::model::shape::cells(shape).saturating_mul(dtype.size().unwrap_or(8))
        };
        self.connection.check_size(steps.values.iter().map(bytes).fold(0, usize::saturating_add))
    }

    pub(super) fn id_space(&self) -> IdSpace {
        IdSpace::of_table(self.info.number)
    }

    pub(super) fn place(&self) -> String {
        format!("{}: table {:?}", self.connection.address, self.name())
    }
}

pub(crate) fn across_servers() -> Error {
    error!(
        InvalidInput,
        "a server copies only between its own tables; to copy from it, open its file read-only or a \
         backup of it, and to copy into it, stop it and import the other database"
    )
}

fn sheet_of(ids: &[u64]) -> Sheet {
    Sheet { rows: ids.len(), columns: vec![WireArray::extra(ID, ids)] }
}

fn owned(names: Option<&[&str]>) -> Option<Vec<String>> {
    names.map(|names| names.iter().map(|&name| name.into()).collect())
}

impl Debug for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.place())
    }
}
