//! Clients' writes and rewinds, kept apart from each other, and what follows when a client goes.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use engine::seam::{Outcome, Write, decode_attributes};
use engine::{Database, ErrorKind, Result, Steps, Table};

use super::Shared;
use crate::frame::Frame;
use crate::protocol::{WriteKind, Written, extras};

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
            let bytes = |name| frame.extra(name).map(|a| a.numbers::<u8>(row..row + 1)).transpose();
            let priorities = frame
                .extra(extras::PRIORITIES)
                .map(|a| a.numbers::<f32>(row..row + 1))
                .transpose()?;
            let mask =
                bytes(extras::MASK)?.map(|all| Vec::from_iter(all.iter().map(|&flag| flag != 0)));
            let (values, priorities) = (frame.fields_at(row), priorities.as_deref());
            let steps = |splits| Steps { values, priorities, splits, stream, timeout };
            let write = match kind {
                WriteKind::Add => Write::Add(steps(false)),
                WriteKind::Extend { splits } => Write::Extend(steps(splits)),
                WriteKind::AddVector { autoreset, splits } => {
                    Write::AddVector(steps(splits), autoreset, mask.as_deref())
                }
                WriteKind::EndEpisode => {
                    let attributes =
                        bytes(extras::ATTRIBUTES)?.map(|bytes| decode_attributes(&bytes));
                    Write::EndEpisode(stream, attributes.transpose()?)
                }
                WriteKind::DiscardEpisode => Write::DiscardEpisode(stream),
            };
            let note = |ids| self.handouts.lock().note_written(epoch, ids);
            match table.write_once(
                (client, first.saturating_add(row as u64)),
                &write,
                timeout,
                note,
            ) {
                Ok(Outcome::Made(result)) => written.result = result,
                Ok(Outcome::HeldBack(steps)) => written.held_back = Some(steps),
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
        let (result, has_rewound) = rewind(&self.db, &|client| self.clients.is_connected(client))?;
        if has_rewound {
            self.db.cut_ownerless_episodes(!self.has_other_programs.load(SeqCst))?;
        }
        Ok(result)
    }

    pub fn keep_house(&self) -> Result<()> {
        self.clients.drop_the_absent();
        self.blocks.close_the_idle();
        self.db.see_off_clients(
            |client| self.clients.has_vanished(client),
            || self.rewinding.read(),
        )?;
        *self.clients.durable.lock() = self.db.durable_writes()?;
        // Rates are measured from earlier readings.
        self.db.metrics().map(drop)
    }
}
