//! The files of one import that are on servers, and the fetching of their pieces.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use engine::model::{Context, Error, Result, error};
use engine::system::process::PerProcess;
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::failure::Failure;
use super::listing::RemoteFile;
use super::pieces::{Piece, Pieces};

const REQUESTS_AT_ONCE: usize = 16;
pub(super) const TICK: Duration = Duration::from_millis(50);

/// Readers have only a path, by which they find its mirror here.
static MIRRORS: PerProcess<RwLock<Vec<Arc<Mirror>>>> = PerProcess::new();

pub(super) struct Mirror {
    pub folder: PathBuf,
    pub files: Vec<RemoteFile>,
    numbers: HashMap<PathBuf, usize>,
    /// For each file, how many need it whole on disk.
    pub holders: Vec<Mutex<usize>>,
    pieces: Mutex<Pieces>,
    arrival: Condvar,
    runtime: Handle,
    requests: Semaphore,
    /// The first that a reader met, or the user's interrupt. No read succeeds after it.
    pub failure: OnceLock<Error>,
    /// The bytes of pieces that are on their way, and what whole files still lack.
    pub awaited_bytes: [AtomicU64; 2],
}

impl Mirror {
    pub fn open(
        folder: &Path,
        files: Vec<RemoteFile>,
        runtime: Handle,
        cache_bytes: usize,
    ) -> Arc<Self> {
        let mirror = Arc::new(Self {
            folder: folder.into(),
            numbers: files.iter().map(|file| file.path.clone()).zip(0..).collect(),
            holders: files.iter().map(|_| Mutex::new(0)).collect(),
            pieces: Mutex::new(Pieces::new(files.iter().map(|file| file.entry.size), cache_bytes)),
            arrival: Condvar::new(),
            requests: Semaphore::new(REQUESTS_AT_ONCE),
            failure: OnceLock::new(),
            awaited_bytes: Default::default(),
            files,
            runtime,
        });
        MIRRORS.get().write().push(mirror.clone());
        mirror
    }

    pub fn close(&self) {
        MIRRORS.get().write().retain(|other| other.folder != self.folder);
    }

    pub fn around(path: &Path) -> Option<Arc<Self>> {
        MIRRORS.get().read().iter().find(|mirror| path.starts_with(&mirror.folder)).cloned()
    }

    /// The file that `path` is the placeholder of.
    pub fn find(path: &Path) -> Option<(Arc<Self>, usize)> {
        let mirror = Self::around(path)?;
        let number = |path: &Path| mirror.numbers.get(path).copied();
        let number = number(path).or_else(|| number(&path.canonicalize().ok()?))?;
        Some((mirror, number))
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn fail(&self, error: Error) -> Error {
        self.failure.get_or_init(|| error).clone()
    }

    /// Waits for the piece with the first byte of `wanted`, and gives its start and its bytes.
    pub fn read(self: &Arc<Self>, file: usize, wanted: Range<u64>) -> Result<(u64, Bytes)> {
        self.check()?;
        let mut pieces = self.pieces.lock();
        let piece = pieces.read(file, wanted).ok_or_else(|| error!(Io, "it has no such byte"))?;
        for new in std::mem::take(&mut pieces.new) {
            self.awaited_bytes[0].fetch_add(new.size(), Relaxed);
            self.runtime.spawn(self.clone().fetch(new));
        }
        loop {
            match piece.bytes.get() {
                Some(Ok(bytes)) => return Ok((piece.range.start, bytes.clone())),
                Some(Err(error)) => return Err(self.fail(error.clone())),
                None => self.check()?,
            }
            self.arrival.wait_for(&mut pieces, TICK);
        }
    }

    async fn fetch(self: Arc<Self>, piece: Arc<Piece>) {
        let _turn = self.requests.acquire().await;
        let RemoteFile { path, access, .. } = &self.files[piece.file];
        let (mirror, own) = (self.clone(), piece.clone());
        let read = async move {
            let RemoteFile { entry, service, .. } = &mirror.files[own.file];
            service.read(entry, own.range.clone()).await
        };
        // As a task of its own, so that a library's panic leaves no reader waiting.
        let bytes = match tokio::spawn(read).await {
            Ok(Ok(bytes)) if bytes.len() as u64 != piece.size() => Err(Failure::Changed),
            Ok(bytes) => bytes,
            Err(_) => Err(error!(Io, "the request could not be made").into()),
        };
        let bytes = bytes.map_err(|failure| failure.explain(access)).at(|| path.display());
        self.awaited_bytes[0].fetch_sub(piece.size(), Relaxed);
        let _pieces = self.pieces.lock();
        piece.bytes.get_or_init(|| bytes);
        self.arrival.notify_all();
    }

    /// From now on, files are fetched ahead among these, and those in them that have been read.
    pub fn expect(&self, paths: &HashSet<&Path>) {
        let mut pieces = self.pieces.lock();
        let (mut last_of_series, mut pairs) = (HashMap::new(), Vec::new());
        for (number, RemoteFile { path, .. }) in self.files.iter().enumerate() {
            let levels = if pieces.was_read(number) { usize::MAX } else { 1 };
            if path.ancestors().take(levels).any(|path| paths.contains(path)) {
                let earlier = last_of_series.insert(series(path), number);
                pairs.extend(earlier.map(|earlier| (earlier, number)));
            }
        }
        pieces.start_over(pairs.into_iter());
    }
}

/// Files are read one after another if their folders and endings differ only in numbers.
fn series(path: &Path) -> [String; 2] {
    [path.parent().map(Path::as_os_str), path.extension()]
        .map(|text| text.unwrap_or_default().to_string_lossy().replace(char::is_numeric, ""))
}
