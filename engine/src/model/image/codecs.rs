//! JPEG, PNG and resizing. Nothing else in the core names their libraries.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::Cursor;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer, pixels};
use libjpeg_turbo_rs::{self as jpeg, PixelFormat, Subsampling};

use super::REVERSED_CHANNELS;
use crate::model::dtype::DType;
use crate::model::error::{Error, Result, bail, error};
use crate::model::memory;
use crate::model::schema::Field;
use crate::system::panics;

const JPEG_START: &[u8] = b"\xff\xd8\xff";
const JPEG_END: &[u8] = b"\xff\xd9";
const PNG_START: &[u8] = b"\x89PNG\r\n\x1a\n";
const PNG_END: &[u8] = b"IEND\xae\x42\x60\x82";

thread_local! {
    /// It keeps its buffers.
    static RESIZER: RefCell<Resizer> = RefCell::default();
}

/// What a file's header says.
#[derive(Clone, Copy)]
struct ImageHeader {
    height: usize,
    width: usize,
    channels: usize,
    channel_bytes: usize,
}

fn malformed(cause: impl Display) -> Error {
    error!(InvalidInput, "an image is damaged: {cause}")
}

fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panics::caught(work).unwrap_or_else(|cause| Err(malformed(cause)))
}

fn open_png(file: &[u8]) -> Result<(png::Reader<Cursor<&[u8]>>, ImageHeader)> {
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(png::Transformations::EXPAND);
    let reader = decoder.read_info().map_err(malformed)?;
    let ((width, height), (colours, depth)) = (reader.info().size(), reader.output_color_type());
    let (height, width) = (height as usize, width as usize);
    let (channels, channel_bytes) = (colours.samples(), depth as usize / 8);
    Ok((reader, ImageHeader { height, width, channels, channel_bytes }))
}

impl ImageHeader {
    fn of(file: &[u8]) -> Result<Self> {
        if file.starts_with(PNG_START) {
            return Ok(open_png(file)?.1);
        }
        if !file.starts_with(JPEG_START) {
            bail!(InvalidInput, "an image is neither JPEG nor PNG");
        }
        let jpeg::JpegInfo { height, width, components, precision, .. } =
            jpeg::probe(file).map_err(malformed)?;
        if precision != 8 || !matches!(components, 1 | 3) {
            bail!(InvalidInput, "a JPEG has {components} channels of {precision} bits");
        }
        Ok(Self { height, width, channels: components, channel_bytes: 1 })
    }

    /// How many channels it must be given to fill `field`. A float32 is four channels of a PNG.
    fn channels_for(self, field: &Field, is_jpeg: bool) -> Result<usize> {
        let Self { height, width, channels, channel_bytes } = self;
        let declared = field.shape.get(2).copied().unwrap_or(1);
        let wanted = match (field.dtype, channel_bytes) {
            (DType::U8, 1) | (DType::U16, 2) => declared,
            (DType::F32, 1) if (declared, channels) == (1, 4) => 4,
            _ => 0,
        };
        let converts = match wanted {
            1 => is_jpeg || channels <= 2,
            3 => true,
            _ => wanted == channels,
        };
        if !converts || !field.shape.starts_with(&[height, width]) {
            let (bits, shape) = (8 * channel_bytes, [height, width, channels]);
            bail!(InvalidInput, "an image is uint{bits}{shape:?}, not {field}");
        }
        Ok(wanted)
    }
}

/// The field that images like this one would have.
pub fn field_of(name: &str, file: &[u8]) -> Result<Field> {
    let ImageHeader { height, width, channels, channel_bytes } = contain(|| ImageHeader::of(file))?;
    let dtype = if channel_bytes == 1 { DType::U8 } else { DType::U16 };
    Ok(Field { is_encoded: true, ..Field::new(name, dtype, &[height, width, channels]) })
}

/// Checks a file's header and end against `field`, without decoding it.
pub fn check(file: &[u8], field: &Field) -> Result<()> {
    let file = file.strip_prefix(REVERSED_CHANNELS).unwrap_or(file);
    let is_jpeg = file.starts_with(JPEG_START);
    contain(|| ImageHeader::of(file))?.channels_for(field, is_jpeg)?;
    // Cameras pad their files, so the mark need not be the last bytes.
    let end = if is_jpeg { JPEG_END } else { PNG_END };
    if !file.windows(end.len()).rev().any(|bytes| bytes == end) {
        bail!(InvalidInput, "an image is cut off");
    }
    Ok(())
}

pub(super) fn decode(item: &[u8], field: &Field, out: &mut [u8]) -> Result<()> {
    let file = item.strip_prefix(REVERSED_CHANNELS);
    decode_file(file.unwrap_or(item), field, out)?;
    if file.is_some() && field.dtype == DType::U8 && field.shape.get(2) == Some(&3) {
        out.as_chunks_mut::<3>().0.iter_mut().for_each(|pixel| pixel.reverse());
    }
    Ok(())
}

