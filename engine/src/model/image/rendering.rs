//! Giving a frame the size and the order of axes that a batch asks for.

use std::cell::RefCell;

use crate::model::Shape;
use crate::model::error::Result;
use crate::model::schema::Field;
use crate::system::cpu::vectorised;

thread_local! {
    /// A frame as it is stored, and one that has been resized. New ones would be faulted in.
    static SCRATCH: [RefCell<Vec<u8>>; 2] = Default::default();
}

#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Rendering {
    /// A height and a width.
    pub size: Option<(usize, usize)>,
    pub channels_first: bool,
}

impl Rendering {
    pub const AS_STORED: Self = Self { size: None, channels_first: false };

    /// `field` has a height, a width, and perhaps channels.
    pub fn shape(self, field: &Field) -> Shape {
        let mut shape = Shape::from_slice(&field.shape);
        if let Some((height, width)) = self.size {
            shape[..2].copy_from_slice(&[height, width]);
        }
        if self.channels_first && shape.len() == 3 {
            shape.rotate_right(1);
        }
        shape
    }

    /// Fills `out` from the pixels that `decode` writes.
    pub(super) fn render_from(
        self,
        field: &Field,
        out: &mut [u8],
        decode: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if self == Self::AS_STORED {
            return decode(out);
        }
        with_scratch(0, field.width().unwrap_or(0), |pixels| {
            decode(pixels).and_then(|()| self.render(field, pixels, out))
        })
    }

    pub(super) fn render(self, field: &Field, pixels: &[u8], out: &mut [u8]) -> Result<()> {
        let size = self.size.filter(|&size| size != (field.shape[0], field.shape[1]));
        let channels = field.shape.get(2).copied().filter(|&all| self.channels_first && all > 1);
        let element = field.dtype.size().unwrap_or(1);
        match (size, channels) {
            (None, None) => out.copy_from_slice(pixels),
            (None, Some(channels)) => split_channels(pixels, (channels, element), out),
            (Some(size), None) => resize(field, pixels, size, out)?,
            (Some(size), Some(channels)) => with_scratch(1, out.len(), |resized| {
                resize(field, pixels, size, resized)
                    .map(|()| split_channels(resized, (channels, element), out))
            })?,
        }
        Ok(())
    }
}

fn with_scratch<T>(number: usize, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    SCRATCH.with(|scratch| {
        let mut bytes = scratch[number].borrow_mut();
        let longest = bytes.len().max(len);
        bytes.resize(longest, 0);
        work(&mut bytes[..len])
    })
}

/// Bytes are blended. Any other type takes the nearest pixel, since a blend of two depths or labels
/// is neither.
fn resize(field: &Field, pixels: &[u8], size: (usize, usize), out: &mut [u8]) -> Result<()> {
    if field.dtype == crate::model::DType::U8 {
        return super::blend(field, pixels, size, out);
    }
    let ((height, width), (rows, columns)) = ((field.shape[0], field.shape[1]), size);
    let pixel = pixels.len() / (height * width);
    let nearest = |index: usize, of: usize, among: usize| (2 * index + 1) * among / (2 * of);
    for (row, out) in out.chunks_exact_mut(columns * pixel).enumerate() {
        let source = &pixels[nearest(row, rows, height) * width * pixel..];
        for (column, out) in out.chunks_exact_mut(pixel).enumerate() {
            out.copy_from_slice(&source[nearest(column, columns, width) * pixel..][..pixel]);
        }
    }
    Ok(())
}

fn split_channels(pixels: &[u8], (channels, element): (usize, usize), out: &mut [u8]) {
    let plane_bytes = out.len() / channels;
    if (channels, element) == (3, 1) {
        let (red, others) = out.split_at_mut(plane_bytes);
        let (green, blue) = others.split_at_mut(plane_bytes);
        return vectorised(
            #[inline(always)]
            || {
                let planes = red.iter_mut().zip(green).zip(blue);
                for (((red, green), blue), pixel) in planes.zip(pixels.as_chunks::<3>().0) {
                    [*red, *green, *blue] = *pixel;
                }
            },
        );
    }
    for (channel, plane) in out.chunks_exact_mut(plane_bytes).enumerate() {
        let pixels = pixels.chunks_exact(channels * element);
        for (out, pixel) in plane.chunks_exact_mut(element).zip(pixels) {
            out.copy_from_slice(&pixel[channel * element..][..element]);
        }
    }
}
