//! An open file's lifetime: sharing it within the process, and closing it with its last user.

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;

use super::background::Background;
use super::engine::Engine;
use super::options::OpenOptions;
use crate::model::paths::{refuse_address, refuse_special_file};
use crate::model::{Context, Error, Result};
use crate::storage::create_if_absent;
use crate::system::process::PerProcess;

/// Above this many bytes of sealed chunks, the background thread starts writing them.
const START_SPILLING_BYTES: usize = 4 << 20;
/// Above a 16th of the budget, within these, writers wait for the disk. The most lets two cameras go
/// on through a sync of two seconds.
const MAX_UNWRITTEN_BYTES: [usize; 2] = [12 << 20, 128 << 20];

/// The files that this process has open for writing. It is held while one opens or closes, so that
/// another thread either shares that file or comes after it.
static WRITERS: PerProcess<Mutex<Vec<Writer>>> = PerProcess::new();

struct Writer {
    file: same_file::Handle,
    engine: Arc<Engine>,
    options: OpenOptions,
    sessions: usize,
}

/// Commits the database at `path`, if this process is its writer.
pub(super) fn commit_if_open(path: &Path) -> Result<()> {
    refuse_special_file(path).at(|| path.display())?;
    let Ok(file) = same_file::Handle::from_path(path) else { return Ok(()) };
    let writers = WRITERS.get().lock();
    writers.iter().filter(|writer| writer.file == file).try_for_each(|w| w.engine.commit())
}

/// One call of `open`, held by its `Database` and by the tables and samplers that came from it.
pub(crate) struct Session {
    engine: Arc<Engine>,
    is_released: AtomicBool,
}

impl Session {
    pub(super) fn open(path: &Path, options: &OpenOptions) -> Result<Self> {
        refuse_address(path).and_then(|()| refuse_special_file(path)).at(|| path.display())?;

        let start = || {
            Engine::open(path, options)
                .map(Arc::new)
                .map_err(Error::with_salvage_advice)
                .at(|| path.display())
        };
        let session = |engine| Ok(Self { engine, is_released: false.into() });
        if options.read_only {
            return session(start()?);
        }
        if options.create {
            create_if_absent(path).at(|| path.display())?;
        }
        let file = same_file::Handle::from_path(path).at(|| path.display())?;
        let mut writers = WRITERS.get().lock();
        let has_failed = |w: &mut Writer| w.file == file && w.engine.failure.get().is_some();
        for failed in writers.extract_if(.., has_failed) {
            // Its own sessions go on reporting the failure.
            let _ = failed.engine.close();
        }
        if let Some(writer) = writers.iter_mut().find(|writer| writer.file == file) {
            options.check_can_share(&writer.options).at(|| path.display())?;
            let engine = writer.engine.clone();
            if options.keep_open {
                engine
                    .at_one_moment(|all| all.states.iter_mut().for_each(|s| s.is_cut_due = false));
            }
            writer.sessions += 1;
            return session(engine);
        }
        let engine = start()?;
        Background::start(&engine, options.commit_interval)?;
        let options = options.clone();
        writers.push(Writer { file, engine: engine.clone(), options, sessions: 1 });
        session(engine)
    }

    /// Comes before steps are added, and keeps those that exist only in memory bounded.
    #[inline]
    pub fn prepare_to_add(&self) -> Result<()> {
        self.check_process()?;
        self.announce()?;
        let (cache, [least, most]) = (&self.storage.cache, MAX_UNWRITTEN_BYTES);
        let limit = (cache.budget / 16).clamp(least, most);
        match cache.unwritten_bytes() {
            ..START_SPILLING_BYTES => {}
            bytes if bytes < limit => self.storage.spills.request(),
            _ => self.spill_from(limit)?,
        }
        Ok(())
    }

    /// Commits, and closes the file unless another session shares it.
    pub(super) fn release(&self) -> Result<()> {
        if self.origin.is_ancestor() {
            std::mem::forget(self.engine.clone());
            return Ok(());
        }
        if self.is_released.swap(true, SeqCst) {
            return Ok(());
        }
        if self.follower.is_some() {
            return self.engine.close();
        }
        let mut writers = WRITERS.get().lock();
        if let Some(position) = writers.iter().position(|w| Arc::ptr_eq(&w.engine, &self.engine)) {
            writers[position].sessions -= 1;
            if writers[position].sessions == 0 {
                return writers.swap_remove(position).engine.close();
            }
        }
        drop(writers);
        self.commit()
    }
}

impl Deref for Session {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // There is nobody left to tell. `Database::close` reports this.
        let _ = self.release();
    }
}
