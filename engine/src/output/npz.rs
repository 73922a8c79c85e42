//! NumPy's NPZ format: saving a batch, and writing an array in parts, as an export does too.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;

use npyz::WriterBuilder;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::Output;
use crate::model::{Array, Batch, Context, DType, Element, Result, Value};

/// The archive's comment, by which a saved batch is told from a user's own arrays.
const MARK: &str = "replaydb batch";

impl Batch {
    /// Writes the arrays to a file that `numpy.load` reads, with `ids`, `weights`,
    /// `probabilities`, and whichever of `step_ids`, `mask`, `source`, `relabelled`, `episodes`, `offsets` and
    /// `masks/<window>` the batch has. If a field has one of those names, the other gets `_` in
    /// front.
    ///
    /// bfloat16 is saved as its 16 bits. Byte strings are padded with zeros, and their lengths are
    /// in `<name>.lengths`. Ragged values are end to end, with `<name>.offsets`. A file at `path` is replaced only if it is a saved batch itself.
    pub fn save_npz(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_npz_with(path, false)
    }

    /// As [`Self::save_npz`]. With `overwrite` it replaces any file but a database.
    pub fn save_npz_with(&self, path: impl AsRef<Path>, overwrite: bool) -> Result<()> {
        let (path, kind) = (path.as_ref(), "a batch");
        let output = Output { kind, is_own: &is_batch, overwrite };
        output.publish(path, |file| self.write_npz(file)).at(|| path.display())
    }

    fn write_npz(&self, file: &File) -> io::Result<()> {
        let mut npz = Npz(ZipWriter::new(BufWriter::new(file)));
        for (name, array) in self.iter() {
            match array.dtype() {
                DType::Bytes | DType::Text => npz.add_strings(name, array)?,
                _ if array.has_items() => {
                    let (values, offsets) = array.packed().map_err(io::Error::other)?;
                    npz.add_tensor(name, &(&values).into())?;
                    npz.add_tensor(&format!("{name}.offsets"), &(&offsets).into())?
                }
                _ => npz.add_tensor(name, &array.into())?,
            }
        }
        let extras = [
            ("ids", Some(self.ids.as_slice().into())),
            ("weights", Some(self.weights.as_slice().into())),
            ("probabilities", Some(self.probabilities.as_slice().into())),
            ("step_ids", self.step_ids.as_deref().map(|ids| self.by_sample(ids))),
            ("mask", self.mask.as_deref().map(|mask| self.by_sample(mask))),
            ("source", self.source.as_deref().map(Value::from)),
            ("relabelled", self.relabelled.as_deref().map(Value::from)),
            ("episodes", self.episodes.as_deref().map(Value::from)),
            ("offsets", self.offsets.as_deref().map(Value::from)),
        ];
        let masks =
            self.masks.iter().map(|(name, mask)| (format!("masks/{name}"), Some(mask.into())));
        for (mut name, value) in
            extras.map(|(name, value)| (name.to_owned(), value)).into_iter().chain(masks)
        {
            while self.get(&name).is_some() {
                name.insert(0, '_');
            }
            value.iter().try_for_each(|value| npz.add_tensor(&name, value))?;
        }
        npz.0.set_comment(MARK)?;
        npz.0.finish()?.flush()
    }

    fn by_sample<'a, T: Element>(&self, values: &'a [T]) -> Value<'a> {
        match self.offsets {
            Some(_) => values.into(),
            None => Value::from(values).with_shape(&[self.len(), values.len() / self.len().max(1)]),
        }
    }
}

fn is_batch(path: &Path) -> bool {
    let archive = File::open(path).ok().and_then(|file| zip::ZipArchive::new(file).ok());
    archive.is_some_and(|archive| archive.comment() == MARK.as_bytes())
}

struct Npz<'a>(ZipWriter<BufWriter<&'a File>>);

impl Npz<'_> {
    fn add_tensor(&mut self, name: &str, value: &Value<'_>) -> io::Result<()> {
        let size = value.dtype.size().unwrap_or(1);
        value.dtype.start_npy(&mut self.0, name, (&value.shape, size), false)?;
        self.0.write_all(value.raw())
    }

    fn add_strings(&mut self, name: &str, array: &Array) -> io::Result<()> {
        let item_bytes = array.npy_item_bytes();
        array.dtype().start_npy(&mut self.0, name, (array.shape(), item_bytes), false)?;
        array.write_npy_items(&mut self.0, item_bytes)?;
        if array.dtype() == DType::Text {
            return Ok(());
        }
        let lengths = Vec::from_iter(array.items().iter().map(|item| item.len() as u64));
        self.add_tensor(
            &format!("{name}.lengths"),
            &Value::from(&lengths).with_shape(array.shape()),
        )
    }
}

#[doc(hidden)]
impl DType {
    /// Starts a member for an array of this type, up to where its items go.
    pub fn start_npy(
        self,
        zip: &mut ZipWriter<impl Write + Seek>,
        name: &str,
        (shape, item_bytes): (&[usize], usize),
        is_deflated: bool,
    ) -> io::Result<()> {
        let kind = match self {
            Self::Bool => "<b1".into(),
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => format!("<i{item_bytes}"),
            Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::BF16 => format!("<u{item_bytes}"),
            Self::F16 | Self::F32 | Self::F64 => format!("<f{item_bytes}"),
            Self::Bytes => format!("|S{item_bytes}"),
            Self::Text => format!("<U{}", item_bytes / 4),
        };
        let method =
            if is_deflated { CompressionMethod::Deflated } else { CompressionMethod::Stored };
        let options = SimpleFileOptions::default().compression_method(method);
        let options = options.compression_level(is_deflated.then_some(1));
        let bytes = item_bytes * shape.iter().product::<usize>();
        zip.start_file(format!("{name}.npy"), options.large_file(bytes >= 1 << 31))?;
        npyz::WriteOptions::new_header_only()
            .dtype(npyz::DType::Plain(kind.parse().map_err(io::Error::other)?))
            .shape(&shape.iter().map(|&side| side as u64).collect::<Vec<_>>())
            .writer(zip)
            .write_header_only()?;
        Ok(())
    }
}

#[doc(hidden)]
impl Array {
    /// What the longest of its strings takes in NumPy, and at least one character.
    pub fn npy_item_bytes(&self) -> usize {
        self.items().iter().map(|item| self.npy_length(item)).max().unwrap_or(0).max(4)
    }

    fn npy_length(&self, item: &[u8]) -> usize {
        match self.dtype() {
            DType::Text => 4 * String::from_utf8_lossy(item).chars().count(),
            _ => item.len(),
        }
    }

    /// Pads one string at a time, since a single long one makes them all as long.
    pub fn write_npy_items(&self, out: impl Write, item_bytes: usize) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        out.write_all(self.as_bytes())?;
        for item in self.items() {
            match self.dtype() {
                DType::Text => String::from_utf8_lossy(item)
                    .chars()
                    .try_for_each(|c| out.write_all(&u32::from(c).to_le_bytes()))?,
                _ => out.write_all(item)?,
            }
            let padding = item_bytes - self.npy_length(item);
            io::copy(&mut io::repeat(0).take(padding as u64), &mut out)?;
        }
        out.into_inner()?;
        Ok(())
    }
}
