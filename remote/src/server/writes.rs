//! Clients' writes and rewinds, kept apart from each other, and what follows when a client goes.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::Thread;
use std::time::Duration;

use engine::seam::{Verdict, Write, decode_attributes};
use engine::{Database, ErrorKind, Result, Steps, Table};

use super::Shared;
use crate::protocol::{Destination, Written, extras};
use crate::sheet::Sheet;

/// Clients keep their writes until those are committed. This bounds what all keep together, and is
/// half of what makes one of them wait for a commit of its own.
const BYTES_BETWEEN_COMMITS: usize = 32 << 20;

impl Shared {
    /// Makes the writes that are numbered from `first` on. Also returns their epoch.
    pub fn write(
        &self,
        (table, client): (&Table, u128),
        (&Destination { kind, splits, .. }, first): (&Destination, u64),
        sheet: &Sheet,
        timeout: Option<Duration>,
    ) -> Result<(Written, u64)> {
        self.begin_use()?;
        let _no_rewind = self.rewinding.read();
        let (mut written, epoch) = (Written::default(), self.epoch());
        let streams: Vec<u32> = sheet.numbers(extras::STREAM)?;
        for (row, &stream) in streams.iter().enumerate().take(sheet.rows) {
            let bytes = |name| sheet.extra(name).map(|a| a.numbers::<u8>(row..row + 1)).transpose();
            let priorities = sheet
                .extra(extras::PRIORITIES)
                .map(|a| a.numbers::<f32>(row..row + 1))
                .transpose()?;
            let mask =
                bytes(extras::MASK)?.map(|all| Vec::from_iter(all.iter().map(|&flag| flag != 0)));
            let attributes =
                bytes(extras::ATTRIBUTES)?.map(|b| decode_attributes(&b)).transpose()?;
            let (values, priorities) = (sheet.fields_at(row), priorities.as_deref());
            let steps = Steps { values, priorities, splits, stream, timeout };
            let write = Write { kind, steps, mask, attributes };
            let note = |ids| self.handouts.lock().note_written(epoch, ids);
            match table.write_once((client, first.saturating_add(row as u64)), &write, note) {
                Ok(Verdict::Made(result)) => written.result = result,
                Ok(Verdict::HeldBack(steps)) => written.held_back = Some(steps),
                Err(e) if matches!(e.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound) => {
                    written.refusal.get_or_insert((e.kind(), e.to_string()));
                }
                Err(other) => return Err(other),
            }
        }
        let earlier = self.written_bytes.fetch_add(sheet.bytes(), SeqCst);
        if (earlier..earlier + sheet.bytes()).contains(&BYTES_BETWEEN_COMMITS) {
            self.keeper.get().into_iter().for_each(Thread::unpark);
        }
        written.can_block_writes = table.rate_limiter().is_some_and(|own| own.can_block_writes());
        written.durable = self.attendance.durable.lock().get(&client).copied().unwrap_or(0);
        Ok((written, epoch))
    }

    pub fn epoch(&self) -> u64 {
        self.db.current_epoch()
    }

    /// Comes before a write or a batch, so that serving a stopped run to look changes nothing.
    pub fn begin_use(&self) -> Result<()> {
        if self.first_use.get().is_none() {
            let _one_at_a_time = self.rewinding.write();
            if self.first_use.get().is_none() {
                self.db.cut_ownerless_episodes(true)?;
                self.first_use.get_or_init(|| ());
            }
        }
        Ok(())
    }

    /// Runs `rewind` while no client writes. It says whether it has brought anything back, among
    /// which may be open episodes of writers that have gone since.
    pub fn rewind<T>(
        &self,
        rewind: impl FnOnce(&Database, &dyn Fn(u128) -> bool) -> Result<(T, bool)>,
    ) -> Result<T> {
        let _alone = self.rewinding.write();
        let (result, has_rewound) =
            rewind(&self.db, &|client| self.attendance.is_connected(client))?;
        if has_rewound {
            self.db.cut_ownerless_episodes(!self.has_other_programs.load(SeqCst))?;
        }
        Ok(result)
    }

    pub fn keep_house(&self) -> Result<()> {
        self.attendance.drop_the_absent();
        self.blocks.close_the_idle();
        self.db.see_off_clients(
            |client| self.attendance.has_vanished(client),
            || self.rewinding.read(),
        )?;
        let reset = |bytes| (bytes > BYTES_BETWEEN_COMMITS).then_some(0);
        let commits = self.written_bytes.fetch_update(SeqCst, SeqCst, reset).is_ok();
        *self.attendance.durable.lock() = self.db.durable_writes(commits)?;
        // Rates are measured from earlier readings.
        self.db.metrics().map(drop)
    }
}
