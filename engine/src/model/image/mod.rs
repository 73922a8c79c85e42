//! Frames that are stored as image files or as video.
//!
//! An item of an encoded field is its pixels if it has exactly their size, zeros if it is empty,
//! a frame of a video if it starts with a [`Label`], and otherwise a JPEG or PNG file.

#[cfg(feature = "images")]
mod codecs;
mod decoding;
mod kept;
mod packets;
mod rendering;
mod video;

#[cfg(feature = "images")]
use codecs::{blend, decode};
#[cfg(feature = "images")]
pub use codecs::{check, encode_jpeg, encode_png, field_of};
pub use decoding::{Frames, decode_all, pixels_of};
pub use kept::KeptFrames;
pub use packets::{DepthScale, LABEL_BYTES, Label, Packet, PacketGroup};
pub use rendering::Rendering;
use serde::{Deserialize, Serialize};
pub use video::decoder_name;
#[cfg(not(feature = "images"))]
use without_codecs::{blend, decode};
#[cfg(not(feature = "images"))]
pub use without_codecs::{check, encode_jpeg, encode_png, field_of};

use super::dtype::DType;
use super::error::{Result, bail};
use super::schema::Field;

/// Comes before a colour file whose channels are read in reverse, as OpenCV reads them.
pub const REVERSED_CHANNELS: &[u8] = b"\0bgr";
const JPEG_QUALITY: u8 = 90;
const MAX_JPEG_SIDE: usize = 65_500;

/// How a table stores the frames that are written to a field. See
/// [`TableOptions::images`](crate::TableOptions::images).
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ImageFormat {
    /// Lossy, at quality 90, for `uint8` with 1 or 3 channels.
    Jpeg,
    /// Lossless, for `uint8` or `uint16` with up to 4 channels.
    Png,
}

#[doc(hidden)]
impl ImageFormat {
    /// Fails unless the field's values can be such files.
    pub fn check(self, field: &Field) -> Result<()> {
        let channels = field.shape.get(2).copied().unwrap_or(1);
        let (fits, needs) = match self {
            Self::Jpeg => (
                field.dtype == DType::U8
                    && matches!(channels, 1 | 3)
                    && field.shape.iter().all(|&side| side <= MAX_JPEG_SIDE),
                "JPEG needs uint8[height, width], or those and then 1 or 3 channels",
            ),
            Self::Png => (
                matches!(field.dtype, DType::U8 | DType::U16) && channels <= 4,
                "PNG needs uint8 or uint16[height, width], or those and then 1 to 4 channels",
            ),
        };
        if !(fits && field.can_be_encoded()) {
            bail!(InvalidInput, "field {:?} is {field}, but {needs}", field.name);
        }
        if cfg!(not(feature = "images")) {
            bail!(Unsupported, "storing images needs the Cargo feature `images`");
        }
        Ok(())
    }

    pub fn encode(self, pixels: &[u8], field: &Field) -> Result<Vec<u8>> {
        match self {
            Self::Jpeg => encode_jpeg(pixels, field, JPEG_QUALITY),
            Self::Png => encode_png(pixels, field),
        }
    }
}

/// Keeps a file from being taken for pixels.
pub fn into_item(mut file: Vec<u8>, field: &Field) -> Vec<u8> {
    file.extend((Some(file.len()) == field.width()).then_some(0));
    file
}

/// The item that takes the place of pixels when they are written, if the field stores files.
pub fn file_for(item: &[u8], field: &Field) -> Result<Option<Vec<u8>>> {
    let format = field.image_format.filter(|_| Some(item.len()) == field.width());
    format.map(|format| Ok(into_item(format.encode(item, field)?, field))).transpose()
}

/// The item's label, if it is a frame of a video.
#[inline]
pub fn label_of(item: &[u8], field: &Field) -> Option<Label> {
    Label::of(item).filter(|_| Some(item.len()) != field.width())
}

#[cfg(not(feature = "images"))]
mod without_codecs {
    use super::{Field, Result, bail};

    fn absent<T>() -> Result<T> {
        bail!(Unsupported, "image files and resizing need the Cargo feature `images`")
    }

    pub fn blend(_: &Field, _: &[u8], _: (usize, usize), _: &mut [u8]) -> Result<()> {
        absent()
    }

    pub fn decode(_: &[u8], _: &Field, _: &mut [u8]) -> Result<()> {
        absent()
    }

    pub fn check(_: &[u8], _: &Field) -> Result<()> {
        absent()
    }

    pub fn encode_jpeg(_: &[u8], _: &Field, _: u8) -> Result<Vec<u8>> {
        absent()
    }

    pub fn encode_png(_: &[u8], _: &Field) -> Result<Vec<u8>> {
        absent()
    }

    pub fn field_of(_: &str, _: &[u8]) -> Result<Field> {
        absent()
    }
}
