//! Reading the rows of a batch that are not in the cache. That may wait for the disk, so it borrows
//! nothing of a table, and is done once the table's lock has been let go.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Column;
use super::directory::Directory;
use super::gather::Target;
use crate::model::{Array, Error, Result, memory};
use crate::storage::cache::Shelf;
use crate::storage::chunk::{
    Blocks, Part, StoredForm, WIDE_ROW_BYTES, entry_of, parts_in, rebuild_frame, split_item,
};
use crate::storage::shared::Storage;
use crate::storage::store::{BlobKey, Location, Pin, Snapshot, Span};

/// The misses that are read together, which bounds the memory that this takes.
const MISSES_PER_WAVE: usize = 1 << 14;

/// Consecutive rows of one chunk, and the cells from `index` on that they go to.
#[derive(Clone)]
pub(super) struct Miss {
    pub row: u64,
    pub count: u32,
    pub location: Location,
    pub index: usize,
    pub outputs: Range<u16>,
}

#[derive(Default)]
pub(super) struct Misses {
    all: Vec<Miss>,
    /// If there was no memory to note them all.
    failure: Option<Error>,
}

impl Misses {
    #[inline]
    pub fn note(&mut self, miss: Miss) {
        if self.all.len() < self.all.capacity() {
            return self.all.push(miss);
        }
        self.grow_for(miss);
    }

    #[cold]
    fn grow_for(&mut self, miss: Miss) {
        self.all.reserve(if self.all.is_empty() { 512 } else { 0 });
        if self.failure.is_none() {
            self.failure = memory::push(&mut self.all, miss).err();
        }
    }
}

/// A [`Target`] without its borrows.
pub(super) struct Output {
    pub array: usize,
    pub offset: usize,
    pub width: usize,
}

/// What one column has missed.
pub(super) struct Wanted {
    pub name: Arc<str>,
    pub width: Option<usize>,
    pub has_images: bool,
    pub shelf: Arc<Shelf>,
    pub directory: Directory,
    pub outputs: SmallVec<[Output; 6]>,
    pub misses: Vec<Miss>,
}

#[derive(Default)]
#[must_use]
pub(crate) struct Fetch(Option<Box<Unread>>);

struct Unread {
    storage: Arc<Storage>,
    /// Keeps this process from reusing the chunks' space meanwhile.
    pin: Pin,
    /// A commit at which the rows were live.
    commit: u64,
    columns: Vec<Wanted>,
}

impl Fetch {
    #[inline]
    pub(super) fn add(
        &mut self,
        column: &Column,
        misses: Misses,
        targets: &[Target<'_>],
    ) -> Result<()> {
        misses.failure.map_or(Ok(()), Err)?;
        if misses.all.is_empty() { Ok(()) } else { self.add_some(column, misses.all, targets) }
    }

    fn add_some(
        &mut self,
        column: &Column,
        misses: Vec<Miss>,
        targets: &[Target<'_>],
    ) -> Result<()> {
        let values = misses.iter().map(|m| u64::from(m.count) * m.outputs.len() as u64).sum();
        column.storage.cache.misses.fetch_add(values, std::sync::atomic::Ordering::Relaxed);
        let output =
            |&Target { array, offset, width, .. }: &Target| Output { array, offset, width };
        let mut columns = self.0.take().map_or(Vec::new(), |unread| unread.columns);
        columns.push(Wanted {
            name: column.name.clone(),
            width: column.width,
            has_images: column.image_field.is_some(),
            shelf: column.shelf.clone(),
            directory: column.directory.clone(),
            outputs: targets.iter().map(output).collect(),
            misses,
        });
        // A chunk leaves the cache only once it is in the file, so the last pin has them all.
        let (storage, pin) = (column.storage.clone(), column.storage.store.pin()?);
        self.0 = Some(Unread { commit: storage.vouched(), storage, pin, columns }.into());
        Ok(())
    }

    /// Fills in the `arrays` that the targets have named. It can be repeated.
    #[inline]
    pub fn finish(&mut self, arrays: &mut [Array]) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |unread| unread.read(arrays))
    }
}

/// Misses of one column that want the same rows.
#[derive(Clone)]
pub(super) struct Request {
    pub column: usize,
    pub misses: Range<usize>,
    key: BlobKey,
    /// Within the chunk.
    row: usize,
}

/// What the bytes of a span are.
enum Reading {
    Blocks(Request),
    /// What the rows after it are rebuilt from, or lean on.
    KeyFrame(BlobKey, Part),
    Base(BlobKey, Part),
    Row(Request, Part),
}

