//! An HDF5 file, and the other files that it names: where they are, and whether they may be read.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::paths::refuse_special_file;
use engine::model::{Context, Result, bail, error};
use parking_lot::Mutex;
use rust_hdf5::H5File;

use super::unreadable;
use crate::containers::folder_of;
use crate::fetch::OnDisk;

/// A file may link to one for each episode, which would be more than a process can have open.
const MOST_OPEN: usize = 16;

/// What a file is named by. HDF5 has a variable of the environment for each, with folders to try.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    ExternalLink,
    VirtualSource,
    RawData,
}

pub(super) struct Files {
    pub main: Arc<Path>,
    main_file: Arc<H5File>,
    /// The folder that other files must be in, by its own name and by that of the file's link.
    folders: Option<[PathBuf; 2]>,
    /// By their canonical paths. The library reads only files on disk, and opens some itself.
    known: Mutex<HashMap<PathBuf, (Arc<Path>, OnDisk)>>,
    open: Mutex<VecDeque<(Arc<Path>, Arc<H5File>)>>,
}

fn open(path: &Path) -> Result<Arc<H5File>> {
    Ok(H5File::options().no_locking().open(path).map_err(unreadable)?.into())
}

/// Where HDF5 looks for `name`, in order.
fn candidates(naming: Naming, from: &Path, name: &str) -> Result<Vec<PathBuf>> {
    let (name, real_folder) = (Path::new(name), folder_of(&from.canonicalize()?).to_owned());
    let prefixes = std::env::var(match naming {
        Naming::ExternalLink => "HDF5_EXT_PREFIX",
        Naming::VirtualSource => "HDF5_VDS_PREFIX",
        Naming::RawData => "HDF5_EXTFILE_PREFIX",
    });
    let prefixes = prefixes.unwrap_or_default();
    let prefix = match prefixes.strip_prefix("${ORIGIN}") {
        Some(rest) => real_folder.join(rest.trim_start_matches('/')),
        None => prefixes.as_str().into(),
    };
    if naming == Naming::RawData {
        return Ok(vec![prefix.join(name)]);
    }
    let mut folders: Vec<PathBuf> =
        prefixes.split(':').filter(|folder| !folder.is_empty()).map(Into::into).collect();
    folders.extend((naming == Naming::VirtualSource && !prefixes.is_empty()).then_some(prefix));
    folders.extend([folder_of(from).into(), PathBuf::new(), real_folder]);
    let absolute = name.is_absolute().then(|| name.to_owned());
    let rest = name.file_name().filter(|_| name.is_absolute()).map_or(name, Path::new);
    Ok(absolute.into_iter().chain(folders.iter().map(|folder| folder.join(rest))).collect())
}

impl Files {
    pub fn new(path: &Path, may_leave_folder: bool) -> Result<Self> {
        let (main, real): (Arc<Path>, _) =
            (std::path::absolute(path)?.into(), path.canonicalize()?);
        let folders = [folder_of(&main).canonicalize()?, folder_of(&real).into()];
        let on_disk = OnDisk::new(&real)?;
        Ok(Self {
            main_file: open(&main)?,
            folders: (!may_leave_folder).then_some(folders),
            known: Mutex::new([(real, (main.clone(), on_disk))].into()),
            open: Mutex::default(),
            main,
        })
    }

    /// The file that `from` calls `name`, or `None` if there is none.
    pub fn find(&self, naming: Naming, from: &Path, name: &str) -> Result<Option<Arc<Path>>> {
        let Some(found) = candidates(naming, from, name)?.into_iter().find(|path| path.exists())
        else {
            return Ok(None);
        };
        let real = found.canonicalize()?;
        if self.folders.as_ref().is_some_and(|all| !all.iter().any(|one| real.starts_with(one))) {
            bail!(
                InvalidInput,
                "it leads to {}, which is outside the source's folder; if you trust the source, \
                 --follow-links (follow_links=True) reads that too",
                real.display()
            );
        }
        refuse_special_file(&real).at(|| name)?;
        if real.is_dir() {
            bail!(InvalidInput, "it leads to {name:?}, which is a folder");
        }
        let found = std::path::absolute(found)?;
        Ok(Some(match self.known.lock().entry(real) {
            Entry::Occupied(known) => known.get().0.clone(),
            Entry::Vacant(new) => {
                let on_disk = OnDisk::new(new.key())?;
                new.insert((found.into(), on_disk)).0.clone()
            }
        }))
    }

    pub fn require(&self, naming: Naming, from: &Path, name: &str) -> Result<Arc<Path>> {
        let missing =
            || error!(InvalidInput, "it needs the file {name:?}, which is missing; put that back");
        self.find(naming, from, name)?.ok_or_else(missing)
    }

    pub fn get(&self, path: &Arc<Path>) -> Result<Arc<H5File>> {
        if Arc::ptr_eq(path, &self.main) {
            return Ok(self.main_file.clone());
        }
        let mut recent = self.open.lock();
        if let Some((_, file)) = recent.iter().find(|known| known.0 == *path) {
            return Ok(file.clone());
        }
        let file = open(path).at(|| path.display())?;
        recent.truncate(MOST_OPEN - 1);
        recent.push_front((path.clone(), file.clone()));
        Ok(file)
    }

    /// Those that have been found, without the main one.
    pub fn others(&self) -> Vec<PathBuf> {
        let known = self.known.lock();
        let others = known.values().map(|file| &file.0).filter(|file| **file != self.main);
        let mut others: Vec<PathBuf> = others.map(|file| file.to_path_buf()).collect();
        others.sort_unstable();
        others
    }
}
