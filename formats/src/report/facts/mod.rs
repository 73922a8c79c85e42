//! Reading what the page says. Each table gets a bounded amount of reading, in short holds of its
//! lock, so the parts of a page may be from moments a few seconds apart.

mod actions;
mod census;
mod frames;
mod numbers;
mod returns;
mod texts;
mod unusual;
mod values;
mod view;

pub(super) use actions::{Dimension, Trace};
pub(super) use census::Census;
pub(super) use frames::{Galleries, Gallery, GalleryFrame};
pub(super) use numbers::{ElementSet, NumberSummary};
pub(super) use returns::{ReturnSummary, TrendPoint};
pub(super) use texts::Texts;
pub(super) use unusual::{Portrait, Reason, Shortlist, Unusual};
pub(super) use values::{FieldValues, Summary};

use std::collections::BTreeSet;
use std::time::SystemTime;

use engine::model::{ErrorKind, Result, Schema, bail};
use engine::seam::Footprint;
use engine::{CheckpointInfo, Database, Table};

use super::ranking::MOST_RANKED;
use crate::containers::file_name;
use view::TableView;

/// Later tables are only listed.
const MOST_DESCRIBED_TABLES: usize = 12;
/// With more, each list of unusual episodes has only its first.
const MOST_TABLES_WITH_FULL_LISTS: usize = 4;
/// The PNGs of a whole page.
const PICTURE_BYTES: usize = 2 << 20;

/// Takes the share that is done, and fails if the caller wants to stop.
type OnShare<'a> = &'a mut dyn FnMut(f64) -> Result<()>;

pub(super) struct Facts {
    /// The file's name, without its folder, since a page is for sharing.
    pub name: String,
    pub read_at: SystemTime,
    /// The checkpoint that the database was opened at.
    pub at_checkpoint: Option<String>,
    pub disk_bytes: u64,
    /// Also those that were not asked for.
    pub table_count: usize,
    pub tables: Vec<TableFacts>,
    pub checkpoints: Vec<CheckpointInfo>,
}

pub(super) struct TableFacts {
    pub name: String,
    pub capacity: Option<u64>,
    /// The name of the file that it is attached from, without its folder.
    pub source: Option<String>,
    pub steps: u64,
    pub episodes: u64,
    pub contents: TableContents,
}

pub(super) enum TableContents {
    Described(Box<Description>),
    /// Nothing has been written, and no schema was given.
    Blank,
    /// Its source is missing or has changed.
    Lost {
        is_missing: bool,
    },
    OnlyListed,
}

pub(super) struct Description {
    pub schema: Schema,
    pub mutable: Vec<String>,
    pub census: Census,
    /// `None` unless the reward is one number.
    pub returns: Option<ReturnSummary>,
    pub values: Vec<FieldValues>,
    pub storage: Footprint,
    pub frames: Galleries,
    pub unusual: Unusual,
    pub lacks_decoder: bool,
    /// The fields that have a frame which the decoder has refused.
    pub undecodable: BTreeSet<String>,
}

impl Facts {
    pub fn gather(db: &Database, only: Option<&str>, advance: OnShare<'_>) -> Result<Self> {
        let all = db.tables()?;
        let chosen: Vec<&Table> =
            all.iter().filter(|table| only.is_none_or(|name| name == table.name())).collect();
        if let (Some(name), []) = (only, chosen.as_slice()) {
            let names: Vec<&str> = all.iter().map(Table::name).collect();
            let path = db.path().display();
            bail!(NotFound, "{path}: there is no table {name:?}, only {names:?}");
        }
        let described = chosen.len().min(MOST_DESCRIBED_TABLES);
        let per_list = if described <= MOST_TABLES_WITH_FULL_LISTS { MOST_RANKED } else { 1 };
        let (mut tables, mut picture_bytes, mut table_count) =
            (Vec::new(), PICTURE_BYTES, all.len());
        for (number, table) in chosen.into_iter().enumerate() {
            let read = TableFacts::list(table).and_then(|mut facts| {
                if number < described && matches!(facts.contents, TableContents::OnlyListed) {
                    let advance = &mut |share| advance((number as f64 + share) / described as f64);
                    let room = (per_list, picture_bytes / (described - number));
                    let described = describe(table, room, advance)?;
                    if let Some(Description { census, frames, unusual, .. }) = &described {
                        (facts.steps, facts.episodes) = (census.steps, census.episodes);
                        picture_bytes =
                            picture_bytes.saturating_sub(frames.bytes + unusual.picture_bytes());
                    }
                    facts.contents = described
                        .map_or(TableContents::Blank, |d| TableContents::Described(d.into()));
                }
                Ok(facts)
            });
            match read {
                Err(cause) if only.is_none() && has_gone(db, table, cause.kind()) => {
                    table_count -= 1
                }
                read => tables.push(read?),
            }
        }
        Ok(Self {
            name: file_name(db.path()).into(),
            read_at: SystemTime::now(),
            disk_bytes: db.disk_bytes()?,
            at_checkpoint: db.checkpoint_name().map(String::from),
            table_count,
            tables,
            checkpoints: db.checkpoints()?,
        })
    }
}

