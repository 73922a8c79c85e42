//! Storing the root and checkpoints with their tables. Each table's record is a blob whose key is a
//! hash of it, so one that has not changed is neither written again nor stored twice over.

use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::blob::{Blob, BlobKey};
use super::extents::{Extent, ExtentSet};
use super::records::{CheckpointRecord, Record, RootRecord, TableRecord, record_key};
use super::snapshot::Snapshot;
use super::transaction::Transaction;
use crate::model::ids::MAX_TABLES;
use crate::model::{Result, bail};

const SERIES: u64 = 3;
/// More tables than this are listed in lists of so many, which are blobs like the tables.
const LONGEST_LIST: usize = 64;

#[derive(Archive, Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct TableList {
    /// Indexes of keys.
    entries: Vec<u64>,
    has_lists: bool,
}

fn blob_of<R: Record>(record: &R) -> Result<Blob<'static>> {
    let bytes = record.to_bytes()?;
    let key = BlobKey { series: SERIES, index: xxh3_64(&bytes) >> 1 };
    Blob::new(key, R::VERSION, bytes.len(), bytes.into())
}

impl TableList {
    /// `put` gets the blobs that it needs, one at a time, since there may be thousands.
    pub(super) fn of(
        tables: &[TableRecord],
        mut put: impl FnMut(Blob<'static>) -> Result<()>,
    ) -> Result<Self> {
        let mut index_of = |blob: Blob<'static>| {
            let index = blob.key().index;
            put(blob).map(|()| index)
        };
        let mut entries: Vec<u64> =
            tables.iter().map(|table| index_of(blob_of(table)?)).collect::<Result<_>>()?;
        let has_lists = tables.len() > LONGEST_LIST;
        if has_lists {
            let lists = entries.chunks(LONGEST_LIST).map(|list| index_of(blob_of(&list.to_vec())?));
            entries = lists.collect::<Result<_>>()?;
        }
        Ok(Self { entries, has_lists })
    }

    pub(super) fn read(&self, snapshot: &Snapshot<'_>) -> Result<Vec<TableRecord>> {
        let key = |&index| BlobKey { series: SERIES, index };
        let mut entries = self.entries.clone();
        if self.has_lists {
            let lists = self.entries.iter().map(|index| snapshot.record::<Vec<u64>>(key(index)));
            entries = lists.take(MAX_TABLES).collect::<Result<Vec<_>>>()?.concat();
        }
        if entries.len() > MAX_TABLES {
            bail!(Corrupt, "its list of tables is malformed");
        }
        entries.iter().map(|index| snapshot.record(key(index))).collect()
    }
}

impl Transaction {
    /// Stores those of `tables` that the file lacks. Also returns the blobs that the list needs.
    fn put_tables(&mut self, tables: &[TableRecord]) -> Result<(TableList, Vec<Extent>)> {
        let mut needed = Vec::from_iter(tables.iter().flat_map(TableRecord::extents));
        let list = TableList::of(tables, |blob| {
            needed.push(blob.key().into());
            self.put_record(&blob)
        })?;
        Ok((list, needed))
    }

    /// Stores those of the records that the file lacks, and returns all the blobs that they need.
    pub fn put_checkpoints<'a>(
        &mut self,
        checkpoints: impl Iterator<Item = (&'a u64, &'a CheckpointRecord)>,
    ) -> Result<ExtentSet> {
        let mut needed = Vec::new();
        for (&series, checkpoint) in checkpoints {
            let (key, (table_list, blobs)) =
                (record_key(series), self.put_tables(&checkpoint.tables)?);
            if !self.has(key) {
                self.put_record(
                    &CheckpointRecord { table_list, ..checkpoint.clone() }.to_blob(key)?,
                )?;
            }
            needed.extend(
                blobs.into_iter().chain([key.into(), checkpoint.state]).chain(checkpoint.run_state),
            );
        }
        Ok(needed.into_iter().collect())
    }

    /// Makes `root` the root, and frees whatever neither its tables nor the `others` need. Returns
    /// what is needed.
    pub fn put_root(
        &mut self,
        root: &mut RootRecord,
        others: impl Iterator<Item = Extent>,
    ) -> Result<ExtentSet> {
        let (table_list, blobs) = self.put_tables(&root.tables)?;
        let needed: ExtentSet = others.chain(blobs).collect();
        (root.table_list, root.blob_count) = (table_list, needed.len());
        self.keep_only(&needed);
        self.replace_root(|key| root.to_blob(key)).map(|()| needed)
    }
}
