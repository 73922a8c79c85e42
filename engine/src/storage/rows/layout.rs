//! Which column holds each field.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::Xxh3;

use crate::model::{DType, ErrorKind, Field, ImageFormat, Result, Schema, bail, error};
use crate::storage::chunk::WIDE_ROW_BYTES;
use crate::storage::store::records::{
    ColumnRecord, FieldRecord, IMAGE_FORMATS, RowsRecord, number_of,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cell {
    pub column: usize,
    pub offset: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ColumnLayout {
    pub group: u32,
    /// `None` for rows of any length.
    pub width: Option<usize>,
    pub fields: Vec<usize>,
    /// Whether some bytes of its rows are no field's.
    pub has_gaps: bool,
}

/// A place in a row of a group's column. Those without a gap are the schema's fields, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Slot {
    group: u32,
    gap: Option<Gap>,
}

/// What a dropped field has left among the others of its column.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Gap {
    width: usize,
    has_next: bool,
}

/// The columns of either the steps or the final values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Packing {
    pub columns: Vec<ColumnLayout>,
    /// `None` for a field that is not here, or has no elements.
    pub cells: Vec<Option<Cell>>,
}

impl Packing {
    fn new(fields: &[Field], slots: &[Slot], is_of_finals: bool) -> Self {
        let (mut columns, mut cells) = (Vec::<ColumnLayout>::new(), Vec::new());
        for &Slot { group, gap } in slots {
            let number = cells.len();
            let (width, has_next) = match gap {
                Some(gap) => (Some(gap.width), gap.has_next),
                None => (fields[number].stored_width(), fields[number].has_next),
            };
            cells.extend(gap.is_none().then_some(None));
            if (is_of_finals && !has_next) || width == Some(0) {
                continue;
            }
            let column = columns.iter().position(|c| c.group == group).unwrap_or_else(|| {
                let (width, fields) = (Some(0), Vec::new());
                columns.push(ColumnLayout { group, width, fields, has_gaps: false });
                columns.len() - 1
            });
            let offset = columns[column].width.unwrap_or(0);
            columns[column].width = width.map(|width| offset + width);
            columns[column].has_gaps |= gap.is_some();
            if gap.is_none() {
                columns[column].fields.push(number);
                cells[number] = Some(Cell { column, offset });
            }
        }
        Self { columns, cells }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub schema: Schema,
    pub steps: Packing,
    pub finals: Packing,

    /// A hash of the fields, by which a plan is known to be for them.
    pub key: u64,
    slots: Vec<Slot>,
}

impl Layout {
    /// Puts narrow fields side by side, so that a sample touches few cache lines. Any other field
    /// gets a column of its own, with its own codec, that is read only when the field is asked for.
    pub fn new(schema: Schema) -> Self {
        let (mut shared_group, mut shared_width) = (0, WIDE_ROW_BYTES);
        let group_of = |(number, field): (u32, &Field)| match field.stored_width() {
            Some(width @ ..WIDE_ROW_BYTES) => {
                if shared_width + width >= WIDE_ROW_BYTES {
                    (shared_group, shared_width) = (number, 0);
                }
                shared_width += width;
                shared_group
            }
            _ => number,
        };
        let groups = (0..).zip(schema.stored()).map(group_of);
        let slots = groups.map(|group| Slot { group, gap: None }).collect();
        Self::with_slots(schema, slots)
    }

    fn with_slots(schema: Schema, slots: Vec<Slot>) -> Self {
        let (fields, mut key) = (schema.stored(), Xxh3::new());
        let [steps, finals] = [false, true].map(|finals| Packing::new(fields, &slots, finals));
        for Field { name, dtype, shape, has_next, is_encoded, .. } in fields {
            (name, dtype, shape, has_next, is_encoded).hash(&mut key);
        }
        Self { schema, steps, finals, key: key.finish(), slots }
    }

    /// The field comes last, in a column of its own. `unique` tells that from any dropped one.
    pub fn with_field(&self, field: Field, unique: u32) -> Self {
        let is_free = |group: &u32| self.slots.iter().all(|slot| slot.group != *group);
        let group = (0..).map(|n| unique.wrapping_add(n)).find(is_free).unwrap_or(unique);
        let fields = [self.schema.stored(), &[field]].concat();
        let slots = [&self.slots[..], &[Slot { group, gap: None }]].concat();
        Self::with_slots(Schema::from_stored(fields), slots)
    }

    /// The columns that other fields need stay as they are.
    pub fn without_field(&self, number: usize) -> Self {
        let (mut fields, mut slots) = (self.schema.stored().to_vec(), self.slots.clone());
        let field = fields.remove(number);
        let gap = Gap { width: field.stored_width().unwrap_or(0), has_next: field.has_next };
        let mut own = slots.iter_mut().filter(|slot| slot.gap.is_none()).skip(number);
        own.next().into_iter().for_each(|slot| slot.gap = Some(gap));

        let all = Self::with_slots(Schema::from_stored(fields), slots);
        let is_needed = |packing: &Packing, group| {
            packing.columns.iter().any(|c| c.group == group && !c.fields.is_empty())
        };
        let kept = |&Slot { group, gap }: &Slot| {
            let Some(Gap { width, has_next }) = gap else { return Some(Slot { group, gap }) };
            let gap = Some(Gap { width, has_next: has_next && is_needed(&all.finals, group) });
            (width > 0 && is_needed(&all.steps, group)).then_some(Slot { group, gap })
        };
        let slots = all.slots.iter().filter_map(kept).collect();
        Self::with_slots(all.schema, slots)
    }

