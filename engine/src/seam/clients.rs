//! A server's clients: each write made once, on streams of the client's own, which end when it goes.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::database::{Database, Exit};
use crate::handles::Table;
use crate::index::Episodes;
use crate::model::{
    Attributes, Author, ErrorKind, FIRST_CLIENT_STREAM, IdSpace, NamedValue, Result, Schema, Steps,
    Value, bail,
};
use crate::storage::{ClientSeat, Input};
use crate::table::{Autoreset, Freshness, STREAMS_PER_CLIENT, TableState, seat_of, streams_of};

/// One of a client's calls that change a stream. It numbers its streams from 0.
pub struct Write<'a> {
    pub kind: WriteKind,
    /// For the end of an episode, only the stream counts.
    pub steps: Steps<'a>,
    pub mask: Option<Vec<bool>>,
    pub attributes: Option<Attributes>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum WriteKind {
    Add,
    Extend,
    AddVector(Autoreset),
    EndEpisode,
    DiscardEpisode,
}

pub enum Verdict {
    /// The range of its ids, or from 0 to the count of what it removed.
    Made([u64; 2]),
    /// The rate limiter has held back so many steps. The write's number is used up, so that no copy
    /// of it can land later.
    HeldBack(u64),
}

#[doc(hidden)]
impl Table {
    /// Makes the client's write of this number, unless it has been made. Without a timeout it has
    /// been admitted before a crash. `on_new_ids` is called while the table is held.
    pub fn write_once(
        &self,
        (client, sequence): (u128, u64),
        write: &Write<'_>,
        on_new_ids: impl Fn(Range<u64>),
    ) -> Result<Verdict> {
        let timeout = write.steps.timeout;
        let attempt = |state: &mut TableState, holds_back: bool| {
            let mut known = state.seat_client(client)?;
            if sequence < known.sequence && sequence == known.refused {
                bail!(InvalidInput, "the reason was lost with the connection");
            } else if sequence <= known.sequence {
                return Ok(known);
            }
            let make = |state: &mut TableState| apply(state, write, streams_of(known.seat).start);
            let made = if timeout.is_some() { make(state) } else { state.readmit(make) };
            let is_timed_out =
                made.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut);
            match &made {
                Ok(made) => {
                    if made.is_empty() {
                        state.note_empty_write();
                    }
                    (known.sequence, known.result) = (sequence, [made.start, made.end]);
                    if write.kind != WriteKind::DiscardEpisode {
                        known.result = known.result.map(|step| self.shared.ids.id(step));
                        on_new_ids(known.result[0]..known.result[1]);
                    }
                    // A write that was refused once may be made when it comes again.
                    known.refused = if known.refused == sequence { 0 } else { known.refused };
                }
                Err(_) if is_timed_out && holds_back => {
                    (known.sequence, known.refused) = (sequence, sequence);
                    known.result = [state.admission().last_write_len(), 0];
                }
                Err(_) if is_timed_out => {}
                Err(_) => known.refused = sequence,
            }
            known.vanished_unix_seconds = None;
            state.clients.note_write(client, known);
            if is_timed_out && holds_back { Ok(known) } else { made.map(|_| known) }
        };
        let mut made = self.change_when_admitted(timeout, |state| attempt(state, false));
        if made.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            made = self.change_steps(|state| attempt(state, true));
        }
        let ClientSeat { refused, result, .. } = made?;
        Ok(if refused == sequence { Verdict::HeldBack(result[0]) } else { Verdict::Made(result) })
    }

    /// Waits until the rate limiter would admit so many steps.
    pub fn await_room(&self, steps: u64, timeout: Option<Duration>) -> Result<()> {
        self.change_when_admitted(timeout, |state| state.admit(steps, false).map(drop))
    }

    /// As [`Self::update_priorities`], if `check` passes while the table is held, when no restore
    /// can come in between. Also returns a number that rises from update to update, and that a
    /// commit has if it has the update.
    pub fn update_priorities_if(
        &self,
        ids: &[u64],
        priorities: &[f32],
        check: impl Fn() -> Result<()>,
    ) -> Result<(usize, u64)> {
        self.write(|state| {
            let live =
                check().and_then(|()| state.update_priorities(ids, priorities, self.shared.ids))?;
            Ok((live, self.number_update(state)))
        })
    }

    /// As [`Self::update_priorities_if`], for [`Self::update`].
    pub fn update_if(
        &self,
        ids: &Value<'_>,
        values: &[NamedValue<'_>],
        check: impl Fn() -> Result<()>,
    ) -> Result<(usize, u64)> {
        self.change_when_admitted(None, |state| {
            let live = check().and_then(|()| state.update(ids, values, self.shared.ids))?;
            Ok((live, self.number_update(state)))
        })
    }

    fn number_update(&self, state: &mut TableState) -> u64 {
        let Author::Client(client) = self.author else { return 0 };
        let number = self.session.storage.new_series() + 1;
        state.clients.note_update(client, number);
        number
    }

    /// Its part of its steps' ids.
    pub fn id_space(&self) -> IdSpace {
        self.shared.ids
    }

    /// Whether the last commit has the table, with its settings and its schema.
    pub fn is_committed(&self) -> Result<bool> {
        let (saved, state) = (self.session.lock_catalog()?.tables()?, self.shared.state.read());
        Ok(saved.get(self.shared.ids.table_number()).is_some_and(|saved| {
            saved.settings == *state.settings()
                && saved.rows.is_some() == state.steps().rows().is_some()
        }))
    }

    /// Its live steps and episodes, and its schema, even if its source is missing.
    pub fn outline(&self) -> (u64, u64, Option<Schema>) {
        // A table that cannot be loaded says so wherever it is used.
        let _ = self.shared.load_if_due();
        let state = self.shared.state.read();
        let Episodes { live_steps, live_episodes, .. } = *state.episodes();
        (live_steps, live_episodes, state.steps().schema().cloned())
    }
}

