//! The *region*: what redb takes for its file. It lies in parts that double in size, each placed
//! when it is first written. Its header lies in the head, so a sync of redb's publishes that.

use std::fmt::{self, Debug};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::disk::Disk;
use super::head::{Head, NO_PART, Publisher};
use super::pages::{PAGE_BYTES, Roots};
use super::space::Holes;
use crate::model::{Error, Result, bail, error};

/// The file's first bytes are kept for the first part, so that a file that is cut off still has it.
pub(super) const FIRST_PART_BYTES: u64 = 256 << 10;

/// The bytes of the region that a part has.
fn bytes_of_part(part: usize) -> Range<u64> {
    let end = FIRST_PART_BYTES << part;
    if part == 0 { 0..end } else { end / 2..end }
}

/// Each part that has some of `bytes`, with where those start in it and in `bytes`.
fn split(bytes: Range<u64>) -> impl Iterator<Item = (usize, u64, Range<usize>)> {
    (0..Head::default().region_parts.len()).filter_map(move |part| {
        let own = bytes_of_part(part);
        let (start, end) = (bytes.start.max(own.start), bytes.end.min(own.end));
        let within = || (start - bytes.start) as usize..(end - bytes.start) as usize;
        (start < end).then(|| (part, start - own.start, within()))
    })
}

impl Head {
    /// The bytes of the file that the region has.
    pub fn region(&self) -> impl Iterator<Item = Range<u64>> {
        let placed = self.region_parts.into_iter().enumerate().filter(|part| part.1 != NO_PART);
        placed.map(|(part, at)| at..at + (bytes_of_part(part).end - bytes_of_part(part).start))
    }

    pub fn read_region(&self, disk: &Disk, bytes: Range<u64>) -> Result<Vec<u8>> {
        if bytes.end > self.region_len {
            bail!(Corrupt, "it lies outside the file");
        }
        let mut out = vec![0; (bytes.end - bytes.start) as usize];
        for (part, offset, within) in split(bytes) {
            if self.region_parts[part] != NO_PART {
                disk.read_into(self.region_parts[part] + offset, &mut out[within])?;
            }
        }
        Ok(out)
    }
}

pub(super) struct State {
    pub publisher: Publisher,
    /// The region as redb has it now.
    pub working: Head,
    /// While a transaction is written: what it will publish, and the space that it has left.
    pub pending: Option<(Head, Holes)>,
    /// The first, which redb would only pass on as text.
    pub failure: Option<Error>,
}

#[derive(Clone)]
pub(super) struct Region {
    pub disk: Arc<Disk>,
    pub state: Arc<Mutex<State>>,
}

impl State {
    fn write(&mut self, disk: &Disk, offset: u64, bytes: &[u8]) -> Result<()> {
        // redb also writes when it is dropped, which nobody needs.
        let Some((_, holes)) = &mut self.pending else { bail!(Closed, "the database is closed") };
        if offset == 0 {
            let header = &mut self.working.redb_header;
            let len = header.len().min(bytes.len());
            header[..len].copy_from_slice(&bytes[..len]);
            return Ok(());
        }
        for (part, offset, within) in split(offset..offset + bytes.len() as u64) {
            if self.working.region_parts[part] == NO_PART {
                let room = holes.take_for_region(bytes_of_part(part));
                // What was removed there would otherwise outlast a compaction.
                disk.erase(room.start + if part == 0 { PAGE_BYTES as u64 } else { 0 }..room.end)?;
                self.working.region_parts[part] = room.start;
            }
            let start = self.working.region_parts[part] + offset;
            disk.write(start, &bytes[within.clone()])?;
            self.working.len = self.working.len.max(start + within.len() as u64);
        }
        Ok(())
    }

    fn sync(&mut self, disk: &Disk) -> Result<()> {
        let (Some((pending, _)), published) = (&self.pending, self.publisher.head) else {
            bail!(Closed, "the database is closed");
        };
        let roots = |head: &Head| Roots::in_header(&head.redb_header).unwrap_or_default();
        let (old, new) = (roots(&published), roots(&self.working));
        // A new region replaces the old one only once it has the tree.
        if new == old || new.user.is_none() {
            return Ok(());
        }
        let Head { len, region_len, region_parts, redb_header, .. } = self.working;
        let mut head = if new.user == old.user { published } else { *pending };
        (head.region_len, head.region_parts) = (region_len, region_parts);
        (head.redb_header, head.len) = (redb_header, head.len.max(len));
        self.publisher.publish(disk, head)
    }
}

impl Region {
    fn call<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T, BackendError> {
        let state = &mut *self.state.lock();
        call(state)
            .map_err(|cause| io::Error::other(state.failure.get_or_insert(cause).clone()).into())
    }

    /// Gives the failure behind one of redb's.
    pub fn explain(&self, error: impl Into<redb::Error>) -> Error {
        let failure = self.state.lock().failure.clone();
        failure.unwrap_or_else(|| error!(Corrupt, "the file is damaged: {}", error.into()))
    }
}

impl StorageBackend for Region {
    fn len(&self) -> Result<u64, BackendError> {
        self.call(|state| Ok(state.working.region_len))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.call(|State { working, .. }| {
            let bytes = match working.redb_header.get(offset as usize..) {
                Some(header) => {
                    header.iter().copied().chain(std::iter::repeat(0)).take(out.len()).collect()
                }
                None => working.read_region(&self.disk, offset..offset + out.len() as u64)?,
            };
            out.copy_from_slice(&bytes);
            Ok(())
        })
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.state.lock().working.region_len = len;
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.call(|state| state.sync(&self.disk))
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.call(|state| state.write(&self.disk, offset, bytes))
    }
}

impl Debug for Region {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Region")
    }
}
