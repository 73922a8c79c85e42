//! Each operation, on a database and on its model.

use replaydb::{
    Attributes, CompactOptions, Database, ErrorKind, RateLimiter, RestoreOptions, Result, Schema,
    Selection, Steps, Table, TableOptions,
};

use super::contents::{Name, Values, field, is_within, next_name};
use super::plain::{FieldModel, Plain, Row, World};

/// Steps are given as positions among the model's rows, and episodes by its numbers.
#[derive(Clone, Debug)]
pub enum Change {
    Write(u32, Vec<Row>),
    Cut(u32),
    Update(Name, Vec<(usize, u64)>),
    Remove(Vec<usize>),
    RemoveEpisodes(Vec<usize>),
    Describe(Option<usize>, Attributes),
    Resize(Option<u64>),
    Limit(Option<u64>),
    Add { name: Name, default: u64, is_mutable: bool },
    Drop(Name),
    MakeMutable(Name),
    Copy { source: usize, episodes: Vec<usize>, names: Vec<Name> },
    Rename(String),
    Delete,
}

#[derive(Clone, Debug)]
pub enum Operation {
    Change(usize, Change),
    /// Without fields it has no schema, until a copy gives it one.
    Create {
        name: String,
        fields: Vec<Name>,
        capacity: Option<u64>,
    },
    Commit,
    Checkpoint(String),
    Restore(String),
    Undo,
    Compact,
}

pub fn table_of(db: &Database, model: &Plain) -> Result<Table> {
    db.table(model.name.as_deref().unwrap())
}

impl Operation {
    /// Without its arguments.
    pub fn name(&self) -> String {
        let text = match self {
            Self::Change(_, Change::Write(..)) => "Write".into(),
            Self::Change(_, change) => format!("{change:?}"),
            _ => format!("{self:?}"),
        };
        text.chars().take_while(char::is_ascii_alphabetic).collect()
    }

    pub fn commits(&self) -> bool {
        !matches!(self, Self::Change(_, Change::Write(..) | Change::Cut(_) | Change::Update(..)))
    }

    /// Whether it may first commit what came before it.
    pub fn commits_twice(&self) -> bool {
        matches!(self, Self::Change(_, Change::Copy { .. }) | Self::Restore(_) | Self::Undo)
    }

    /// `world` is as it was before.
    pub fn run(&self, db: &Database, world: &World) -> Result<()> {
        match self {
            Self::Change(number, change) => change.run(db, &world.tables[*number], world),
            Self::Create { name, fields, capacity } => {
                let mut settings = capacity.iter().fold(TableOptions::new(), |s, &n| s.capacity(n));
                if !fields.is_empty() {
                    let next = fields.iter().filter_map(|name| next_name(name));
                    settings = settings
                        .schema(Schema::new(fields.iter().copied().chain(next).map(field))?);
                }
                db.table_with(name, settings).and_then(|_| db.commit())
            }
            Self::Commit => db.commit(),
            Self::Checkpoint(name) => db.checkpoint(name, b""),
            Self::Restore(name) => {
                db.restore_with(&RestoreOptions::named(name).keep_open(true)).map(drop)
            }
            Self::Undo => db.undo_restore(),
            Self::Compact => db.compact(CompactOptions::new()),
        }
    }

    /// The model afterwards, or the error that must refuse it.
    pub fn after(&self, before: &World) -> Result<World, ErrorKind> {
        let mut world = before.clone();
        match self {
            Self::Change(number, change) => {
                change.refusal(&before.tables[*number], before).map_or(Ok(()), Err)?;
                change.apply(&mut world.tables[*number], before);
            }
            Self::Create { name, fields, capacity } => {
                let plain =
                    |name| FieldModel { has_next: next_name(name).is_some(), ..Default::default() };
                let fields = fields.iter().map(|&name| (name, plain(name))).collect();
                let (name, capacity) = (Some(name.clone()), *capacity);
                world.tables.push(Plain { name, fields, capacity, ..Plain::default() });
            }
            Self::Commit | Self::Compact => {}
            Self::Checkpoint(name) => {
                world.checkpoints.insert(name.clone(), before.tables.clone());
                (world.undo, world.may_have_undo) = (None, false);
            }
            Self::Restore(name) => {
                let saved = &before.checkpoints[name];
                let displaced = world.rewind(saved.iter().cloned().enumerate().collect());
                // A restore that displaces nothing keeps the undo state.
                let displaces = saved.iter().zip(&before.tables).any(|(then, now)| {
                    then.name != now.name || (then.name.is_some() && then.rows != now.rows)
                });
                world.undo = (displaces || !before.may_have_undo).then_some(displaced);
                world.may_have_undo = true;
            }
            Self::Undo => world.undo = Some(world.rewind(before.undo.clone().unwrap())),
        }
        Ok(world)
    }
}

