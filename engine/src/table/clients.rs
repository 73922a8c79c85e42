//! The clients of a server that write to a table: each one's streams, and its last write.
//!
//! That is saved with the steps, and changed under the same lock. So every commit has both or
//! neither, and a write that comes twice is made once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::SystemTime;

use crate::index::Episodes;
use crate::model::{FIRST_CLIENT_STREAM, Result, error};
use crate::storage::{ClientSeat, SavedTable};

/// A client's *seat* is a block of so many streams.
pub const STREAMS_PER_CLIENT: u32 = 1 << 16;
/// The last block is left out, since it has the stream of imports.
const SEATS: u32 = FIRST_CLIENT_STREAM / STREAMS_PER_CLIENT - 1;
const NO_SEAT: u32 = u32::MAX;
/// A client that comes back within this time still has its retried writes recognised.
const SECONDS_REMEMBERED: u64 = 24 * 3600;
/// Stands for whichever client is the trainer. Checkpoints keep its seat, so that the next trainer,
/// which is another client, can go on with the same streams.
const TRAINER: u128 = 0;

pub(crate) fn streams_of(seat: u32) -> Range<u32> {
    if seat >= SEATS {
        return 0..0;
    }
    let first = FIRST_CLIENT_STREAM + seat * STREAMS_PER_CLIENT;
    first..first + STREAMS_PER_CLIENT
}

pub(crate) fn seat_of(stream: u32) -> Option<u32> {
    Some(stream.checked_sub(FIRST_CLIENT_STREAM)? / STREAMS_PER_CLIENT)
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The number of a client's last update is kept under the complement of its id.
#[derive(Default)]
pub(crate) struct Clients(BTreeMap<u128, ClientSeat>);

impl Clients {
    pub fn saved_in(table: &SavedTable) -> Self {
        Self(table.clients.iter().copied().collect())
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (u128, ClientSeat)> {
        self.0.iter().map(|(&client, &seat)| (client, seat))
    }

    pub fn seat(&self, client: u128) -> Option<u32> {
        self.0.get(&client).map(|known| known.seat)
    }

    /// The numbers of the client's last write and of its last update.
    pub fn last_numbers(&self, client: u128) -> [Option<u64>; 2] {
        [client, !client].map(|name| self.0.get(&name).map(|known| known.sequence))
    }

    /// Follows a write of the client's, which [`Self::admit`] has given `known`.
    pub fn note_write(&mut self, client: u128, known: ClientSeat) {
        self.0.insert(client, known);
    }

    pub fn note_update(&mut self, client: u128, sequence: u64) {
        // It needs no streams, and counts as gone so that it is forgotten like any other.
        let vanished_unix_seconds = Some(unix_seconds());
        let gone = ClientSeat { vanished_unix_seconds, ..ClientSeat::default() };
        self.0.insert(!client, ClientSeat { seat: NO_SEAT, sequence, ..gone });
    }

    /// Comes before a checkpoint of `client`'s.
    pub fn note_trainer(&mut self, client: u128, has_state: bool) {
        if let Some(seat) = self.seat(client).filter(|_| has_state || self.seat(TRAINER).is_none())
        {
            let never_due =
                ClientSeat { vanished_unix_seconds: Some(u64::MAX), ..Default::default() };
            self.0.insert(TRAINER, ClientSeat { seat, ..never_due });
        }
    }

    /// What is known of the client, or else a free seat for it. The streams of that may still have
    /// the episodes of an earlier owner, which a restore has brought back.
    pub fn admit(&mut self, client: u128, episodes: &Episodes) -> Result<ClientSeat> {
        if let Some(known) = self.0.get(&client) {
            return Ok(*known);
        }
        let seated = || self.0.iter().filter(|client| client.1.seat != NO_SEAT);
        if seated().count() >= SEATS as usize {
            let vanished = seated().filter_map(|(&id, c)| Some((c.vanished_unix_seconds?, id)));
            vanished.min().map(|(_, longest_gone)| self.0.remove(&longest_gone));
        }
        let taken: BTreeSet<u32> = self.0.values().map(|known| known.seat).collect();
        let mut free = (0..SEATS).filter(|seat| !taken.contains(seat));
        // Otherwise its first episode would follow on from another client's last.
        let is_unused = |&seat: &u32| !episodes.has_episode_on(streams_of(seat));
        let seat = free.clone().find(is_unused).or_else(|| free.next());
        let seat = seat.ok_or_else(|| {
            error!(InvalidInput, "{SEATS} clients write to it, which is the limit")
        })?;
        Ok(ClientSeat { seat, ..ClientSeat::default() })
    }

    /// Returns the seat that it had.
    pub fn forget(&mut self, client: u128) -> Option<u32> {
        self.0.remove(&!client);
        self.0.remove(&client).map(|known| known.seat)
    }

    /// Those that are not known to be gone, and those that have been gone for long.
    pub fn to_look_for(&self) -> impl Iterator<Item = u128> {
        let is_due = |since: u64| unix_seconds().saturating_sub(since) > SECONDS_REMEMBERED;
        self.all()
            .filter(move |(_, known)| known.vanished_unix_seconds.is_none_or(is_due))
            .map(|c| c.0)
    }

    /// Notes that a client has vanished, or forgets it if that was known. Returns its seat, and
    /// whether it is forgotten.
    pub fn see_off(&mut self, client: u128) -> Option<(u32, bool)> {
        let known = self.0.get_mut(&client)?;
        let (seat, was_gone) =
            (known.seat, known.vanished_unix_seconds.replace(unix_seconds()).is_some());
        Some((seat, was_gone && self.0.remove(&client).is_some()))
    }

    pub fn is_present_at(&self, seat: u32) -> bool {
        self.0.values().any(|known| known.seat == seat && known.vanished_unix_seconds.is_none())
    }

    /// The seat that the trainer had `then`, and whose it is now, unless that one is connected.
    pub fn vacant_seat(
        &self,
        then: &Self,
        is_connected: impl Fn(u128) -> bool,
    ) -> Option<(u32, Option<u128>)> {
        let seat = then.seat(TRAINER)?;
        let mut clients = self.all().filter(|client| client.0 != TRAINER);
        let holder = clients.find(|(_, known)| known.seat == seat).map(|client| client.0);
        holder.is_none_or(|holder| !is_connected(holder)).then_some((seat, holder))
    }

    /// Moves `client` to a vacant seat, whose holder gets the client's `own`.
    pub fn reseat(&mut self, client: u128, own: ClientSeat, (seat, holder): (u32, Option<u128>)) {
        if let Some(holder) = holder.and_then(|holder| self.0.get_mut(&holder)) {
            holder.seat = own.seat;
        }
        self.0.insert(client, ClientSeat { seat, vanished_unix_seconds: None, ..own });
    }
}
