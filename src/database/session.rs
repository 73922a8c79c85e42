//! An open file's lifetime: sharing it within the process, and closing it with its last user.

use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::OpenOptions;
use super::background::Background;
use super::engine::Engine;
use crate::error::{Context, Result};
use crate::store::Store;

/// Above this many bytes of sealed chunks, the background thread starts writing them.
const START_SPILLING_BYTES: usize = 4 << 20;
/// Above this many, writers wait for the disk.
const MAX_UNWRITTEN_BYTES: usize = 16 << 20;

/// The files that this process has open for writing.
static WRITERS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

pub(crate) struct Session {
    engine: Arc<Engine>,
    background: Option<Background>,
    file: same_file::Handle,
    /// How many `Database` values there are for this session.
    databases: AtomicUsize,
}

impl Session {
    pub(super) fn open(path: &Path, options: &OpenOptions) -> Result<Arc<Self>> {
        let identify = || same_file::Handle::from_path(path).at(|| path.display());
        let start = |file| {
            let engine = Arc::new(Engine::open(path, options).at(|| path.display())?);
            let background = (!options.read_only)
                .then(|| Background::start(engine.clone(), options.commit_interval))
                .transpose()?;
            Ok(Arc::new(Self { engine, background, file, databases: 1.into() }))
        };
        if options.read_only {
            return start(identify()?);
        }
        let mut writers = WRITERS.lock();
        if options.create {
            Store::create_if_absent(path).at(|| path.display())?;
        }
        let file = identify()?;
        writers.retain(|session| session.strong_count() > 0);
        let mut open = writers.iter().filter_map(Weak::upgrade);
        if let Some(session) = open.find(|session| session.file == file) {
            session.check_usable()?;
            session.databases.fetch_add(1, Ordering::SeqCst);
            return Ok(session);
        }
        start(file).inspect(|session| writers.push(Arc::downgrade(session)))
    }

    /// Keeps the steps that exist only in memory bounded.
    #[inline]
    pub fn wait_for_disk(&self) -> Result<()> {
        match (self.storage.cache.unwritten_bytes(), &self.background) {
            (MAX_UNWRITTEN_BYTES.., _) => self.spill()?,
            (START_SPILLING_BYTES.., Some(background)) => background.request_spill(),
            _ => {}
        }
        Ok(())
    }

    /// Returns whether that was the last `Database`.
    pub(super) fn release(&self) -> bool {
        self.databases.fetch_sub(1, Ordering::SeqCst) == 1
    }

    pub(super) fn release_and_close(&self) -> Result<()> {
        // Held throughout, so that an open in another thread either shares this or comes after it.
        let mut writers = WRITERS.lock();
        if !self.release() {
            drop(writers);
            return self.commit();
        }
        writers.retain(|session| !std::ptr::eq(session.as_ptr(), self));
        self.close()
    }

    fn close(&self) -> Result<()> {
        self.background.iter().for_each(Background::stop);
        self.engine.close()
    }
}

impl Deref for Session {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // There is nobody left to tell. `Database::close` reports this.
        let _ = self.close();
    }
}
