//! Clients' writes: each made once, on streams of the client's own, which end when it goes.
//!
//! A table keeps the number of each client's last write, and changes it under the same lock as the
//! steps. So every commit has both or neither.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use super::Shared;
use crate::data::{Attributes, Steps};
use crate::database::Freshness;
use crate::error::{ErrorKind, Result, bail, error};
use crate::remote::frame::Frame;
use crate::remote::protocol::{STREAMS_PER_CLIENT, WriteKind, Written, extras};
use crate::rows::Input;
use crate::store::records::{ClientRecord, Record};
use crate::table::{FIRST_CLIENT_STREAM, Table, TableState};

/// The last block is left out, since it has the stream of imports.
const SEATS: u32 = FIRST_CLIENT_STREAM / STREAMS_PER_CLIENT - 1;
const NO_SEAT: u32 = u32::MAX;
/// A client that comes back within this time still has its retried writes recognised.
const SECONDS_REMEMBERED: u64 = 24 * 3600;

pub(super) fn streams_of(seat: u32) -> Range<u32> {
    if seat >= SEATS {
        return 0..0;
    }
    let first = FIRST_CLIENT_STREAM + seat * STREAMS_PER_CLIENT;
    first..first + STREAMS_PER_CLIENT
}

pub(super) fn seat_of(stream: u32) -> Option<u32> {
    Some(stream.checked_sub(FIRST_CLIENT_STREAM)? / STREAMS_PER_CLIENT)
}