/// Whether a read has failed since the writer has deleted the table. Another may have its name.
fn has_gone(db: &Database, table: &Table, cause: ErrorKind) -> bool {
    cause == ErrorKind::NotFound
        && db.checkpoint_name().is_none()
        && table.hold(|_| Ok(())).is_err()
}

impl TableFacts {
    fn list(table: &Table) -> Result<Self> {
        let source = table.source()?.map(|path| file_name(&path).into());
        let counts = table.hold(|held| Ok((held.episodes.live_steps, held.episodes.live_episodes)));
        let ((steps, episodes), contents) = match counts {
            // The rest of the file is still worth showing.
            Err(cause) if source.is_some() => {
                ((0, 0), TableContents::Lost { is_missing: cause.kind() == ErrorKind::MissingFile })
            }
            counts => (counts?, TableContents::OnlyListed),
        };
        let (name, capacity) = (table.name().into(), table.capacity());
        Ok(Self { name, capacity, source, steps, episodes, contents })
    }
}

fn describe(
    table: &Table,
    (per_list, picture_bytes): (usize, usize),
    advance: OnShare<'_>,
) -> Result<Option<Description>> {
    advance(0.0)?;
    let start = table.hold(|held| {
        let Some(schema) = held.schema() else { return Ok(None) };
        let mutable = held.mutable().map(|number| schema.stored()[number].name.clone()).collect();
        Ok(Some((schema.clone(), held.groups(), mutable, Census::take(held)?)))
    })?;
    let Some((schema, groups, mutable, census)) = start else { return Ok(None) };
    let storage = table.footprint(&mut |share| advance(0.1 * share))?;
    let step_bytes = |(column, numbers): (usize, &Vec<usize>)| {
        let widths: usize = numbers.iter().filter_map(|&n| schema.stored()[n].width()).sum();
        storage.rows.get(column).map_or(0, |rows| rows.mean_bytes).max(widths as u64)
    };
    let view = TableView {
        table,
        schema: &schema,
        step_bytes: groups.iter().enumerate().map(step_bytes).collect(),
        groups,
        lacks_decoder: false.into(),
        undecodable: BTreeSet::new().into(),
    };
    let returns = ReturnSummary::sum(&view, &census, &mut |share| advance(0.1 + 0.2 * share))?;
    let values = values::scan(&view, &storage, &mut |share| advance(0.3 + 0.55 * share))?;
    let (known, room) = ((&census, returns.as_ref(), &values[..]), (per_list, picture_bytes / 2));
    let unusual = Unusual::find(&view, known, room, &mut |share| advance(0.85 + 0.1 * share))?;
    let picture_bytes = picture_bytes.saturating_sub(unusual.picture_bytes());
    let frames = Galleries::pick(&view, picture_bytes, &mut |share| advance(0.95 + 0.05 * share))?;
    let (lacks_decoder, undecodable) = (view.lacks_decoder.get(), view.undecodable.take());
    Ok(Some(Description {
        schema,
        mutable,
        census,
        returns,
        values,
        storage,
        frames,
        unusual,
        lacks_decoder,
        undecodable,
    }))
}
