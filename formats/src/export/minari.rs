//! Minari's layout: `metadata.json`, and an HDF5 file with a group for each episode.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use engine::model::schema::{REWARD, is_within};
use engine::model::{Array, Attribute, Context, Field, Result, memory};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exported::Exported;
use super::hdf5::{self, ArrayWriter};
use super::layout::{OutputColumn, OutputLayout, regroup};
use super::scan::EpisodeRows;
use super::spaces::{self, Space};
use crate::manifest::Manifest;

const METADATA_FILE: &str = "metadata.json";
const DATA_FILE: &str = "main_data.hdf5";
/// The first whose loader can be told that frames are not JPEG.
const MINARI_VERSION: &str = "0.5.4";
const OBSERVATIONS: &str = "observations";
const ACTIONS: &str = "actions";
const REWARDS: &str = "rewards";
const INFOS: &str = "infos";
/// What the HDF5 library keeps of each array and group until the file is closed.
const BYTES_PER_OBJECT: usize = 2 << 10;

#[derive(Serialize)]
struct Metadata {
    #[serde(flatten)]
    about: Value,
    replaydb: Manifest,
}

/// What follows an episode's last step in an array.
#[derive(Clone, Copy, PartialEq)]
enum ExtraRow {
    None,
    Padding,
    Repeated,
    /// The last step's value in this column.
    Final(usize),
}

/// An array of every episode.
struct EpisodeArray {
    extra_row: ExtraRow,
    space: Option<Space>,
}

/// Writes the contents of `<dataset>/data` into `folder`, and returns the notes.
pub(super) fn write(
    table: &mut Exported<'_>,
    folder: &Path,
    dataset: &Path,
) -> Result<Vec<String>> {
    let mut layout = layout(table);
    let mut members = members(table, &mut layout);
    let dataset_id = dataset_id(dataset, &mut layout.notes);
    let (replaydb, notes) = layout.describe(table)?;
    fs::create_dir(folder)?;
    hdf5::write(&folder.join(DATA_FILE), |file| {
        write_episodes(table, file, &layout.columns, &mut members)
    })?;

    let keyed = layout.columns.iter().zip(&members);
    let spaces: Vec<_> = keyed.filter_map(|(c, m)| Some((&*c.key, m.space.as_ref()?))).collect();
    let megabytes = (folder.join(DATA_FILE).metadata()?.len() as f64 / 1e5).round() / 10.0;
    let about = json!({
        "dataset_id": dataset_id,
        "total_episodes": table.episodes.len(),
        "total_steps": table.steps(),
        "dataset_size": megabytes,
        "data_format": "hdf5",
        "jpeg_encoding": false,
        "minari_version": MINARI_VERSION,
        "observation_space": spaces::describe(OBSERVATIONS, &spaces),
        "action_space": spaces::describe(ACTIONS, &spaces),
    });
    let json = serde_json::to_string(&Metadata { about, replaydb }).map_err(io::Error::from)?;
    write_ascii(&json, &folder.join(METADATA_FILE))?;
    Ok(notes)
}

/// Whether `folder` has what [`write`] put there, with no file or episode added since.
pub(super) fn is_export(folder: &Path) -> bool {
    #[derive(Deserialize)]
    struct Counts {
        total_steps: u64,
        replaydb: Listed,
    }
    #[derive(Deserialize)]
    struct Listed {
        steps: u64,
    }
    let check = || -> io::Result<bool> {
        let file = BufReader::new(File::open(folder.join(METADATA_FILE))?);
        let counts: Counts = serde_json::from_reader(file)?;
        Ok(counts.total_steps == counts.replaydb.steps
            && fs::read_dir(folder)?.count() == 2
            && folder.join(DATA_FILE).is_file())
    };
    folder.join(METADATA_FILE).is_file() && check().unwrap_or(false)
}

/// Whether `folder` is the `data` of anyone's dataset.
pub(super) fn is_dataset(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    has(DATA_FILE) || (has(METADATA_FILE) && has(&format!("0/{METADATA_FILE}")))
}

