//! The arrays of a file as h5py lists them, through hard, soft and external links, and the sources
//! of those that are virtual.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use engine::model::limits::{MAX_SOURCE_ARRAYS, check_source_arrays};
use engine::model::{Context, Result, bail, error};
use parking_lot::Mutex;
use rust_hdf5::format::messages::virtual_mapping::parse_source_name;
use rust_hdf5::{H5Dataset, H5Group, Hdf5Error, LinkClass};

use super::files::{Files, Naming};
use super::unreadable;

/// HDF5's own limit on the links within one path, and on virtual arrays of virtual arrays.
const MOST_HOPS: usize = 16;
const MOST_LEVELS: usize = 64;
/// Deeper names count as several.
const USUAL_LEVELS: usize = 6;

/// An object, by a path that has only hard links. The root's is empty.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct ObjectPath {
    file: Arc<Path>,
    path: String,
}

fn joined(group: &str, name: &str) -> String {
    if group.is_empty() { name.into() } else { format!("{group}/{name}") }
}

impl ObjectPath {
    fn root(file: Arc<Path>) -> Self {
        Self { file, path: String::new() }
    }

    fn member(&self, name: &str) -> Self {
        Self { file: self.file.clone(), path: joined(&self.path, name) }
    }
}

pub(super) struct LinkTree {
    pub files: Files,
    /// Sorted.
    pub names: Vec<String>,
    /// Where each soft or external link leads.
    links: HashMap<String, ObjectPath>,
    /// The virtual arrays whose sources have been found.
    checked: Mutex<HashSet<ObjectPath>>,
}

/// The state of a walk through all groups.
#[derive(Default)]
struct GroupWalk {
    above: Vec<ObjectPath>,
    files: HashSet<Arc<Path>>,
    /// A name for each byte of those files. Links to groups of links multiply without end.
    names_left: u64,
}

impl LinkTree {
    pub fn new(files: Files) -> Result<Self> {
        let root = ObjectPath::root(files.main.clone());
        let (names, links, checked) = Default::default();
        let mut tree = Self { files, names, links, checked };
        tree.list("", root, &mut GroupWalk::default())?;
        tree.names.sort_unstable();
        Ok(tree)
    }

    fn list(&mut self, name: &str, place: ObjectPath, walk: &mut GroupWalk) -> Result<()> {
        // A link to a group above leads to nothing new.
        if walk.above.contains(&place) {
            return Ok(());
        }
        if walk.files.insert(place.file.clone()) {
            walk.names_left += place.file.metadata()?.len();
        }
        let group = self.group_at(&place)?;
        let all = group.link_names().map_err(unreadable)?;
        let arrays = group.dataset_names().map_err(unreadable)?;
        // Listing is slow, and a file may have a group of plain arrays for each episode.
        let has_others = all.len() > arrays.len();
        let groups = if has_others { group.group_names().map_err(unreadable)? } else { Vec::new() };
        // The library's time to find a name grows with the square of its depth.
        let cost = (all.len() * (walk.above.len().pow(2) / USUAL_LEVELS.pow(2)).max(1)) as u64;
        if walk.above.len() == MOST_LEVELS || walk.names_left < cost {
            let start: Vec<&str> = name.split('/').take(4).collect();
            bail!(
                InvalidInput,
                "the links under {:?} lead in a circle, or to the same groups without end; copy \
                 its arrays to a file without them",
                start.join("/")
            );
        }
        walk.names_left -= cost;
        let plain: HashSet<&String> = arrays.iter().chain(&groups).filter(|_| has_others).collect();
        let mut inner: Vec<_> = groups.iter().map(|g| (joined(name, g), place.member(g))).collect();
        self.names.extend(arrays.iter().map(|array| joined(name, array)));
        for link in all.iter().filter(|link| has_others && !plain.contains(link)) {
            if group.link_class(link).map_err(unreadable)? == LinkClass::Hard {
                continue;
            }
            let name = joined(name, link);
            let target = self.resolve(place.clone(), link, &mut 0).at(|| format!("{name:?}"))?;
            if self.group_at(&target).is_ok() {
                inner.push((name.clone(), target.clone()));
            } else if self.files.get(&target.file)?.named_datatype(&target.path).is_err() {
                self.names.push(name.clone());
            }
            self.links.insert(name, target);
        }
        check_source_arrays(self.names.len(), MAX_SOURCE_ARRAYS)?;
        drop(group);
        walk.above.push(place);
        inner.into_iter().try_for_each(|(name, place)| self.list(&name, place, walk))?;
        walk.above.pop();
        Ok(())
    }

