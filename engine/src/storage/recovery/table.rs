//! What damage costs one table, and a record of the table without it.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_128;

use super::columns::{Examiner, split_damage};
use super::findings::{Damage, includes, merged, ranges_of};
use crate::index::{Episodes, Index};
use crate::model::{ErrorKind, IdSpace, Result, bail};
use crate::storage::column::{NO_ROW, Outbox, read_bytes};
use crate::storage::journal::{PriorityLog, TallyLog, read_aliases};
use crate::storage::rows::{Layout, Packing, Rows};
use crate::storage::saved::Cursor;
use crate::storage::store::Extent;
use crate::storage::store::records::{
    AddedRecord, BrokenRecord, ColumnRecord, LogRecord, MovedRecord, OverlayRecord, RowsRecord,
    SamplerRecord, TableRecord,
};

pub(super) struct MendedTable {
    pub record: TableRecord,
    pub damage: Option<Damage>,
    /// What is left.
    pub steps: u64,
    pub episodes: u64,
}

/// The rows that a table has lost, by the kind of their column.
struct Lost {
    steps: Vec<Range<u64>>,
    finals: Vec<Range<u64>>,
    /// For each mutable field.
    values: Vec<Vec<Range<u64>>>,
    has_pending: bool,
}

impl Examiner<'_> {
    pub(super) fn table(&mut self, original: &TableRecord, ids: IdSpace) -> Result<MendedTable> {
        let (mut record, mut damage) = (original.clone(), Damage::default());
        let (steps, episodes) = match split_damage(self.mend_table(&mut record, &mut damage))? {
            Ok(left) => left,
            // A read that has worked once may work again, so this is no reason to give up a table.
            Err(cause) if cause.kind() == ErrorKind::Io => return Err(cause),
            Err(cause) => {
                damage.causes.push(format!("all its steps are lost: {cause}"));
                damage.steps = merged(std::iter::once(original.oldest..original.head).collect());
                damage.lost_steps = original.head.saturating_sub(original.oldest);
                record = self.emptied(original);
                (0, 0)
            }
        };
        if damage.lost_steps > 0 {
            // Runs that attach the table must see that its steps are not the same.
            record.stamp = xxh3_128(bytemuck::bytes_of(&[record.stamp, self.storage.nonce.into()]));
            record.added.grown_from.clear();
        }
        let aliases = read_aliases(original.moved, original.head, &self.survey.snapshot())
            .unwrap_or_default();
        for (ranges, aliases) in [&mut damage.steps, &mut damage.episodes].into_iter().zip(aliases)
        {
            for range in ranges {
                *range = aliases.id_of(range.start)..aliases.id_of(range.end - 1) + 1;
            }
        }
        damage.steps.iter_mut().for_each(|steps| *steps = ids.range(steps.clone()));
        damage.table = Some(original.name.clone());
        let damage = Some(damage).filter(|damage| !damage.causes.is_empty());
        Ok(MendedTable { record, damage, steps, episodes })
    }

    fn emptied(&self, original: &TableRecord) -> TableRecord {
        let TableRecord { name, settings, added, touch_clock, .. } = original.clone();
        let nothing = &mut Outbox::default();
        // Without a schema the next write sets one.
        let rows = original.rows.as_ref().and_then(|stored| {
            Some(Rows::for_record(&self.storage, stored, &[]).ok()?.capture(nothing))
        });
        let restart = |(name, at): &(String, SamplerRecord)| {
            (name.clone(), Cursor::from(*at).at_start().into())
        };
        TableRecord {
            name,
            settings,
            rows,
            priorities: PriorityLog::new(&self.storage).capture(&Index::default(), nothing),
            samplers: original.samplers.iter().map(restart).collect(),
            touch_clock: touch_clock.map(|_| 0),
            added: AddedRecord { attributes: Extent::default(), grown_from: Vec::new(), ..added },
            ..TableRecord::default()
        }
    }

    /// Returns how many steps and episodes are left.
    fn mend_table(&mut self, table: &mut TableRecord, damage: &mut Damage) -> Result<(u64, u64)> {
        table.check_counters()?;
        self.mend_priorities(table, damage)?;
        self.mend_extras(table, damage)?;
        if table.source.is_some() {
            return Ok((0, 0));
        }
        self.mend_steps(table, damage)?;
        self.advance(0)?;
        (self.load)(table.to_saved()?.within(&self.storage, &self.survey.snapshot()))
    }

    fn mend_priorities(&mut self, table: &mut TableRecord, damage: &mut Damage) -> Result<()> {
        let (record, snapshot) = (&table.priorities, self.survey.snapshot());
        let read = self.prefix(&record.log.bytes, Some(1)).and_then(|prefix| {
            prefix.cause.map_or(Ok(()), Err)?;
            PriorityLog::new(&self.storage).catch_up(record, &snapshot, &mut Index::default())
        });
        if let Err(cause) = split_damage(read)? {
            damage.causes.push(format!("its priorities are lost, and become equal: {cause}"));
            let (mut outbox, steps) = (Outbox::default(), table.oldest..table.head);
            table.priorities = PriorityLog::all_equal(&self.storage, steps, record, &mut outbox);
            self.keep(outbox)?;
        }
        Ok(())
    }

    /// What only tables with heaps, `max_times_sampled`, moved steps or attributes have.
    fn mend_extras(&mut self, table: &mut TableRecord, damage: &mut Damage) -> Result<()> {
        let logs = [
            (&mut table.times_sampled, "how often its steps were sampled"),
            (&mut table.touches, "the order of its equal priorities"),
        ];
        for (log, what) in logs {
            let read = self.prefix(&log.bytes, Some(1)).and_then(|prefix| {
                prefix.cause.map_or(Ok(()), Err)?;
                TallyLog::new(&self.storage).catch_up(log, &self.survey.snapshot(), |_, _| {})
            });
            if let Err(cause) = split_damage(read)? {
                damage.causes.push(format!("{what} is lost: {cause}"));
                *log = LogRecord::default();
            }
        }
        if let Err(cause) =
            split_damage(read_aliases(table.moved, table.head, &self.survey.snapshot()))?
        {
            damage.causes.push(format!("its older steps and episodes get new ids: {cause}"));
            table.moved = MovedRecord::default();
        }
        if let Err(cause) =
            split_damage(read_bytes(&self.survey.snapshot(), table.added.attributes))?
        {
            damage.causes.push(format!("its own attributes are lost: {cause}"));
            table.added.attributes = Extent::default();
        }
        Ok(())
    }

    fn mend_steps(&mut self, table: &mut TableRecord, damage: &mut Damage) -> Result<()> {
        let readable = self.prefix(&table.events.bytes, Some(1))?;
        let log = LogRecord { bytes: readable.record, start: table.events.start };
        let (index, replayed) = self.replay(table, &log);
        let cut_short = readable.cause.or(split_damage(replayed)?.err());
        let what = "the end of its episode log is lost, with any removals and new attributes";
        damage.causes.extend(cut_short.iter().map(|cause| format!("{what}: {cause}")));
        let (episodes, is_whole) = (&index.episodes, cut_short.is_none());
        let Some(mut record) = table.rows.take() else { return Ok(()) };

        let layout = Layout::from_records(&record.fields)?;
        let mut final_rows = episodes.next_final_row;
        if !is_whole {
            for (column, packed) in record.finals.iter().zip(&layout.finals.columns) {
                final_rows = final_rows.max(self.known_end(column, packed.width)?);
            }
        }

        let ends = [(table.head, true), (final_rows, is_whole)];
        let lost = self.mend_rows(&mut record, &layout, ends, &mut damage.causes)?;
        if lost.has_pending || !is_whole {
            record.pending = Extent::default();
        }
        if !damage.causes.is_empty() {
            let mut rows = Rows::new(&self.storage, layout);
            rows.catch_up(&record, table.oldest..table.head, &self.survey.snapshot())?;
            lost.count(episodes, &rows, (is_whole, &table.added.broken), damage);
            if !is_whole {
                let unreached = episodes.head.max(table.oldest)..table.head;
                damage.lost_steps += unreached.end - unreached.start;
                damage.steps = merged([&damage.steps[..], &[unreached]].concat());
            }
            drop(index);
            let gone = self.rewrite(table, &log, &damage.episodes, (final_rows, is_whole))?;
            gone.into_iter().for_each(|stream| rows.discard_episode(stream));
            let mut outbox = Outbox::default();
            record = rows.capture(&mut outbox);
            self.keep(outbox)?;
        }
        table.rows = Some(record);
        Ok(())
    }

    /// `ends` are those of the steps and of the final values, as [`Self::mend`] takes them.
    fn mend_rows(
        &mut self,
        rows: &mut RowsRecord,
        layout: &Layout,
        ends: [(u64, bool); 2],
        causes: &mut Vec<String>,
    ) -> Result<Lost> {
        let fields = layout.schema.stored();
        let mut mend_all = |columns: &mut [ColumnRecord],
                            packing: &Packing,
                            end,
                            what|
         -> Result<_> {
            let mut lost = Vec::new();
            for (column, packed) in columns.iter_mut().zip(&packing.columns) {
                let mended = self.mend(column, packed.width, end)?;
                let names = Vec::from_iter(packed.fields.iter().map(|&field| &fields[field].name));
                causes.extend(mended.cause.map(|cause| format!("{what}fields {names:?}: {cause}")));
                lost.extend(mended.lost);
                *column = mended.record;
            }
            Ok(merged(lost))
        };
        let steps = mend_all(&mut rows.steps, &layout.steps, ends[0], "")?;
        let finals = mend_all(&mut rows.finals, &layout.finals, ends[1], "the final values of ")?;
        let mut values = Vec::new();
        for overlay in &mut rows.overlays {
            let Some(field) = fields.get(overlay.field as usize) else {
                bail!(Corrupt, "its mutable fields are not among its fields");
            };
            let (name, owner_width) = (&field.name, Some(size_of::<u64>()));
            if let Some(cause) = self.prefix(&overlay.owners, owner_width)?.cause {
                let outcome = "are lost, so it goes back to the values first written";
                causes.push(format!("the updates of field {name:?} {outcome}: {cause}"));
                *overlay = OverlayRecord { field: overlay.field, ..OverlayRecord::default() };
            }
            let end = self.known_end(&overlay.owners, owner_width)?;
            let width = field.width().map(|width| width.max(1));
            let mended = self.mend(&overlay.values, width, (end, true))?;
            causes.extend(mended.cause.map(|cause| format!("updates of field {name:?}: {cause}")));
            overlay.values = mended.record;
            values.push(mended.lost);
        }
        let pending = split_damage(read_bytes(&self.survey.snapshot(), rows.pending))?.err();
        causes.extend(
            pending.iter().map(|cause| format!("the next values of its open episodes: {cause}")),
        );
        Ok(Lost { steps, finals, values, has_pending: pending.is_some() })
    }
}

