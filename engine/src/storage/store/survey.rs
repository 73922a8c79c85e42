//! Finding the blobs of a file that may be damaged: by its contents as far as those lead, and else
//! by searching for the blobs' own headers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::blob::{ALIGNMENT, Blob, BlobKey, HEADER_BYTES, Header};
use super::contents::Contents;
use super::disk::Disk;
use super::file::Watch;
use super::format1::{Trees, is_format_1};
use super::head::{FirstPage, Head};
use super::lease::Lease;
use super::records::{ROOT_SERIES, RootRecord};
use super::snapshot::{Snapshot, overtaken};
use crate::model::{Advance, Error, ErrorKind, Result, error};

const SCAN_BYTES: u64 = 1 << 20;
/// A cut-off file would otherwise list thousands.
const FAULTS_KEPT: usize = 10;

pub(crate) struct Survey {
    /// That of the last commit, or of the newest of which something is left.
    pub root: RootRecord,
    /// Empty if they are damaged.
    contents: Arc<Contents>,
    found: RwLock<Found>,
    /// Damage that by itself costs nothing, since blobs can be found and checked without it.
    faults: Mutex<Vec<Error>>,
    /// The new blobs of mended records, and those that stand in for damaged ones.
    added: RwLock<BTreeMap<BlobKey, Blob<'static>>>,
    pub(super) lease: Option<Lease>,
}

#[derive(Default)]
struct Found {
    /// By key and offset.
    headers: BTreeMap<(BlobKey, u64), Header>,
    /// The offsets of the segments that have been searched.
    segments: BTreeSet<u64>,
}

impl Found {
    fn scan(&mut self, disk: &Disk, bytes: Range<u64>, report: Advance<'_>) -> Result<()> {
        for start in bytes.clone().step_by(SCAN_BYTES as usize) {
            report((start - bytes.start) as f64 / (bytes.end - bytes.start) as f64)?;
            let block = disk
                .read_leniently(start..bytes.end.min(start + SCAN_BYTES + HEADER_BYTES as u64))?;
            for at in (0..block.len()).step_by(ALIGNMENT) {
                if let Some(header) = Header::read(&block[at..], start + at as u64) {
                    self.headers.insert((header.key(), start + at as u64), header);
                }
            }
        }
        Ok(())
    }

    fn of(&self, key: BlobKey) -> Vec<(u64, Header)> {
        self.headers.range((key, 0)..=(key, u64::MAX)).map(|(at, header)| (at.1, *header)).collect()
    }
}

impl Survey {
    /// `report` gets the share of the file that has been searched, and can stop the search.
    pub fn new(path: &Path, report: Advance<'_>) -> Result<Self> {
        let disk = Arc::new(Disk::open(path, false)?);
        let (lease, mut watch) = (Lease::take(&disk), Watch::default());
        let (contents, refusal) = match watch.look(&disk, false) {
            Ok(Some(contents)) => (contents, None),
            Err(newer) if newer.kind() == ErrorKind::Unsupported => return Err(newer),
            refused => (Contents::empty(&disk, Head::default()), refused.err()),
        };
        lease.iter().for_each(|lease| lease.narrow_to(contents.head.commit));
        let cut = contents.check_length().err();
        let faults = Mutex::new(Vec::from_iter(refusal.clone().or(cut)));
        let (root, found, added) = Default::default();
        let mut survey = Self { root, contents: contents.into(), found, faults, added, lease };
        survey.root = match refusal.clone().map_or_else(|| survey.snapshot().root(), Err) {
            Ok(root) => root,
            Err(cause) => survey.search_for_root(report)?.ok_or_else(|| match cause.kind() {
                ErrorKind::InvalidInput => cause,
                _ => error!(Corrupt, "{cause}, and no list of its tables is left"),
            })?,
        };
        Ok(survey)
    }

    fn search_for_root(&mut self, report: Advance<'_>) -> Result<Option<RootRecord>> {
        let (disk, len) = (&self.contents.disk.clone(), self.contents.disk.len()?);
        let page = FirstPage(disk.read_leniently(0..4096)?);
        let head = page.head().ok().filter(|_| !is_format_1(&page));
        if !is_format_1(&page) {
            self.found.get_mut().scan(disk, 0..len, report)?;
        }
        let keys = self.found.get_mut().headers.keys().map(|at| at.0);
        let keys: Vec<_> = keys.filter(|key| key.series == ROOT_SERIES).collect();
        let mut roots: Vec<_> =
            keys.iter().filter_map(|&k| Some((k.index, self.blob(k).ok()?))).collect();
        let mut last = head.map_or(0, |head| head.root);
        if head.is_none_or(|head| head.format_1_len > 0) && self.contents.format_1.is_none() {
            Arc::make_mut(&mut self.contents).format_1 = Some(Trees::unlisted(disk, len).into());
        }
        if let Some(trees) = self.contents.format_1.as_ref().filter(|_| roots.is_empty()) {
            (roots, last) = (trees.roots().collect(), Trees::witness(&page));
        }
        // A crash may have left the root of a commit that was never finished.
        roots.sort_by_key(|root| std::cmp::Reverse((last == 0 || root.0 <= last, root.0)));
        let read =
            |(commit, blob): &(u64, Blob)| Some((*commit, self.snapshot().root_in(blob).ok()?));
        let Some((commit, root)) = roots.iter().find_map(read) else { return Ok(None) };
        let later = match last {
            0 => Some("it is not known whether that was the last".into()),
            _ => {
                (commit < last).then(|| format!("what was done from then to commit {last} is lost"))
            }
        };
        let faults = self.faults.get_mut();
        faults.retain(|fault| fault.kind() != ErrorKind::InvalidInput);
        faults.extend(faults.is_empty().then(|| error!(Corrupt, "the file's header is damaged")));
        faults.extend(
            later.map(|later| error!(Corrupt, "only commit {commit} can be found, and {later}")),
        );
        Ok(Some(root))
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot::of_survey(self, self.contents.clone())
    }