/// Each round of reads asks for what all the columns need at once.
struct Rounds<'a> {
    snapshot: &'a Snapshot<'a>,
    columns: &'a [Wanted],
    entries: (Vec<Span>, Vec<Request>),
    rows: (Vec<Span>, Vec<Reading>),
    /// What only a read of the whole chunk can serve, or explain.
    unserved: Vec<Request>,
}

impl Unread {
    fn read(&mut self, arrays: &mut [Array]) -> Result<()> {
        let snapshot = &self.pin.within(&self.storage.store);
        for column in self.columns.iter_mut().filter(|column| column.is_wide()) {
            // A stack and its next one share most frames, and neighbours share a key frame.
            column.misses.sort_unstable_by_key(|miss| miss.row);
        }
        locate(&mut self.columns, snapshot)?;
        let (entries, rows, unserved) = Default::default();
        let mut rounds = Rounds { snapshot, columns: &self.columns, entries, rows, unserved };
        let longest = self.columns.iter().map(|column| column.misses.len()).max().unwrap_or(0);
        for first in (0..longest).step_by(MISSES_PER_WAVE) {
            (0..self.columns.len()).try_for_each(|column| rounds.plan(column, first))?;
            rounds.read_entries();
            rounds.read_rows(arrays);
        }
        rounds.unserved.sort_unstable_by_key(|request| (request.column, request.key));
        for requests in rounds.unserved.chunk_by(|a, b| a.column == b.column) {
            self.columns[requests[0].column].load_whole(
                requests,
                (&self.storage, snapshot, self.commit),
                arrays,
            )?;
        }
        self.storage.check_not_blanked_since(self.commit)?;
        self.columns.iter().for_each(|column| column.fill_cache(&self.storage, self.commit));
        Ok(())
    }
}

/// Looks up the chunks that are met for the first time.
fn locate(columns: &mut [Wanted], snapshot: &Snapshot<'_>) -> Result<()> {
    let mut unknown = Vec::new();
    for (number, column) in columns.iter().enumerate() {
        let misses = column.misses.iter().filter(|miss| miss.location == Location::UNKNOWN);
        unknown.extend(misses.map(|miss| (number, column.directory.locate(miss.row).chunk)));
    }
    if unknown.is_empty() {
        return Ok(());
    }
    unknown.sort_unstable();
    unknown.dedup();
    let keys =
        unknown.iter().map(|&(column, chunk)| Ok(columns[column].directory.listed(chunk)?.key));
    let found = snapshot.locate(&keys.collect::<Result<Vec<_>>>()?);
    for (number, column) in columns.iter_mut().enumerate() {
        let own = unknown.iter().zip(&found).filter(|(place, _)| place.0 == number);
        column.shelf.note_locations(own.map(|(place, found)| (place.1, *found)));
        for miss in column.misses.iter_mut().filter(|miss| miss.location == Location::UNKNOWN) {
            let position =
                unknown.binary_search(&(number, column.directory.locate(miss.row).chunk));
            miss.location = position.map_or(Location::ELSEWHERE, |position| found[position].0);
        }
    }
    Ok(())
}

impl Wanted {
    fn is_wide(&self) -> bool {
        self.width.is_none_or(|width| width >= WIDE_ROW_BYTES)
    }

    /// Calls `fill` with each array that wants the row `later` rows into `misses`, and its cell.
    #[inline(always)]
    pub(super) fn for_each_cell(
        &self,
        (misses, later): (&Range<usize>, usize),
        arrays: &mut [Array],
        mut fill: impl FnMut(&Output, &mut Array, usize),
    ) {
        for miss in &self.misses[misses.clone()] {
            for output in &self.outputs[miss.outputs.start.into()..miss.outputs.end.into()] {
                fill(output, &mut arrays[output.array], miss.index + later);
            }
        }
    }
}

impl Output {
    #[inline(always)]
    pub(super) fn cell<'a>(&self, array: &'a mut Array, index: usize) -> &'a mut [u8] {
        &mut array.bytes_mut()[index * self.width..][..self.width]
    }
}

