//! Reads one table's rows, with each row's frames and task.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use engine::model::limits::MAX_SOURCE_ATTRIBUTE_BYTES;
use engine::model::{Array, Attributes, Context, DType, Field, Result, bail};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::cameras::Camera;
use super::depth::DepthFiles;
use super::ending::Endings;
use super::intact::after_episodes;
use super::meta::{EPISODE_INDEX, MetaEpisode};
use super::video::Video;
use crate::containers::arrow::{LeafBatches, Leaves, TableFile};
use crate::errors::in_order;
use crate::import::source::{Dataset, Listing, OpenedPart, Part, SourceBlock, SourceColumn, Span};
use crate::values::zeroed;

const INEXACT: &str = "in an episode, a row has no frame at its timestamp and got the nearest";

/// Where a column's values are.
pub(super) enum ReadFrom {
    Table(String),
    Camera(Camera),
    Depth(DepthFiles),
    Task,
}

pub(super) struct LeRobot {
    pub folder: PathBuf,
    pub episodes: Vec<MetaEpisode>,
    /// The episodes of each table.
    pub parts: Vec<Range<usize>>,
    pub columns: Vec<(SourceColumn, ReadFrom)>,
    pub tasks: Option<HashMap<i64, String>>,
    pub endings: Endings,
    pub frame_seconds: f64,
}

impl Dataset for LeRobot {
    fn part(self: Arc<Self>, number: usize, listing: &Listing, _: usize) -> OpenedPart {
        Ok(Box::new(TablePart {
            dataset: self.clone(),
            episodes: self.parts[number].clone(),
            rows: 0..listing.parts[number].rows,
            skipped_rows: 0,
            batches: None,
            videos: self.columns.iter().map(|_| None).collect(),
            open: EpisodeSoFar::default(),
        }))
    }
}

#[derive(Default)]
struct EpisodeSoFar {
    rows: u64,
    attributes: Attributes,
    is_inexact: bool,
}

struct TablePart {
    dataset: Arc<LeRobot>,
    /// Those that are left.
    episodes: Range<usize>,
    rows: Range<u64>,
    skipped_rows: u64,
    batches: Option<LeafBatches>,
    /// For each column.
    videos: Vec<Option<Video>>,
    open: EpisodeSoFar,
}

/// The rows of a batch, as columns read them.
struct BatchRows<'a> {
    dataset: &'a LeRobot,
    leaves: Leaves,
    /// Each episode with its rows here.
    episodes: Vec<(&'a MetaEpisode, Range<usize>)>,
    /// How many of the dataset's come before those.
    earlier: usize,
    /// The rows whose frames are not quite at their times.
    inexact: Mutex<Vec<usize>>,
}

impl BatchRows<'_> {
    fn task(&self, index: i64, row: usize) -> Result<&str> {
        let row = self.leaves.first + row as u64;
        match self.dataset.tasks.as_ref().and_then(|tasks| tasks.get(&index)) {
            Some(text) => Ok(text),
            None => bail!(
                InvalidInput,
                "row {row} has the \"task_index\" {index}, which meta's tasks lack"
            ),
        }
    }

    fn tasks(&self) -> Result<Array> {
        let texts = self.leaves.numbers("task_index")?.into_iter().enumerate();
        let texts = texts.map(|(row, index)| Ok(self.task(index, row)?.into()));
        Ok(Array::from_items(DType::Text, texts.collect::<Result<_>>()?))
    }

    fn frames(&self, field: &Field, camera: &Camera, video: &mut Option<Video>) -> Result<Array> {
        let of = (&*self.dataset.folder, self.dataset.frame_seconds, field);
        let (times, mut items): (Vec<f64>, _) = (self.leaves.numbers("timestamp")?, Vec::new());
        for ((episode, rows), earlier) in self.episodes.iter().zip(self.earlier..) {
            for row in rows.clone() {
                let is_exact = camera.push_frame(of, (episode, times[row]), video, &mut items);
                if !is_exact.map_err(|cause| after_episodes(earlier, cause))? {
                    self.inexact.lock().push(row);
                }
            }
        }
        Ok(Array::from_items(DType::Bytes, items))
    }
}

