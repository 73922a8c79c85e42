//! From the paths that the user gave to the datasets at them, under them or around them.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use engine::model::paths::refuse_special_file;
use engine::model::{Context, Result, bail};
use walkdir::WalkDir;

use super::final_rows::ChunkName;
use super::urls::presumed_head;
use super::{Kind, dqn_replay, forced, logs, minari, names, rlds};
use crate::containers::{Hdf5, file_name, folder_of, has_ending, head, is_hidden};
use crate::import::source::Options;

/// The files that are taken from a folder, whatever else it has.
const ENDINGS: [&str; 4] = [".h5", ".hdf5", ".npz", ".zarr.zip"];

/// In formats 2 and 1.
const DATABASE_STARTS: [&[u8]; 2] = [b"replaydb\x1a", b"redb\x1a"];
const OTHERS_NAMED: usize = 8;
/// How deep LeRobot and Zarr keep their files.
pub(super) const DEEPEST_PART: usize = 4;
pub(super) const PART_FOLDERS: [&str; 3] = ["data", "meta", "videos"];

/// One source: a file, a dataset's folder, or a chain of files.
#[derive(Clone, Debug)]
pub(crate) struct Location {
    pub path: PathBuf,
    pub(super) kind: Kind,
    /// In order. A dataset in a folder finds its own.
    pub(super) files: Vec<PathBuf>,
    /// For the first source in a folder, the files there that could be logs and were not taken.
    pub passed_over: Vec<PathBuf>,
    /// For a checkpoint of a ring, the source before it, which may have some of its rows.
    pub(super) earlier: Option<PathBuf>,
}

impl Location {
    fn file(path: &Path, kind: Kind) -> Self {
        Self { files: vec![path.into()], ..Self::folder(path, kind) }
    }

    fn folder(path: &Path, kind: Kind) -> Self {
        Self { path: path.into(), kind, files: Vec::new(), passed_over: Vec::new(), earlier: None }
    }

    pub fn is_log(&self) -> bool {
        self.kind == Kind::Log
    }

    /// Names the files that were passed over, of those that are empty or of those that are not.
    pub fn remark_on_others(&self, are_empty: bool) -> Option<String> {
        let is_empty = |path: &&PathBuf| path.metadata().is_ok_and(|file| file.len() == 0);
        let others: Vec<_> = self.passed_over.iter().filter(|p| is_empty(p) == are_empty).collect();
        let shown = others.iter().take(OTHERS_NAMED).map(|path| path.display().to_string());
        let more =
            others.len().checked_sub(OTHERS_NAMED + 1).map(|more| format!("{} more", more + 1));
        let names = shown.chain(more).collect::<Vec<_>>().join(", ");
        (!others.is_empty()).then(|| match are_empty {
            true => format!("empty, and passed over: {names}"),
            false => format!("{names} (not taken for steps; name a file to import it)"),
        })
    }

    /// What users know it by. A version number needs the name before it.
    pub fn name(&self) -> String {
        let path = std::path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        let mut levels = path.iter().rev().map(|level| level.to_string_lossy());
        let (last, before) = (levels.next().unwrap_or_default(), levels.next().unwrap_or_default());
        match self.kind {
            Kind::Minari if last == "data" => before.into(),
            Kind::Rlds if last.split('.').all(|part| part.parse::<u64>().is_ok()) => {
                format!("{before}/{last}")
            }
            _ => last.into(),
        }
    }
}