    /// Gives fields, by their names, the defaults that their table's record has.
    pub fn with_defaults(mut self, defaults: &[(String, Vec<u8>)]) -> Result<Self> {
        if defaults.is_empty() {
            return Ok(self);
        }
        let mut fields = self.schema.stored().to_vec();
        for (name, pattern) in defaults {
            let fits = |f: &&mut Field| {
                f.name == *name && f.width().is_none_or(|n| n.is_multiple_of(pattern.len()))
            };
            let Some(field) = fields.iter_mut().find(fits) else {
                bail!(Corrupt, "the default of field {name:?} does not fit it");
            };
            field.default = Some(pattern[..].into());
        }
        self.schema = Schema::from_stored(fields);
        Ok(self)
    }

    pub fn defaults(&self) -> Vec<(String, Vec<u8>)> {
        let named = |field: &Field| Some((field.name.clone(), field.default.as_ref()?.to_vec()));
        self.schema.stored().iter().filter_map(named).collect()
    }

    /// Each column of `rows`, which have this layout, with its width.
    pub(in crate::storage) fn columns_of<'a>(
        &self,
        rows: &'a RowsRecord,
    ) -> impl Iterator<Item = (&'a ColumnRecord, Option<usize>)> + use<'a> {
        let packed =
            self.steps.columns.iter().chain(&self.finals.columns).map(|column| column.width);
        let overlays = rows.overlays.iter().flat_map(|overlay| {
            let width = self.schema.stored().get(overlay.field as usize).and_then(Field::width);
            [width.map(|width| width.max(1)), Some(size_of::<u64>())]
        });
        rows.columns().zip(Vec::from_iter(packed.chain(overlays)))
    }

    pub(in crate::storage) fn to_records(&self) -> Vec<FieldRecord> {
        let record = |field: &Field, group| FieldRecord {
            name: field.name.clone(),
            dtype: field.dtype as u8,
            shape: field.shape.iter().map(|&side| side as u64).collect(),
            has_next: field.has_next,
            encoding: match field.image_format {
                Some(format) => 2 + number_of(format),
                None => field.is_encoded.into(),
            },
            group,
        };
        let mut fields = self.schema.stored().iter();
        let of_slot = |&Slot { group, gap }: &Slot| match gap {
            Some(Gap { width, has_next }) => {
                Some(record(&Field { has_next, ..Field::new("", DType::U8, &[width]) }, group))
            }
            None => Some(record(fields.next()?, group)),
        };
        self.slots.iter().filter_map(of_slot).collect()
    }

    pub(in crate::storage) fn from_records(records: &[FieldRecord]) -> Result<Self> {
        let field = |record: &FieldRecord| {
            let name = record.name.clone();
            let dtype = DType::from_tag(record.dtype)
                .filter(|_| record.encoding < 2 + IMAGE_FORMATS.len() as u8);
            let dtype = dtype.ok_or_else(|| {
                error!(Unsupported, "field {name:?} has a type that needs a newer replaydb")
            })?;
            let shape = record.shape.iter().map(|&side| side as usize).collect();
            let (has_next, is_encoded) = (record.has_next, record.encoding > 0);
            let image_format =
                record.encoding.checked_sub(2).map(|n| IMAGE_FORMATS[usize::from(n)]);
            let field =
                Field { name, dtype, shape, has_next, is_encoded, image_format, default: None };
            let is_unfit = |format: ImageFormat| {
                format.check(&field).is_err_and(|cause| cause.kind() == ErrorKind::InvalidInput)
            };
            if (is_encoded && !field.can_be_encoded()) || image_format.is_some_and(is_unfit) {
                bail!(Corrupt, "field {:?} is marked as an image, but is {field}", field.name);
            }
            field.check().map(|()| field)
        };
        let slot = |&FieldRecord { ref name, ref shape, has_next, group, .. }: &FieldRecord| {
            let width = shape.first().map_or(0, |&width| WIDE_ROW_BYTES.min(width as usize));
            Slot { group, gap: name.is_empty().then_some(Gap { width, has_next }) }
        };
        let named = records.iter().filter(|record| !record.name.is_empty());
        let schema = Schema::from_stored(named.map(field).collect::<Result<_>>()?);
        let layout = Self::with_slots(schema, records.iter().map(slot).collect());
        let width =
            |&field: &usize| layout.schema.stored()[field].stored_width().unwrap_or(WIDE_ROW_BYTES);
        let is_sound = |column: &ColumnLayout| match (column.fields.len(), column.has_gaps) {
            (0, _) => false,
            (1, false) => true,
            _ => {
                column.fields.iter().map(width).sum::<usize>() < WIDE_ROW_BYTES
                    && column.width < Some(WIDE_ROW_BYTES)
            }
        };
        if !layout.steps.columns.iter().chain(&layout.finals.columns).all(is_sound) {
            bail!(Corrupt, "wide fields share a column");
        }
        Ok(layout)
    }
}
