//! Restoring and resuming among clients, whose environments do not all go back with the tables.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use super::Shared;
use super::writes::{record_of, seat_of, streams_of};
use crate::database::{Database, RestoreOptions, Resumed};
use crate::error::Result;
use crate::store::records::{ClientRecord, TableRecord};
use crate::table::TableState;

/// Stands among a table's clients for whichever is the trainer. Checkpoints keep its seat, so that
/// the next trainer, which is another client, can go on with the same streams.
const TRAINER: u128 = 0;

impl Shared {
    /// Comes before a checkpoint of `client`'s.
    pub fn note_trainer(&self, client: u128, has_state: bool) -> Result<()> {
        self.change_each_table(|_, state| {
            let Some(&ClientRecord { seat, .. }) = state.clients.get(&client) else { return };
            if has_state || !state.clients.contains_key(&TRAINER) {
                let never_due = Some(u64::MAX);
                let record =
                    ClientRecord { seat, vanished_unix_seconds: never_due, ..Default::default() };
                state.clients.insert(TRAINER, record);
            }
        })
    }

    /// Of the open episodes, only the caller's own are its to cut.
    pub fn resume(&self, db: &Database, client: u128, options: RestoreOptions) -> Result<Resumed> {
        let _alone = self.rewinding.write();
        let (epoch, is_connected) = (self.epoch(), |other| self.clients.is_connected(other));
        let resumed = db.resume_among(&options.clone().keep_open(true), is_connected)?;
        if resumed == Resumed::default() && epoch == self.epoch() {
            return Ok(resumed);
        }
        self.change_saved_tables(options.name.as_deref(), |state, then| {
            if options.keep_open && state.episodes().head == then.head {
                return self.take_over(state, then, client);
            }
            let own = state.clients.get(&client).map(|own| own.seat);
            own.into_iter().for_each(|seat| state.free_streams(streams_of(seat)));
            let trainers = self.vacant_seat(state, then).map(|vacant| vacant.0);
            trainers.into_iter().for_each(|seat| state.cut_streams(streams_of(seat)));
        })?;
        self.cut_what_came_back().map(|()| resumed)
    }

    pub fn restore(
        &self,
        db: &Database,
        client: Option<u128>,
        options: &RestoreOptions,
    ) -> Result<Vec<u8>> {
        let _alone = self.rewinding.write();
        if !options.keep_open {
            return self.beside_others(client, || db.restore_with(options));
        }
        let trainers_bytes = db.restore_with(options)?;
        self.change_saved_tables(options.name.as_deref(), |state, then| {
            let client = client.filter(|_| state.episodes().head == then.head);
            client.into_iter().for_each(|client| self.take_over(state, then, client));
        })?;
        self.cut_what_came_back().map(|()| trainers_bytes)
    }

    pub fn undo_restore(&self, db: &Database, client: Option<u128>) -> Result<()> {
        let _alone = self.rewinding.write();
        self.beside_others(client, || db.undo_restore())
    }

    /// For a `rewind` of which the other clients know nothing: their next rows continue no episode
    /// that it brings back, and are fillers if they would have been.
    fn beside_others<T>(
        &self,
        client: Option<u128>,
        rewind: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut before = Vec::new();
        self.change_each_table(|name, state| {
            before.push((name.to_owned(), state.versions.steps, state.fillers_due_mut().clone()));
        })?;
        let result = rewind()?;
        self.change_each_table(|name, state| {
            let Some((_, version, fillers)) = before.iter().find(|table| table.0 == name) else {
                return;
            };
            let own = client.and_then(|client| state.clients.get(&client)).map(|own| own.seat);
            let is_others = |stream: &u32| seat_of(*stream).is_some_and(|seat| Some(seat) != own);
            if state.versions.steps != *version {
                let open = state.episodes().open_episodes().map(|open| open.0);
                let seats: BTreeSet<u32> = open.filter(is_others).filter_map(seat_of).collect();
                seats.into_iter().for_each(|seat| state.cut_streams(streams_of(seat)));
            }
            state.fillers_due_mut().retain(|stream| !is_others(stream));
            state.fillers_due_mut().extend(fillers.iter().copied().filter(is_others));
        })?;
        self.cut_what_came_back().map(|()| result)
    }

    /// Each table, with its record in the checkpoint of this name or else where the run is.
    fn change_saved_tables(
        &self,
        name: Option<&str>,
        change: impl Fn(&mut TableState, &TableRecord),
    ) -> Result<()> {
        let catalog = self.db.session.lock_catalog()?;
        let position = match name {
            Some(name) => catalog.checkpoints().iter().position(|saved| saved.name == name),
            None => catalog.resume_point(),
        };
        let saved = position.map_or_else(Vec::new, |n| catalog.checkpoints()[n].tables.clone());
        drop(catalog);
        self.change_each_table(|name, state| {
            saved.iter().filter(|then| then.name == name).for_each(|then| change(state, then));
        })
    }

    /// The seat that the trainer had `then`, and whose it is now, unless that one is connected.
    fn vacant_seat(&self, state: &TableState, then: &TableRecord) -> Option<(u32, Option<u128>)> {
        let seat = then.clients.iter().find(|client| client.0 == TRAINER)?.1.seat;
        let mut clients = state.clients.iter().filter(|client| *client.0 != TRAINER);
        let holder = clients.find(|client| client.1.seat == seat).map(|client| *client.0);
        holder.is_none_or(|holder| !self.clients.is_connected(holder)).then_some((seat, holder))
    }

    /// Gives `client` the streams that the trainer had `then`, unless it had some of its own.
    fn take_over(&self, state: &mut TableState, then: &TableRecord, client: u128) {
        let is_new = then.clients.iter().all(|known| known.0 != client);
        let Some((seat, holder)) = self.vacant_seat(state, then).filter(|_| is_new) else { return };
        let Ok(own) = record_of(state, client) else { return };
        if own.seat != seat {
            state.free_streams(streams_of(own.seat));
        }
        if let Some(holder) = holder.and_then(|holder| state.clients.get_mut(&holder)) {
            holder.seat = own.seat;
        }
        state.clients.insert(client, ClientRecord { seat, vanished_unix_seconds: None, ..own });
    }

    /// A checkpoint may have open episodes of writers that have gone since.
    fn cut_what_came_back(&self) -> Result<()> {
        if !self.has_other_programs.load(SeqCst) {
            self.cut_ownerless_episodes()?;
        }
        self.cut_episodes_of_the_departed()
    }
}
