//! Reading and writing blobs and records inside redb transactions.

use parking_lot::MappedRwLockReadGuard;
use redb::{ReadOnlyTable, ReadTransaction, Table, TableDefinition, TableError, WriteTransaction};

use super::blob::SMALL_PIECE_BYTES;
use super::file::{Handle, explain};
use super::records::Record;
use super::{Blob, BlobKey, Extent};
use crate::error::{Context, Result, bail, error};

/// The version of the file format that this build reads and writes.
pub const FORMAT_VERSION: u32 = 1;
/// The optional features of that format that this build knows, one bit each.
const KNOWN_FEATURES: u64 = 0;

/// Plain integers, so that every version can read them.
const HEADER: TableDefinition<u8, u64> = TableDefinition::new("replaydb");
const VERSION: u8 = 0;
const REQUIRED_FEATURES: u8 = 1;
const COMMIT_NUMBER: u8 = 2;
/// Kept apart, because redb gives a small value that lands beside a large one a page of its own.
const SMALL_PIECES: TableDefinition<u128, &[u8]> = TableDefinition::new("small");
const LARGE_PIECES: TableDefinition<u128, &[u8]> = TableDefinition::new("large");

/// One committed state of the file. Keep it briefly: it stops the reuse of freed pages.
pub(crate) struct Snapshot<'a> {
    small: ReadOnlyTable<u128, &'static [u8]>,
    large: ReadOnlyTable<u128, &'static [u8]>,
    transaction: ReadTransaction,
    _open: MappedRwLockReadGuard<'a, Handle>,
}

impl<'a> Snapshot<'a> {
    pub(super) fn new(handle: MappedRwLockReadGuard<'a, Handle>) -> Result<Self> {
        let transaction = handle.begin_read()?;
        let (small, large) = (
            transaction.open_table(SMALL_PIECES).map_err(explain)?,
            transaction.open_table(LARGE_PIECES).map_err(explain)?,
        );
        Ok(Self { small, large, transaction, _open: handle })
    }

    /// Rises with every transaction.
    pub fn commit_number(&self) -> Result<u64> {
        header_entry(&self.transaction, COMMIT_NUMBER)
    }

    pub fn blob(&self, key: BlobKey) -> Result<Blob<'static>> {
        let piece = |number| match self.small.get_owned(key.of_piece(number)).map_err(explain)? {
            Some(piece) => Ok(piece),
            None => (self.large.get_owned(key.of_piece(number)).map_err(explain)?)
                .ok_or_else(|| error!(Corrupt, "it is missing from the file")),
        };
        let read = || {
            let first = piece(0)?;
            let count = Blob::piece_count(first.value())?;
            let rest = (1..count).map(piece).collect::<Result<Vec<_>>>()?;
            let rest: Vec<&[u8]> = rest.iter().map(|piece| piece.value()).collect();
            Blob::join(key, first.value(), &rest)
        };
        read().at(|| key)
    }

    pub fn record<R: Record>(&self, key: BlobKey) -> Result<R> {
        let blob = self.blob(key)?;
        if blob.encoding != R::VERSION {
            bail!(Unsupported, "{key} has layout {}, from a newer replaydb", blob.encoding);
        }
        R::from_bytes(&blob.content).at(|| key)
    }
}

fn header_entry(transaction: &ReadTransaction, entry: u8) -> Result<u64> {
    let header = match transaction.open_table(HEADER) {
        Err(TableError::TableDoesNotExist(_) | TableError::TableTypeMismatch { .. }) => {
            bail!(InvalidInput, "not a replaydb database, but another program's redb file")
        }
        header => header.map_err(explain)?,
    };
    let value = header.get_owned(entry).map_err(explain)?.map(|value| value.value());
    value.ok_or_else(|| error!(Corrupt, "the file's header is damaged"))
}

/// Refuses a file that this build would misread.
pub(super) fn check_format(transaction: &ReadTransaction) -> Result<()> {
    let version = header_entry(transaction, VERSION)?;
    if version != u64::from(FORMAT_VERSION) {
        bail!(
            Unsupported,
            "the file has format version {version} and this build reads version \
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
}

impl Transaction<'_> {
    pub(super) fn run(
        mut transaction: WriteTransaction,
        change: impl FnOnce(&mut Transaction<'_>) -> Result<()>,
    ) -> Result<()> {
        // Without this, opening after a crash would walk the whole file.
        transaction.set_quick_repair(true);
        change(&mut Transaction {
            small: transaction.open_table(SMALL_PIECES).map_err(explain)?,
            large: transaction.open_table(LARGE_PIECES).map_err(explain)?,
        })?;
        let mut header = transaction.open_table(HEADER).map_err(explain)?;
        let last = redb::ReadableTable::get(&header, COMMIT_NUMBER)
            .map_err(explain)?
            .map(|number| number.value());
        if last.is_none() {
            header.insert(VERSION, u64::from(FORMAT_VERSION)).map_err(explain)?;
            header.insert(REQUIRED_FEATURES, 0).map_err(explain)?;
        }
        header.insert(COMMIT_NUMBER, last.unwrap_or(0).wrapping_add(1)).map_err(explain)?;
        drop(header);
        transaction.commit().map_err(explain)
    }

    pub fn put(&mut self, blob: &Blob<'_>) -> Result<()> {
        let (header, pieces) = blob.split();
        let first = [&header, pieces[0]].concat();
        for (number, piece) in (0..).zip([&first[..]].iter().chain(&pieces[1..])) {
            let is_small = piece.len() <= SMALL_PIECE_BYTES;
            let table = if is_small { &mut self.small } else { &mut self.large };
            table.insert(blob.key().of_piece(number), piece).map_err(explain)?;
        }
        Ok(())
    }

    /// Writes or replaces a record.
    pub fn put_record<R: Record>(&mut self, key: BlobKey, record: &R) -> Result<()> {
        let bytes = record.to_bytes()?;
        self.delete(key.into())?;
        self.put(&Blob::new(key, R::VERSION, bytes.len(), bytes.into())?)
    }

    pub fn delete(&mut self, extent: Extent) -> Result<()> {
        let bound = |index| BlobKey { series: extent.series, index }.of_piece(0);
        for table in [&mut self.small, &mut self.large] {
            table
                .retain_in(bound(extent.start)..bound(extent.end), |_, _| false)
                .map_err(explain)?;
        }
        Ok(())
    }
}
