//! Writing to the file, and carrying on after a write has failed.
//!
//! A write that the disk refuses is kept as it is, and repeated before any other change. Memory
//! stays bounded, since nothing is added meanwhile, and nothing is lost, since nothing is undone.

use std::sync::atomic::Ordering::SeqCst;

use parking_lot::MutexGuard;

use super::engine::Engine;
use super::run::Exit;
use crate::model::{Author, Error, ErrorKind, Result};
use crate::storage::{Catalog, Outbox};

impl Engine {
    /// The right to write to the file, once any write that has failed has been repeated.
    pub fn lock_catalog(&self) -> Result<MutexGuard<'_, Catalog>> {
        self.check_process()?;
        let mut catalog = self.catalog.lock();
        self.check_writable()?;
        if let Some(outbox) = catalog.unwritten.take() {
            self.write(&mut catalog, outbox)?;
            self.has_unwritten.store(false, SeqCst);
        }
        Ok(catalog)
    }

    /// Comes before any change, with no lock held. Fails for as long as the disk refuses writes.
    #[inline]
    pub fn check_disk(&self) -> Result<()> {
        self.check_process()?;
        if self.has_unwritten.load(SeqCst) { self.lock_catalog().map(drop) } else { Ok(()) }
    }

    /// Comes before the first id is given out, so that a crash after that raises the epoch.
    #[inline]
    pub(super) fn announce(&self) -> Result<()> {
        if !self.is_announced.load(SeqCst) {
            let mut catalog = self.lock_catalog()?;
            catalog.touch();
            self.write(&mut catalog, Outbox::default())?;
            self.is_announced.store(true, SeqCst);
        }
        Ok(())
    }

    pub fn commit(&self) -> Result<()> {
        match self.follower {
            Some(_) => self.check_usable(),
            None => self.commit_with(&mut *self.lock_catalog()?),
        }
    }

    /// Tables are held only while their changes are taken, not while those are encoded or written.
    pub fn commit_with(&self, catalog: &mut Catalog) -> Result<()> {
        let outbox = self.at_one_moment(|moment| moment.capture(catalog));
        self.write(catalog, outbox)
    }

    /// Unless ids have been given out, marks the file as closed, so that closing writes nothing.
    pub(super) fn commit_so_that_closing_is_free(&self, catalog: &mut Catalog) -> Result<()> {
        let mut outbox = self.at_one_moment(|moment| moment.capture(catalog));
        let written = catalog.write(&self.storage, &mut outbox, !self.is_announced.load(SeqCst));
        self.conclude(catalog, outbox, written)
    }

    /// Writes sealed chunks without committing the steps in them.
    pub fn spill(&self) -> Result<()> {
        self.spill_from(0)
    }

    /// As [`Self::spill`], unless fewer than `bytes` are left when its turn comes. Writers that have
    /// waited together would otherwise each sync the little that the one before has added.
    pub(super) fn spill_from(&self, bytes: usize) -> Result<()> {
        let mut catalog = self.lock_catalog()?;
        if self.storage.cache.unwritten_bytes() < bytes {
            return Ok(());
        }
        self.tables.read().iter().for_each(|table| table.state.write().spill());
        let outbox = self.storage.spills.take();
        catalog.forget_spilled();
        catalog.keep_spilled(&outbox);
        self.write(&mut catalog, outbox)
    }

    /// Writes only the chunks that tables have already handed over, and so waits for no table.
    pub(super) fn write_spills(&self) -> Result<()> {
        let mut catalog = self.lock_catalog()?;
        let outbox = self.storage.spills.take();
        catalog.keep_spilled(&outbox);
        self.write(&mut catalog, outbox)
    }

    pub fn write(&self, catalog: &mut Catalog, mut outbox: Outbox<'_>) -> Result<()> {
        let written = catalog.write(&self.storage, &mut outbox, false);
        self.conclude(catalog, outbox, written)
    }

    /// Comes after the catalog has `written` the contents of `outbox`, or has failed to.
    pub fn conclude(
        &self,
        catalog: &mut Catalog,
        outbox: Outbox<'_>,
        written: Result<()>,
    ) -> Result<()> {
        match written {
            Ok(()) => {
                outbox.settle();
                Ok(())
            }
            Err(cause) if matches!(cause.kind(), ErrorKind::Io | ErrorKind::OutOfMemory) => {
                catalog.unwritten = Some(outbox.into_owned());
                self.has_unwritten.store(true, SeqCst);
                let advice = "its last commit is safe, and the next write tries again";
                Err(cause.at(format!("{}: cannot write", self.path.display())).advise(advice))
            }
            Err(cause) => Err(self.fail(cause)),
        }
    }

    pub(super) fn fail(&self, cause: Error) -> Error {
        let path = self.path.display();
        let place = format!("{path}: it has stopped, so reopen it to go on from its last commit");
        self.failure.get_or_init(|| cause.at(place)).clone()
    }

    pub(super) fn close(&self) -> Result<()> {
        self.background.stop();
        let mut catalog = self.catalog.lock();
        if self.is_closed.swap(true, SeqCst) {
            return Ok(());
        }
        let mut written = match catalog.unwritten.take() {
            Some(mut outbox) => catalog.write(&self.storage, &mut outbox, false),
            None => Ok(()),
        };
        let commits = written.is_ok() && self.follower.is_none() && self.failure.get().is_none();
        let mut outbox = Outbox::default();
        self.at_one_moment(|moment| {
            if commits {
                let exit = if std::thread::panicking() { Exit::Failure } else { Exit::Clean };
                moment.leave_run(&mut catalog, Author::Opener, exit);
                moment.states.iter_mut().for_each(|state| state.prepare_to_close());
                outbox = moment.capture(&mut catalog);
            }
            moment.states.iter_mut().for_each(|state| state.close());
        });
        if commits {
            written = catalog.write(&self.storage, &mut outbox, true);
        }
        self.storage.close();
        self.storage.cache.frames.clear();
        drop(outbox);
        #[cfg(target_os = "linux")]
        crate::system::allocator::release_free_segments();
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let lost = "it has been closed without what was written since its last commit";
        written.map_err(|cause| {
            cause.at(format!("{}: cannot write", self.path.display())).advise(lost)
        })
    }
}
