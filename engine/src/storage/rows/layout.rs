//! Which column holds each field.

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
    /// `None` for rows of any length.
    pub width: Option<usize>,
    pub fields: Vec<usize>,
}

/// The columns of either the steps or the final values.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Packing {
    pub columns: Vec<ColumnLayout>,
    /// `None` for a field that is not here, or has no elements.
    pub cells: Vec<Option<Cell>>,
}

impl Packing {
    fn new(fields: &[Field], groups: &[u32], holds: impl Fn(&Field) -> bool) -> Self {
        let mut columns: Vec<ColumnLayout> = Vec::new();
        let mut cells = vec![None; fields.len()];
        for (number, field) in fields.iter().enumerate() {
            if !holds(field) || field.width() == Some(0) {
                continue;
            }
            let shared = columns.iter().position(|c| groups[c.fields[0]] == groups[number]);
            let column = shared.unwrap_or_else(|| {
                columns.push(ColumnLayout { width: Some(0), fields: Vec::new() });
                columns.len() - 1
            });
            let offset = columns[column].width.unwrap_or(0);
            columns[column].width = field.stored_width().map(|width| offset + width);
            columns[column].fields.push(number);
            cells[number] = Some(Cell { column, offset });
        }
        Self { columns, cells }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layout {
    pub schema: Schema,
    pub steps: Packing,
    pub finals: Packing,

    groups: Vec<u32>,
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
        let groups = (0..).zip(schema.stored()).map(group_of).collect();
        Self::with_groups(schema, groups)
    }

    fn with_groups(schema: Schema, groups: Vec<u32>) -> Self {
        let fields = schema.stored();

        let steps = Packing::new(fields, &groups, |_| true);
        let finals = Packing::new(fields, &groups, |field| field.has_next);
        Self { schema, steps, finals, groups }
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
        let record = |(field, &group): (&Field, &u32)| FieldRecord {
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
        self.schema.stored().iter().zip(&self.groups).map(record).collect()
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
            let field = Field { name, dtype, shape, has_next, is_encoded, image_format };
            let is_unfit = |format: ImageFormat| {
                format.check(&field).is_err_and(|cause| cause.kind() == ErrorKind::InvalidInput)
            };
            if (is_encoded && !field.can_be_encoded()) || image_format.is_some_and(is_unfit) {
                bail!(Corrupt, "field {:?} is marked as an image, but is {field}", field.name);
            }
            field.check().map(|()| field)
        };
        let schema = Schema::from_stored(records.iter().map(field).collect::<Result<_>>()?);
        let layout = Self::with_groups(schema, records.iter().map(|record| record.group).collect());
        let width =
            |&field: &usize| layout.schema.stored()[field].stored_width().unwrap_or(WIDE_ROW_BYTES);
        let is_narrow = |fields: &[usize]| fields.iter().map(width).sum::<usize>() < WIDE_ROW_BYTES;
        if !layout.steps.columns.iter().all(|c| c.fields.len() == 1 || is_narrow(&c.fields)) {
            bail!(Corrupt, "wide fields share a column");
        }
        Ok(layout)
    }
}
