//! A disk in memory that fails on request, and forgets what has not been synced.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use redb::{BackendError, StorageBackend};
use replaydb::testing::{Interception, intercept};

const BLOCK: usize = 4096;
const SECTOR: usize = 512;

/// A sparse file.
#[derive(Clone, Debug, Default)]
pub struct Image {
    blocks: BTreeMap<usize, Arc<[u8; BLOCK]>>,
    len: usize,
}

#[derive(Clone, Debug)]
enum Change {
    Write(usize, Vec<u8>),
    SetLen(usize),
}

/// The block, the place in it, and the place in the buffer of each part of a read or write.
fn parts(
    offset: usize,
    len: usize,
) -> impl Iterator<Item = (usize, usize, std::ops::Range<usize>)> {
    (offset / BLOCK..(offset + len).div_ceil(BLOCK)).map(move |block| {
        let (start, end) = (offset.max(block * BLOCK), (offset + len).min((block + 1) * BLOCK));
        (block, start % BLOCK, start - offset..end - offset)
    })
}

impl Image {
    fn of(bytes: Vec<u8>) -> Self {
        let mut image = Self::default();
        image.apply(&Change::Write(0, bytes));
        image.blocks.retain(|_, block| **block != [0; BLOCK]);
        image
    }

    fn apply(&mut self, change: &Change) {
        match change {
            Change::Write(offset, bytes) => {
                self.len = self.len.max(if bytes.is_empty() { 0 } else { offset + bytes.len() });
                for (block, start, part) in parts(*offset, bytes.len()) {
                    let block = self.blocks.entry(block).or_insert_with(|| [0; BLOCK].into());
                    Arc::make_mut(block)[start..][..part.len()].copy_from_slice(&bytes[part]);
                }
            }
            Change::SetLen(len) => {
                self.blocks.split_off(&len.div_ceil(BLOCK));
                if let Some(last) = self.blocks.get_mut(&(len / BLOCK)) {
                    Arc::make_mut(last)[len % BLOCK..].fill(0);
                }
                self.len = *len;
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// One call fails.
    Once,
    /// One read fails.
    OneRead,
    /// Every read fails from then on.
    Unreadable,
    /// Writes that need a new block fail from then on.
    Full,
    /// Every write and sync fails from then on.
    ReadOnly,
    /// Every call fails from then on.
    Dead,
}

/// What happens during the next read of a segment.
pub struct Meanwhile(pub Box<dyn FnOnce() + Send>);

impl std::fmt::Debug for Meanwhile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Meanwhile")
    }
}

#[derive(Debug, Default)]
pub struct State {
    pub meanwhile: Option<Meanwhile>,
    pub visible: Image,
    durable: Image,
    unsynced: Vec<Change>,
    /// A fault, and how many calls succeed before it.
    pub fault: Option<(Fault, u64)>,
    pub failed_calls: u64,
    pub calls: u64,
    pub reads: u64,
    /// How many calls came before each sync.
    pub syncs: Vec<u64>,
    pub read_bytes: usize,
    pub written_bytes: usize,
}

impl State {
    fn at(image: Image) -> Self {
        Self { visible: image.clone(), durable: image, ..Self::default() }
    }

    fn attempt(&mut self, is_read: bool, changes_the_file: bool) -> io::Result<()> {
        (self.calls, self.reads) = (self.calls + 1, self.reads + u64::from(is_read));
        let Some((fault, wait)) = &mut self.fault else { return Ok(()) };
        if matches!(fault, Fault::OneRead | Fault::Unreadable) && !is_read {
            return Ok(());
        }
        match (*fault, *wait) {
            (_, 1..) => *wait -= 1,
            (Fault::Full, _) => {}
            (Fault::ReadOnly, _) if !changes_the_file => {}
            (fault, _) => {
                self.fault.take_if(|_| matches!(fault, Fault::Once | Fault::OneRead));
                self.failed_calls += 1;
                return Err(io::Error::other("simulated failure"));
            }
        }
        Ok(())
    }

    fn change(&mut self, change: Change) {
        self.visible.apply(&change);
        self.unsynced.push(change);
    }

