//! Clients' writes: each made once, on streams of the client's own, which end when it goes.
//!
//! A table keeps the number of each client's last write, and changes it under the same lock as the
//! steps. So every commit has both or neither.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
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
/// A client that comes back within this time still has its retried writes recognised.
const SECONDS_REMEMBERED: u64 = 24 * 3600;

fn streams_of(seat: u32) -> Range<u32> {
    let first = FIRST_CLIENT_STREAM + seat.min(SEATS - 1) * STREAMS_PER_CLIENT;
    first..first + STREAMS_PER_CLIENT
}

fn seat_of(stream: u32) -> Option<u32> {
    Some(stream.checked_sub(FIRST_CLIENT_STREAM)? / STREAMS_PER_CLIENT)
}

impl Shared {
    pub fn write(
        &self,
        (table, client): (&Table, u128),
        (kind, first): (WriteKind, u64),
        frame: &Frame,
        timeout: Option<Duration>,
    ) -> Result<Written> {
        let mut written = Written::default();
        let streams: Vec<u32> = frame.numbers(extras::STREAM)?;
        for (row, &stream) in streams.iter().enumerate().take(frame.rows) {
            let sequence = first.saturating_add(row as u64);
            let write = |state: &mut TableState| {
                make_once(state, (client, sequence), |state, seat| {
                    let make = |state: &mut _| apply(state, kind, (frame, row), (seat, stream));
                    let made = if timeout.is_some() { make(state) } else { state.readmit(make) }?;
                    Ok(match kind {
                        WriteKind::DiscardEpisode => [made.start, made.end],
                        _ => [made.start, made.end].map(|step| table.core.ids.id(step)),
                    })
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
        Ok(written)
    }

    /// The number of the client's last write that has been made.
    pub fn applied(&self, client: u128) -> Result<u64> {
        let of = |table: &Table| table.core.state.read().clients.get(&client).map(|c| c.sequence);
        Ok(self.db.tables()?.iter().filter_map(of).max().unwrap_or(0))
    }

    pub fn forget(&self, client: u128) -> Result<()> {
        let has_written = |table: &&Table| table.core.state.read().clients.contains_key(&client);
        self.db.tables()?.iter().filter(has_written).try_for_each(|table| {
            table.change_steps(|state| {
                state
                    .clients
                    .remove(&client)
                    .iter()
                    .for_each(|c| state.free_streams(streams_of(c.seat)));
                Ok(())
            })
        })
    }

    pub fn free_streams_of(&self, client: u128) -> Result<()> {
        self.change_each_table(|state| {
            let seat = state.clients.get(&client).map(|record| record.seat);
            seat.into_iter().for_each(|seat| state.free_streams(streams_of(seat)));
        })
    }

    /// Those that a program left open before the file was served.
    pub fn cut_ownerless_episodes(&self) -> Result<()> {
        self.change_each_table(|state| state.free_streams(0..FIRST_CLIENT_STREAM))
    }

    /// A restore may bring back open episodes of clients that have gone since.
    pub fn cut_episodes_of_the_departed(&self) -> Result<()> {
        self.change_each_table(|state| {
            let present = state.clients.values().filter(|c| c.vanished_unix_seconds.is_none());
            let seats: BTreeSet<u32> = present.map(|client| client.seat).collect();
            let open = state.episodes().open_episodes();
            let owners: BTreeSet<u32> = open.filter_map(|(stream, _)| seat_of(stream)).collect();
            owners.difference(&seats).for_each(|&seat| state.cut_streams(streams_of(seat)));
        })
    }

    fn change_each_table(&self, change: impl Fn(&mut TableState)) -> Result<()> {
        for table in self.db.tables()? {
            if table.source()?.is_none() {
                table.change_steps(|state| {
                    change(state);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    pub fn keep_house(&self) -> Result<()> {
        self.clients.drop_the_absent();
        self.blocks.close_the_idle();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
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
                table.change_steps(|state| {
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
fn record_of(state: &mut TableState, client: u128) -> Result<ClientRecord> {
    if let Some(record) = state.clients.get(&client) {
        return Ok(*record);
    }
    if state.clients.len() >= SEATS as usize {
        let vanished =
            state.clients.iter().filter_map(|(&id, c)| Some((c.vanished_unix_seconds?, id)));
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