    /// Follows `path` one link at a time, so that no file is opened before it has been checked.
    fn resolve(&self, mut place: ObjectPath, path: &str, hops: &mut usize) -> Result<ObjectPath> {
        if path.starts_with('/') {
            place.path.clear();
        }
        for name in path.split('/').filter(|name| !["", "."].contains(name)) {
            let class = match self.group_at(&place).map(|group| group.link_class(name)) {
                Err(_) | Ok(Err(Hdf5Error::NotFound(_))) => bail!(
                    InvalidInput,
                    "it leads to {path:?}, which {} does not have; restore that, or delete the link",
                    place.file.file_name().unwrap_or_default().display()
                ),
                Ok(class) => class.map_err(unreadable)?,
            };
            *hops += usize::from(class != LinkClass::Hard);
            place = match class {
                _ if *hops > MOST_HOPS => bail!(InvalidInput, "its links lead in a circle"),
                LinkClass::Hard => place.member(name),
                LinkClass::Soft { path } => self.resolve(place, &path, hops)?,
                LinkClass::External { file, path } => {
                    let file = self.files.require(Naming::ExternalLink, &place.file, &file)?;
                    self.files.get(&file)?;
                    self.resolve(ObjectPath::root(file), &path, hops)?
                }
                LinkClass::UserDefined { .. } => {
                    bail!(InvalidInput, "it is a kind of link that only its own program can follow")
                }
            };
        }
        Ok(place)
    }

    fn place_of(&self, name: &str) -> ObjectPath {
        let ends = name.match_indices('/').map(|found| found.0).chain([name.len()]);
        match ends.rev().find_map(|end| Some((self.links.get(&name[..end])?, name.get(end + 1..))))
        {
            Some((target, rest)) => rest.map_or(target.clone(), |rest| target.member(rest)),
            None => ObjectPath { file: self.files.main.clone(), path: name.into() },
        }
    }

    fn group_at(&self, place: &ObjectPath) -> Result<H5Group> {
        let root = self.files.get(&place.file)?.root_group();
        if place.path.is_empty() { Ok(root) } else { root.group(&place.path).map_err(unreadable) }
    }

    pub fn group(&self, name: &str) -> Result<H5Group> {
        self.group_at(&self.place_of(name))
    }

    /// Fails unless all the files that hold its values are there, and may be read.
    pub fn array(&self, name: &str) -> Result<H5Dataset> {
        self.array_at(&self.place_of(name), 0)
    }

    fn array_at(&self, place: &ObjectPath, depth: usize) -> Result<H5Dataset> {
        let array = self.files.get(&place.file)?.dataset(&place.path).map_err(unreadable)?;
        for raw in array.external_files().map_err(unreadable)? {
            self.files.require(Naming::RawData, &place.file, &raw.name)?;
        }
        let mappings = array.virtual_mappings().map_err(unreadable)?;
        if mappings.is_empty() || self.checked.lock().contains(place) {
            return Ok(array);
        }
        if depth == MOST_HOPS {
            bail!(InvalidInput, "it is virtual, and its sources lead in a circle");
        }
        for mapping in mappings {
            let names = [&*mapping.source_file_name, &mapping.source_dset_name];
            self.check_sources(place, names, depth)?;
        }
        self.checked.lock().insert(place.clone());
        Ok(array)
    }

    /// HDF5 would give the fill value for a source that is missing.
    fn check_sources(&self, of: &ObjectPath, names: [&str; 2], depth: usize) -> Result<()> {
        let parse =
            |name| parse_source_name(name).map_err(|e| error!(InvalidInput, "{name:?}: {e}"));
        let (file, path) = (parse(names[0])?, parse(names[1])?);
        // A pattern names a source for each block, and the array ends at the first that is missing.
        let is_pattern = file.nsubs() + path.nsubs() > 0;
        for block in 0..if is_pattern { u64::MAX } else { 1 } {
            let (name, may_end) = (file.build(block), block > 0);
            let file = match &*name {
                "." => of.file.clone(),
                _ if may_end
                    && self.files.find(Naming::VirtualSource, &of.file, &name)?.is_none() =>
                {
                    break;
                }
                _ => self.files.require(Naming::VirtualSource, &of.file, &name)?,
            };
            let (root, path) = (ObjectPath::root(file), path.build(block));
            if self.group_at(&root)?.link_class(&path).is_err() && may_end {
                break;
            }
            self.array_at(&self.resolve(root, &path, &mut 0)?, depth + 1)?;
        }
        Ok(())
    }
}
