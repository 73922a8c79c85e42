//! The `meta` folder: which episodes and tasks there are, and where their files are.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use engine::model::limits::MAX_ATTRIBUTE_BYTES;
use engine::model::{Attribute, Attributes, Context, Result, bail, error};
use serde_json::Value as Json;
use walkdir::WalkDir;

use super::intact::after_episodes;
use crate::containers::arrow::TableFile;
use crate::containers::{arrow, has_ending, inside, is_hidden, json};
use crate::lerobot::{FEATURES, FPS, INFO, ROBOT_TYPE, STATISTICS, STATS, TASK_TABLE, name_of};

const EPISODE_LINES: &str = "meta/episodes.jsonl";
const TASK_LINES: &str = "meta/tasks.jsonl";
pub(super) const EPISODE_INDEX: &str = "episode_index";
pub(super) const BATCH_ROWS: usize = 1 << 14;

/// Files are named from the dataset's folder on.
#[derive(Clone)]
pub(super) struct MetaEpisode {
    pub index: u64,
    pub length: u64,
    pub table: String,
    /// For each camera, its video and the time in that at which the episode starts.
    pub videos: Vec<(String, f64)>,
}

pub(super) struct Meta<'a> {
    pub folder: &'a Path,
    pub info: Json,
    /// Those that have been read.
    pub files: Vec<PathBuf>,
    /// The keys of those whose videos are wanted.
    pub cameras: Vec<String>,
    /// In v2, the data and the videos, each by its name [`without_chunk`].
    present: Option<HashMap<String, String>>,
}

/// Fills in a Python format string such as `episode_{episode_index:06d}`.
fn fill(template: &str, camera: &str, numbers: &[(&str, u64)]) -> Result<String> {
    let mut pieces = template.split('{');
    let mut path = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (slot, rest) = piece.split_once('}').unwrap_or_default();
        let (name, style) = slot.split_once(':').unwrap_or((slot, ""));
        let digits = usize::from(style.trim_end_matches('d').parse::<u8>().unwrap_or(0));
        path += &match numbers.iter().find(|number| number.0 == name) {
            Some((_, number)) => format!("{number:0digits$}{rest}"),
            None if name == "video_key" => format!("{camera}{rest}"),
            None => bail!(InvalidInput, "{INFO}: the path {template:?} has the unknown {name:?}"),
        };
    }
    Ok(path)
}

/// Some exports have wrong templates, but an episode's file has the same name in any chunk.
fn without_chunk(path: &str) -> String {
    path.split('/').filter(|level| !level.starts_with("chunk-")).collect::<Vec<_>>().join("/")
}

fn check_is_parquet(folder: &Path, info: &Json) -> Result<()> {
    let has_lance_tables = || {
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        !folder.join("data").exists() && entries.any(|e| has_ending(&e.path(), &[".lance"]))
    };
    let kind = match info["storage_format"].as_str() {
        Some("lance") => "Lance",
        None if has_lance_tables() => "Lance",
        None | Some("lerobot") => return Ok(()),
        Some(other) => other,
    };
    bail!(
        InvalidInput,
        "it is stored as {kind}, and only LeRobot's Parquet and MP4 files can be read; import the \
         dataset that it was made from"
    )
}

/// The first `most` episodes or more, in order. `batches` is left once those are known.
fn first_episodes<B: IntoIterator<Item = MetaEpisode>>(
    batches: impl Iterator<Item = Result<B>>,
    most: usize,
) -> Result<Vec<MetaEpisode>> {
    let (mut episodes, mut is_in_order) = (Vec::new(), true);
    for batch in batches {
        for episode in batch.map_err(|cause| after_episodes(episodes.len(), cause))? {
            is_in_order &= episode.index == episodes.len() as u64;
            episodes.push(episode);
        }
        if is_in_order && episodes.len() >= most {
            break;
        }
    }
    episodes.sort_by_key(|episode| episode.index);
    if let Some(twice) = episodes.windows(2).find(|pair| pair[0].index == pair[1].index) {
        bail!(InvalidInput, "meta lists episode {} twice", twice[0].index);
    }
    Ok(episodes)
}

impl<'a> Meta<'a> {
    pub fn open(folder: &'a Path) -> Result<Self> {
        let (info, files) = (json::read(folder, INFO)?, vec![folder.join(INFO)]);
        check_is_parquet(folder, &info)?;
        Ok(Self { folder, info, files, cameras: Vec::new(), present: None })
    }

    pub fn total_episodes(&self) -> Option<u64> {
        self.info["total_episodes"].as_u64()
    }

