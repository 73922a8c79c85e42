//! The file's first page: redb's header, in version 3 of its format, and our witness.

use bytemuck::pod_read_unaligned as read;
use xxhash_rust::xxh3::xxh3_128;

use super::disk::Disk;
use super::pages::{PAGE_BYTES, Page, REGION_PAGES};
use crate::model::{Result, bail};

const HEADER_BYTES: usize = 320;
const MAGIC: &[u8] = b"redb\x1a\x0a\xa9\x0d\x0a";
const FLAGS: usize = 9;
const SECOND_SLOT_IS_PRIMARY: u8 = 1;
/// Set for as long as a writer has the file open.
const RECOVERY_REQUIRED: u8 = 2;
const PRIMARY_UNFLUSHED: u8 = 8;
/// The page size, then a region's header and data pages.
const GEOMETRY: std::ops::Range<usize> = 12..24;
/// The full regions, then the pages of the last.
const REGION_COUNTS: std::ops::Range<usize> = 24..32;
/// In the next sector, which redb leaves empty.
const WITNESS_OFFSET: u64 = 512;
const WITNESS_COPIES: usize = 4;

#[derive(Clone, PartialEq)]
pub(super) struct Header(pub [u8; HEADER_BYTES]);

/// The trees that list the tables of the last commit: ours, and redb's own.
pub(super) struct Roots {
    pub user: Option<Page>,
    pub system: Option<Page>,
}

impl Header {
    /// Takes no lock, so beside a writer the result may be torn.
    pub fn read(disk: &Disk) -> Result<Self> {
        let bytes = disk.read(0, HEADER_BYTES.min(disk.len()? as usize))?;
        if !bytes.starts_with(MAGIC) {
            bail!(
                InvalidInput,
                "not a replaydb database; if it is a dataset, `replaydb import DB SOURCE` reads it into one"
            );
        }
        let Ok(bytes) = bytes.try_into() else { bail!(Corrupt, "the file is cut off") };
        Ok(Self(bytes))
    }

    pub fn roots(&self) -> Result<Roots> {
        let slot = &self.0[64 + 128 * usize::from(self.0[FLAGS] & SECOND_SLOT_IS_PRIMARY)..][..128];
        if read::<[u32; 3]>(&self.0[GEOMETRY]) != [PAGE_BYTES as u32, 0, REGION_PAGES as u32]
            || read::<u128>(&slot[112..]) != xxh3_128(&slot[..112])
        {
            bail!(Corrupt, "the file's header is damaged");
        }
        let root = |flag: usize, at: usize| (slot[flag] != 0).then(|| Page::of_root(&slot[at..]));
        Ok(Roots { user: root(1, 8), system: root(2, 40) })
    }

    /// redb compares the file's length with its header only when it opens for writing.
    pub fn check_length(&self, len: u64) -> Result<()> {
        let [regions, trailing] = read::<[u32; 2]>(&self.0[REGION_COUNTS]).map(u128::from);
        let expected = PAGE_BYTES as u128 * (1 + regions * u128::from(REGION_PAGES) + trailing);
        // A crash can leave these counts torn or out of date.
        if self.0[FLAGS] & RECOVERY_REQUIRED == 0 && u128::from(len) < expected {
            bail!(Corrupt, "the file is cut off: it has {len} bytes of {expected}");
        }
        if !len.is_multiple_of(PAGE_BYTES as u64) {
            bail!(Corrupt, "the file is cut off, or has been added to: it ends inside a page");
        }
        Ok(())
    }

    /// What a reader needs in order to see the last commit. Every commit is written in two phases,
    /// so the primary slot is whole, and a repair would only concern free space.
    pub fn as_if_closed(&self) -> Self {
        let mut closed = self.clone();
        closed.0[FLAGS] &= !(RECOVERY_REQUIRED | PRIMARY_UNFLUSHED);
        closed.0[REGION_COUNTS].copy_from_slice(bytemuck::bytes_of(&[1u32, 0]));
        closed
    }
}

/// Records that a commit is durable. No checksum covers the bit that chooses between redb's two
/// slots, so without this, flipping it would silently undo the last commit.
pub(super) fn write_witness(disk: &Disk, commit: u64) {
    // One that is out of date, or torn, only detects less.
    let _ =
        disk.file.write(WITNESS_OFFSET, bytemuck::bytes_of(&[[commit, !commit]; WITNESS_COPIES]));
}

/// A commit that the file is known to have reached, or 0.
pub(super) fn read_witness(disk: &Disk) -> u64 {
    let bytes = disk.read(WITNESS_OFFSET, 16 * WITNESS_COPIES).unwrap_or_default();
    let copies = bytes.chunks_exact(16).map(read::<[u64; 2]>);
    copies.filter(|[commit, inverse]| *inverse == !commit).map(|copy| copy[0]).max().unwrap_or(0)
}