pub(crate) fn find(sources: &[PathBuf], options: &Options) -> Result<Vec<Location>> {
    let forced = forced(options)?.and_then(|format| format.1);
    let mut found = Vec::new();
    for source in sources {
        refuse_special_file(source).at(|| source.display())?;
        if forced.is_none() {
            check_is_no_part(source).at(|| source.display())?;
        }
        match source.metadata().at(|| source.display())?.is_dir() {
            true => found.extend(search(source, forced)?),
            false => found.push(of_file(source, None, forced).at(|| source.display())?),
        }
    }
    // A shell's pattern names a checkpoint once for each of its files.
    let mut checkpoints = HashSet::new();
    found.retain(|at| at.kind != Kind::DqnReplay || checkpoints.insert(at.path.clone()));
    let mut locations = Vec::new();
    for alike in found.chunk_by(|a, b| a.kind == b.kind) {
        let (kind, paths) = (alike[0].kind, alike.iter().map(|at| at.path.clone()));
        let sequences = match kind {
            Kind::DreamerV3 => chains(paths.collect()),
            Kind::Log => logs::sequences(paths.collect(), options),
            Kind::DqnReplay => {
                locations.extend(in_order_of_saving(alike.to_vec()));
                continue;
            }
            _ => {
                locations.extend_from_slice(alike);
                continue;
            }
        };
        locations.extend(sequences.into_iter().map(|files| {
            let is_joined = kind == Kind::Log && files.len() > 1;
            let path = if is_joined { folder_of(&files[0]) } else { &files[0] };
            let own =
                alike.iter().filter(|at| !at.passed_over.is_empty() && files.contains(&at.path));
            let passed_over = own.flat_map(|at| at.passed_over.clone()).collect();
            Location { files: files.clone(), passed_over, ..Location::folder(path, kind) }
        }));
    }
    Ok(locations)
}

/// A shell's pattern puts checkpoint 10 before checkpoint 2.
fn in_order_of_saving(mut checkpoints: Vec<Location>) -> Vec<Location> {
    for run in checkpoints.chunk_by_mut(|a, b| a.path.parent() == b.path.parent()) {
        run.sort_by_key(|at| dqn_replay::parse_name(&at.path).map(|name| name.1));
        for number in 1..run.len() {
            run[number].earlier = Some(run[number - 1].path.clone());
        }
    }
    checkpoints
}

/// What `folder` is the root of.
fn of_folder(folder: &Path) -> Option<Location> {
    let has = |name: &str| folder.join(name).is_file();
    let kind = match () {
        () if has("meta/info.json") => Kind::LeRobot,
        () if has(rlds::FEATURES) || (has(rlds::INFO) && rlds::has_shards(folder)) => Kind::Rlds,
        () if minari::is_at(folder) => Kind::Minari,
        () if has(".zgroup") || has("zarr.json") || has("meta/episode_ends/.zarray") => Kind::Zarr,
        () => return None,
    };
    Some(Location::folder(folder, kind))
}

/// Refuses a part of a dataset, which alone would be misread.
fn check_is_no_part(source: &Path) -> Result<()> {
    let path = source.canonicalize()?;
    let roots = path.ancestors().skip(1).take(DEEPEST_PART).filter_map(|folder| {
        let inner = path.strip_prefix(folder).ok()?.iter().next()?;
        of_folder(folder).filter(|_| PART_FOLDERS.iter().any(|part| inner == *part))
    });
    let mut roots = roots.filter(|root| matches!(root.kind, Kind::LeRobot | Kind::Zarr));
    match roots.next().filter(|_| !path.ends_with("meta/info.json")) {
        Some(root) => bail!(
            InvalidInput,
            "it is a part of the dataset {}; import that, or name a --format to read it alone",
            root.path.display()
        ),
        None => Ok(()),
    }
}

fn of_file(path: &Path, presumed: Option<Vec<u8>>, forced: Option<Kind>) -> Result<Location> {
    let (head, folder) = (presumed.map_or_else(|| head(path), Ok)?, folder_of(path));
    let root = match &*file_name(path) {
        "info.json" => of_folder(folder_of(folder)).or_else(|| of_folder(&folder.join(".."))),
        minari::METADATA | minari::HDF5_FILE | rlds::FEATURES | rlds::INFO => of_folder(folder),
        _ => None,
    };
    if let Some(root) = root.filter(|root| forced.is_none_or(|kind| kind == root.kind)) {
        return Ok(root);
    }
    // What shows at the start comes first, since HDF5's signature is looked for all over a file.
    let is_zip = head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06");
    let kind = match forced {
        Some(Kind::Minari) => Kind::Hdf5,
        Some(Kind::LeRobot) => {
            bail!(InvalidInput, "a LeRobot dataset is a folder with meta/info.json")
        }
        Some(kind) => kind,
        None if DATABASE_STARTS.iter().any(|start| head.starts_with(start)) => Kind::Database,
        None if is_zip && ChunkName::of(path).is_some() => Kind::DreamerV3,
        None if is_zip => Kind::Zip,
        None if rlds::is_shard(&head) => Kind::Rlds,
        None if head.starts_with(logs::PARQUET_START) => Kind::Log,
        None if Hdf5::recognises(path, &head) => Kind::Hdf5,
        None if dqn_replay::parse_name(path).is_some() => Kind::DqnReplay,
        None if logs::recognises(path) => Kind::Log,
        None if head.starts_with(b"\x80") => {
            bail!(InvalidInput, "it is pickled, and pickles are never loaded")
        }
        None => bail!(InvalidInput, "its content is not of a known format ({})", names()),
    };
    let checkpoint = dqn_replay::representative(path).filter(|_| kind == Kind::DqnReplay);
    Ok(Location::file(checkpoint.as_deref().unwrap_or(path), kind))
}

