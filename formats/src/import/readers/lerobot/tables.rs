//! Which table has each episode. Merging and converting leave meta's file indices stale, and LeRobot
//! never reads by them, so where they do not fit, the tables' own rows decide.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use engine::model::limits::check_step_count;
use engine::model::{Context, Error, Result, bail, error, memory};
use rayon::prelude::*;

use super::intact::Intact;
use super::meta::{BATCH_ROWS, EPISODE_INDEX, Meta, MetaEpisode};
use crate::containers::arrow::TableFile;
use crate::containers::file_name;
use crate::lerobot::INFO;

const MOVED: &str = "meta does not say rightly which files have its episodes, so they are found by \
    their rows' \"episode_index\"";

/// A table's name, and the index and the length of each episode in it.
type Contents<'a> = (&'a str, Vec<(u64, u64)>);

/// The first `most` episodes, with those of each table in its order. Later tables are not opened.
pub(super) fn locate(
    meta: &Meta<'_>,
    mut listed: Vec<MetaEpisode>,
    most: usize,
    warnings: &mut Vec<String>,
) -> Intact {
    let named: HashSet<&str> = listed.iter().map(|episode| &*episode.table).collect();
    // A conversion may have left the files of another version.
    let style = |name: &str| file_name(Path::new(name)).replace(char::is_numeric, "");
    let styles: HashSet<String> = named.iter().map(|name| style(name)).collect();
    let others = meta.files_under("data").into_iter().filter(|name| styles.contains(&style(name)));
    let mut files: BTreeSet<String> = others.collect();
    let may_lack_some = most > listed.len() && files.iter().any(|name| !named.contains(&**name));

    let needed = listed.chunk_by(|a, b| a.table == b.table).scan(0, |before, table| {
        (std::mem::replace(before, *before + table.len()) < most).then_some(table)
    });
    let fits = |table| has_just(meta.folder, table).unwrap_or(false);
    if !may_lack_some && Vec::from_iter(needed).into_par_iter().all(fits) {
        listed.truncate(most);
        return Intact { episodes: listed, fault: None };
    }
    files.extend(named.iter().filter(|name| meta.folder.join(name).exists()).map(|&n| n.into()));
    let search = Search::new(meta, &listed, most);
    search.through(&Vec::from_iter(files), &named, warnings)
}

/// Whether their table has these episodes and no others, by its footer and its first row.
fn has_just(folder: &Path, episodes: &[MetaEpisode]) -> Result<bool> {
    let file = TableFile::open(&folder.join(&episodes[0].table))?;
    let rows = episodes.iter().fold(0, |sum: u64, episode| sum.saturating_add(episode.length));
    check_step_count(rows)?;
    if file.rows() != Some(rows) {
        return Ok(false);
    }
    let Some(first) = episodes.iter().find(|e| e.length > 0 && file.has_column(EPISODE_INDEX))
    else {
        return Ok(true);
    };
    Ok(file.first_row(&[EPISODE_INDEX])?.numbers::<u64>(EPISODE_INDEX)? == [first.index])
}

fn episodes_in(path: &Path) -> Result<Vec<(u64, u64)>> {
    let (file, mut episodes) = (TableFile::open(path)?, Vec::new());
    check_step_count(file.rows().unwrap_or(0))?;
    if !file.has_column(EPISODE_INDEX) {
        bail!(
            InvalidInput,
            "meta's lengths do not fit the tables, and it has no {EPISODE_INDEX:?}"
        );
    }
    for leaves in file.batches(&[EPISODE_INDEX], BATCH_ROWS)? {
        for run in leaves?.numbers::<u64>(EPISODE_INDEX)?.chunk_by(u64::eq) {
            match episodes.last_mut() {
                Some((index, length)) if *index == run[0] => *length += run.len() as u64,
                _ => memory::push(&mut episodes, (run[0], run.len() as u64))?,
            }
        }
    }
    Ok(episodes)
}

struct Search<'a> {
    meta: &'a Meta<'a>,
    listed: HashMap<u64, &'a MetaEpisode>,
    most: usize,
    /// LeRobot loads the episodes below this index, whatever meta lists.
    counted: u64,
    /// The listed episodes that are needed, and that no table has had so far.
    lacking: BTreeSet<u64>,
}