    /// Each unsynced change is dropped, kept or torn, and they arrive in any order.
    pub fn lose_power(&mut self, random: &mut StdRng) {
        let mut changes = std::mem::take(&mut self.unsynced);
        changes.shuffle(random);
        let kept_share = [0.0, 0.5, 0.5, 0.9, 1.0][random.random_range(0..5)];
        for change in
            changes.into_iter().filter(|_| random.random_bool(kept_share)).collect::<Vec<_>>()
        {
            match change {
                Change::Write(offset, bytes) if random.random_bool(0.2) => {
                    let unit = if random.random() { SECTOR } else { 1 + bytes.len() / 3 };
                    for (at, part) in (offset..).step_by(unit).zip(bytes.chunks(unit)) {
                        if random.random() {
                            self.durable.apply(&Change::Write(at, part.into()));
                        }
                    }
                }
                whole => self.durable.apply(&whole),
            }
        }
        self.visible = self.durable.clone();
    }
}

/// Stands in for the contents of a file, whose locks are still the real ones.
pub struct Disk {
    state: Arc<Mutex<State>>,
    _interception: Interception,
}

impl Disk {
    pub fn at(path: &Path, image: Image) -> Self {
        let state = Arc::new(Mutex::new(State::at(image)));
        let shared = state.clone();
        let wrap = move |file| Box::new(Backend(shared.clone(), file)) as Box<_>;
        Self { state, _interception: intercept(path, wrap) }
    }

    /// Starts with what the real file has.
    pub fn over(path: &Path) -> Self {
        Self::at(path, Image::of(std::fs::read(path).unwrap()))
    }

    pub fn reset_to(&self, image: Image) {
        *self.state() = State::at(image);
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

#[derive(Debug)]
struct Backend(Arc<Mutex<State>>, Box<dyn StorageBackend>);

type Outcome<T> = Result<T, BackendError>;

macro_rules! lock_the_real_file {
    ($($method:ident -> $result:ty),*) => {$(
        fn $method(&self, start: Bound<u64>, end: Bound<u64>) -> Outcome<$result> {
            self.1.$method(start, end)
        }
    )*};
}

impl StorageBackend for Backend {
    fn len(&self) -> Outcome<u64> {
        let mut state = self.0.lock();
        state.attempt(false, false)?;
        Ok(state.visible.len as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Outcome<()> {
        let meanwhile = self.0.lock().meanwhile.take_if(|_| offset >= 256 << 10);
        meanwhile.into_iter().for_each(|meanwhile| meanwhile.0());
        let mut state = self.0.lock();
        state.attempt(true, false)?;
        if offset as usize + out.len() > state.visible.len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        state.read_bytes += out.len();
        for (block, start, part) in parts(offset as usize, out.len()) {
            let block = state.visible.blocks.get(&block).map_or(&[0; BLOCK], |block| block);
            out[part.clone()].copy_from_slice(&block[start..][..part.len()]);
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Outcome<()> {
        let mut state = self.0.lock();
        state.attempt(false, true)?;
        state.change(Change::SetLen(len as usize));
        Ok(())
    }

    fn sync_data(&self) -> Outcome<()> {
        let state = &mut *self.0.lock();
        state.syncs.push(state.calls);
        if let Err(failure) = state.attempt(false, true) {
            // As on Linux, pages that could not be written stay readable and are not tried again.
            if state.fault.is_none() {
                state.unsynced.retain(|change| matches!(change, Change::SetLen(_)));
            }
            return Err(failure.into());
        }
        state.unsynced.drain(..).for_each(|change| state.durable.apply(&change));
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Outcome<()> {
        let mut state = self.0.lock();
        state.attempt(false, true)?;
        let is_full = state.fault == Some((Fault::Full, 0));
        let mut parts = parts(offset as usize, data.len());
        let refused = parts.find(|part| is_full && !state.visible.blocks.contains_key(&part.0));
        let fitting = refused.map_or(data.len(), |part| part.2.start);
        state.change(Change::Write(offset as usize, data[..fitting].into()));
        state.written_bytes += fitting;
        if fitting < data.len() {
            state.failed_calls += 1;
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        Ok(())
    }

    fn close(&self) -> Outcome<()> {
        self.1.close()
    }

    lock_the_real_file!(
        try_lock_range -> bool, try_lock_shared_range -> bool, query_lock_range -> bool,
        lock_range -> (), lock_shared_range -> (), unlock_range -> ()
    );
}