/// Where Minari's users look for a field, if it can go there.
fn usual_key(field: &Field, layout: &mut OutputLayout) -> Option<String> {
    if field.name == REWARD {
        return field.dtype.size().map(|_| REWARDS.into());
    }
    let (wanted, root) = [("observation", OBSERVATIONS), ("action", ACTIONS)]
        .into_iter()
        .find_map(|(from, to)| Some((regroup(&field.name, from, to)?, to)))?;
    let key = Space::exists_for(field).then(|| layout.claim(&wanted));
    let (key, name) = (key.filter(|key| is_within(key, root)), &field.name);
    layout.notes.extend(match &key {
        None => Some(format!("no space can hold field {name:?}, which is under {INFOS:?}")),
        Some(key) => (*key != wanted).then(|| format!("field {name:?} is at {key:?}")),
    });
    key
}

fn layout(table: &Exported<'_>) -> OutputLayout {
    let (mut layout, mut infos) = (OutputLayout::default(), Vec::new());
    for field in &table.stored {
        let key = usual_key(field, &mut layout);
        // Actions and rewards have no row for a final value, so then a second copy has it.
        if key.is_none() || (has_final(field, table) && !field.is_observation()) {
            infos.push(field);
        }
        layout.columns.extend(key.map(|key| OutputColumn::of_field(field, key)));
    }
    layout.complete(["terminations", "truncations"]);
    for field in infos {
        let name = field.name.strip_prefix("infos/").unwrap_or(&field.name);
        layout.add_field(field, &format!("{INFOS}/{name}"));
    }
    layout.add_priorities(table, "infos/priority");
    layout
}

fn has_final(field: &Field, table: &Exported<'_>) -> bool {
    field.has_next && !table.next.is_empty()
}

/// One for each column so far. The columns that final values come from are added after those.
fn members(table: &Exported<'_>, layout: &mut OutputLayout) -> Vec<EpisodeArray> {
    let (mut members, mut finals) = (Vec::new(), Vec::new());
    for column in &layout.columns {
        let field = table.stored.iter().find(|field| column.field_name() == Some(&field.name));
        let [is_observation, is_action, is_info] =
            [OBSERVATIONS, ACTIONS, INFOS].map(|root| is_within(&column.key, root));
        let extra_row = match field {
            _ if !is_observation && !is_info => ExtraRow::None,
            Some(field) if has_final(field, table) => {
                finals.push(OutputColumn::of_field(&field.next(), column.key.clone()));
                ExtraRow::Final(layout.columns.len() + finals.len() - 1)
            }
            Some(_) if is_observation => ExtraRow::Repeated,
            _ => ExtraRow::Padding,
        };
        let space = || Space::new(column.dtype, &column.shape, is_action);
        members.push(EpisodeArray { extra_row, space: (is_observation || is_action).then(space) });
    }
    if members.iter().any(|member| member.extra_row == ExtraRow::Repeated) {
        layout.notes.push("there are no final observations, so the last are repeated".into());
    }
    let is_padded = |(column, member): (&OutputColumn, &EpisodeArray)| {
        member.extra_row == ExtraRow::Padding && is_within(&column.key, INFOS)
    };
    if layout.columns.iter().zip(&members).any(is_padded) {
        layout.notes.push("infos with no final value end in a row of zeros or empty text".into());
    }
    layout.notes.push("the spaces are inferred from the fields' types and values".into());
    layout.columns.extend(finals);
    members
}