impl Lost {
    /// Fills in the damaged steps and their episodes. Unless the log `is_whole`, it is not known
    /// how the episodes that it leaves open went on, nor which steps the `broken` ones still have.
    fn count(
        &self,
        episodes: &Episodes,
        rows: &Rows,
        (is_whole, broken): (bool, &BrokenRecord),
        damage: &mut Damage,
    ) {
        let is_damaged = |step: &u64| {
            let is_in_doubt = !is_whole && broken.covers(episodes.episode_of(*step));
            let mut updates = rows.overlays.iter().map(|o| o.row_of(*step)).zip(&self.values);
            let context = episodes.following(*step).filter(|&next| !episodes.is_live(next));
            is_in_doubt
                || context.into_iter().chain([*step]).any(|step| includes(&self.steps, step))
                || updates.any(|(row, lost)| row != NO_ROW && includes(lost, row))
        };
        let lacks_next = |id: u64| {
            let (episode, outline) = (episodes.episode(id), episodes.episode(id).outline);
            match outline.end {
                None => !is_whole || (outline.has_next && self.has_pending),
                _ => outline.has_next && includes(&self.finals, episodes.final_row(episode)),
            }
        };
        let last_step = |id: u64| episodes.steps_of(id).last();
        // An open episode may have no live steps, and still be due its next values.
        let all = episodes.iter().map(|(id, _)| id).chain(episodes.open_episodes().map(|o| o.1));
        let unfinished: Vec<u64> = all.filter(|&id| lacks_next(id)).collect();
        let last_steps = unfinished.iter().filter_map(|&id| last_step(id));
        damage.steps = ranges_of(episodes.steps().filter(is_damaged).chain(last_steps));
        let of_steps = damage.steps.iter().cloned().flatten().map(|step| episodes.episode_of(step));
        damage.episodes = ranges_of(of_steps.chain(unfinished));
        let ids = damage.episodes.iter().cloned().flatten();
        damage.lost_steps = ids.map(|id| u64::from(episodes.live_len(id))).sum();
    }
}
