//! Writing what a bulk write has staged, while it goes on to stage more.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;

use super::Session;
use crate::model::Result;
use crate::storage::{Outbox, SourceProgress, Stage};

/// The transaction that is under way, if any. The disk would otherwise idle while the next is packed
/// and encoded.
#[derive(Default)]
pub(crate) struct StagedWrites(Mutex<Option<JoinHandle<Result<()>>>>);

impl StagedWrites {
    /// Encodes in the current rayon pool, and returns once the transaction before is durable.
    pub fn start(
        &self,
        session: &Arc<Session>,
        (stage, identity): (&mut Stage, u128),
        progress: &[SourceProgress],
    ) -> Result<()> {
        let (engine, mut outbox) = (session.clone(), Outbox::default());
        let enter_journal = stage.capture(identity, progress, &mut outbox);
        outbox.encode()?;
        self.finish()?;
        let write = move || {
            let mut catalog = engine.lock_catalog()?;
            enter_journal(&mut catalog);
            engine.write(&mut catalog, outbox)
        };
        *self.0.lock() = Some(thread::Builder::new().name("replaydb-stage".into()).spawn(write)?);
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        let joined = self.0.lock().take().map_or(Ok(Ok(())), JoinHandle::join);
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for StagedWrites {
    /// A write that fails here is kept, and is the next one's to report.
    fn drop(&mut self) {
        let _ = self.0.get_mut().take().map(JoinHandle::join);
    }
}
