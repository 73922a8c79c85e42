//! Reads one table's rows, with each row's frames and task.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use engine::model::error::{Context, Result, bail, error};
use engine::model::limits::MAX_SOURCE_ATTRIBUTE_BYTES;
use engine::model::{Array, Attributes, DType, Field, image};
use rayon::prelude::*;

use super::meta::Episode;
use super::video::Video;
use crate::import::block::{Block, Span, terminated_if};
use crate::import::formats::arrow::{Batches, Leaves, TableFile};
use crate::import::source::{Dataset, Outline, Part, SourceArray};

/// How many frames' time a row may be from its nearest frame, without a warning and at all.
const EXACT_FRAMES: f64 = 0.51;
const FARTHEST_FRAMES: f64 = 1.5;
const INEXACT: &str = "in an episode, a row has no frame at its timestamp and got the nearest";

/// Where a column's values are.
pub(super) enum Origin {
    Table(String),
    /// By its number among an episode's videos.
    Camera(usize),
    Task,
}

pub(super) struct Reading {
    pub folder: PathBuf,
    pub episodes: Vec<Episode>,
    /// The episodes of each table.
    pub parts: Vec<Range<usize>>,
    pub columns: Vec<(SourceArray, Origin)>,
    pub tasks: Option<HashMap<i64, String>>,
    pub terminates: bool,
    pub frame_seconds: f64,
    pub jpeg_quality: Option<u8>,
}

pub(super) struct Tables(pub Arc<Reading>);

impl Dataset for Tables {
    fn part(&self, number: usize, outline: &Outline, _: usize) -> Result<Box<dyn Part>> {
        Ok(Box::new(Frames {
            reading: self.0.clone(),
            episodes: self.0.parts[number].clone(),
            rows: 0..outline.parts[number].rows,
            skipped_rows: 0,
            batches: None,
            videos: self.0.columns.iter().map(|_| None).collect(),
            open: OpenEpisode::default(),
        }))
    }
}

#[derive(Default)]
struct OpenEpisode {
    rows: u64,
    attributes: Attributes,
    is_inexact: bool,
}

struct Frames {
    reading: Arc<Reading>,
    /// Those that are left.
    episodes: Range<usize>,
    rows: Range<u64>,
    skipped_rows: u64,
    batches: Option<Batches>,
    /// For each column.
    videos: Vec<Option<Video>>,
    open: OpenEpisode,
}

/// The rows of a batch, as columns read them.
struct Rows<'a> {
    reading: &'a Reading,
    leaves: Leaves,
    first: u64,
    len: usize,
    /// Each episode with its rows here.
    episodes: Vec<(&'a Episode, Range<usize>)>,
}

impl Rows<'_> {
    fn values<T: engine::Element>(&self, key: &str) -> Result<Vec<T>> {
        self.leaves.array(key, &Field::new(key, T::DTYPE, &[]), self.first)?.into_vec()
    }

    fn task(&self, index: i64, row: usize) -> Result<&str> {
        let text = self.reading.tasks.as_ref().and_then(|tasks| tasks.get(&index));
        let row = self.first + row as u64;
        text.map(String::as_str).ok_or_else(|| {
            error!(
                InvalidInput,
                "row {row} has the \"task_index\" {index}, which meta's tasks lack"
            )
        })
    }

    fn tasks(&self) -> Result<Array> {
        let texts = self.values("task_index")?.into_iter().enumerate();
        let texts = texts.map(|(row, index)| Ok(self.task(index, row)?.into()));
        Ok(Array::from_items(DType::Text, texts.collect::<Result<_>>()?))
    }

    /// Also returns the rows whose frames are not quite at their times.
    fn frames(
        &self,
        column: &SourceArray,
        camera: usize,
        video: &mut Option<Video>,
    ) -> Result<(Array, Vec<usize>)> {
        let Reading { folder, frame_seconds, jpeg_quality, columns, parts, .. } = self.reading;
        let cameras = columns.iter().filter(|column| matches!(column.1, Origin::Camera(_))).count();
        let threads = (rayon::current_num_threads() / (cameras * parts.len())).max(1);
        let (mut array, mut inexact) = (column.zeroed(self.len)?, Vec::new());
        let times: Vec<f64> = self.values("timestamp")?;
        for (episode, rows) in &self.episodes {
            let ((name, start), field) = (&episode.videos[camera], &column.field);
            let path = folder.join(name);
            let mut read = |row: usize| {
                let seconds = start + times[row];
                let open =
                    video.take().filter(|video| video.reaches(&path, seconds, *frame_seconds));
                let video = video.insert(
                    open.map_or_else(|| Video::open(&path, seconds - frame_seconds, threads), Ok)?,
                );
                if video.field.shape != field.shape {
                    bail!(
                        InvalidInput,
                        "its frames are {}, but the first video's are {field}",
                        video.field
                    );
                }
                let (pixels, distance) = video.frame_at(seconds)?;
                if !(..=FARTHEST_FRAMES * frame_seconds).contains(&distance) {
                    bail!(
                        InvalidInput,
                        "it has no frame near {seconds:.3} s, so it may be cut off"
                    );
                }
                inexact.extend((distance > EXACT_FRAMES * frame_seconds).then_some(row));
                match jpeg_quality {
                    Some(quality) => {
                        array.items_mut()[row] = image::encode_jpeg(pixels, field, *quality)?
                    }
                    None => array.set_row(row, pixels),
                }
                Ok(())
            };
            rows.clone().try_for_each(|row| {
                read(row).at(|| format!("row {}: {name}", self.first + row as u64))
            })?;
        }
        Ok((array, inexact))
    }
}

