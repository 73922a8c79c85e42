//! Reading what the page says. Each table gets a bounded amount of reading, in short holds of its
//! lock, so the parts of a page may be from moments a few seconds apart.

mod census;
mod frames;
mod numbers;
mod returns;
mod view;

mod texts;
mod values;

pub(super) use census::Census;
pub(super) use frames::{Galleries, Gallery};
pub(super) use numbers::{ElementSet, NumberSummary};
pub(super) use returns::{ReturnSummary, TrendPoint};

pub(super) use texts::Texts;
pub(super) use values::{FieldValues, Summary};

use std::time::SystemTime;

use engine::model::{ErrorKind, Result, Schema, bail};
use engine::seam::Footprint;
use engine::{CheckpointInfo, Database, Table};

use crate::containers::file_name;
use view::TableView;

/// Later tables are only listed.
const MOST_DESCRIBED_TABLES: usize = 12;
/// The PNGs of a whole page.
const PICTURE_BYTES: usize = 2 << 20;

/// Takes the share that is done, and fails if the caller wants to stop.
type OnShare<'a> = &'a mut dyn FnMut(f64) -> Result<()>;

pub(super) struct Facts {
    /// The file's name, without its folder, since a page is for sharing.
    pub name: String,
    pub read_at: SystemTime,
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
    pub lacks_decoder: bool,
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
        let (mut tables, mut picture_bytes) = (Vec::new(), PICTURE_BYTES);
        for (number, table) in chosen.into_iter().enumerate() {
            let facts = tables.push_mut(TableFacts::list(table)?);
            if number < described && matches!(facts.contents, TableContents::OnlyListed) {
                let advance = &mut |share| advance((number as f64 + share) / described as f64);
                let described = describe(table, picture_bytes / (described - number), advance)?;
                if let Some(Description { census, frames, .. }) = &described {
                    (facts.steps, facts.episodes) = (census.steps, census.episodes);
                    picture_bytes = picture_bytes.saturating_sub(frames.bytes);
                }
                facts.contents =
                    described.map_or(TableContents::Blank, |d| TableContents::Described(d.into()));
            }
        }
        Ok(Self {
            name: file_name(db.path()).into(),
            read_at: SystemTime::now(),
            disk_bytes: db.disk_bytes()?,
            table_count: all.len(),
            tables,
            checkpoints: db.checkpoints()?,
        })
    }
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
    picture_bytes: usize,
    advance: OnShare<'_>,
) -> Result<Option<Description>> {
    advance(0.0)?;
    let start = table.hold(|held| {
        let Some(schema) = held.schema() else { return Ok(None) };
        let mutable = held.mutable().map(|number| schema.stored()[number].name.clone()).collect();
        Ok(Some((schema.clone(), held.groups(), mutable, Census::take(held)?)))
    })?;
    let Some((schema, groups, mutable, census)) = start else { return Ok(None) };
    let view = TableView { table, schema: &schema, groups, lacks_decoder: false.into() };
    let storage = table.footprint(&mut |share| advance(0.1 * share))?;
    let returns = ReturnSummary::sum(&view, &census, &mut |share| advance(0.1 + 0.2 * share))?;
    let values = values::scan(&view, &storage, &mut |share| advance(0.3 + 0.65 * share))?;
    let frames = Galleries::pick(&view, picture_bytes, &mut |share| advance(0.95 + 0.05 * share))?;
    let lacks_decoder = view.lacks_decoder.get();
    Ok(Some(Description {
        schema,
        mutable,
        census,
        returns,
        values,
        storage,
        frames,
        lacks_decoder,
    }))
}