/// The name under which a table keeps the number of a client's last update.
pub(super) fn as_updater(client: u128) -> u128 {
    !client
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Shared {
    /// Also returns the epoch of the last write.
    pub fn write(
        &self,
        (table, client): (&Table, u128),
        (kind, first): (WriteKind, u64),
        frame: &Frame,
        timeout: Option<Duration>,
    ) -> Result<(Written, u64)> {
        self.begin_use()?;
        let _no_rewind = self.rewinding.read();
        let (mut written, epoch) = (Written::default(), self.epoch());
        let streams: Vec<u32> = frame.numbers(extras::STREAM)?;
        for (row, &stream) in streams.iter().enumerate().take(frame.rows) {
            let sequence = first.saturating_add(row as u64);
            let write = |state: &mut TableState| {
                make_once(state, (client, sequence), |state, seat| {
                    let make = |state: &mut _| apply(state, kind, (frame, row), (seat, stream));
                    let made = if timeout.is_some() { make(state) } else { state.readmit(make) }?;
                    // An end or a filler adds no step, but is no more another's to rewind.
                    state.versions.steps += u64::from(made.is_empty());
                    if kind == WriteKind::DiscardEpisode {
                        return Ok([made.start, made.end]);
                    }
                    let [start, end] = [made.start, made.end].map(|step| table.core.ids.id(step));
                    self.handouts.lock().note_written(epoch, start..end);
                    Ok([start, end])
                })
            };
            let made = match table.change_when_admitted(timeout, write) {
                Err(e) if e.kind() == ErrorKind::TimedOut => {
                    table.change_steps(|state| or_hold_back(state, (client, sequence), write))
                }
                other => other,
            };
            match made {
                Ok(record) if record.refused == sequence => {
                    written.held_back = Some(record.result[0])
                }
                Ok(record) => written.result = record.result,
                Err(e) if matches!(e.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound) => {
                    written.refusal.get_or_insert((e.kind(), e.to_string()));
                }
                Err(other) => return Err(other),
            }
        }
        written.durable = self.clients.durable.lock().get(&client).copied().unwrap_or(0);
        Ok((written, epoch))
    }

    pub fn epoch(&self) -> u64 {
        self.db.session.epoch.load(SeqCst)
    }

    /// Numbers an update that has just been made, so that a commit has both or neither.
    pub fn note_update(&self, state: &mut TableState, client: u128) -> u64 {
        let sequence = self.db.session.storage.new_series() + 1;
        // It needs no streams, and counts as gone so that it is forgotten like any other.
        let (seat, vanished_unix_seconds) = (NO_SEAT, Some(unix_seconds()));
        let record = ClientRecord { seat, sequence, vanished_unix_seconds, ..Default::default() };
        state.clients.insert(as_updater(client), record);
        sequence
    }

    /// The number of the client's last write that has been made.
    pub fn applied(&self, client: u128) -> Result<u64> {
        let of = |table: &Table| table.core.state.read().clients.get(&client).map(|c| c.sequence);
        Ok(self.db.tables()?.iter().filter_map(of).max().unwrap_or(0))
    }

    pub fn forget(&self, client: u128) -> Result<()> {
        self.db.tables()?.iter().try_for_each(|table| {
            let is_known = |name| table.core.state.read().clients.contains_key(&name);
            if !is_known(client) && !is_known(as_updater(client)) {
                return Ok(());
            }
            table.write(|state| {
                state.clients.remove(&as_updater(client));
                let record = state.clients.remove(&client);
                record.into_iter().for_each(|record| state.free_streams(streams_of(record.seat)));
                Ok(())
            })
        })
    }

    /// Comes before a write or a batch, so that serving a stopped run to look changes nothing.
    pub fn begin_use(&self) -> Result<()> {
        if self.first_use.get().is_none() {
            let _one_at_a_time = self.rewinding.write();
            if self.first_use.get().is_none() {
                self.cut_ownerless_episodes()?;
                self.cut_episodes_of_the_departed()?;
                self.first_use.get_or_init(|| ());
            }
        }
        Ok(())
    }

    /// Those that a program left open before the file was served.
    pub fn cut_ownerless_episodes(&self) -> Result<()> {
        self.change_each_table(|_, state| state.free_streams(0..FIRST_CLIENT_STREAM))
    }

    pub fn cut_episodes_of_the_departed(&self) -> Result<()> {
        self.change_each_table(|_, state| {
            let present = state.clients.values().filter(|c| c.vanished_unix_seconds.is_none());
            let seats: BTreeSet<u32> = present.map(|client| client.seat).collect();
            let open = state.episodes().open_episodes();
            let owners: BTreeSet<u32> = open.filter_map(|(stream, _)| seat_of(stream)).collect();
            owners.difference(&seats).for_each(|&seat| state.cut_streams(streams_of(seat)));
        })
    }

    pub fn change_each_table(&self, mut change: impl FnMut(&str, &mut TableState)) -> Result<()> {
        for table in self.db.tables()? {
            if table.source()?.is_none() {
                table.change_steps(|state| {
                    change(table.name(), state);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    pub fn keep_house(&self) -> Result<()> {
        self.clients.drop_the_absent();
        self.blocks.close_the_idle();
        let now = unix_seconds();
        let is_due = |(&client, record): (&u128, &ClientRecord)| {
            let since = record.vanished_unix_seconds;
            since.is_none_or(|since| now.saturating_sub(since) > SECONDS_REMEMBERED)
                && self.clients.has_vanished(client)
        };
        for table in self.db.tables()? {
            if table
                .read(Freshness::Recent, |state| Ok(state.clients.iter().any(is_due)))
                .unwrap_or(false)
            {
                let _no_rewind = self.rewinding.read();
                table.write(|state| {
                    let due: Vec<u128> =
                        state.clients.iter().filter(|&c| is_due(c)).map(|c| *c.0).collect();
                    due.into_iter().for_each(|client| see_off(state, client, now));
                    Ok(())
                })?;
            }
        }
        let mut durable = HashMap::<u128, u64>::new();
        for (client, record) in
            self.db.session.lock_catalog()?.root.tables.iter().flat_map(|t| &t.clients)
        {
            let last = durable.entry(*client).or_default();
            *last = record.sequence.max(*last);
        }
        *self.clients.durable.lock() = durable;
        // Rates are measured from earlier readings.
        self.db.metrics().map(drop)
    }
}

/// Returns the client's record, which has the result. `make` is given its seat.
fn make_once(
    state: &mut TableState,
    (client, sequence): (u128, u64),
    make: impl FnOnce(&mut TableState, u32) -> Result<[u64; 2]>,
) -> Result<ClientRecord> {
    let mut record = record_of(state, client)?;
    if sequence < record.sequence && sequence == record.refused {
        bail!(InvalidInput, "the reason was lost with the connection");
    }
    if sequence <= record.sequence {
        return Ok(record);
    }
    let made = make(state, record.seat);
    match made {
        Ok(result) => (record.sequence, record.result) = (sequence, result),
        Err(ref error) if error.kind() == ErrorKind::TimedOut => {}
        Err(_) => record.refused = sequence,
    }
    // A write that was refused once may be made when it comes again.
    if made.is_ok() && record.refused == sequence {
        record.refused = 0;
    }
    record.vanished_unix_seconds = None;
    state.clients.insert(client, record);
    made.map(|_| record)
}

/// Uses up the number of a write that is held back, so that no copy of it can land later.
fn or_hold_back(
    state: &mut TableState,
    (client, sequence): (u128, u64),
    write: impl FnOnce(&mut TableState) -> Result<ClientRecord>,
) -> Result<ClientRecord> {
    match write(state) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            let (record, result) = (record_of(state, client)?, [state.last_write_len, 0]);
            let record = ClientRecord { sequence, refused: sequence, result, ..record };
            state.clients.insert(client, record);
            Ok(record)
        }
        other => other,
    }
}

fn see_off(state: &mut TableState, client: u128, now: u64) {
    let Some(record) = state.clients.get_mut(&client) else { return };
    let (streams, was_known) =
        (streams_of(record.seat), record.vanished_unix_seconds.replace(now).is_some());
    if was_known {
        state.clients.remove(&client);
        state.free_streams(streams);
    } else {
        // Which rows will be fillers is kept, in case it comes back.
        state.cut_streams(streams);
    }
}

/// The client's record, or a new one with a free seat.
pub(super) fn record_of(state: &mut TableState, client: u128) -> Result<ClientRecord> {
    if let Some(record) = state.clients.get(&client) {
        return Ok(*record);
    }
    let seated = || state.clients.iter().filter(|client| client.1.seat != NO_SEAT);
    if seated().count() >= SEATS as usize {
        let vanished = seated().filter_map(|(&id, c)| Some((c.vanished_unix_seconds?, id)));
        vanished.min().map(|(_, longest_gone)| state.clients.remove(&longest_gone));
    }
    let taken: BTreeSet<u32> = state.clients.values().map(|record| record.seat).collect();
    let mut free = (0..SEATS).filter(|seat| !taken.contains(seat));
    // Otherwise its first episode would follow on from another client's last.
    let is_unused = |&seat: &u32| !state.episodes().has_episode_on(streams_of(seat));
    let seat = free.clone().find(is_unused).or_else(|| free.next());
    let seat = seat
        .ok_or_else(|| error!(InvalidInput, "{SEATS} clients write to it, which is the limit"))?;
    // A restore may have brought back the episodes of an earlier owner.
    state.free_streams(streams_of(seat));
    Ok(ClientRecord { seat, ..ClientRecord::default() })
}

fn apply(
    state: &mut TableState,
    kind: WriteKind,
    (frame, row): (&Frame, usize),
    (seat, own_stream): (u32, u32),
) -> Result<Range<u64>> {
    let values = frame.fields_at(row);
    let input = |has_time_axis, splits| Input { values: &values, has_time_axis, splits };
    let streams =
        if let WriteKind::AddVector { .. } = kind { input(true, false).len()? } else { 1 };
    if u64::from(own_stream) + streams as u64 > STREAMS_PER_CLIENT.into() {
        bail!(InvalidInput, "a client's streams are numbered below {STREAMS_PER_CLIENT}");
    }
    let stream = streams_of(seat).start + own_stream;
    let priorities =
        frame.extra(extras::PRIORITIES).map(|c| c.numbers::<f32>(row..row + 1)).transpose()?;
    let priorities = priorities.as_deref();
    let bytes =
        |name| frame.extra(name).map(|column| column.numbers::<u8>(row..row + 1)).transpose();
    let made = match kind {
        WriteKind::Add => state.write(input(false, false), stream, priorities),
        WriteKind::Extend { splits } => state.write(input(true, splits), stream, priorities),
        WriteKind::AddVector { autoreset, splits } => {
            let mask =
                bytes(extras::MASK)?.map(|all| Vec::from_iter(all.iter().map(|&flag| flag != 0)));
            let steps = Steps { values, priorities, splits, stream, timeout: None };
            state.write_vector(&steps, autoreset, mask.as_deref())
        }
        WriteKind::EndEpisode => {
            let attributes = bytes(extras::ATTRIBUTES)?.map(|bytes| Attributes::from_bytes(&bytes));
            state.end_episode(stream, attributes.transpose()?.as_ref()).map(|()| 0..0)
        }
        WriteKind::DiscardEpisode => Ok(0..state.discard_episode(stream)),
    };
    made.map_err(|error| match error.to_string().contains(&stream.to_string()) {
        true => error.advise(&format!("{stream} is this client's stream {own_stream}")),
        false => error,
    })
}
