//! An append-only sequence of rows that loses its front: sealed chunks, then a tail in memory.
//!
//! Steps, final observations and both of a table's logs are columns.

mod cells;
mod directory;
mod fetch;
mod gather;
mod items;
mod log;
mod outbox;
mod whole;

pub(crate) use directory::check_record;
pub(crate) use fetch::Fetch;
pub(crate) use gather::{NO_ROW, Target};
pub(crate) use log::Log;
pub(crate) use outbox::{Outbox, read_bytes};

use std::sync::Arc;

use self::cells::scatter;
use self::directory::{Directory, Entry};
use self::items::{ITEM_CHUNK_BYTES, ITEM_CHUNK_ROWS, UNENCODED_CHUNK_BYTES};
use self::outbox::{Content, Sealed};
use super::cache::{Cache, Charge, Shelf};
use super::chunk::{Chunk, WIDE_ROW_BYTES, decode_bytes};
use super::shared::Storage;
use super::store::records::{ColumnRecord, Run};
use super::store::{BlobKey, Extent, Snapshot, Upcoming, spared};
use crate::model::{Field, Result, bail};

const PLAIN_CHUNK_BYTES: usize = (64 << 10) - 80;
/// Frames shrink more in longer chunks.
const FRAME_CHUNK_BYTES: usize = 2 << 20;
const FRAME_CHUNK_ROWS: usize = 128;
const ROWS_TO_JUDGE_FRAMES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Rows that are sampled, and may stay in the cache.
    Table,
    /// Rows that will be sampled once a table has adopted them.
    Stage,
    /// Bytes that are only ever read in order.
    Log,
}

pub(crate) struct Column {
    storage: Arc<Storage>,
    /// `None` for rows of any length.
    width: Option<usize>,
    purpose: Purpose,
    /// The field, if its rows are the items of an encoded one.
    image_field: Option<Arc<Field>>,
    /// At so many bytes a chunk of items is too long.
    item_chunk_bytes: usize,
    /// The packet group that the next row may lean on, and its row in the tail.
    last_group: Option<([u8; 16], usize)>,
    /// How an error names it.
    name: Arc<str>,
    /// The file keeps room for its next blobs for as long as this lives.
    presence: Arc<()>,
    directory: Directory,
    shelf: Arc<Shelf>,
    /// 0 until the first rows have shown what suits them.
    rows_per_chunk: usize,
    tail: Chunk,
    tail_rows: usize,
    reserved_rows: usize,
    /// The most that the tail is to take, as of its first row.
    tail_bytes: usize,
    tail_row: u64,
    tail_chunk: u64,
    tail_charge: Charge,
    /// The blobs that hold the first `logged_bytes` of the tail.
    tail_log: Vec<Extent>,
    logged_bytes: usize,
    chunk_series: u64,
    next_log_key: BlobKey,
    /// Chunks before this one have been handed to a transaction.
    first_unwritten: u64,
    /// What the others take.
    staged_bytes: usize,
}

impl Column {
    pub fn new(storage: &Arc<Storage>, width: Option<usize>, purpose: Purpose) -> Self {
        // An import's chunks must not make writers wait for a spill that cannot write them.
        let cache = if purpose == Purpose::Table { &storage.cache } else { &Cache::new(0, 0) };
        Self {
            storage: storage.clone(),
            width,
            purpose,
            image_field: None,
            item_chunk_bytes: ITEM_CHUNK_BYTES,
            last_group: None,
            name: Arc::default(),
            presence: Arc::default(),
            directory: Directory::default(),
            shelf: Shelf::new(cache),
            rows_per_chunk: 0,
            tail: Chunk::new(width),
            tail_rows: 0,
            reserved_rows: 0,
            tail_bytes: usize::MAX,
            tail_row: 0,
            tail_chunk: 0,
            tail_charge: Charge::new(cache),
            tail_log: Vec::new(),
            logged_bytes: 0,
            chunk_series: storage.new_series(),
            next_log_key: BlobKey { series: storage.new_series(), index: 0 },
            first_unwritten: 0,
            staged_bytes: 0,
        }
    }

    pub fn named(self, name: String) -> Self {
        Self { name: name.into(), ..self }
    }

    /// It has no earlier rows.
    pub fn starting_at(self, row: u64) -> Self {
        Self { tail_row: row, ..self }
    }

    pub fn of_field(mut self, field: &Field) -> Self {
        self.image_field = field.is_encoded.then(|| field.clone().into());
        if field.image_format.is_some() {
            self.item_chunk_bytes = UNENCODED_CHUNK_BYTES;
        }
        self
    }

