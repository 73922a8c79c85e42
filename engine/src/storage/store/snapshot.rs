//! Reading the blobs and records of one commit.

use redb::{ReadOnlyTable, ReadTransaction};

use super::blob::{Blob, BlobKey};
use super::failure::{contain, explain};
use super::file::{Handle, Store};
use super::records::Record;
use super::survey::Survey;
use super::transaction::{COMMIT_NUMBER, LARGE_PIECES, SMALL_PIECES, SPARE_PIECES, header_entry};
use crate::model::{Context, ErrorKind, Result, bail, error};

type OpenPieces = ReadOnlyTable<u128, &'static [u8]>;

/// One committed state of the file. Keep it briefly: it stops the reuse of freed pages.
pub(crate) struct Snapshot<'a>(Backing<'a>);

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Backing<'a> {
    Store { tables: [OpenPieces; 2], transaction: ReadTransaction, store: &'a Store },
    Survey(&'a Survey),
}

impl<'a> Snapshot<'a> {
    /// `handle` is the store's.
    pub(super) fn new(store: &'a Store, handle: &Handle) -> Result<Self> {
        contain(|| {
            let transaction = handle.begin_read()?;
            let open = |table| transaction.open_table(table).map_err(explain);
            let tables = [open(SMALL_PIECES)?, open(LARGE_PIECES)?];
            Ok(Self(Backing::Store { tables, transaction, store }))
        })
    }

    pub(super) fn of_survey(survey: &'a Survey) -> Self {
        Self(Backing::Survey(survey))
    }

    /// Rises with every transaction.
    pub fn commit_number(&self) -> Result<u64> {
        match &self.0 {
            Backing::Store { transaction, .. } => {
                contain(|| header_entry(transaction, COMMIT_NUMBER))
            }
            Backing::Survey(survey) => Ok(survey.root.commit),
        }
    }

    pub fn blob(&self, key: BlobKey) -> Result<Blob<'static>> {
        let read = self.read(key).or_else(|cause| match &self.0 {
            // Any thread's failure spoils every snapshot. A key means the same in a new one.
            Backing::Store { store, .. } if cause.kind() == ErrorKind::Io => {
                let again = store.reading(|handle| Snapshot::new(store, handle)?.read(key));
                again.map_err(|_| cause)
            }
            _ => Err(cause),
        });
        read.at(|| key)
    }

    fn read(&self, key: BlobKey) -> Result<Blob<'static>> {
        let (tables, transaction) = match &self.0 {
            Backing::Store { tables, transaction, .. } => (tables, transaction),
            Backing::Survey(survey) => return survey.blob(key),
        };
        contain(|| read_from(tables, key)).or_else(|cause| {
            if cause.kind() != ErrorKind::Corrupt || !key.has_spare() {
                return Err(cause);
            }
            contain(|| read_from(&[transaction.open_table(SPARE_PIECES).map_err(explain)?], key))
        })
    }

    pub fn record<R: Record>(&self, key: BlobKey) -> Result<R> {
        decode(&self.blob(key)?)
    }
}

fn read_from(tables: &[OpenPieces], key: BlobKey) -> Result<Blob<'static>> {
    let piece = |number| {
        let mut found = tables.iter().map(|table| table.get_owned(key.of_piece(number)));
        let found = found.find_map(Result::transpose);
        found.ok_or_else(|| error!(Corrupt, "it is missing from the file"))?.map_err(explain)
    };
    let first = piece(0)?;
    let count = Blob::piece_count(first.value())?;
    let rest = (1..count).map(piece).collect::<Result<Vec<_>>>()?;
    let rest: Vec<&[u8]> = rest.iter().map(|piece| piece.value()).collect();
    Blob::join(key, first.value(), &rest)
}

pub(super) fn decode<R: Record>(blob: &Blob<'_>) -> Result<R> {
    let key = blob.key();
    if blob.encoding == R::VERSION {
        return R::from_bytes(&blob.content).at(|| key);
    }
    let Some(converted) = R::from_other_version(blob.encoding, &blob.content) else {
        bail!(Unsupported, "{key} has layout {}, from a newer replaydb", blob.encoding);
    };
    converted.at(|| key)
}
