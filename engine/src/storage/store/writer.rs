//! What the file's writer keeps between transactions, and how it commits one.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use redb::TableDefinition;

use super::contents::Contents;
use super::disk::Disk;
use super::head::{FirstPage, Head, Publisher};
use super::lease::is_leased_before;
use super::region::{Region, State};
use super::space::Holes;
use super::transaction::{Rooms, Transaction};
use crate::model::{Result, error};
use crate::system::panics;

const CONTENTS: TableDefinition<u128, &[u8]> = TableDefinition::new("contents");
const REDB_CACHE_BYTES: usize = 4 << 20;

/// Space that a commit has freed, and that readers of earlier ones may still need.
struct Freed {
    commit: u64,
    bytes: Vec<Range<u64>>,
    /// Of the commit before. Readers in this process hold it.
    contents: Weak<Contents>,
}

pub(super) struct Writer {
    region: Region,
    /// It is opened at the first write, and again after a failure, since it then refuses all work.
    redb: Option<redb::Database>,
    rooms: Rooms,
    /// Oldest first.
    freed: VecDeque<Freed>,
}

impl Writer {
    pub fn new(contents: &Contents, first_page: &FirstPage) -> Self {
        let (disk, head) = (contents.disk.clone(), contents.head);
        let publisher = Publisher::new(head, first_page);
        let state = State { publisher, working: head, pending: None, failure: None };
        // A reader may have begun under the writer before this one.
        let bytes = std::iter::once(0..head.len).filter(|_| head.sequence > 0).collect();
        let freed = [Freed { commit: head.commit, bytes, contents: Weak::new() }].into();
        let region = Region { disk, state: Mutex::new(state).into() };
        Self { region, redb: None, rooms: Rooms::default(), freed }
    }

    fn disk(&self) -> &Disk {
        &self.region.disk
    }

    pub fn make_durable(&mut self) -> Result<()> {
        self.region.state.lock().publisher.make_durable(self.disk())
    }

    /// Whether anyone still reads a commit before the last, and so holds space.
    pub fn is_held_back(&mut self) -> bool {
        let disk = &self.region.disk;
        let is_free = |freed: &mut Freed| {
            freed.contents.strong_count() == 0
                && (freed.bytes.is_empty() || !is_leased_before(disk, freed.commit))
        };
        while self.freed.pop_front_if(is_free).is_some() {}
        !self.freed.is_empty()
    }

    pub fn holes(&mut self, contents: &Contents) -> Holes {
        self.is_held_back();
        let freed = self.freed.iter().flat_map(|freed| freed.bytes.iter().cloned());
        let working = self.region.state.lock().working;
        Holes::between(
            contents.used().chain(working.region()).chain(self.rooms.bytes()).chain(freed),
        )
    }

    /// Gives up the room that segments have to grow.
    pub fn release_rooms(&mut self) {
        self.rooms = Rooms::default();
    }

    /// `show` gets the new contents as soon as a reader may have seen them.
    pub fn write(
        &mut self,
        before: &Arc<Contents>,
        change: impl FnOnce(&mut Transaction) -> Result<()>,
        show: impl FnOnce(Arc<Contents>),
    ) -> Result<()> {
        self.make_durable()?;
        self.rooms.drop_abandoned();
        let mut transaction = Transaction::new(before, self.holes(before), self.rooms.clone());

        change(&mut transaction)?;
        let renews_region = transaction.renews_region;
        let (mut after, holes, rooms) = transaction.finish()?;

        self.region.state.lock().pending = Some((after.head, holes));
        let nothing = Contents::empty(&before.disk, Head::default());
        if renews_region {
            self.reset_redb(|_| Head::default());
        }
        let changes = after.changes_since(if renews_region { &nothing } else { before });
        let written = panics::caught(|| self.write_tree(&changes)).unwrap_or_else(|cause| {
            Err(error!(Corrupt, "a page of the file is damaged ({cause})"))
        });
        self.region.state.lock().pending = None;
        if written.is_err() {
            self.reset_redb(|published| published);
        }

        let published = self.region.state.lock().publisher.head;
        if published.commit == after.head.commit {
            after.head = published;
            let bytes = after.freed_since(before);
            let (commit, contents) = (published.commit, Arc::downgrade(before));
            self.freed.push_back(Freed { commit, bytes, contents });
            self.rooms = rooms;
            show(after.into());
        }
        written
    }

    fn write_tree(&mut self, changes: &[(u128, Option<&[u8]>)]) -> Result<()> {
        let (region, redb) = (&self.region, &mut self.redb);
        let mut write = || -> Result<(), redb::Error> {
            let mut builder = redb::Builder::new();
            let open =
                || builder.set_cache_size(REDB_CACHE_BYTES).create_with_backend(region.clone());
            let database = redb.take().map_or_else(open, Ok)?;
            let transaction = redb.insert(database).begin_write()?;
            let mut table = transaction.open_table(CONTENTS)?;
            for &(key, value) in changes {
                match value {
                    Some(value) => table.insert(key, value)?,
                    None => table.remove(key)?,
                };
            }
            drop(table);
            Ok(transaction.commit()?)
        };
        write().map_err(|cause| region.explain(cause))
    }

    /// Drops redb, and has the next one start from the region that `head` makes of the published.
    fn reset_redb(&mut self, head: impl FnOnce(Head) -> Head) {
        let pending = self.region.state.lock().pending.take();
        let _ = panics::caught(|| self.redb = None);
        let state = &mut *self.region.state.lock();
        (state.working, state.pending, state.failure) = (head(state.publisher.head), pending, None);
    }

    /// Cuts off the file's end, which must be free.
    pub fn shorten_to(
        &mut self,
        len: u64,
        before: &Arc<Contents>,
        show: impl FnOnce(Arc<Contents>),
    ) -> Result<()> {
        self.reset_redb(|published| published);
        let state = &mut *self.region.state.lock();
        state.working.len = len.min(state.working.len);
        let published = state.publisher.publish(self.disk(), state.working);
        // Whoever holds `before` needs what the next commits free.
        let (commit, contents) = (before.head.commit, Arc::downgrade(before));
        self.freed.push_back(Freed { commit, bytes: Vec::new(), contents });
        show(Contents { head: state.publisher.head, ..Contents::clone(before) }.into());
        published?;
        self.disk().set_len(len.min(self.disk().len()?))?;
        self.disk().sync()
    }

    /// `refuse` makes sure that no write comes after this.
    pub fn close<T>(&mut self, refuse: impl FnOnce() -> T) {
        refuse();
        self.reset_redb(|published| published);
        // Snapshots may outlive this, and with them the disk.
        self.disk().unlock();
    }
}