/// The datasets under a folder, with numbers in their names sorted as numbers.
fn search(folder: &Path, forced: Option<Kind>) -> Result<Vec<Location>> {
    let walk = WalkDir::new(folder).follow_links(true);
    let walk = walk.sort_by(|a, b| alphanumeric_sort::compare_os_str(a.file_name(), b.file_name()));
    let mut walk = walk.into_iter().filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry));
    let is_allowed = |kind| forced.is_none_or(|forced| forced == kind);
    let (mut datasets, mut log_files) = (Vec::new(), Vec::new());
    while let Some(entry) = walk.next() {
        let entry = entry.map_err(std::io::Error::from).at(|| folder.display())?;
        let path = entry.path();
        if entry.file_type().is_dir() {
            if let Some(root) = of_folder(path).filter(|root| is_allowed(root.kind)) {
                datasets.push(root);
                walk.skip_current_dir();
            }
        } else if has_ending(path, logs::ENDINGS) {
            refuse_special_file(path).at(|| path.display())?;
            log_files.push(entry.into_path());
        } else if matches!(forced, Some(Kind::Log | Kind::LeRobot | Kind::Rlds)) {
        } else if has_ending(path, &ENDINGS) || dqn_replay::is_stored_field(path) {
            datasets.push(of_file(path, presumed_head(path), forced).at(|| path.display())?);
        }
    }
    if datasets.is_empty() && is_allowed(Kind::Log) {
        let chosen = logs::choose(log_files.clone());
        datasets = chosen.iter().map(|path| Location::file(path, Kind::Log)).collect();
    }
    let taken: HashSet<PathBuf> = datasets.iter().map(|at| at.path.clone()).collect();
    // Beside a dataset, a JSON file is its description.
    let has_logs = datasets.iter().all(|at| at.kind == Kind::Log);
    log_files.retain(|path| {
        !taken.contains(path) && (has_logs || path.extension() != Some("json".as_ref()))
    });
    let Some(first) = datasets.first_mut() else {
        let endings = [&ENDINGS[..], logs::ENDINGS].concat().join(", ");
        let folder = folder.display();
        bail!(
            MissingFile,
            "{folder}: the folder has no dataset, and no file that ends in {endings}"
        );
    };
    first.passed_over = log_files;
    Ok(datasets)
}

/// Puts DreamerV3's chunks after those whose successors they are. A chunk that was saved again as
/// it grew is taken at its largest.
fn chains(files: Vec<PathBuf>) -> Vec<Vec<PathBuf>> {
    let names: Vec<_> = files.iter().map(|path| ChunkName::of(path)).collect();
    let mut by_id: HashMap<&str, (usize, u64)> = HashMap::new();
    for (number, name) in names.iter().enumerate() {
        let Some(name) = name else { continue };
        let largest = by_id.entry(name.id).or_insert((number, name.rows));
        if name.rows >= largest.1 {
            *largest = (number, name.rows);
        }
    }
    let successor = |number: &usize| Some(by_id.get(names[*number].as_ref()?.successor)?.0);
    let is_largest =
        |number: &usize| names[*number].as_ref().is_none_or(|name| by_id[name.id].0 == *number);
    let mut starts: Vec<usize> = (0..files.len()).filter(is_largest).collect();
    let successors: HashSet<usize> = starts.iter().filter_map(successor).collect();
    starts.sort_by_key(|number| successors.contains(number));
    let mut taken = HashSet::new();
    let chain = |start| {
        let numbers =
            std::iter::successors(Some(start), successor).take_while(|&n| taken.insert(n));
        numbers.map(|number| files[number].clone()).collect::<Vec<_>>()
    };
    starts.into_iter().map(chain).filter(|chain| !chain.is_empty()).collect()
}
