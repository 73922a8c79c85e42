//! The file's first page. Its *head* says where the last commit is, and writing it is what commits.

use bytemuck::{Pod, Zeroable, bytes_of};
use xxhash_rust::xxh3::xxh3_64;

use super::disk::Disk;
use super::pages::REDB_HEADER_BYTES;
use crate::model::{Result, bail};

/// The version of the file format that this build writes. It also reads every earlier one.
pub const FORMAT_VERSION: u32 = 2;
/// The optional features of that format that this build knows, one bit each.
const KNOWN_FEATURES: u32 = 0;
pub(super) const MAGIC: &[u8; 9] = b"replaydb\x1a";
/// In sectors of their own, which a file of format 1 leaves empty.
const COPIES: [usize; 2] = [1024, 2560];
const FIRST_PAGE_BYTES: usize = COPIES[1] + size_of::<Head>();
pub(super) const NO_PART: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    version: u32,
    features: u32,
    /// Rises whenever the head is written. It is 0 until then.
    pub sequence: u64,
    /// Rises with every transaction.
    pub commit: u64,
    /// The commit that wrote the root, which is the index of its key.
    pub root: u64,
    /// The last commit that blanked rows, in blobs that kept their keys.
    pub scrubbed: u64,
    /// A file that is shorter has been cut off.
    pub len: u64,
    /// Until an upgrade is finished, so many bytes at the start are a file of format 1.
    pub format_1_len: u64,
    /// The length of redb's region, and where each part of it lies.
    pub region_len: u64,
    pub region_parts: [u64; 24],
    pub redb_header: [u8; REDB_HEADER_BYTES],
    checksum: u64,
}

impl Default for Head {
    fn default() -> Self {
        let (version, region_parts) = (FORMAT_VERSION, [NO_PART; 24]);
        Self { version, region_parts, ..Self::zeroed() }
    }
}

impl Head {
    fn with_checksum(self) -> Self {
        Self { checksum: xxh3_64(bytes_of(&Self { checksum: 0, ..self })), ..self }
    }

    fn write(&self, disk: &Disk, copy: usize) -> Result<()> {
        disk.write(COPIES[copy] as u64, bytes_of(&self.with_checksum()))
    }
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct FirstPage(pub Vec<u8>);

impl FirstPage {
    /// It takes no lock, so beside a writer one copy of the head may be torn.
    pub fn read(disk: &Disk) -> Result<Self> {
        let whole = disk.read(0, FIRST_PAGE_BYTES);
        whole
            .or_else(|cause| match disk.len()? as usize {
                short @ ..FIRST_PAGE_BYTES => disk.read(0, short),
                _ => Err(cause),
            })
            .map(Self)
    }

    fn copy(&self, copy: usize) -> Option<Head> {
        let bytes = self.0.get(COPIES[copy]..COPIES[copy] + size_of::<Head>())?;
        Some(bytemuck::pod_read_unaligned::<Head>(bytes))
            .filter(|head| *head == head.with_checksum())
    }

    pub fn head(&self) -> Result<Head> {
        let Some(head) = [1, 0].into_iter().filter_map(|n| self.copy(n)).max_by_key(|h| h.sequence)
        else {
            match (self.0.starts_with(MAGIC), self.0.len()) {
                (true, FIRST_PAGE_BYTES) => bail!(Corrupt, "the file's header is damaged"),
                (true, _) => bail!(Corrupt, "the file is cut off"),
                (false, _) => bail!(
                    InvalidInput,
                    "not a replaydb database; if it is a dataset, `replaydb import DB SOURCE` reads it into one"
                ),
            }
        };
        check_format(
            head.version.into(),
            FORMAT_VERSION,
            (head.features & !KNOWN_FEATURES).into(),
        )?;
        Ok(head)
    }
}

pub(super) fn check_format(version: u64, expected: u32, unknown_features: u64) -> Result<()> {
    if version != u64::from(expected) {
        bail!(
            Unsupported,
            "the file has format version {version} and this build reads up to version \
             {FORMAT_VERSION}; it needs a newer replaydb"
        );
    }
    if unknown_features != 0 {
        bail!(
            Unsupported,
            "the file uses features ({unknown_features:#x}) that need a newer replaydb"
        );
    }
    Ok(())
}

/// Writes heads so that one whole copy is always durable, and so that both are the newest soon
/// after. Damage to one copy then neither costs a commit nor silently undoes one.
pub(super) struct Publisher {
    /// The newest that a reader may have seen.
    pub head: Head,
    /// Whether each copy is known to be, or to become at the next sync, `head` on the disk. A sync
    /// that fails may forget any write since the one before.
    is_current: [bool; 2],
}

impl Publisher {
    pub fn new(head: Head, page: &FirstPage) -> Self {
        // The second copy is written only once the first is durable.
        let is_new = head.sequence == 0;
        Self { head, is_current: [is_new || page.copy(0) == page.copy(1), is_new] }
    }

    /// Comes before anything is written where the commit before the head's had its blobs.
    pub fn make_durable(&mut self, disk: &Disk) -> Result<()> {
        if !self.is_current[0] {
            self.head.write(disk, 0).and_then(|()| disk.sync())?;
            self.is_current = [true, false];
        }
        Ok(())
    }

    /// Makes all that has been written durable, and then `head`. After a failure, the file is at
    /// [`Self::head`] or at the one before it.
    pub fn publish(&mut self, disk: &Disk, head: Head) -> Result<()> {
        self.make_durable(disk)?;
        if !std::mem::take(&mut self.is_current[1]) {
            self.head.write(disk, 1)?;
        }
        disk.sync()?;
        (self.head, self.is_current[0]) =
            (Head { sequence: self.head.sequence + 1, ..head }, false);
        self.make_durable(disk)?;
        self.is_current[1] = self.head.write(disk, 1).is_ok();
        Ok(())
    }
}

/// Has a closed file claim another format.
#[cfg(feature = "testing")]
pub fn forge_format(path: &std::path::Path, version: u32, features: u32) -> Result<()> {
    let disk = Disk::open(path, true)?;
    let head = Head { version, features, ..FirstPage::read(&disk)?.head()? };
    head.write(&disk, 0).and_then(|()| head.write(&disk, 1))
}