fn decode_file(file: &[u8], field: &Field, out: &mut [u8]) -> Result<()> {
    contain(|| {
        if file.starts_with(PNG_START) {
            return decode_png(file, field, out);
        }
        let is_grey = ImageHeader::of(file)?.channels_for(field, true)? == 1;
        let format = if is_grey { PixelFormat::Grayscale } else { PixelFormat::Rgb };
        jpeg::decompress_into(file, format, out).map(drop).map_err(malformed)
    })
}

fn decode_png(file: &[u8], field: &Field, out: &mut [u8]) -> Result<()> {
    let (mut reader, header) = open_png(file)?;
    let (channels, size) = (header.channels_for(field, false)?, header.channel_bytes);
    if channels == header.channels {
        reader.next_frame(out).map_err(malformed)?;
    } else {
        // Alpha is dropped, and grey is repeated.
        let mut pixels = memory::zeroed(out.len() / channels * header.channels)?;
        reader.next_frame(&mut pixels).map_err(malformed)?;
        let colours = if header.channels > 2 { 3 } else { 1 };
        let pixels = pixels.chunks_exact(header.channels * size);
        for (pixel, out) in pixels.zip(out.chunks_exact_mut(channels * size)) {
            out.iter_mut().zip(pixel[..colours * size].iter().cycle()).for_each(|(o, b)| *o = *b);
        }
    }
    if size == 2 {
        out.chunks_exact_mut(2).for_each(<[u8]>::reverse);
    }
    Ok(())
}

/// `field` has passed [`ImageFormat::check`](super::ImageFormat::check).
pub fn encode_jpeg(pixels: &[u8], field: &Field, quality: u8) -> Result<Vec<u8>> {
    let (height, width) = (field.shape[0], field.shape[1]);
    let is_grey = pixels.len() == height * width;
    let format = if is_grey { PixelFormat::Grayscale } else { PixelFormat::Rgb };
    jpeg::compress(pixels, width, height, format, quality, Subsampling::S420)
        .map_err(|cause| error!(InvalidInput, "a frame cannot be a JPEG: {cause}"))
}

/// As [`encode_jpeg`].
pub fn encode_png(pixels: &[u8], field: &Field) -> Result<Vec<u8>> {
    use png::ColorType::{Grayscale, GrayscaleAlpha, Rgb, Rgba};
    let (mut file, mut swapped) = (Vec::new(), Vec::new());
    let mut encoder = png::Encoder::new(&mut file, field.shape[1] as u32, field.shape[0] as u32);
    encoder.set_color([Grayscale, GrayscaleAlpha, Rgb, Rgba][field.shape.get(2).unwrap_or(&1) - 1]);
    encoder.set_compression(png::Compression::Fast);
    if field.dtype == DType::U16 {
        encoder.set_depth(png::BitDepth::Sixteen);
        swapped.extend(pixels.as_chunks().0.iter().flat_map(|&[low, high]| [high, low]));
    }
    let write = |mut writer: png::Writer<_>| {
        writer.write_image_data(if swapped.is_empty() { pixels } else { &swapped })?;
        writer.finish()
    };
    let written = encoder.write_header().and_then(write);
    written.map_err(|cause| error!(InvalidInput, "a frame cannot be a PNG: {cause}"))?;
    Ok(file)
}

/// Bilinear and antialiased, as Pillow and torchvision resize.
pub(super) fn blend(
    field: &Field,
    pixels: &[u8],
    size: (usize, usize),
    out: &mut [u8],
) -> Result<()> {
    let sizes = [(field.shape[0], field.shape[1]), size].map(|(h, w)| (h as u32, w as u32));
    let blended = match field.shape.get(2).unwrap_or(&1) {
        1 => blend_as::<pixels::U8>(pixels, sizes, out),
        2 => blend_as::<pixels::U8x2>(pixels, sizes, out),
        3 => blend_as::<pixels::U8x3>(pixels, sizes, out),
        _ => blend_as::<pixels::U8x4>(pixels, sizes, out),
    };
    blended.map_err(|cause| error!(InvalidInput, "{field} cannot be resized: {cause}"))
}

fn blend_as<P: PixelTrait>(
    pixels: &[u8],
    [from, to]: [(u32, u32); 2],
    out: &mut [u8],
) -> Result<(), Box<dyn std::error::Error>> {
    let source = TypedImageRef::<P>::from_buffer(from.1, from.0, pixels)?;
    let mut target = TypedImage::<P>::from_buffer(to.1, to.0, out)?;
    let bilinear = ResizeAlg::Convolution(FilterType::Bilinear);
    let options = ResizeOptions::new().resize_alg(bilinear).use_alpha(false);
    Ok(RESIZER.with_borrow_mut(|resizer| resizer.resize_typed(&source, &mut target, &options))?)
}
