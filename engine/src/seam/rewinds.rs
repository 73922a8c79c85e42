//! Restoring and resuming among clients, whose environments do not all go back with the tables.
//!
//! These are for the database as it was opened. No client may write while one is under way, and
//! `cut_ownerless_episodes` belongs after it.

use super::clients::cut_seats;
use crate::database::{Database, RestoreOptions, Resumed};
use crate::model::Result;
use crate::storage::SavedTable;
use crate::table::{Clients, TableState, seat_of, streams_of};

#[doc(hidden)]
impl Database {
    /// Of the open episodes, only the caller's own are its to cut. Also says whether anything has
    /// been rewound.
    pub fn resume_for(
        &self,
        client: u128,
        options: &RestoreOptions,
        is_connected: impl Fn(u128) -> bool,
    ) -> Result<(Resumed, bool)> {
        let (epoch, leaving_open) = (self.current_epoch(), options.clone().keep_open(true));
        let resumed = self.for_client(Some(client)).resume_among(&leaving_open, &is_connected)?;
        if resumed == Resumed::default() && epoch == self.current_epoch() {
            return Ok((resumed, false));
        }
        self.change_saved_tables(options, |state, then| {
            if options.keep_open && state.episodes().head == then.held.end {
                return take_over(state, then, client, &is_connected);
            }
            if let Some(own) = state.clients.seat(client) {
                state.free_streams(streams_of(own));
            }
            let trainers = state.clients.vacant_seat(&Clients::saved_in(then), &is_connected);
            trainers.into_iter().for_each(|(seat, _)| state.cut_streams(streams_of(seat)));
        })?;
        Ok((resumed, true))
    }

    pub fn restore_for(
        &self,
        client: Option<u128>,
        options: &RestoreOptions,
        is_connected: impl Fn(u128) -> bool,
    ) -> Result<Vec<u8>> {
        let restore = || self.for_client(client).restore_with(options);
        if !options.keep_open {
            return self.beside_others(client, restore);
        }
        let trainers_bytes = restore()?;
        self.change_saved_tables(options, |state, then| {
            let client = client.filter(|_| state.episodes().head == then.held.end);
            client.into_iter().for_each(|client| take_over(state, then, client, &is_connected));
        })?;
        Ok(trainers_bytes)
    }

    pub fn undo_restore_for(&self, client: Option<u128>) -> Result<()> {
        self.beside_others(client, || self.for_client(client).undo_restore())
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
            before.push((name.to_owned(), state.versions().steps, state.fillers.clone()))
        })?;
        let result = rewind()?;
        self.change_each_table(|name, state| {
            let Some((_, version, fillers)) = before.iter().find(|table| table.0 == name) else {
                return;
            };
            let own = client.and_then(|client| state.clients.seat(client));
            if state.versions().steps != *version {
                cut_seats(state, |_, seat| Some(seat) != own);
            }
            let is_anothers = |&stream: &u32| seat_of(stream).is_some_and(|seat| Some(seat) != own);
            state.fillers.put_back(fillers, is_anothers);
        })?;
        Ok(result)
    }

    /// Each table, as it is saved in the checkpoint that is named or else where the run is.
    fn change_saved_tables(
        &self,
        options: &RestoreOptions,
        change: impl Fn(&mut TableState, &SavedTable),
    ) -> Result<()> {
        let catalog = self.session.lock_catalog()?;
        let name = options.name.as_deref();
        let position = name.map_or(catalog.resume_point(), |_| catalog.find(name).ok());
        let saved =
            position.map(|position| catalog.checkpoint(position)).transpose()?.unwrap_or_default();
        drop(catalog);
        self.change_each_table(|name, state| {
            if let Some(then) = saved.tables.iter().find(|then| then.name == name) {
                change(state, then);
            }
        })
    }
}

/// Gives `client` the streams that the trainer had `then`, unless it had some of its own.
fn take_over(
    state: &mut TableState,
    then: &SavedTable,
    client: u128,
    is_connected: impl Fn(u128) -> bool,
) {
    let then = Clients::saved_in(then);
    let vacant = state.clients.vacant_seat(&then, is_connected);
    if let Some(vacant) = vacant.filter(|_| then.seat(client).is_none())
        && let Ok(own) = state.seat_client(client)
    {
        if own.seat != vacant.0 {
            state.free_streams(streams_of(own.seat));
        }
        state.clients.reseat(client, own, vacant);
    }
}