    fn path(&self, template: &str, camera: &str, numbers: &[(&str, u64)]) -> Result<String> {
        let missing = || error!(InvalidInput, "{INFO} has no {template:?}");
        let path = fill(self.info[template].as_str().ok_or_else(missing)?, camera, numbers)?;
        inside(self.folder, &path).at(|| INFO).map(|_| path)
    }

    /// The files under one of its folders, in order.
    pub fn files_under(&self, name: &str) -> Vec<String> {
        let walk = WalkDir::new(self.folder.join(name)).follow_links(true).sort_by_file_name();
        let files = walk.into_iter().flatten().filter(|e| e.file_type().is_file() && !is_hidden(e));
        let name = |path: &Path| Some(path.strip_prefix(self.folder).ok()?.to_str()?.into());
        files.filter_map(|file| name(file.path())).collect()
    }

    fn text(&mut self, name: &str) -> Result<Vec<u8>> {
        self.files.push(self.folder.join(name));
        json::read_text(&self.folder.join(name)).at(|| name)
    }

    /// As [`first_episodes`].
    pub fn episodes(&mut self, most: usize) -> Result<Vec<MetaEpisode>> {
        let version = self.info["codebase_version"].as_str().unwrap_or_default();
        match version.trim_start_matches('v').split('.').next() {
            Some("2") => {
                let present = ["data", "videos"].into_iter().flat_map(|n| self.files_under(n));
                self.present = Some(present.map(|path| (without_chunk(&path), path)).collect());
                let read = |line: &Json| line[EPISODE_INDEX].as_u64().zip(line["length"].as_u64());
                let text = self.text(EPISODE_LINES)?;
                let listed = lines((EPISODE_LINES, &text), read, "\"episode_index\" or \"length\"");
                let episode = |(index, length)| self.episode(index, length).map(Some);
                first_episodes(listed.map(|line| line.and_then(episode)), most)
            }
            Some("3") => {
                let names = self.files_under("meta/episodes");
                let read = |name: &String| {
                    self.files.push(self.folder.join(name));
                    self.episodes_in_table(name).at(|| name)
                };
                first_episodes(names.iter().filter(|n| n.ends_with(".parquet")).map(read), most)
            }
            _ => bail!(
                InvalidInput,
                "{INFO}: its \"codebase_version\" is {version:?}, and only v2 and v3 can be read"
            ),
        }
    }

    /// What its index alone says of an episode. In v3 that is not where its files are.
    pub fn episode(&self, index: u64, length: u64) -> Result<MetaEpisode> {
        let Some(present) = &self.present else {
            if let Some(camera) = self.cameras.first() {
                bail!(
                    InvalidInput,
                    "it has episode {index}, but meta does not list that, and so does not say where \
                     its video is; --exclude {} leaves the camera out",
                    name_of(camera)
                );
            }
            return Ok(MetaEpisode { index, length, table: String::new(), videos: Vec::new() });
        };
        let chunk_size = self.info["chunks_size"].as_u64().unwrap_or(1000).max(1);
        let numbers = [("episode_chunk", index / chunk_size), (EPISODE_INDEX, index)];
        let path = |template, camera| -> Result<String> {
            let path = self.path(template, camera, &numbers)?;
            let elsewhere = present.get(&without_chunk(&path));
            Ok(elsewhere.filter(|_| !self.folder.join(&path).exists()).cloned().unwrap_or(path))
        };
        let table = path("data_path", "")?;
        let videos = self.cameras.iter().map(|camera| Ok((path("video_path", camera)?, 0.0)));
        Ok(MetaEpisode { index, length, table, videos: videos.collect::<Result<_>>()? })
    }