fn write_episodes(
    table: &mut Exported<'_>,
    file: &hdf5::File,
    columns: &[OutputColumn],
    members: &mut [EpisodeArray],
) -> Result<()> {
    let mut groups = hdf5::groups_of(columns.iter().map(|column| column.key.as_str()));
    groups.insert(INFOS);
    let episodes = table.episodes.len();
    memory::check(episodes * (1 + groups.len() + members.len()) * BYTES_PER_OBJECT)
        .map_err(|cause| cause.advise("the other formats need none for each episode"))
        .at(|| format!("Minari's groups for {episodes} episodes"))?;

    let mut writers = Vec::new();
    table.scan(columns, 1.0, |table, arrays, pieces| {
        for (member, array) in members.iter_mut().zip(arrays) {
            let Some(space) = &mut member.space else { continue };
            space.include(array);
            if let ExtraRow::Final(column) = member.extra_row {
                space.include(&arrays[column]);
            }
        }
        for piece in pieces {
            if piece.begins {
                let prefix = add_episode(table, file, piece)?;
                for name in &groups {
                    file.add_group(&format!("{prefix}{name}"), &[])?;
                }
                for (member, column) in members.iter().zip(columns) {
                    let len = u64::from(piece.episode.len);
                    let rows = len + u64::from(member.extra_row != ExtraRow::None);
                    writers.push(ArrayWriter::new(file, &prefix, column, rows)?);
                }
            }
            for (writer, array) in writers.iter_mut().zip(arrays) {
                writer.push(array, piece.rows.clone())?;
            }
            if piece.ends {
                finish_episode(std::mem::take(&mut writers), members, arrays, piece)?;
                table.advance(0.0)?;
            }
        }
        Ok(())
    })
}

/// Makes the episode's group, and returns what its members' paths start with.
fn add_episode(table: &Exported<'_>, file: &hdf5::File, piece: &EpisodeRows) -> Result<String> {
    let mut attributes =
        vec![("id", piece.number as i128), ("total_steps", piece.episode.len.into())];
    if let Some(&Attribute::Int(seed)) = table.attributes(&piece.episode)?.get("seed") {
        attributes.push(("seed", seed));
    }
    let group = format!("episode_{}", piece.number);
    file.add_group(&group, &attributes)?;
    Ok(group + "/")
}

fn finish_episode(
    writers: Vec<ArrayWriter<'_>>,
    members: &[EpisodeArray],
    arrays: &[Array],
    piece: &EpisodeRows,
) -> Result<()> {
    let last = piece.rows.end - 1..piece.rows.end;
    for ((mut writer, member), array) in writers.into_iter().zip(members).zip(arrays) {
        let padding = || Array::try_zeroed_rows(array.dtype(), 1, &array.shape()[1..]);
        match member.extra_row {
            ExtraRow::None => {}
            ExtraRow::Padding => writer.push(&padding()?, 0..1)?,
            ExtraRow::Repeated => writer.push(array, last.clone())?,
            ExtraRow::Final(column) => writer.push(&arrays[column], last.clone())?,
        }
        writer.finish()?;
    }
    Ok(())
}

/// Minari lists a dataset only if its id is its path under the folder of all datasets.
fn dataset_id(dataset: &Path, notes: &mut Vec<String>) -> String {
    let in_home = || Some(std::env::home_dir()?.join(".minari/datasets"));
    let root = std::env::var_os("MINARI_DATASETS_PATH").map(PathBuf::from).or_else(in_home);
    let within = root.and_then(|root| dataset.strip_prefix(root.canonicalize().ok()?).ok());
    let path = within.unwrap_or(dataset.file_name().unwrap_or_default().as_ref());
    let parts: Vec<_> = path.iter().map(|part| part.to_string_lossy()).collect();
    let name = parts.join("/");

    let mut id = name.replace(|c: char| !c.is_alphanumeric() && !"-_/".contains(c), "_");
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
    if !id.rsplit_once("-v").is_some_and(|(stem, version)| !stem.is_empty() && is_number(version)) {
        id += "-v0";
    }
    if id != name {
        notes.push(format!("its id is {id:?}; `minari list` needs its folder to have that name"));
    }
    id
}

/// Minari reads JSON in the locale's encoding, so whatever is not ASCII is escaped.
fn write_ascii(json: &str, path: &Path) -> io::Result<()> {
    let mut out = BufWriter::new(File::create_new(path)?);
    for unit in json.encode_utf16() {
        match unit {
            ..128 => out.write_all(&[unit as u8])?,
            _ => write!(out, "\\u{unit:04x}")?,
        }
    }
    out.flush()
}