impl<'a> Search<'a> {
    fn new(meta: &'a Meta<'a>, listed: &'a [MetaEpisode], most: usize) -> Self {
        let counted = meta.total_episodes().unwrap_or(u64::MAX);
        let needed = listed.iter().take(most).filter(|e| e.length > 0 && e.index < counted);
        let lacking = needed.map(|episode| episode.index).collect();
        Self { meta, listed: listed.iter().map(|e| (e.index, e)).collect(), most, counted, lacking }
    }

    fn through(
        mut self,
        files: &[String],
        named: &HashSet<&str>,
        warnings: &mut Vec<String>,
    ) -> Intact {
        let (mut tables, mut seen, mut unreadable) = (Vec::new(), HashSet::new(), None);
        let read = |name: &String| episodes_in(&self.meta.folder.join(name)).at(|| name.clone());
        let together = files.chunks(if self.most == usize::MAX { 256 } else { 1 });
        let all = together.flat_map(|names| names.par_iter().map(read).collect::<Vec<_>>());
        for (name, episodes) in files.iter().zip(all) {
            let Ok(episodes) = episodes.map_err(|cause| unreadable = Some(cause)) else { break };
            if !named.contains(&**name) && episodes.iter().any(|e| seen.contains(&e.0)) {
                warnings.push(format!("{name} is left out, as it repeats another file's episodes"));
                continue;
            }
            for (index, _) in &episodes {
                seen.insert(*index);
                self.lacking.remove(index);
            }
            tables.push((&**name, episodes));
            if seen.len() >= self.most && self.lacking.is_empty() {
                break;
            }
        }
        tables.sort_by_key(|table| table.1.first().copied());
        let mut episodes = Vec::new();
        let fault = self.take(&tables, unreadable, &mut episodes).err();
        let is_listed_there = |found: &MetaEpisode| {
            self.listed.get(&found.index).is_some_and(|e| e.table == found.table)
        };
        warnings.extend((!episodes.iter().all(is_listed_there)).then(|| MOVED.into()));
        let absent = self.listed.keys().filter(|index| !seen.contains(index)).min();
        warnings.extend(absent.filter(|_| episodes.len() < self.most).map(|index| {
            format!("meta lists episode {index}, but no file has it and {INFO} does not count it")
        }));
        Intact { episodes, fault }
    }

    fn take(
        &self,
        tables: &[Contents<'_>],
        unreadable: Option<Error>,
        episodes: &mut Vec<MetaEpisode>,
    ) -> Result<()> {
        let (lacking, mut places) = (self.lacking.first(), HashMap::new());
        let all = tables.iter().flat_map(|(name, own)| own.iter().map(move |own| (*name, *own)));
        let before_any_gap = all.take_while(|(_, own)| lacking.is_none_or(|&gap| own.0 < gap));
        for (name, (index, length)) in before_any_gap.take(self.most) {
            if let Some(other) = places.insert(index, name) {
                bail!(
                    InvalidInput,
                    "{name}: it has rows of episode {index} after those in {other}"
                );
            }
            let episode = self.describe(index, length).at(|| name)?;
            episodes.push(MetaEpisode { table: name.into(), ..episode });
        }
        match (unreadable, lacking.map(|index| self.listed[index])) {
            _ if episodes.len() == self.most => Ok(()),
            (Some(cause), _) => Err(cause),
            (None, Some(MetaEpisode { index, table, .. })) => Err(error!(
                InvalidInput,
                "episode {index} is missing: meta puts it in {table}, but no file has its rows"
            )),
            (None, None) => Ok(()),
        }
    }

    fn describe(&self, index: u64, length: u64) -> Result<MetaEpisode> {
        match self.listed.get(&index) {
            Some(&listed) if listed.length == length => Ok(listed.clone()),
            Some(listed) => bail!(
                InvalidInput,
                "it has {length} rows of episode {index}, whose \"length\" in meta is {}",
                listed.length
            ),
            None if index < self.counted => self.meta.episode(index, length),
            None => bail!(
                InvalidInput,
                "it has episode {index}, which meta does not list, and which the \
                 \"total_episodes\" of {} in {INFO} leaves out",
                self.counted
            ),
        }
    }
}
