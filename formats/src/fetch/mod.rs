//! Sources that are URLs.
//!
//! Each is listed, and laid out in a temporary folder as a *mirror* of empty files with the right
//! names and sizes, so that readers find their way as in any folder. Opening one of those gives a
//! [`FetchedFile`], which fetches what is read. The mirror's paths are turned back into URLs before
//! a user sees them.

mod address;
mod bucket;
mod clouds;
mod failure;
mod file;
mod folder;
mod hub;
mod listing;
mod mirror;
mod pieces;
mod service;
mod site;
mod web;

pub(crate) use file::{FetchedFile, OnDisk};

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use engine::model::{Error, Result, bail};
use tokio::runtime::Runtime;

use address::Address;
use folder::{Folder, unwritable};
use listing::Placed;
use mirror::{Mirror, TICK};
use web::Web;

/// They decrypt and copy, and otherwise wait.
const NETWORK_THREADS: usize = 2;

/// The folders that a reader may look into for the source at a key, each with whether it needs the
/// folders in them too.
pub(crate) type Surroundings = fn(&str) -> Vec<(String, bool)>;

/// How far fetching has come.
pub(crate) struct Traffic {
    pub received_bytes: u64,
    pub awaited_bytes: u64,
    /// What is left of a wait that a server has asked for.
    pub wait: Duration,
}

/// An import's sources, each as a path.
pub(crate) struct Sources {
    pub paths: Vec<PathBuf>,
    remote: Option<Remote>,
}

/// Each import has its own threads and connections, so a forked child needs none of its parent's.
struct Remote {
    runtime: Option<Runtime>,
    web: Arc<Web>,
    placed: Arc<[Placed]>,
    mirror: OnceLock<Arc<Mirror>>,
    folder: Folder,
}

/// Whether it is in a mirror.
pub(crate) fn is_remote(path: &Path) -> bool {
    Mirror::around(path).is_some()
}

/// Runs `work` on the sources. If any is a URL, `report` is called meanwhile, and can stop it.
pub(crate) fn with_sources<T>(
    given: &[PathBuf],
    surroundings: Surroundings,
    cache_bytes: usize,
    report: &(dyn Fn(Traffic) -> Result<()> + Sync),
    work: impl FnOnce(&Sources) -> Result<T>,
) -> Result<T> {
    let sources = Sources::new(given)?;
    let Some(remote) = &sources.remote else { return work(&sources) };
    let heed = || report(remote.traffic());
    let outcome = remote.open(surroundings, cache_bytes, &heed).and_then(|mirror| {
        std::thread::scope(|scope| {
            let (_working, end) = mpsc::channel::<()>();
            std::thread::Builder::new().spawn_scoped(scope, move || {
                while end.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                    if let Err(interrupt) = heed() {
                        mirror.fail(interrupt);
                    }
                }
            })?;
            work(&sources).map_err(|error| sources.check().err().unwrap_or(error))
        })
    });
    outcome.map_err(|error| Error::new(error.kind(), sources.shown(&error.to_string())))
}

impl Sources {
    fn new(given: &[PathBuf]) -> Result<Self> {
        let addresses = given.iter().map(|source| Address::parse(source));
        let addresses: Vec<_> = addresses.collect::<Result<_>>()?;
        let are_urls: Vec<bool> = addresses.iter().map(Option::is_some).collect();
        let mut paths = given.to_vec();
        if !are_urls.contains(&true) {
            return Ok(Self { paths, remote: None });
        }
        let folder = Folder::new().map_err(|cause| unwritable(cause).at("what is fetched"))?;
        let placed = listing::place(addresses.into_iter().flatten().collect(), &folder.path);
        let urls = paths.iter_mut().zip(are_urls).filter(|source| source.1);
        urls.zip(&placed).for_each(|((path, _), placed)| *path = placed.path());
        let web = Arc::new(Web::new().map_err(|failure| failure.explain(""))?);
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(NETWORK_THREADS).thread_name("replaydb-fetch").enable_all();
        let (runtime, mirror) = (Some(runtime.build()?), OnceLock::new());
        Ok(Self {
            paths,
            remote: Some(Remote { runtime, web, placed: placed.into(), mirror, folder }),
        })
    }

    pub fn has_urls(&self) -> bool {
        self.remote.is_some()
    }

    fn mirror(&self) -> Option<&Arc<Mirror>> {
        self.remote.as_ref()?.mirror.get()
    }

    /// Fails if any read has. A reader may take that for damage, or pass over it, so nothing that
    /// it says counts before this.
    pub fn check(&self) -> Result<()> {
        self.mirror().map_or(Ok(()), |mirror| mirror.check())
    }

    /// Says which files and datasets are about to be read, so that those can be fetched ahead.
    pub fn expect<'a>(&self, paths: impl Iterator<Item = &'a Path>) {
        if let Some(mirror) = self.mirror() {
            mirror.expect(&paths.collect());
        }
    }

    /// With URLs for the mirror's paths.
    pub fn shown(&self, text: &str) -> String {
        let placed = self.remote.iter().flat_map(|remote| &*remote.placed);
        placed.fold(text.into(), |text: String, Placed { root, address }| {
            text.replace(&*root.to_string_lossy(), &address.root)
        })
    }
}

impl Remote {
    fn open(
        &self,
        surroundings: Surroundings,
        cache_bytes: usize,
        heed: &dyn Fn() -> Result<()>,
    ) -> Result<&Mirror> {
        let Some(runtime) = &self.runtime else { bail!(Closed, "the import is over") };
        let (sender, listed) = mpsc::channel();
        let list = listing::list(self.web.clone(), self.placed.clone(), surroundings);
        runtime.spawn(async move { sender.send(list.await).is_ok() });
        let mut files = loop {
            heed()?;
            match listed.recv_timeout(TICK) {
                Ok(files) => break files?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!(Io, "the URLs could not be listed"),
            }
        };
        listing::lay_out(&mut files, heed)?;
        let open = || Mirror::open(&self.folder.path, files, runtime.handle().clone(), cache_bytes);
        let mirror = self.mirror.get_or_init(open);
        let downloads = (0..mirror.files.len()).map(|number| file::download_of(mirror, number));
        let downloads: HashSet<PathBuf> = downloads.collect();
        self.folder.take_over(|name| downloads.contains(&self.folder.path.join(name)));
        Ok(mirror)
    }

    fn traffic(&self) -> Traffic {
        let awaited = self.mirror.get().into_iter().flat_map(|mirror| &mirror.awaited_bytes);
        Traffic {
            received_bytes: self.web.received_bytes.load(Relaxed),
            awaited_bytes: awaited.map(|bytes| bytes.load(Relaxed)).max().unwrap_or(0),
            wait: self.web.wait(),
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.mirror.get().inspect(|mirror| mirror.close());
        // Waiting would be for a name that is still being looked up.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