    fn episodes_in_table(&self, name: &str) -> Result<Vec<MetaEpisode>> {
        let cameras = &self.cameras;
        let file = TableFile::open(&self.folder.join(name))?;
        let own = [EPISODE_INDEX, "length", "data/chunk_index", "data/file_index"];
        let mut keys = own.map(String::from).to_vec();
        let is_listed = |camera: &String| file.has_column(&format!("videos/{camera}/file_index"));
        let are_listed: Vec<bool> = cameras.iter().map(is_listed).collect();
        for (camera, _) in cameras.iter().zip(&are_listed).filter(|camera| *camera.1) {
            let own = ["chunk_index", "file_index", "from_timestamp"];
            keys.extend(own.map(|key| format!("videos/{camera}/{key}")));
        }
        let path = |template, camera: &str, chunk: f64, file: f64| {
            let numbers = [("chunk_index", chunk as u64), ("file_index", file as u64)];
            self.path(template, camera, &numbers)
        };
        let mut episodes = Vec::new();
        let keys: Vec<&str> = keys.iter().map(String::as_str).collect();
        for leaves in file.batches(&keys, BATCH_ROWS)? {
            let leaves = leaves?;
            let columns: Vec<Vec<f64>> =
                keys.iter().map(|key| leaves.numbers(key)).collect::<Result<_>>()?;
            for row in 0..leaves.len {
                let mut values = columns.iter().map(|column| column[row]);
                let mut next = || values.next().unwrap_or(0.0);
                let (index, length) = (next() as u64, next() as u64);
                let table = path("data_path", "", next(), next())?;
                let video = |(camera, &is_listed): (&String, &bool)| {
                    let [chunk, file, start] =
                        [(); 3].map(|()| if is_listed { next() } else { 0.0 });
                    Ok((path("video_path", camera, chunk, file)?, start))
                };
                let videos = cameras.iter().zip(&are_listed).map(video).collect::<Result<_>>()?;
                episodes.push(MetaEpisode { index, length, table, videos });
            }
        }
        Ok(episodes)
    }

    /// The steps can do without these, so one that cannot be had is only a warning.
    pub fn attributes(&self, warnings: &mut Vec<String>) -> Attributes {
        let (info, mut all) = (&self.info, Attributes::new());
        let fps = info[FPS].as_i64().map(Attribute::from).or(info[FPS].as_f64().map(Into::into));
        all.extend(fps.map(|fps| (FPS.into(), fps)));
        all.extend(info[ROBOT_TYPE].as_str().map(|robot| (ROBOT_TYPE.into(), robot.into())));
        let statistics = self.folder.join(STATS).exists().then(|| json::read(self.folder, STATS));
        for (name, given) in
            [(FEATURES, info.get(FEATURES).cloned().map(Ok)), (STATISTICS, statistics)]
        {
            match given.map(|given| given.map(|json| json.to_string())) {
                Some(Ok(text)) if text.len() <= MAX_ATTRIBUTE_BYTES => {
                    drop(all.insert(name.into(), text.into()))
                }
                Some(Ok(_)) => warnings.push(format!(
                    "its {name} are not kept, since they are over {MAX_ATTRIBUTE_BYTES} bytes"
                )),
                Some(Err(cause)) => warnings.push(format!("its {name} are not kept: {cause}")),
                None => {}
            }
        }
        all
    }

    /// The text of each task, or `None` if the dataset has no list of them.
    pub fn tasks(&mut self) -> Result<Option<HashMap<i64, String>>> {
        if self.folder.join(TASK_LINES).exists() {
            let read =
                |line: &Json| Some((line["task_index"].as_i64()?, line["task"].as_str()?.into()));
            let text = self.text(TASK_LINES)?;
            let tasks = lines((TASK_LINES, &text), read, "\"task_index\" or \"task\"");
            return tasks.collect::<Result<_>>().map(Some);
        }
        let path = self.folder.join(TASK_TABLE);
        self.files.extend(path.exists().then(|| path.clone()));
        path.exists().then(|| tasks_in_table(&path).at(|| TASK_TABLE)).transpose()
    }
}

fn lines<T>(
    (name, text): (&str, &[u8]),
    read: impl Fn(&Json) -> Option<T>,
    needs: &str,
) -> impl Iterator<Item = Result<T>> {
    let parse = move |(line, number): (&[u8], u64)| {
        let lacking = || error!(InvalidInput, "it lacks {needs}");
        let item = json::parse(line).and_then(|json| read(&json).ok_or_else(lacking));
        item.at(|| format!("{name}, line {number}"))
    };
    let lines = text.split(|&byte| byte == b'\n').zip(1..);
    lines.filter(|line| !line.0.trim_ascii().is_empty()).map(parse)
}

fn tasks_in_table(path: &Path) -> Result<HashMap<i64, String>> {
    let (file, mut tasks) = (TableFile::open(path)?, HashMap::new());
    let key = if file.has_column("task") { "task" } else { "__index_level_0__" };
    for leaves in file.batches(&["task_index", key], BATCH_ROWS)? {
        let leaves = leaves?;
        for (row, index) in leaves.numbers("task_index")?.into_iter().enumerate() {
            let text = arrow::string_at(leaves.get(key)?, row).unwrap_or_default();
            let invalid = |_| error!(InvalidInput, "task {index} is not UTF-8");
            tasks.insert(index, str::from_utf8(text).map_err(invalid)?.into());
        }
    }
    Ok(tasks)
}