    /// Has the file hold all its rows twice.
    pub fn with_spare(mut self) -> Self {
        self.set_spared(true);
        self
    }

    /// Whether the file is to hold twice what is sealed or logged from now on.
    pub fn set_spared(&mut self, is_spared: bool) {
        self.chunk_series = spared(self.chunk_series, is_spared);
        self.next_log_key.series = spared(self.next_log_key.series, is_spared);
    }

    /// The first row still held, and the one after the last.
    pub fn rows(&self) -> std::ops::Range<u64> {
        let first = self.directory.runs().first().map_or(self.tail_row, |run| run.first_row);
        first..self.tail_row + self.tail_rows as u64
    }

    /// The row after the last of `row`'s chunk, or `None` unless that is sealed and still held.
    pub fn chunk_end(&self, row: u64) -> Option<u64> {
        let is_sealed = (self.rows().start..self.tail_row).contains(&row);
        let chunk = is_sealed.then(|| self.directory.locate(row).chunk)?;
        self.directory.entry(chunk).map(|entry| entry.first_row + entry.rows as u64)
    }

    /// The memory of the sealed chunks that no transaction has yet.
    pub fn staged_bytes(&self) -> usize {
        self.staged_bytes
    }

    /// Adds a fixed-width row that is made of `parts`.
    #[inline]
    pub fn push_row<'a>(&mut self, parts: impl Iterator<Item = &'a [u8]>) {
        self.make_room(1);
        parts.for_each(|part| self.tail.push_bytes(part));
        self.count_rows(1);
    }

    /// Adds `rows` fixed-width rows.
    #[inline]
    pub fn push_rows(&mut self, rows: usize, bytes: &[u8]) {
        if self.tail_rows + rows < self.reserved_rows {
            self.tail.push_bytes(bytes);
            self.tail_rows += rows;
        } else {
            self.push_rows_into_new_room(bytes);
        }
    }

    fn push_rows_into_new_room(&mut self, mut bytes: &[u8]) {
        let width = self.width.unwrap_or(1);
        while !bytes.is_empty() {
            self.make_room(bytes.len() / width);
            let room = self.full_rows().saturating_sub(self.tail_rows).max(1);
            let (now, later) = bytes.split_at(bytes.len().min(room * width));
            self.tail.push_bytes(now);
            self.count_rows(now.len() / width);
            bytes = later;
        }
    }

    /// Adds `rows` narrow rows. Each of the `fields` has its values one after another, and their
    /// place in a row. The rest of a row is zeros.
    pub fn push_fields<'a>(
        &mut self,
        rows: usize,
        fields: impl Iterator<Item = (&'a [u8], std::ops::Range<usize>)> + Clone,
    ) {
        let (row_width, mut done) = (self.width.unwrap_or(1), 0);
        while done < rows {
            self.make_room(rows - done);
            let count = self.full_rows().saturating_sub(self.tail_rows).clamp(1, rows - done);
            let packed = self.tail.push_zeros(count * row_width);
            for (values, place) in fields.clone() {
                let rows = (&mut packed[place.start..], row_width);
                scatter(&values[done * place.len()..], place.len(), rows);
            }
            self.count_rows(count);
            done += count;
        }
    }

    #[inline]
    fn make_room(&mut self, rows: usize) {
        if self.tail_rows + rows > self.reserved_rows {
            self.reserve_tail(rows);
        }
    }

    /// A column's first tail grows by doubling, so that many small tables take little memory.
    fn reserve_tail(&mut self, added: usize) {
        if self.rows_per_chunk == 0 && self.tail_rows == 0 {
            self.tail_bytes = self.storage.cache.tail_bytes();
        }
        if self.rows_per_chunk == 0 && self.width.is_some_and(|width| width < WIDE_ROW_BYTES) {
            self.rows_per_chunk = self.plain_rows();
        }
        let doubled = if self.tail_chunk == 0 { 2 * (self.tail_rows + added) } else { usize::MAX };
        self.reserved_rows = doubled.min(self.full_rows());
        self.tail.reserve(self.reserved_rows * self.width.unwrap_or(0));
        self.tail_charge.set(self.tail.memory());
    }

    fn plain_rows(&self) -> usize {
        (PLAIN_CHUNK_BYTES.min(self.tail_bytes) / self.width.unwrap_or(1)).max(1)
    }

    /// How many rows the tail takes before it is sealed or judged.
    #[inline]
    fn full_rows(&self) -> usize {
        match (self.rows_per_chunk, self.width) {
            (0, None) => ITEM_CHUNK_ROWS,
            (0, Some(..=FRAME_CHUNK_BYTES)) => self.plain_rows().max(ROWS_TO_JUDGE_FRAMES),
            (0, Some(_)) => 1,
            (rows, _) => rows,
        }
    }

    #[inline]
    fn count_rows(&mut self, rows: usize) {
        self.tail_rows += rows;
        if self.tail_rows >= self.full_rows() {
            self.close_full_tail();
        }
    }

    fn close_full_tail(&mut self) {
        if self.rows_per_chunk == 0 {
            self.rows_per_chunk = match (self.tail.to_frames(), self.width) {
                (Some(_), Some(width)) => (FRAME_CHUNK_BYTES.min(self.tail_bytes) / width)
                    .clamp(ROWS_TO_JUDGE_FRAMES, FRAME_CHUNK_ROWS),
                _ => self.plain_rows(),
            };
            if self.tail_rows < self.rows_per_chunk {
                return;
            }
        }
        self.seal();
    }

    /// Makes a short chunk of the tail, if that has rows.
    pub fn seal_early(&mut self) {
        if self.tail_rows > 0 {
            self.seal();
        }
    }

    /// As [`Self::seal_early`], if the chunk is worth the run that it adds to the table's record.
    pub fn seal_if_long(&mut self) {
        if self.tail.bytes().len() >= PLAIN_CHUNK_BYTES / 8 {
            self.seal();
        }
    }

    /// Whether its table's tails have room set aside for them.
    pub fn is_large(&self) -> bool {
        self.directory.chunks() >= outbox::CHUNKS_WORTH_ROOM
    }

    fn seal(&mut self) {
        let mut chunk = std::mem::replace(&mut self.tail, Chunk::new(self.width));
        // Shrinking is a copy, and a staged chunk is soon gone.
        if self.purpose != Purpose::Stage || chunk.memory() > chunk.bytes().len() / 4 * 5 {
            chunk.shrink_to_fit();
        }
        self.staged_bytes += chunk.memory();
        self.tail_charge.set(0);
        self.shelf.pin(self.tail_chunk, chunk);
        let key = BlobKey { series: self.chunk_series, index: self.tail_chunk };
        self.push_run(self.tail_rows as u32, key.into());
        self.tail_log.clear();
        self.last_group = None;
        (self.tail_rows, self.reserved_rows, self.logged_bytes) = (0, 0, 0);
    }

    fn push_run(&mut self, rows_per_chunk: u32, blobs: Extent) {
        let (first_row, first_chunk) = (self.tail_row, self.tail_chunk);
        self.directory.push(Run { first_row, first_chunk, rows_per_chunk, blobs });
        self.tail_chunk += blobs.len();
        self.tail_row += blobs.len() * u64::from(rows_per_chunk);
    }

    /// Appends a column whose sealed chunks are all in the file, without copying them.
    pub fn adopt(&mut self, staged: &Self) {
        if !staged.directory.runs().is_empty() {
            self.seal_early();
            for run in staged.directory.runs() {
                self.push_run(run.rows_per_chunk, run.blobs);
            }
            self.rows_per_chunk = staged.rows_per_chunk;
        }
        match self.width {
            Some(_) => self.push_rows(staged.tail_rows, staged.tail.bytes()),
            None => {
                let items = Vec::from_iter((0..staged.tail_rows).map(|row| staged.tail.item(row)));
                self.push_items(&items, 0..items.len());
            }
        }
    }

    /// Lets go of the chunks that lie wholly before `row`.
    #[inline]
    pub fn drop_before(&mut self, row: u64) {
        if self.directory.drop_before(row) {
            self.drop_unlisted_chunks();
        }
    }

    fn drop_unlisted_chunks(&self) {
        let first = self.directory.runs().first();
        self.shelf.drop_before(first.map_or(self.tail_chunk, |run| run.first_chunk));
    }

    /// Hands over the sealed chunks that are not in the file yet, and asks for room for the tail.
    pub fn spill(&mut self, outbox: &mut Outbox) {
        let (share, logged) = (self.hand_over_chunks(outbox), self.logged_bytes);
        self.ask_for_room(self.next_log_key, logged, share, outbox);
        outbox.in_use.extend(self.directory.runs().iter().map(|run| run.blobs));
    }

    /// Returns the tail's share, as [`Outbox`] orders by it.
    fn hand_over_chunks(&mut self, outbox: &mut Outbox) -> f32 {
        let (slots, column_chunks) = (self.shelf.read(), self.directory.chunks());
        let first = std::mem::replace(&mut self.first_unwritten, self.tail_chunk);
        self.staged_bytes = 0;
        let share = |number: u64| (number - first) as f32 / (self.tail_chunk - first + 1) as f32;
        for entry in self.directory.entries_from(first) {
            if let Some(chunk) = slots.unwritten(entry.number) {
                let (shelf, purpose) = (self.shelf.clone(), self.purpose);
                let (image_field, is_dear) = (self.image_field.clone(), true);
                let sealed =
                    Sealed { shelf, entry, chunk, purpose, image_field, column_chunks, is_dear };
                outbox.push(share(entry.number), Content::Chunk(sealed));
            }
        }
        let key = BlobKey { series: self.chunk_series, index: self.tail_chunk };
        self.ask_for_room(key, 0, share(self.tail_chunk), outbox);
        share(self.tail_chunk)
    }

    /// For a blob that will have the tail from byte `start` on, once it is full.
    fn ask_for_room(&self, key: BlobKey, start: usize, share: f32, outbox: &mut Outbox) {
        // An episode can do without the logs that have no spare.
        if self.tail_rows > 0 && (self.purpose != Purpose::Log || key.has_spare()) {
            let full = self.width.map_or(ITEM_CHUNK_BYTES, |width| width * self.full_rows());
            let bytes = (full + full / 16).saturating_sub(start) as u64;
            let column = Arc::downgrade(&self.presence);
            outbox.push(share, Content::Upcoming(Upcoming { key, bytes, column }));
        }
    }

    /// Hands over everything that is not in the file yet, and describes the result.
    pub fn capture(&mut self, outbox: &mut Outbox) -> ColumnRecord {
        self.hand_over_chunks(outbox);
        if self.logged_bytes < self.tail.bytes().len() {
            let key = self.next_log_key;
            outbox.push(
                -1.0,
                Content::Bytes(key, self.tail.bytes()[self.logged_bytes..].to_vec().into()),
            );
            match self.tail_log.last_mut().filter(|last| last.series == key.series) {
                Some(last) => last.end += 1,
                None => self.tail_log.push(key.into()),
            }
            self.next_log_key.index += 1;
            self.logged_bytes = self.tail.bytes().len();
            // A compaction or a salvage takes each blob of the log by itself.
            self.last_group = None;
        }
        ColumnRecord {
            runs: self.directory.runs().to_vec(),
            tail_row: self.tail_row,
            tail_chunk: self.tail_chunk,
            tail_log: self.tail_log.clone(),
            rows_per_chunk: self.rows_per_chunk as u32,
        }
    }

    /// The fixed-width rows from `row` to the end of its chunk, read from the file.
    pub fn bytes_from(&self, row: u64, snapshot: &Snapshot<'_>) -> Result<Vec<u8>> {
        let width = self.width.unwrap_or(1);
        if !self.rows().contains(&row) {
            bail!(Corrupt, "a column holds rows {:?}, but is needed from {row}", self.rows());
        }
        if let Some(row) = row.checked_sub(self.tail_row) {
            return Ok(self.tail.bytes()[row as usize * width..].to_vec());
        }
        let place = self.directory.locate(row);
        let chunk = load(snapshot, &self.directory.listed(place.chunk)?, self.width)?;
        Ok(chunk.bytes()[place.row * width..].to_vec())
    }

    /// Moves on to `record`: from empty, or from an earlier record of the same history.
    pub fn catch_up(&mut self, record: &ColumnRecord, snapshot: &Snapshot<'_>) -> Result<()> {
        check_record(record, self.width)?;
        if record.tail_chunk != self.tail_chunk {
            self.tail = Chunk::new(self.width);
            self.tail_log.clear();
        }
        self.directory = Directory::new(&record.runs);
        (self.tail_row, self.tail_chunk) = (record.tail_row, record.tail_chunk);
        self.first_unwritten = record.tail_chunk;
        self.rows_per_chunk = record.rows_per_chunk as usize;
        self.drop_unlisted_chunks();

        let known: u64 = self.tail_log.iter().map(|extent| extent.end - extent.start).sum();
        for key in record.tail_log.iter().flat_map(|extent| extent.keys()).skip(known as usize) {
            self.tail.push_stored(&decode_bytes(snapshot.blob(key)?)?)?;
        }
        self.tail_log.clone_from(&record.tail_log);
        (self.tail_rows, self.logged_bytes) = (self.tail.rows(), self.tail.bytes().len());
        self.reserved_rows = 0;
        self.tail_charge.set(self.tail.memory());
        Ok(())
    }
}

fn load(snapshot: &Snapshot<'_>, entry: &Entry, width: Option<usize>) -> Result<Chunk> {
    Chunk::decode(snapshot.blob(entry.key)?, width, entry.rows)
}