impl Frames {
    fn next_rows<'a>(&mut self, reading: &'a Reading, wanted: usize) -> Result<Rows<'a>> {
        let open = || {
            let mut keys = vec!["episode_index", "timestamp", "task_index", "next.done"];
            keys.extend(reading.columns.iter().map(|column| &*column.0.key));
            let path = reading.folder.join(&reading.episodes[self.episodes.start].table);
            TableFile::open(&path)?.batches(&keys, wanted)
        };
        let batches = self.batches.take().map_or_else(open, Ok)?;
        let first = self.rows.start;
        let Some(batch) =
            self.batches.insert(batches).next().transpose().at(|| format!("from row {first}"))?
        else {
            bail!(InvalidInput, "it ends at row {first} of {}", self.rows.end);
        };
        let len = batch.num_rows().min((self.rows.end - first) as usize);
        let (mut episodes, mut start, mut done) = (Vec::new(), 0, self.open.rows);
        for episode in &reading.episodes[self.episodes.clone()] {
            let end = len.min(start + (episode.length - std::mem::take(&mut done)) as usize);
            episodes.push((episode, std::mem::replace(&mut start, end)..end));
            if end == len {
                break;
            }
        }
        self.rows.start += len as u64;
        Ok(Rows { reading, leaves: Leaves::of(&batch.slice(0, len)), first, len, episodes })
    }

    fn spans(&mut self, rows: &Rows<'_>, inexact: &[usize]) -> Result<Vec<Span>> {
        let values = |key, is_needed: bool| is_needed.then(|| rows.values::<i64>(key)).transpose();
        let indexes = values("episode_index", rows.leaves.get("episode_index").is_ok())?;
        let tasks = values("task_index", rows.reading.tasks.is_some())?;
        let dones = values("next.done", rows.reading.terminates)?;
        let mut spans = Vec::new();
        for (episode, own) in rows.episodes.iter().cloned() {
            let index_at =
                |row: usize| indexes.as_ref().map_or(episode.index as i64, |all| all[row]);
            if let Some(row) = own.clone().find(|&row| index_at(row) != episode.index as i64) {
                let (found, row) = (index_at(row), rows.first + row as u64);
                bail!(
                    InvalidInput,
                    "row {row} has the \"episode_index\" {found}, but by meta's lengths it is in episode {}",
                    episode.index
                );
            }
            if self.open.rows == 0 && !own.is_empty() {
                let task = tasks
                    .as_ref()
                    .map(|tasks| rows.task(tasks[own.start], own.start))
                    .transpose()?;
                let task = task.filter(|task| task.len() <= MAX_SOURCE_ATTRIBUTE_BYTES);
                self.open.attributes.extend(task.map(|task| ("task".into(), task.into())));
                self.open.attributes.insert("episode_index".into(), episode.index.into());
            }
            self.open.rows += own.len() as u64;
            self.open.is_inexact |= inexact.iter().any(|row| own.contains(row));
            if self.open.rows < episode.length {
                spans.push(Span::open(own));
                break;
            }
            let OpenEpisode { attributes, is_inexact, .. } = std::mem::take(&mut self.open);
            let is_done = dones.as_ref().is_some_and(|dones| dones[own.clone()].last() > Some(&0));
            spans.push(
                Span::episode(own, terminated_if(is_done))
                    .described(attributes)
                    .warned(is_inexact.then_some(INEXACT)),
            );
            self.episodes.start += 1;
        }
        Ok(spans)
    }
}

impl Part for Frames {
    fn read(&mut self, wanted: usize) -> Result<(Block, bool)> {
        if self.rows.is_empty() {
            return Ok((Block::default(), true));
        }
        let reading = self.reading.clone();
        let rows = self.next_rows(&reading, wanted)?;
        let is_skipped = self.rows.start <= self.skipped_rows;
        let read = |((column, origin), video): (&(SourceArray, Origin), &mut Option<Video>)| {
            match origin {
                Origin::Table(leaf) => {
                    Ok((rows.leaves.array(leaf, &column.field, rows.first)?, Vec::new()))
                }
                Origin::Task => Ok((rows.tasks()?, Vec::new())),
                Origin::Camera(_) if is_skipped => Ok((column.zeroed(rows.len)?, Vec::new())),
                Origin::Camera(camera) => rows.frames(column, *camera, video),
            }
        };
        let read: Vec<Result<_>> =
            reading.columns.par_iter().zip(&mut self.videos).map(read).collect();
        let (arrays, inexact): (Vec<Array>, Vec<Vec<usize>>) =
            read.into_iter().collect::<Result<_>>()?;
        let spans = self.spans(&rows, &inexact.concat())?;
        Ok((Block { rows: rows.len, arrays, spans }, self.rows.is_empty()))
    }

    /// The table is read again, since an episode's first row has its task, but not the videos.
    fn skip(&mut self, rows: u64) -> bool {
        self.skipped_rows = rows;
        false
    }
}