impl Change {
    fn run(&self, db: &Database, model: &Plain, world: &World) -> Result<()> {
        let (table, id) = (table_of(db, model)?, |at: usize| model.rows[at].id.unwrap());
        let counts = |expected: usize| move |found: u64| assert_eq!(found, expected as u64);
        match self {
            Self::Write(stream, rows) => {
                let column =
                    |&name: &Name| (name, Values::of(name, rows.iter().map(|r| r.tags[name])));
                let columns = Vec::from_iter(rows[0].tags.keys().map(column));
                let (flags, priorities): (Vec<_>, Vec<_>) =
                    rows.iter().map(|row| (row.terminated, row.priority)).unzip();
                let steps = Steps::new().stream(*stream).priorities(&priorities);
                let steps =
                    columns.iter().fold(steps, |all, (name, own)| all.with(name, own.as_steps()));
                table.extend(&steps.with("terminated", &flags)).map(drop)
            }
            Self::Cut(stream) => table.end_episode(*stream, None),
            Self::Update(name, changes) => {
                let ids = Vec::from_iter(changes.iter().map(|change| id(change.0)));
                let values = Values::of(name, changes.iter().map(|change| change.1));
                table.update(&ids, &Steps::new().with(name, values.as_steps())).map(drop)
            }
            Self::Remove(rows) => {
                let twice = Vec::from_iter(rows.iter().chain(rows).map(|&at| id(at)));
                table.remove(&twice).map(counts(rows.len()))
            }
            Self::RemoveEpisodes(all) => {
                table.remove_episodes(model.ids_of(all)).map(counts(all.len()))
            }
            Self::Describe(episode, attributes) => {
                table.set_attributes(episode.and_then(|n| model.episodes[n].id), attributes)
            }
            Self::Resize(capacity) => {
                let kept = capacity.map_or(usize::MAX, |capacity| capacity as usize);
                table.resize(*capacity).map(counts(model.rows.len().saturating_sub(kept)))
            }
            Self::Limit(min_size) => table.set_rate_limiter(min_size.map(RateLimiter::min_size)),
            Self::Add { name, default, is_mutable } => {
                table.add_field(name, Values::of(name, [*default]).as_default(), *is_mutable)
            }
            Self::Drop(name) => table.drop_field(name),
            Self::MakeMutable(name) => table.make_mutable(name),
            Self::Copy { source, episodes, names } => {
                let source = &world.tables[*source];
                let chosen =
                    Selection::new().episodes(source.ids_of(episodes)).fields(names.clone());
                let rows = source.rows.iter().filter(|row| episodes.contains(&row.episode));
                table.copy_from(&table_of(db, source)?, &chosen).map(counts(rows.count()))
            }
            Self::Rename(name) => db.rename_table(table.name(), name),
            Self::Delete => db.delete_table(table.name()),
        }
    }

    fn refusal(&self, model: &Plain, world: &World) -> Option<ErrorKind> {
        let within = |group| model.fields.iter().filter(move |own| is_within(own.0, group));
        let exceeds =
            |size: Option<u64>, capacity: Option<u64>| capacity.is_some() && size > capacity;
        let is_invalid = match self {
            Self::Add { .. } | Self::Drop(_) | Self::MakeMutable(_) if model.fields.is_empty() => {
                true
            }
            Self::Drop(name) | Self::MakeMutable(name) if within(name).count() == 0 => {
                return Some(ErrorKind::NotFound);
            }
            Self::Drop(name) => within(name).count() == model.fields.len(),
            Self::MakeMutable(name) => within(name).any(|own| own.1.has_next),
            Self::Add { name, .. } => {
                model.fields.contains_key(name) || is_within(name, "observation")
            }
            Self::Update(name, _) => !model.fields[name].is_mutable,
            Self::Resize(capacity) => exceeds(model.min_size, *capacity),
            Self::Limit(min_size) => exceeds(*min_size, model.capacity),
            Self::Copy { source, names, .. } => !model.fits(&world.tables[*source], names),
            Self::Rename(name) => world.has(name) && model.name.as_ref() != Some(name),
            _ => false,
        };
        is_invalid.then_some(ErrorKind::InvalidInput)
    }

    fn apply(&self, model: &mut Plain, before: &World) {
        let within =
            |group| Vec::from_iter(model.fields.keys().copied().filter(|n| is_within(n, group)));
        match self {
            Self::Write(stream, rows) => model.write(*stream, rows),
            Self::Cut(stream) => model.cut(*stream),
            Self::Update(name, changes) => {
                changes.iter().for_each(|&(at, tag)| _ = model.rows[at].tags.insert(name, tag));
            }
            Self::Remove(rows) => rows.iter().rev().for_each(|&at| _ = model.rows.remove(at)),
            Self::RemoveEpisodes(all) => model.rows.retain(|row| !all.contains(&row.episode)),
            Self::Describe(Some(number), added) => {
                model.episodes[*number].attributes.extend(added.clone())
            }
            Self::Describe(None, added) => model.attributes.extend(added.clone()),
            Self::Resize(capacity) => {
                model.capacity = *capacity;
                model.evict();
            }
            Self::Limit(min_size) => model.min_size = *min_size,
            &Self::Add { name, default, is_mutable } => {
                model.rows.iter_mut().for_each(|row| _ = row.tags.insert(name, default));
                model.fields.insert(
                    name,
                    FieldModel { has_next: false, is_mutable, default: Some(default) },
                );
            }
            Self::Drop(group) => within(group).into_iter().for_each(|name| model.drop_field(name)),
            Self::MakeMutable(group) => {
                for name in within(group) {
                    model.fields.get_mut(name).unwrap().is_mutable = true;
                }
            }
            Self::Copy { source, episodes, names } => {
                model.copy(&before.tables[*source], episodes, names)
            }
            Self::Rename(name) => model.name = Some(name.clone()),
            Self::Delete => *model = Plain::default(),
        }
    }
}