impl Rounds<'_> {
    /// The span of some bytes of a request's blob, if the file has them.
    #[inline]
    fn span(&self, request: &Request, bytes: Range<usize>) -> Option<Span> {
        let location = self.columns[request.column].misses[request.misses.start].location;
        let span =
            Span { offset: location.content_offset() + bytes.start as u64, len: bytes.len() };
        self.snapshot.has_span(span).then_some(span)
    }

    /// Decides how to read one wave of a column's misses.
    fn plan(&mut self, number: usize, first: usize) -> Result<()> {
        let column = &self.columns[number];
        let wave = column.misses.get(first..column.misses.len().min(first + MISSES_PER_WAVE));
        let (wave, blocks) = (wave.unwrap_or_default(), Blocks::of(column.width.unwrap_or(0)));
        self.rows.0.reserve(wave.len());
        self.rows.1.reserve(wave.len());
        let mut start = first;
        for same in wave.chunk_by(|a, b| (a.row, a.count) == (b.row, b.count)) {
            let (place, misses) = (column.directory.locate(same[0].row), start..start + same.len());
            let entry = column.directory.listed(place.chunk)?;
            let request = Request { column: number, misses, key: entry.key, row: place.row };
            start += same.len();
            let rows = place.row..place.row + same[0].count as usize;
            match StoredForm::of(same[0].location.encoding(), column.width) {
                StoredForm::Blocks(_)
                    if let Some(span) = self.span(&request, blocks.bytes_of(rows, entry.rows)) =>
                {
                    self.rows.0.push(span);
                    self.rows.1.push(Reading::Blocks(request));
                }
                StoredForm::Listed { has_pairs }
                    if let Some(span) = self.span(&request, entry_of(place.row, has_pairs)) =>
                {
                    self.entries.0.push(span);
                    self.entries.1.push(request);
                }
                _ => self.unserved.push(request),
            }
        }
        Ok(())
    }

    fn read_entries(&mut self) {
        let ((spans, requests), mut key_frame) = (std::mem::take(&mut self.entries), None);
        self.snapshot.read_spans(&spans, |index, entry| {
            let (request, width) =
                (requests[index].clone(), self.columns[requests[index].column].width);
            // A damaged entry must not decide how much memory is taken.
            let longest =
                width.map_or(crate::model::limits::MAX_VALUE_BYTES, |width| 2 * width) + 8;
            let located = |part: Part| {
                Some((part, self.span(&request, part.bytes()).filter(|span| span.len <= longest)?))
            };
            let Some([Some(own), Some(key)]) = parts_in(entry).map(|parts| parts.map(located))
            else {
                return self.unserved.push(request);
            };
            if (width.is_some() || key.0 != own.0)
                && key_frame.replace((request.key, key.0)) != Some((request.key, key.0))
            {
                self.rows.0.push(key.1);
                let reading = if width.is_some() { Reading::KeyFrame } else { Reading::Base };
                self.rows.1.push(reading(request.key, key.0));
            }
            self.rows.0.push(own.1);
            self.rows.1.push(Reading::Row(request, own.0));
        });
    }

    fn read_rows(&mut self, arrays: &mut [Array]) {
        let ((spans, readings), mut key_frame) = (std::mem::take(&mut self.rows), Vec::new());
        let blocks: SmallVec<[Blocks; 4]> =
            self.columns.iter().map(|column| Blocks::of(column.width.unwrap_or(0))).collect();
        self.snapshot.read_spans(&spans, |index, bytes| {
            let (request, is_served) = match &readings[index] {
                Reading::Blocks(request) => {
                    let column = &self.columns[request.column];
                    let rows = request.row
                        ..request.row + column.misses[request.misses.start].count as usize;
                    let fill = |later, row: &[u8]| {
                        column.for_each_cell(
                            (&request.misses, later),
                            arrays,
                            |output, array, index| {
                                output
                                    .cell(array, index)
                                    .copy_from_slice(&row[output.offset..][..output.width]);
                            },
                        );
                    };
                    (request, blocks[request.column].read((request.key, rows), bytes, fill))
                }
                Reading::KeyFrame(key, part) => {
                    let sound = if part.is_key_frame(*key, bytes) { bytes } else { &[] };
                    return sound.clone_into(&mut key_frame);
                }
                Reading::Base(key, part) => {
                    let sound = if part.is_base(*key, bytes) { bytes } else { &[] };
                    return sound.clone_into(&mut key_frame);
                }
                Reading::Row(request, part) => {
                    let column = &self.columns[request.column];
                    let mut is_served = part.is((request.key, request.row), bytes);
                    column.for_each_cell((&request.misses, 0), arrays, |output, array, index| {
                        match column.width {
                            _ if !is_served => {}
                            Some(_) => {
                                is_served =
                                    rebuild_frame(bytes, &key_frame, output.cell(array, index))
                            }
                            None => match split_item(bytes) {
                                (_, Some(_)) if key_frame.is_empty() => is_served = false,
                                (item, distance) => {
                                    let base = distance.map(|_| split_item(&key_frame).0);
                                    array.set_item(index, item, base);
                                }
                            },
                        }
                    });
                    (request, is_served)
                }
            };
            if !is_served {
                self.unserved.push(request.clone());
            }
        });
    }
}