    pub fn add(&self, blob: Blob<'_>) {
        self.added.write().insert(blob.key(), blob.into_owned());
    }

    /// The damage to the contents and to single copies that has been met so far.
    pub fn faults(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let all = self.faults.lock().iter().map(Error::to_string).collect::<Vec<_>>();
        let mut all: Vec<_> = all.into_iter().filter(|fault| seen.insert(fault.clone())).collect();
        if let Some(more @ 1..) = all.len().checked_sub(FAULTS_KEPT) {
            all.splice(
                FAULTS_KEPT..,
                [format!("{more} more copies of blobs are damaged or missing")],
            );
        }
        all
    }

    /// Fails if what looks like damage may be a writer's work.
    pub fn check_not_overtaken(&self) -> Result<()> {
        let newest = || FirstPage::read(&self.contents.disk)?.head();
        let has_moved_on = || newest().is_ok_and(|head| head.commit > self.contents.head.commit);
        match self.lease.as_ref().is_some_and(Lease::has_lapsed) && has_moved_on() {
            true => Err(overtaken()),
            false => Ok(()),
        }
    }

    pub(super) fn blob(&self, key: BlobKey) -> Result<Blob<'static>> {
        if let Some(added) = self.added.read().get(&key) {
            return Ok(added.clone());
        }
        let spare = key.has_spare().then(|| self.contents.copy(key, true));
        let (blob, cause, what) = match (self.contents.copy(key, false), spare) {
            (Ok(blob), Some(Err(cause))) | (Err(cause), Some(Ok(blob))) => {
                (blob, cause, "one of the two copies of")
            }
            (Ok(blob), _) => return Ok(blob),
            (Err(cause), _) => match self.search(key) {
                Some(blob) if self.contents.head.commit == 0 => return Ok(blob),
                Some(blob) => (blob, cause, "the way to"),
                None => return Err(cause),
            },
        };
        self.faults.lock().push(cause.at(format!("{what} {key}")));
        Ok(blob)
    }

    /// Every header of this key in its segments, or in the file if that has been searched.
    fn headers(&self, key: BlobKey) -> Vec<(u64, Header)> {
        let (found, Contents { segments, disk, .. }) = (&mut *self.found.write(), &*self.contents);
        for (segment, _) in [false, true].into_iter().filter_map(|spare| segments.find(key, spare))
        {
            if found.segments.insert(segment.offset) {
                let _ = found.scan(disk, segment.bytes(), &mut |_| Ok(()));
            }
        }
        found.of(key)
    }

    fn search(&self, key: BlobKey) -> Option<Blob<'static>> {
        let read = |(offset, header): (u64, Header)| {
            let end = offset + HEADER_BYTES as u64 + u64::from(header.len);
            Blob::parse(key, offset, self.contents.disk.read_leniently(offset..end).ok()?).ok()
        };
        let in_segments = self.headers(key).into_iter().find_map(read);
        in_segments.or_else(|| self.contents.format_1.as_ref()?.search(key).next())
    }

    /// The encoding and the unchecked content of each copy of a damaged blob, as far as it is there.
    pub fn remains(&self, key: BlobKey) -> Vec<(u8, Vec<u8>)> {
        let Contents { segments, disk, .. } = &*self.contents;
        let listed = [false, true].into_iter().filter_map(|is_spare| {
            let (segment, slot) = segments.find(key, is_spare)?;
            let (location, end) = segment.locate_loosely(disk, slot).ok()?;
            Some((location.encoding(), location.content_offset()..end))
        });
        let found = self.headers(key).into_iter().map(|(offset, header)| {
            let start = offset + HEADER_BYTES as u64;
            (header.encoding, start..start + u64::from(header.len))
        });
        let read = |(encoding, bytes)| Some((encoding, disk.read_leniently(bytes).ok()?));
        listed.chain(found).filter_map(read).collect()
    }
}