impl TablePart {
    fn next_rows<'a>(&mut self, dataset: &'a LeRobot, wanted: usize) -> Result<BatchRows<'a>> {
        let open = || {
            let mut keys = vec![EPISODE_INDEX, "timestamp", "task_index"];
            keys.extend(dataset.endings.keys());
            keys.extend(dataset.columns.iter().map(|column| &*column.0.key));
            let path = dataset.folder.join(&dataset.episodes[self.episodes.start].table);
            TableFile::open(&path)?.up_to(self.rows.end as usize).batches(&keys, wanted)
        };
        let batches = self.batches.take().map_or_else(open, Ok)?;
        let first = self.rows.start;
        let batch = self.batches.insert(batches).next().transpose();
        let Some(mut leaves) = batch.at(|| format!("from row {first}"))? else {
            bail!(InvalidInput, "it ends at row {first} of {}", self.rows.end);
        };
        let len = leaves.len.min((self.rows.end - first) as usize);
        let (mut episodes, mut start, mut done) = (Vec::new(), 0, self.open.rows);
        for episode in &dataset.episodes[self.episodes.clone()] {
            let end = len.min(start + (episode.length - std::mem::take(&mut done)) as usize);
            episodes.push((episode, std::mem::replace(&mut start, end)..end));
            if end == len {
                break;
            }
        }
        (leaves.len, self.rows.start) = (len, first + len as u64);
        let earlier = self.episodes.start;
        Ok(BatchRows { dataset, leaves, episodes, earlier, inexact: Mutex::default() })
    }

    fn spans(&mut self, rows: &BatchRows<'_>) -> Result<Vec<Span>> {
        let values =
            |key, is_needed: bool| is_needed.then(|| rows.leaves.numbers::<i64>(key)).transpose();
        let indexes = values(EPISODE_INDEX, rows.leaves.get(EPISODE_INDEX).is_ok())?;
        let tasks = values("task_index", rows.dataset.tasks.is_some())?;
        let end_at = rows.dataset.endings.of_rows(&rows.leaves)?;
        let mut spans = Vec::new();
        for (episode, own) in rows.episodes.iter().cloned() {
            let (index, first) = (episode.index, rows.leaves.first);
            let index_at = |row: usize| indexes.as_ref().map_or(index as i64, |all| all[row]);
            if let Some(row) = own.clone().find(|&row| index_at(row) != index as i64) {
                let (found, row) = (index_at(row), first + row as u64);
                bail!(
                    InvalidInput,
                    "row {row} has the \"episode_index\" {found}, but by meta's lengths it is in \
                     episode {index}"
                );
            }
            if self.open.rows == 0 && !own.is_empty() {
                let task = tasks.as_ref().map(|tasks| rows.task(tasks[own.start], own.start));
                let task = task.transpose()?.filter(|t| t.len() <= MAX_SOURCE_ATTRIBUTE_BYTES);
                self.open.attributes.extend(task.map(|task| ("task".into(), task.into())));
                self.open.attributes.insert("episode_index".into(), episode.index.into());
            }
            self.open.rows += own.len() as u64;
            self.open.is_inexact |= rows.inexact.lock().iter().any(|row| own.contains(row));
            if self.open.rows < episode.length {
                spans.push(Span::open(own));
                break;
            }
            let EpisodeSoFar { attributes, is_inexact, .. } = std::mem::take(&mut self.open);
            let end = end_at(own.end.saturating_sub(1));
            let span = Span::episode(own, end).described(attributes);
            spans.push(span.warned(is_inexact.then_some(INEXACT)));
            self.episodes.start += 1;
        }
        Ok(spans)
    }
}

impl Part for TablePart {
    fn read(&mut self, wanted: usize) -> Result<(SourceBlock, bool)> {
        if self.rows.is_empty() {
            return Ok((SourceBlock::default(), true));
        }
        let dataset = self.dataset.clone();
        let rows = self.next_rows(&dataset, wanted)?;
        let is_skipped = self.rows.start <= self.skipped_rows;
        let read = |((column, from), video): (&(SourceColumn, ReadFrom), _)| match from {
            ReadFrom::Table(leaf) => rows.leaves.array(leaf, &column.field),
            ReadFrom::Depth(files) => files.read(&rows.leaves, &column.field),
            ReadFrom::Task => rows.tasks(),
            ReadFrom::Camera(_) if is_skipped => zeroed(&column.field, rows.leaves.len),
            ReadFrom::Camera(camera) => rows.frames(&column.field, camera, video),
        };
        let arrays = in_order(dataset.columns.par_iter().zip(&mut self.videos).map(read))?;
        let spans = self.spans(&rows)?;
        Ok((SourceBlock { rows: rows.leaves.len, arrays, spans }, self.rows.is_empty()))
    }

    /// The table is read again, since an episode's first row has its task, but not the videos.
    fn skip(&mut self, rows: u64) -> bool {
        self.skipped_rows = rows;
        false
    }
}
