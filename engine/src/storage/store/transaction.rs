//! Our tables in redb, and writing to them.

use redb::{ReadTransaction, Table, TableDefinition, TableError, TableHandle, WriteTransaction};

use super::blob::{Blob, BlobKey, SMALL_PIECE_BYTES};
use super::extents::Extent;
use super::failure::explain;
use super::records::{ROOT, Record, RootRecord};
use crate::model::{Result, bail, error};

/// The version of the file format that this build writes. It also reads every earlier one.
pub const FORMAT_VERSION: u32 = 2;
/// The optional features of that format that this build knows, one bit each.
const KNOWN_FEATURES: u64 = 0;

/// Plain integers, so that every version can read them.
const HEADER: TableDefinition<u8, u64> = TableDefinition::new("replaydb");
const VERSION: u8 = 0;
const REQUIRED_FEATURES: u8 = 1;
pub(super) const COMMIT_NUMBER: u8 = 2;

type Pieces = TableDefinition<'static, u128, &'static [u8]>;
/// Kept apart, because redb gives a small value that lands beside a large one a page of its own.
pub(super) const SMALL_PIECES: Pieces = TableDefinition::new("small");
pub(super) const LARGE_PIECES: Pieces = TableDefinition::new("large");
/// In a table of their own, so that they share no page with the first copies.
pub(super) const SPARE_PIECES: Pieces = TableDefinition::new("spare");

pub(super) fn holds_pieces(table: &[u8]) -> bool {
    [SMALL_PIECES, LARGE_PIECES, SPARE_PIECES].iter().any(|ours| ours.name().as_bytes() == table)
}

pub(super) fn header_entry(transaction: &ReadTransaction, entry: u8) -> Result<u64> {
    let header = match transaction.open_table(HEADER) {
        Err(TableError::TableDoesNotExist(_) | TableError::TableTypeMismatch { .. }) => {
            bail!(InvalidInput, "not a replaydb database, but another program's redb file")
        }
        header => header.map_err(explain)?,
    };
    let value = header.get_owned(entry).map_err(explain)?.map(|value| value.value());
    value.ok_or_else(|| error!(Corrupt, "the file's header is damaged"))
}

/// Refuses a file that has fallen behind its `witness`, or that this build would misread.
pub(super) fn check_header(transaction: &ReadTransaction, witness: u64) -> Result<()> {
    // First, since an earlier commit's pages are unchecked, and damage could pass for a newer format.
    let commit = header_entry(transaction, COMMIT_NUMBER)?;
    if commit < witness {
        bail!(Corrupt, "the file's header is damaged: it leads to commit {commit} of {witness}");
    }
    let version = header_entry(transaction, VERSION)?;
    if !(1..=u64::from(FORMAT_VERSION)).contains(&version) {
        bail!(
            Unsupported,
            "the file has format version {version} and this build reads up to version \
             {FORMAT_VERSION}; it needs a newer replaydb"
        );
    }
    let unknown = header_entry(transaction, REQUIRED_FEATURES)? & !KNOWN_FEATURES;
    if unknown != 0 {
        bail!(Unsupported, "the file uses features ({unknown:#x}) that need a newer replaydb");
    }
    Ok(())
}

/// The changes of one atomic, durable write.
pub(crate) struct Transaction<'a> {
    small: Table<'a, u128, &'static [u8]>,
    large: Table<'a, u128, &'static [u8]>,
    spare: Table<'a, u128, &'static [u8]>,
    commit: u64,
}

impl Transaction<'_> {
    /// Returns the commit's number.
    pub(super) fn run(
        mut transaction: WriteTransaction,
        change: impl FnOnce(&mut Transaction<'_>) -> Result<()>,
    ) -> Result<u64> {
        // Without this, opening after a crash would walk the whole file.
        transaction.set_quick_repair(true);
        let mut header = transaction.open_table(HEADER).map_err(explain)?;
        let last = redb::ReadableTable::get(&header, COMMIT_NUMBER)
            .map_err(explain)?
            .map(|number| number.value());
        header.insert(VERSION, u64::from(FORMAT_VERSION)).map_err(explain)?;
        if last.is_none() {
            header.insert(REQUIRED_FEATURES, 0).map_err(explain)?;
        }
        let commit = last.unwrap_or(0).wrapping_add(1);
        header.insert(COMMIT_NUMBER, commit).map_err(explain)?;
        drop(header);
        let open = |table| transaction.open_table(table).map_err(explain);
        change(&mut Transaction {
            small: open(SMALL_PIECES)?,
            large: open(LARGE_PIECES)?,
            spare: open(SPARE_PIECES)?,
            commit,
        })?;
        transaction.commit().map_err(explain).map(|()| commit)
    }

    pub fn put(&mut self, blob: &Blob<'_>) -> Result<()> {
        let (header, pieces) = blob.split();
        let first = [&header, pieces[0]].concat();
        for (number, piece) in (0..).zip([&first[..]].iter().chain(&pieces[1..])) {
            let (key, is_small) = (blob.key().of_piece(number), piece.len() <= SMALL_PIECE_BYTES);
            let table = if is_small { &mut self.small } else { &mut self.large };
            table.insert(key, piece).map_err(explain)?;
            if blob.key().has_spare() {
                self.spare.insert(key, piece).map_err(explain)?;
            }
        }
        Ok(())
    }

    /// Replaces the one blob that ever changes, and gives it this commit's number.
    pub fn put_root(&mut self, root: &mut RootRecord) -> Result<()> {
        root.commit = self.commit;
        self.delete(ROOT.into())?;
        self.put(&root.to_blob(ROOT)?)
    }

    pub fn delete(&mut self, extent: Extent) -> Result<()> {
        let bound = |index| BlobKey { series: extent.series, index };
        let keys = bound(extent.start).of_piece(0)..bound(extent.end).of_piece(0);
        let spare = bound(0).has_spare().then_some(&mut self.spare);
        for table in [&mut self.small, &mut self.large].into_iter().chain(spare) {
            table.retain_in(keys.clone(), |_, _| false).map_err(explain)?;
        }
        Ok(())
    }
}
