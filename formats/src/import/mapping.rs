//! What becomes of each column of a source, under the user's options and in the table at hand.

use engine::model::image::Rendering;
use engine::model::schema::{NEXT_PREFIX, Role, is_within};
use engine::model::{
    Array, Context, DType, Field, ImageFormat, NamedValue, Result, Schema, Value, bail, cast, image,
};
use engine::seam::check_fits;
use rayon::prelude::*;

use super::source::{Listing, Options, SourceBlock, SourceColumn};

/// Smaller frames are no smaller as files.
const SMALLEST_ENCODED_BYTES: usize = 512;

pub(super) struct Mapping {
    /// For each column, the field that it goes into, if any.
    targets: Vec<Option<Field>>,
    /// Those of the columns that are not fields.
    pub priority: Option<usize>,
    pub episode: Option<usize>,
    /// Each field whose type changes on the way.
    pub casts: Vec<String>,
}

/// The one column that an option names, or else the source's own choice, which comes second.
fn special(names: [&Option<String>; 2], listing: &Listing) -> Result<Option<usize>> {
    let Some(name) = names.into_iter().flatten().next() else { return Ok(None) };
    let by_key = listing.columns.iter().position(|column| column.key == *name);
    let by_name = || listing.columns.iter().position(|column| column.field.name == *name);
    let Some(number) = by_key.or_else(by_name) else {
        let known: Vec<_> = listing.columns.iter().map(|column| &column.key).take(64).collect();
        bail!(InvalidInput, "it has no column {name:?}, only {known:?}");
    };
    let field = &listing.columns[number].field;
    if !field.is_one_number() && field.dtype.size().is_some() {
        bail!(InvalidInput, "{name:?} is {field}, not one value for each step");
    }
    Ok(Some(number))
}

/// If the column's frames are to become JPEG files, should `target` be encoded.
fn jpeg_quality(column: &SourceColumn, target: &Field, options: &Options) -> Option<u8> {
    let is_decoded = column.is_video || target.shape != column.field.shape;
    (is_decoded && ImageFormat::Jpeg.check(target).is_ok()).then(|| options.jpeg_quality())?
}

/// Whether the column's frames are stored otherwise than they come.
fn is_rendered(column: &SourceColumn, target: &Field, options: &Options) -> bool {
    (column.field.is_encoded && !target.is_encoded)
        || target.shape != column.field.shape
        || jpeg_quality(column, target, options).is_some()
}

fn target(column: &SourceColumn, mutable: &[String], options: &Options) -> Field {
    let (choices, mut field) = (&options.choices, column.field.clone());
    let rest = |given| options.matches(given, &column.key, &column.field.name);
    field.name = options.name_of(&column.key, &column.field.name);
    for (name, dtype) in &choices.casts {
        field.dtype = rest(name).map_or(field.dtype, |_| *dtype);
    }
    if let Some((height, width)) = options.size_of(&column.key, &column.field) {
        field.shape[..2].copy_from_slice(&[height, width]);
        field.is_encoded &= field.shape == column.field.shape;
    }
    field.is_encoded |= jpeg_quality(column, &field, options).is_some();
    field.is_encoded &= !choices.decode_images
        && field.dtype == column.field.dtype
        && field.width() >= Some(SMALLEST_ENCODED_BYTES)
        && field.can_be_encoded()
        && !mutable.iter().any(|name| is_within(&field.name, name));
    field
}

