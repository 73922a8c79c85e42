//! Copying episodes from one table into another, as a bulk write.

use std::sync::mpsc::sync_channel;

use super::bulk::BulkWrite;
use super::extract::{Extract, ExtractBlock, ExtractPlace};
use crate::handles::{Selection, Table};
use crate::model::ids::random_seed;
use crate::model::image::{Rendering, pixels_of};
use crate::model::limits::check_step_count;
use crate::model::schema::is_within;
use crate::model::{Context, Field, NamedValue, Result, Schema, Value, bail, interrupt};
use crate::storage::{FinalValues, Stage, Workers};

impl Table {
    /// Adds episodes of a table of any database, all or none, with their ends, attributes and
    /// priorities. Returns how many steps that was. Both databases are committed.
    ///
    /// Images and video are not decoded, unless this table stores them as pixels. An open episode
    /// is cut, and one with removed steps in its middle becomes one for each part.
    ///
    /// # Errors
    /// `InvalidInput` if the fields do not fit this table's, `NotFound` for an unknown field or
    /// episode, and `ReadOnly` if this table is attached.
    ///
    /// # Example
    /// ```
    /// use replaydb::{Database, Selection, Steps};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let db = Database::open(folder.path().join("run.replay"))?;
    /// let (all, best) = (db.table("all")?, db.table("best")?);
    /// all.extend(&Steps::new().with("action", &[7, 8, 9]).with("terminated", &[1, 0, 1]))?;
    /// assert_eq!(best.copy_from(&all, &Selection::new().episodes([1]))?, 2);
    /// assert_eq!(best.get(&best.ids()?, None)?.values::<i32>("action")?, [8, 9]);
    /// # Ok::<(), replaydb::Error>(())
    /// ```
    pub fn copy_from(&self, source: &Table, selection: &Selection) -> Result<u64> {
        let db = self.database();
        db.bulk_write(self.name(), |mut write| {
            let extract = Extract::new(source, selection, |_| true)?;
            let schema = self.schema_for(&extract)?;
            if extract.steps == 0 {
                return Ok(0);
            }
            let (mut stage, _) = write.begin(random_seed()?.into(), &schema)?;
            let workers = Workers::new(Some(db.threads()))?;
            if let Err(cause) = stage_all(&extract, &mut stage, (&write, &workers)) {
                // Nothing goes on from here. If this fails too, the next bulk write frees it.
                let _ = write.abandon();
                return Err(cause.at(format!("{}: nothing was copied", self.place())));
            }
            let theirs = extract.table.held().own_attributes()?;
            write.publish(&mut stage, extract.steps, |own, has_steps| {
                // They describe the source's steps, and not others.
                for (name, value) in theirs.into_iter().filter(|_| !has_steps) {
                    own.entry(name).or_insert(value);
                }
            })?;
            Ok(extract.steps)
        })
    }

    /// Its own, or else the one that it is to get.
    fn schema_for(&self, extract: &Extract) -> Result<Schema> {
        self.hold(|held| {
            held.check_own_steps()?;
            check_step_count(held.episodes.head - held.episodes.oldest + extract.steps)?;
            let Some(own) = held.schema() else {
                let mutable = held.mutable_names();
                let plain = |field: &Field| Field {
                    has_next: field.has_next,
                    is_encoded: field.is_encoded
                        && !mutable.iter().any(|m| is_within(&field.name, m)),
                    ..Field::new(&field.name, field.dtype, &field.shape)
                };
                let schema = Schema::from_stored(extract.fields.iter().map(plain).collect());
                if extract.steps > 0 {
                    schema.mutable_fields(&mutable)?;
                    return schema.with_images(held.declared_images(), &mutable);
                }
                return Ok(schema);
            };
            let differs = |theirs: &&Field| {
                own.field(&theirs.name).is_some_and(|field| field.has_next != theirs.has_next)
            };
            if let Some(Field { name, .. }) =
                extract.fields.iter().find(differs).filter(|_| extract.has_finals)
            {
                bail!(InvalidInput, "{name:?} has next values in only one of the two tables");
            }
            Ok(own.clone())
        })
    }
}

/// One thread reads while this one stores.
fn stage_all(
    extract: &Extract,
    stage: &mut Stage,
    (write, workers): (&BulkWrite<'_>, &Workers),
) -> Result<()> {
    std::thread::scope(|scope| {
        let (sender, blocks) = sync_channel(3);
        let read = move || {
            let mut place = ExtractPlace::default();
            while !extract.is_done(&place) && sender.send(extract.read(&mut place)).is_ok() {}
        };
        std::thread::Builder::new().name("replaydb-copy".into()).spawn_scoped(scope, read)?;
        for block in blocks {
            interrupt::check()?;
            stage_block(&extract.fields, block?, stage)?;
            if stage.is_worth_saving() {
                workers.run(|| write.save(stage, &[]))?;
            }
        }
        workers.run(|| write.save(stage, &[]))
    })
}

fn stage_block(fields: &[Field], mut block: ExtractBlock, stage: &mut Stage) -> Result<()> {
    let schema = stage.rows.schema();
    let stays_encoded = |field: &Field| {
        let is_alike = |own: &Field| own.is_encoded && own.dtype == field.dtype;
        field.is_encoded && schema.field(&field.name).is_none_or(is_alike)
    };
    for (array, field) in block.arrays.iter_mut().zip(fields) {
        if field.is_encoded && !stays_encoded(field) {
            *array = pixels_of(field, array, Rendering::AS_STORED)
                .at(|| format!("field {:?}", field.name))?;
        }
    }
    let mut values = Vec::<NamedValue>::new();
    for (array, field) in block.arrays.iter().zip(fields) {
        let images = || Value::from_images(field.dtype, &field.shape, array.items());
        values.push((&field.name, if stays_encoded(field) { images() } else { array.into() }));
    }
    let write = stage.prepare(&values)?;
    for (rows, ending) in &block.spans {
        stage.push_steps(&write, rows.clone());
        stage.push_priorities(&block.priorities[rows.clone()]);
        let Some(ending) = ending else { continue };
        ending.clipped_at.into_iter().for_each(|position| stage.clip_episode(position));
        let place =
            if ending.has_final_row { FinalValues::Row(rows.end) } else { FinalValues::Nowhere };
        stage.end_episode(ending.steps, ending.end, Some(&write), place);
        if !ending.attributes.is_empty() {
            stage.describe(1, &ending.attributes)?;
        }
    }
    Ok(())
}
