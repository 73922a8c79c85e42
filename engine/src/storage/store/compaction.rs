//! Running redb's compaction, which has neither progress nor a way to stop it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use redb::CompactionMode;

use super::disk::Disk;
use super::failure::{contain, explain};
use super::file::{Handle, Store, closed, patiently};
use super::header::Header;
use super::structure::visit_pages;
use crate::model::Result;

const REPORT_INTERVAL: Duration = Duration::from_millis(50);
/// redb starts only at a moment when nobody reads.
const READER_PATIENCE: Duration = Duration::from_secs(10);
const OWN_READER_PATIENCE: Duration = Duration::from_millis(40);

impl Store {
    /// Moves pages to the front of the file and cuts off its end. Reads wait meanwhile, here and in
    /// other processes. It stops if `report`, which gets the share that is done, fails.
    pub fn compact(&self, mut report: impl FnMut(f64) -> Result<()>) -> Result<()> {
        patiently(READER_PATIENCE, || {
            report(0.0)?;
            let mut open = self.0.write();
            let open = open.as_mut().ok_or_else(closed)?;
            open.mend(true)?;
            let (Handle::Writer(database), disk) = (&mut open.handle, &*open.disk) else {
                return Err(closed());
            };
            let (total, before) = (bytes_to_move(disk)?, disk.written_bytes.load(SeqCst));
            let (sender, finished) = mpsc::channel();
            let compact = move || {
                let mut compact = || database.compact(CompactionMode::Maximum).map_err(explain);
                // Reads in this process that are under way end soon, and no new one can begin.
                sender.send(patiently(OWN_READER_PATIENCE, || contain(&mut compact)))
            };
            let compacted = std::thread::scope(|scope| {
                std::thread::Builder::new().spawn_scoped(scope, compact)?;
                loop {
                    match finished.recv_timeout(REPORT_INTERVAL) {
                        Ok(compacted) => return compacted.map(drop),
                        Err(RecvTimeoutError::Disconnected) => return Err(closed()),
                        Err(RecvTimeoutError::Timeout) => {}
                    }
                    let moved = disk.written_bytes.load(SeqCst) - before;
                    report((moved as f64 / total as f64).min(0.99))
                        .inspect_err(|_| disk.refuses_writes.store(true, SeqCst))?;
                }
            });
            disk.refuses_writes.store(false, SeqCst);
            compacted?;
            // Closing records the free space, without which a crash would need a full repair. An
            // ordinary commit would too, but may double the file and write at its new end.
            std::mem::replace(&mut open.handle, Handle::Failed(closed())).close()?;
            open.mend(true)
        })
    }
}

/// The pages that lie beyond where the file will end.
fn bytes_to_move(disk: &Disk) -> Result<u64> {
    let roots = Header::read(disk)?.roots()?;
    let (mut live, mut beyond) = (0, 1);
    visit_pages(disk, &roots, |page| live += page.len as u64)?;
    visit_pages(disk, &roots, |page| beyond += page.len as u64 * u64::from(page.end() > live))?;
    Ok(beyond)
}
