//! Depth cameras without video, whose frames are TIFF files in a table.

use std::io::Cursor;

use engine::model::{Array, Context, DType, Field, Result, bail, cast};
use rayon::prelude::*;
use serde_json::Value as Json;
use tiff::ColorType;
use tiff::decoder::{Decoder, DecodingSampleType};

use crate::containers::arrow::{Leaves, string_at};
use crate::errors::{contain, in_order, unreadable};
use crate::values::zeroed;

const MILLIMETRES_PER_METRE: f32 = 1000.0;

pub(super) struct DepthFiles {
    leaf: String,
    /// What each file has.
    stored: Field,
    pub is_in_metres: bool,
}

pub(super) fn is_tiff(file: &[u8]) -> bool {
    file.starts_with(b"II*\0") || file.starts_with(b"MM\0*")
}

fn open(file: &[u8]) -> Result<(Decoder<Cursor<&[u8]>>, Field)> {
    let header = || {
        let mut decoder = Decoder::new(Cursor::new(file))?;
        let kind = (decoder.colortype()?, decoder.image_buffer_layout()?.sample_type);
        Ok((decoder.dimensions()?, kind, decoder))
    };
    let ((width, height), kind, decoder) =
        header().map_err(|cause: tiff::TiffError| unreadable("TIFF", &cause))?;
    let dtype = match kind {
        (ColorType::Gray(16), Some(DecodingSampleType::U16)) => DType::U16,
        (ColorType::Gray(32), Some(DecodingSampleType::I32)) => DType::I32,
        (ColorType::Gray(32), Some(DecodingSampleType::F32)) => DType::F32,
        _ => bail!(InvalidInput, "a TIFF is not one channel of uint16, int32 or float32"),
    };
    Ok((decoder, Field::new("", dtype, &[height as usize, width as usize, 1])))
}

impl DepthFiles {
    pub fn new(leaf: &str, first_file: &[u8], feature: &Json) -> Result<Self> {
        let stored = contain("TIFF", || open(first_file))?.1;
        Ok(Self { leaf: leaf.into(), stored, is_in_metres: feature["info"]["depth_unit"] == "m" })
    }

    /// Metres become millimetres, as in LeRobot and as from a depth video.
    pub fn field(&self, name: &str) -> Field {
        let dtype = if self.is_in_metres { DType::F32 } else { self.stored.dtype };
        Field::new(name, dtype, &self.stored.shape)
    }

    pub fn read(&self, leaves: &Leaves, field: &Field) -> Result<Array> {
        let (files, mut frames) = (leaves.get(&self.leaf)?, zeroed(field, leaves.len)?);
        let rows = frames.bytes_mut().par_chunks_mut(field.width().unwrap_or(0).max(1));
        in_order(rows.enumerate().map(|(row, out)| {
            let file = string_at(files, row).unwrap_or_default();
            contain("TIFF", || self.decode(file, out))
                .at(|| format!("{:?}, row {}", self.leaf, leaves.first + row as u64))
        }))?;
        Ok(frames)
    }

    fn decode(&self, file: &[u8], out: &mut [u8]) -> Result<()> {
        let (mut decoder, own) = open(file)?;
        if own != self.stored {
            bail!(InvalidInput, "a TIFF is {own}, but the first is {}", self.stored);
        }
        let stored = &mut out[..own.width().unwrap_or(0)];
        decoder.read_image_bytes(stored).map_err(|cause| unreadable("TIFF", &cause))?;
        if self.is_in_metres {
            let metres = cast::convert(stored, own.dtype, DType::F32)?;
            for (metres, out) in metres.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                *out = (f32::from_le_bytes(*metres) * MILLIMETRES_PER_METRE).to_le_bytes();
            }
        }
        Ok(())
    }
}