impl Mapping {
    pub fn new(listing: &Listing, mutable: &[String]) -> Result<Self> {
        let (options, columns) = (&*listing.options, &listing.columns);
        let priority = special([&options.choices.priority, &listing.priority_key], listing)?;
        let episode = special([&options.choices.episode_column, &listing.episode_key], listing)?;
        if let Some(text) = priority.map(|n| &columns[n]).filter(|c| !c.field.is_one_number()) {
            bail!(InvalidInput, "{:?} is {}, which is no priority", text.key, text.field);
        }
        let mut mapping = Self { targets: Vec::new(), priority, episode, casts: Vec::new() };
        for (number, column) in columns.iter().enumerate() {
            let current = column.field.name.strip_prefix(NEXT_PREFIX);
            let current = columns.iter().find(|other| Some(&*other.field.name) == current);
            let mut field = target(column, mutable, options);
            // A next value goes where its field goes, unless an option names it.
            if let Some(current) = current.filter(|_| field.name == column.field.name) {
                let followed = target(current, mutable, options);
                field.name = format!("{NEXT_PREFIX}{}", followed.name);
                if followed.shape != current.field.shape && field.shape == current.field.shape {
                    (field.shape, field.is_encoded) = (followed.shape, followed.is_encoded);
                }
                if followed.dtype != current.field.dtype {
                    (field.dtype, field.is_encoded) = (followed.dtype, false);
                }
            }
            if field.dtype != column.field.dtype {
                if column.field.dtype.size().and(field.dtype.size()).is_none() {
                    let (key, from, to) = (&column.key, &column.field, field.dtype);
                    bail!(InvalidInput, "{key:?} is {from}, so it has no cast to {to}");
                }
                mapping.casts.push(format!("{} from {} to {field}", field.name, column.field));
            }
            mapping.targets.push((![priority, episode].contains(&Some(number))).then_some(field));
        }
        Ok(mapping)
    }

    fn pairs<'a>(&'a self, of: &'a Listing) -> impl Iterator<Item = (&'a SourceColumn, &'a Field)> {
        of.columns.iter().zip(&self.targets).filter_map(|(c, field)| Some((c, field.as_ref()?)))
    }

    /// Each field's name, and the source's name for it.
    pub fn origins(&self, listing: &Listing) -> Vec<(String, String)> {
        self.pairs(listing).map(|(column, f)| (f.name.clone(), column.key.clone())).collect()
    }

    /// What a live write of these steps would give.
    pub fn fields(&self, listing: &Listing) -> Vec<Field> {
        let finals = self.pairs(listing).filter(|pair| pair.0.has_final);
        let next = |f: &Field| Field { name: format!("{NEXT_PREFIX}{}", f.name), ..f.clone() };
        self.targets.iter().flatten().cloned().chain(finals.map(|pair| next(pair.1))).collect()
    }

    /// Checks that the fields fit the table, and notes what must change for that.
    pub fn fit(&mut self, listing: &Listing, schema: &Schema) -> Result<()> {
        let (stored, flag) = (schema.stored(), Field::new("", DType::Bool, &[]));
        let advice = || format!("the table has {}; import it into another table", schema);
        let given = self.fields(listing);
        let has_next = given.iter().any(|f| matches!(schema.role(&f.name), Some(Role::Next(_))));
        let is_given = |name: &str| given.iter().any(|given| given.name == name);
        let lacks_next = |f: &&Field| f.has_next && !is_given(&format!("{NEXT_PREFIX}{}", f.name));
        let has_finals = self.pairs(listing).any(|pair| pair.0.has_final);
        if let Some(field) = stored.iter().find(lacks_next).filter(|_| has_next || has_finals) {
            let name = &field.name;
            bail!(InvalidInput, "it has no next value of {name:?}, though it has those of others");
        }
        for (number, given @ Field { name, dtype, shape, .. }) in given.iter().enumerate() {
            let field = match schema.role(name) {
                Some(Role::Current(number) | Role::Next(number)) => {
                    check_fits(*dtype, shape, &stored[number]).at(|| format!("field {name:?}"))?;
                    &stored[number]
                }
                Some(Role::Terminated | Role::Truncated) => &flag,
                None => bail!(InvalidInput, "it has a field {name:?}, but {}", advice()),
            };
            let Some(target) = self.targets.iter_mut().flatten().nth(number) else { continue };
            target.is_encoded &= field.is_encoded && field.dtype == *dtype;
            if (field.dtype, &field.shape) != (*dtype, shape) {
                self.casts.push(format!("{name} from {given} to {field}"));
            }
        }
        if let Some(missing) = stored.iter().find(|f| !is_given(&f.name) && f.default.is_none()) {
            bail!(InvalidInput, "it has no field {:?}, but {}", missing.name, advice());
        }
        Ok(())
    }

    /// The column that one of the table's fields comes from.
    pub fn column_of(&self, stored: &Field) -> Option<(usize, &Field)> {
        let mut taken = self.targets.iter().zip(0..).filter_map(|(f, n)| Some((n, f.as_ref()?)));
        taken.find(|(_, target)| target.name == stored.name)
    }

    /// Whether any field is stored as image files, and whether any as video.
    pub fn keeps_images_and_video(&self, listing: &Listing) -> [bool; 2] {
        let is_video = |c: &SourceColumn, to| c.is_video && !is_rendered(c, to, &listing.options);
        let has =
            |video| self.pairs(listing).any(|(c, to)| to.is_encoded && is_video(c, to) == video);
        [has(false), has(true)]
    }

    /// What decoding images adds to each row.
    pub fn decoded_bytes(&self, listing: &Listing) -> usize {
        let decoded = self.pairs(listing).filter(|(c, to)| is_rendered(c, to, &listing.options));
        decoded.filter_map(|pair| pair.1.width()).sum()
    }

    /// Checks or decodes images, and casts. `first_row` is only for messages.
    pub fn convert(&self, block: &mut SourceBlock, of: &Listing, first_row: u64) -> Result<()> {
        let columns = of.columns.iter().zip(&self.targets).zip(&mut block.arrays);
        for ((column @ SourceColumn { key, field, .. }, target), array) in columns {
            let Some(target) = target else { continue };
            let place =
                || format!("{key:?}, rows {first_row} to {}", first_row + block.rows as u64);
            if field.is_encoded && !column.has_items {
                let files = (first_row..).zip(array.items_mut()).filter(|file| !file.1.is_empty());
                for (row, file) in files {
                    image::check(file, field).at(|| format!("{key:?}, row {row}"))?;
                    *file = image::into_item(std::mem::take(file), field);
                }
            }
            if is_rendered(column, target, &of.options) {
                let size = target.shape.get(..2).map(|sides| (sides[0], sides[1]));
                let rendering = Rendering { size, ..Rendering::AS_STORED };
                *array = image::pixels_of(field, array, rendering).at(place)?;
            }
            if let Some(quality) =
                jpeg_quality(column, target, &of.options).filter(|_| target.is_encoded)
            {
                *array = to_jpeg(array, target, quality).at(place)?;
            }
            if target.dtype != field.dtype {
                *array = cast_to(array, target).at(place)?;
            }
        }
        Ok(())
    }

    /// The arrays of a converted block, as a write.
    pub fn values<'a>(&'a self, block: &'a SourceBlock) -> Vec<NamedValue<'a>> {
        let value = |(field, array): (&'a Option<Field>, &'a Array)| {
            let Field { name, dtype, shape, is_encoded, .. } = field.as_ref()?;
            let images = || Value::from_images(*dtype, shape, array.items());
            Some((&**name, if *is_encoded { images() } else { array.into() }))
        };
        self.targets.iter().zip(&block.arrays).filter_map(value).collect()
    }
}