#[doc(hidden)]
impl Database {
    /// A number that it shares with its backups, and whether its last writer crashed.
    pub fn identity(&self) -> Result<(u64, bool)> {
        self.session.lock_catalog().map(|catalog| (catalog.identity(), catalog.is_left_open()))
    }

    /// As [`Self::epoch`], for a writer. It changes only while every table is held.
    pub fn current_epoch(&self) -> u64 {
        self.session.epoch.load(std::sync::atomic::Ordering::SeqCst)
    }

    /// The numbers of the client's last write and last update that have been made.
    pub fn last_numbers(&self, client: u128) -> Result<[u64; 2]> {
        self.session.check_usable()?;
        // The last may have gone to a table that has been deleted.
        let tables = self.session.tables.read();
        let all = tables.iter().map(|table| table.state.read().clients.last_numbers(client));
        Ok(all.fold([0; 2], |most, own| [0, 1].map(|kind| most[kind].max(own[kind].unwrap_or(0)))))
    }

    /// The number of each client's last write that is committed, after a commit if it `commits`.
    pub fn durable_writes(&self, commits: bool) -> Result<HashMap<u128, u64>> {
        // Beside many writers, each turn at the catalog comes after a long spill.
        let (mut catalog, mut durable) = (self.session.lock_catalog()?, HashMap::new());
        if commits {
            self.session.commit_with(&mut catalog)?;
        }
        for (client, sequence) in catalog.last_writes() {
            let last = durable.entry(client).or_insert(sequence);
            *last = sequence.max(*last);
        }
        Ok(durable)
    }

    /// What closing does, for a client: it cuts its episodes, and leaves the run.
    pub fn forget_client(&self, client: u128) -> Result<()> {
        for table in self.tables()? {
            if table.shared.state.read().clients.last_numbers(client) != [None; 2] {
                table.write(|state| {
                    if let Some(seat) = state.clients.forget(client) {
                        state.free_streams(streams_of(seat));
                    }
                    Ok(())
                })?;
            }
        }
        self.for_client(Some(client)).exit_run(Exit::Clean)
    }

