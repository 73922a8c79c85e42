//! Saves a batch in NumPy's NPZ format.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use npyz::WriterBuilder;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::Batch;
use crate::data::{Array, DType, Element, Value};
use crate::error::{Context, Result, bail};

impl Batch {
    /// Writes the arrays to a file that `numpy.load` reads, with `ids`, `weights`,
    /// `probabilities`, and whichever of `step_ids`, `mask`, `source`, `relabelled` and
    /// `masks/<window>` the batch has. If a field has one of those names, the other gets `_` in
    /// front.
    ///
    /// bfloat16 is saved as its 16 bits. Byte strings are padded with zeros, and their lengths are
    /// in `<name>.lengths`. A file at `path` is replaced only if it is an NPZ itself.
    pub fn save_npz(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let save = || {
            let is_other_file = path.metadata().is_ok_and(|file| file.len() > 0)
                && zip::ZipArchive::new(File::open(path)?).is_err();
            if is_other_file {
                bail!(InvalidInput, "it exists and is not an NPZ file, so it is not replaced");
            }
            let path = std::path::absolute(path)?;
            let draft = tempfile::Builder::new()
                .make_in(path.parent().unwrap_or(&path), |path| File::create_new(path))?;
            self.write_npz(draft.as_file())?;
            Ok(draft.persist(&path).map(drop).map_err(|failure| failure.error)?)
        };
        save().at(|| path.display())
    }

    fn write_npz(&self, file: &File) -> io::Result<()> {
        let mut npz = Npz(ZipWriter::new(BufWriter::new(file)));
        for (name, array) in self.iter() {
            match array.dtype() {
                DType::Bytes | DType::Text => npz.add_strings(name, array)?,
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
        npz.0.finish()?.flush()
    }

    fn by_sample<'a, T: Element>(&self, values: &'a [T]) -> Value<'a> {
        Value::from(values).with_shape(&[self.len(), values.len() / self.len().max(1)])
    }
}

struct Npz<'a>(ZipWriter<BufWriter<&'a File>>);

impl Npz<'_> {
    /// Writes the header of an array of `bytes`.
    fn start(&mut self, name: &str, kind: &str, shape: &[usize], bytes: usize) -> io::Result<()> {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        self.0.start_file(format!("{name}.npy"), options.large_file(bytes >= 1 << 31))?;
        npyz::WriteOptions::new_header_only()
            .dtype(npyz::DType::Plain(kind.parse().map_err(io::Error::other)?))
            .shape(&shape.iter().map(|&side| side as u64).collect::<Vec<_>>())
            .writer(&mut self.0)
            .write_header_only()?;
        Ok(())
    }

    fn add_tensor(&mut self, name: &str, value: &Value<'_>) -> io::Result<()> {
        let letter = match value.dtype {
            DType::Bool => 'b',
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => 'i',
            DType::F16 | DType::F32 | DType::F64 => 'f',
            _ => 'u',
        };
        let kind = format!("<{letter}{}", value.dtype.size().unwrap_or(1));
        self.start(name, &kind, &value.shape, value.raw().len())?;
        self.0.write_all(value.raw())
    }

    /// Pads one string at a time, since a single long one makes them all as long.
    fn add_strings(&mut self, name: &str, array: &Array) -> io::Result<()> {
        let (items, is_text) = (array.items(), array.dtype() == DType::Text);
        let length = |item: &Vec<u8>| match is_text {
            true => 4 * String::from_utf8_lossy(item).chars().count(),
            false => item.len(),
        };
        let width = items.iter().map(length).max().unwrap_or(0).max(4);
        let kind = if is_text { format!("<U{}", width / 4) } else { format!("|S{width}") };
        self.start(name, &kind, array.shape(), width * items.len())?;
        let mut out = BufWriter::new(&mut self.0);
        for item in items {
            match is_text {
                true => String::from_utf8_lossy(item)
                    .chars()
                    .try_for_each(|c| out.write_all(&u32::from(c).to_le_bytes()))?,
                false => out.write_all(item)?,
            }
            io::copy(&mut io::repeat(0).take((width - length(item)) as u64), &mut out)?;
        }
        out.into_inner()?;
        if is_text {
            return Ok(());
        }
        self.start(&format!("{name}.lengths"), "<u8", array.shape(), 8 * items.len())?;
        items.iter().try_for_each(|item| self.0.write_all(&(item.len() as u64).to_le_bytes()))
    }
}
