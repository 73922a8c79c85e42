//! Finding the blobs of a file that may be damaged, without trusting redb to read it.

mod locate;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use parking_lot::{Mutex, RwLock};
use redb::ReadTransaction;

use self::locate::{Locator, Piece, Whereabouts};
use super::blob::{Blob, BlobKey};
use super::disk::Disk;
use super::failure::contain;
use super::file::{Handle, Store};
use super::header::read_witness;
use super::records::{ROOT, RootRecord};
use super::snapshot::{Snapshot, decode};
use crate::model::{Advance, Error, ErrorKind, Result, error};

/// Bounds the search among the copies of a blob's pieces.
const COMBINATIONS_TRIED: usize = 256;

pub(crate) struct Survey {
    /// The last commit, or the newest of which something is left.
    pub root: RootRecord,
    disk: Disk,
    /// By key, and the more trusted first.
    pieces: Vec<Piece>,
    /// Damage that by itself costs nothing, since blobs can be found and checked without it.
    faults: Mutex<Vec<Error>>,
    /// The new blobs of mended records.
    added: RwLock<BTreeMap<BlobKey, Blob<'static>>>,
    /// Keeps a live writer from reusing the pages.
    _pin: Option<(ReadTransaction, Store)>,
}

impl Survey {
    /// `report` gets the share of the file that has been searched, and can stop the search.
    pub fn new(path: &Path, report: Advance<'_>) -> Result<Self> {
        let disk = Disk::open(path, false)?;
        let witness = read_witness(&disk);
        let pin = Store::open_reader(path)
            .and_then(|store| Ok((contain(|| store.reading(Handle::begin_read))?, store)));
        let refusal = pin.as_ref().err().cloned();
        if let Some(newer) = refusal.clone().filter(|e| e.kind() == ErrorKind::Unsupported) {
            return Err(newer);
        }
        let mut locator = Locator::new(&disk, report)?;
        locator.follow_trees()?;
        if locator.faults.is_empty() {
            locator.faults.extend(refusal.clone());
        }
        let (pieces, faults) = locator.finish()?;
        let mut survey = Self {
            root: RootRecord::default(),
            disk,
            pieces,
            faults: faults.into(),
            added: RwLock::default(),
            _pin: pin.ok(),
        };
        survey.root = survey.best_root(witness).ok_or_else(|| match refusal {
            Some(foreign) if foreign.kind() == ErrorKind::InvalidInput => foreign,
            _ => {
                let first = survey.faults.get_mut().first().map(|fault| format!("{fault}, and "));
                error!(Corrupt, "{}no list of its tables is left", first.unwrap_or_default())
            }
        })?;
        let commit = survey.root.commit;
        let back = |later: &str| error!(Corrupt, "only commit {commit} can be found, and {later}");
        if commit < witness {
            let lost = format!("what was done from then to commit {witness} is lost");
            survey.faults.get_mut().push(back(&lost));
        } else if witness == 0 && survey.listed(ROOT).is_err() {
            survey.faults.get_mut().push(back("it is not known whether that was the last"));
        }
        Ok(survey)
    }

    fn best_root(&self, witness: u64) -> Option<RootRecord> {
        let listed = self.listed(ROOT).and_then(|blob| decode::<RootRecord>(&blob));
        let listed = match listed {
            Ok(root) if root.commit >= witness => return Some(root),
            other => other.ok(),
        };
        let found = self.found(ROOT).filter_map(|blob| decode::<RootRecord>(&blob).ok());
        let has_its_blobs = |root: &RootRecord| {
            root.held.keys().all(|key| !self.copies(key.of_piece(0)).is_empty())
        };
        // A crash may have left the root of a commit that was never finished.
        let rank = |root: &RootRecord| {
            (root.commit <= witness || witness == 0 || has_its_blobs(root), root.commit)
        };
        found.chain(listed).max_by_key(rank)
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot::of_survey(self)
    }

    pub fn add(&self, blob: Blob<'_>) {
        self.added.write().insert(blob.key(), blob.into_owned());
    }

    /// The damage to pages and to single copies that has been met so far.
    pub fn faults(&self) -> Vec<String> {
        let (faults, mut seen) = (self.faults.lock(), BTreeSet::new());
        faults.iter().map(Error::to_string).filter(|fault| seen.insert(fault.clone())).collect()
    }

    /// The blobs that the last commit's tables list.
    #[cfg(feature = "testing")]
    pub fn listed_keys(&self) -> super::ExtentSet {
        let listed = self.pieces.iter().filter(|piece| piece.origin != Whereabouts::Found);
        listed.map(|piece| BlobKey::of_stored(piece.key).into()).collect()
    }

    pub(super) fn blob(&self, key: BlobKey) -> Result<Blob<'static>> {
        if let Some(added) = self.added.read().get(&key) {
            return Ok(added.clone());
        }
        self.listed(key).or_else(|cause| self.found(key).next().ok_or(cause))
    }

    /// Reads a blob as the tables list it, and checks both copies if it has two.
    fn listed(&self, key: BlobKey) -> Result<Blob<'static>> {
        let from = |origin| {
            self.join(key, |number| {
                self.copies(key.of_piece(number)).iter().find(|piece| piece.origin == origin)
            })
        };
        match (from(Whereabouts::Listed), key.has_spare().then(|| from(Whereabouts::Spare))) {
            (Ok(blob), Some(Err(cause))) | (Err(cause), Some(Ok(blob))) => {
                self.faults.lock().push(cause.at(format!("one of the two copies of {key}")));
                Ok(blob)
            }
            (first, _) => first,
        }
    }

    /// Every sound blob of this key that can be put together from pieces anywhere in the file.
    fn found(&self, key: BlobKey) -> impl Iterator<Item = Blob<'static>> {
        self.copies(key.of_piece(0)).iter().filter_map(move |first| {
            let mut combinations = 1;
            (0..COMBINATIONS_TRIED).find_map(|combination| {
                if combination >= combinations {
                    return None;
                }
                let mut place_value = 1usize;
                let joined = self.join(key, |number| {
                    let copies = self.copies(key.of_piece(number));
                    if number == 0 {
                        return Some(first);
                    }
                    let chosen = (combination / place_value).checked_rem(copies.len())?;
                    place_value = place_value.saturating_mul(copies.len());
                    copies.get(chosen)
                });
                combinations = combinations.max(place_value);
                joined.ok()
            })
        })
    }

    fn join<'a>(
        &self,
        key: BlobKey,
        mut choose: impl FnMut(u16) -> Option<&'a Piece>,
    ) -> Result<Blob<'static>> {
        let mut read = |number| {
            let piece =
                choose(number).ok_or_else(|| error!(Corrupt, "it is missing from the file"));
            piece.and_then(|piece| self.disk.read(piece.offset, piece.len as usize))
        };
        let first = read(0)?;
        let rest = (1..Blob::piece_count(&first)?).map(read).collect::<Result<Vec<_>>>()?;
        Blob::join(key, &first, &rest.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    fn copies(&self, key: u128) -> &[Piece] {
        let from_key = &self.pieces[self.pieces.partition_point(|piece| piece.key < key)..];
        &from_key[..from_key.partition_point(|piece| piece.key == key)]
    }
}