    /// Cuts the episodes of the clients that have vanished, and forgets those that did so long ago.
    /// What `hold` returns is kept while a table changes.
    pub fn see_off_clients<G>(
        &self,
        has_vanished: impl Fn(u128) -> bool,
        hold: impl Fn() -> G,
    ) -> Result<()> {
        let due = |state: &TableState| {
            Vec::from_iter(state.clients.to_look_for().filter(|&c| has_vanished(c)))
        };
        for table in self.tables()? {
            let is_any_due = table.read(Freshness::Recent, |state| Ok(!due(state).is_empty()));
            if is_any_due.unwrap_or(false) {
                let _held = hold();
                table.write(|state| {
                    for client in due(state) {
                        match state.clients.see_off(client) {
                            Some((seat, true)) => state.free_streams(streams_of(seat)),
                            // Which rows will be fillers is kept, in case it comes back.
                            Some((seat, false)) => state.cut_streams(streams_of(seat)),
                            None => {}
                        }
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Cuts the open episodes of clients that have gone, and with `of_programs` those on the
    /// streams that are no client's.
    pub fn cut_ownerless_episodes(&self, of_programs: bool) -> Result<()> {
        self.change_each_table(|_, state| {
            if of_programs {
                state.free_streams(0..FIRST_CLIENT_STREAM);
            }
            cut_seats(state, |state, seat| !state.clients.is_present_at(seat));
        })
    }

    /// Comes before a checkpoint of `client`'s.
    pub fn note_trainer(&self, client: u128, has_state: bool) -> Result<()> {
        self.change_each_table(|_, state| state.clients.note_trainer(client, has_state))
    }

    pub(super) fn change_each_table(
        &self,
        mut change: impl FnMut(&str, &mut TableState),
    ) -> Result<()> {
        for table in self.tables()? {
            if table.source()?.is_none() {
                table.change_steps(|state| {
                    change(table.name(), state);
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}

/// Cuts the open episodes of the chosen seats.
pub(super) fn cut_seats(state: &mut TableState, is_chosen: impl Fn(&TableState, u32) -> bool) {
    let seats: BTreeSet<u32> =
        state.episodes().open_episodes().filter_map(|open| seat_of(open.0)).collect();
    for seat in seats {
        if is_chosen(state, seat) {
            state.cut_streams(streams_of(seat));
        }
    }
}

fn apply(state: &mut TableState, write: &Write<'_>, first_stream: u32) -> Result<Range<u64>> {
    let Write { kind, steps, mask, attributes } = write;
    let (own_stream, is_vector) = (steps.stream, matches!(kind, WriteKind::AddVector(_)));
    let streams = if is_vector { Input::of(steps, true).step_count()? } else { 1 };
    if u64::from(own_stream) + streams as u64 > STREAMS_PER_CLIENT.into() {
        bail!(InvalidInput, "a client's streams are numbered below {STREAMS_PER_CLIENT}");
    }
    let stream = first_stream + own_stream;
    let made = match *kind {
        WriteKind::Add => state.write(Input::of(steps, false), stream, steps.priorities),
        WriteKind::Extend => state.write(Input::of(steps, true), stream, steps.priorities),
        WriteKind::AddVector(mode) => state.write_vector(steps, stream, mode, mask.as_deref()),
        WriteKind::EndEpisode => state.end_episode(stream, attributes.as_ref()).map(|()| 0..0),
        WriteKind::DiscardEpisode => Ok(0..state.discard_episode(stream)),
    };
    made.map_err(|error| {
        let message = error.to_string();
        let mut numbers = message.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u32>);
        let Some(named) = numbers.find(|named| named.wrapping_sub(stream) < streams as u32) else {
            return error;
        };
        error.advise(&format!("{named} is this client's stream {}", named - first_stream))
    })
}
