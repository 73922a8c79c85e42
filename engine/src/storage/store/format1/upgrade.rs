//! Upgrading a file of format 1 where it lies, with no second copy of its steps.
//!
//! One write makes it format 2, with the old trees still in it. Blobs then move from those into
//! segments, a transaction at a time, and their pages are given back. Every state in between is a
//! whole database, and the next writer goes on from it.

use std::collections::BTreeMap;

use crate::model::{Context, ErrorKind, Result, interrupt};
use crate::storage::chunk::Chunk;
use crate::storage::rows::Layout;
use crate::storage::store::blob::{Blob, BlobKey};
use crate::storage::store::extents::{Extent, ExtentSet};
use crate::storage::store::file::Store;
use crate::storage::store::head::MAGIC;
use crate::storage::store::lease::is_leased_before;
use crate::storage::store::order::in_order_of_steps;
use crate::storage::store::records::{
    CheckpointRecord, ImportRecord, Record, RootRecord, RowsRecord, record_key,
};

const BYTES_PER_TRANSACTION: usize = 32 << 20;

/// Gives chunks of rows the encodings of format 2, in which one row can be read and checked.
#[derive(Default)]
pub(crate) struct Recoder {
    /// The width and the length of each run of chunks, by its first key.
    runs: BTreeMap<BlobKey, (u64, Option<usize>, usize)>,
}

impl Recoder {
    pub fn new<'a>(all: impl Iterator<Item = &'a RowsRecord>) -> Result<Self> {
        let mut runs = BTreeMap::new();
        for rows in all {
            for (column, width) in Layout::from_records(&rows.fields)?.columns_of(rows) {
                for run in &column.runs {
                    let Extent { series, start, end } = run.blobs;
                    let key = BlobKey { series, index: start };
                    let entry =
                        runs.entry(key).or_insert((end, width, run.rows_per_chunk as usize));
                    entry.0 = entry.0.max(end);
                }
            }
        }
        Ok(Self { runs })
    }

    pub fn recode(&self, blob: Blob<'static>) -> Result<Blob<'static>> {
        let key = blob.key();
        let mut earlier = self.runs.range(BlobKey { index: 0, ..key }..=key).rev();
        match earlier.find(|(_, run)| key.index < run.0) {
            Some((_, &(_, width, rows))) if Chunk::can_hold(width, rows as u32) => {
                Chunk::decode(blob, width, rows)?.encode(key)
            }
            _ => Ok(blob),
        }
    }
}

/// Does nothing to a file that has been upgraded.
pub(in crate::storage::store) fn upgrade(store: &Store) -> Result<()> {
    if store.known()?.format_1.is_none() {
        return Ok(());
    }
    let advice = "it has lost nothing, and can be opened read-only";
    carry_out(store).map_err(|cause| match cause.kind() {
        ErrorKind::Io => cause.at("cannot upgrade it from format 1").advise(advice),
        _ => cause,
    })
}

fn carry_out(store: &Store) -> Result<()> {
    let snapshot = store.snapshot()?;
    let mut root = snapshot.root()?;
    let series: Vec<u64> = root.checkpoints.iter().chain(&root.undo).copied().collect();
    let read = |&series| snapshot.checkpoint(series).at(|| "the record of a checkpoint");
    let mut saved: Vec<CheckpointRecord> = series.iter().map(read).collect::<Result<_>>()?;
    // The undo state may have only some tables, and in format 1 their names never change.
    if let Some(undo) = saved.last_mut().filter(|_| root.undo.is_some()) {
        let number = |name: &str| root.tables.iter().take_while(|now| now.name != name).count();
        undo.numbers = undo.tables.iter().map(|table| number(&table.name) as u32).collect();
    }
    let import = root.import.map(|series| snapshot.record::<ImportRecord>(record_key(series)));
    let import = import.transpose().at(|| "the import journal")?;
    drop(snapshot);

    let mut needed = ExtentSet::default();
    store.write(|transaction| {
        let mut others: Vec<Extent> =
            transaction.put_checkpoints(series.iter().zip(&saved))?.iter().collect();
        if let Some((key, import)) = root.import.map(record_key).zip(import.as_ref()) {
            transaction.put_record(&import.to_blob(key)?)?;
            others.extend(import.extents().chain([key.into()]));
        }
        needed = transaction.put_root(&mut root, others.into_iter())?;
        Ok(())
    })?;
    // Until this is durable, the head counts for nothing. An earlier writer's may not have been.
    let disk = store.known()?.disk.clone();
    disk.sync().and_then(|()| disk.write(0, MAGIC)).and_then(|()| disk.sync())?;

    let RootRecord { tables, .. } = &root;
    let tables = tables.iter().chain(saved.iter().flat_map(|checkpoint| &checkpoint.tables));
    let rows = tables.flat_map(|table| &table.rows).chain(import.iter().map(|import| &import.rows));
    // What is damaged stays where `salvage` can search for it, and the rest works as before.
    if move_blobs(store, in_order_of_steps(&root.tables, &needed), &Recoder::new(rows)?)? {
        store.write(|transaction| {
            (transaction.contents.format_1, transaction.contents.head.format_1_len) = (None, 0);
            Ok(())
        })?;
        // A long read only keeps the file from getting shorter.
        if !is_still_read(store)? {
            let shortened = store.shorten(|_| interrupt::check()).err();
            shortened.filter(|cause| cause.kind() != ErrorKind::Locked).map_or(Ok(()), Err)?;
        }
    }
    Ok(())
}

/// Whether a long read of an earlier commit is under way.
fn is_still_read(store: &Store) -> Result<bool> {
    store.known().map(|contents| is_leased_before(&contents.disk, contents.head.commit))
}

/// Returns whether all have been moved.
fn move_blobs(
    store: &Store,
    keys: impl Iterator<Item = BlobKey>,
    recoder: &Recoder,
) -> Result<bool> {
    let (mut keys, mut is_whole) = (keys.peekable(), true);
    while keys.peek().is_some() {
        interrupt::check()?;
        let mut emptied = Vec::new();
        store.write(|transaction| {
            let (before, mut bytes) = (transaction.before.clone(), 0);
            let Some(trees) = &before.format_1 else { return Ok(()) };
            while let Some(key) = keys.next_if(|_| bytes < BYTES_PER_TRANSACTION) {
                if transaction.has(key) {
                    continue;
                }
                let spare = |_| before.blob(key).map(|blob| (blob, Vec::new()));
                let read = trees.blob_and_leaves(key).or_else(spare);
                match read.and_then(|(blob, leaves)| Ok((recoder.recode(blob)?, leaves))) {
                    Ok((blob, leaves)) => {
                        transaction.put(&blob)?;
                        bytes += blob.content.len();
                        emptied.extend(leaves);
                    }
                    Err(cause) if cause.kind() == ErrorKind::Corrupt => is_whole = false,
                    Err(cause) => return Err(cause),
                }
            }
            Ok(())
        })?;
        if !is_still_read(store)? {
            let disk = &store.known()?.disk;
            emptied.into_iter().try_for_each(|leaf| disk.erase(leaf))?;
        }
    }
    Ok(is_whole)
}