fn cast_to(array: &Array, target: &Field) -> Result<Array> {
    let mut cast = Array::try_zeroed_rows(target.dtype, array.shape()[0], &target.shape)?;
    let (from, to) = (array.dtype(), target.dtype);
    for (item, out) in array.items().iter().zip(cast.items_mut()) {
        out.resize(item.len() / from.size().unwrap_or(1) * to.size().unwrap_or(1), 0);
        cast_elements((item, from), (out, to))?;
    }
    cast_elements((array.as_bytes(), from), (cast.bytes_mut(), to)).map(|()| cast)
}

fn cast_elements((given, from): (&[u8], DType), (out, to): (&mut [u8], DType)) -> Result<()> {
    let (from_size, to_size) = (from.size().unwrap_or(1), to.size().unwrap_or(1));
    let convert = |(given, out): (&[u8], &mut [u8])| {
        let number = cast::Number::read(from, given);
        (!number.store(to, out)).then_some(number)
    };
    let pairs = given.par_chunks(from_size).zip(out.par_chunks_mut(to_size));
    if let Some(number) = pairs.with_min_len(1 << 16).find_map_first(convert) {
        bail!(InvalidInput, "{number} does not fit {to}");
    }
    Ok(())
}

fn to_jpeg(pixels: &Array, field: &Field, quality: u8) -> Result<Array> {
    let file =
        |row| Ok(image::into_item(image::encode_jpeg(pixels.row(row), field, quality)?, field));
    let files = (0..pixels.shape()[0]).into_par_iter().map(file).collect::<Result<_>>()?;
    Ok(Array::from_items(DType::Bytes, files))
}
