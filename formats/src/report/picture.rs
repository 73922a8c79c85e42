//! Recognising the fields that are pictures, and making small PNGs of them.

use engine::model::cast::widen;
use engine::model::{DType, Field, Result, error};

const LONGEST_SIDE: usize = 160;
/// Smaller arrays are more often matrices than pictures, unless they have channels.
const SHORTEST_SIDE: usize = 16;
const SHORTEST_SIDE_WITH_CHANNELS: usize = 7;
const MOST_CHANNELS: usize = 16;
const MOST_PANELS: usize = 4;
/// Bytes that stay below this are labels, and would all look black.
const DARKEST_WHITE: f64 = 32.0;
const NOT_FINITE_COLOUR: [u8; 3] = [255, 0, 255];
const ELEMENTS_AT_ONCE: usize = 1 << 14;

/// How a field's elements make a picture.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    dtype: DType,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    is_channel_first: bool,
    /// How many pictures a step holds. The last is shown.
    pub stacked: usize,
    /// That of a thumbnail.
    longest_side: usize,
}

/// A shrunk frame, as rows of pixels that are one value each, or three if it is in colour.
pub(super) struct Thumbnail(Vec<f64>);

impl Thumbnail {
    pub fn has_non_finite(&self) -> bool {
        self.0.iter().any(|value| !value.is_finite())
    }
}

impl Geometry {
    pub fn of(field: &Field) -> Option<Self> {
        let (stacked, shape) = match field.shape() {
            [stacked @ 1..=MOST_CHANNELS, frame @ ..] if frame.len() == 3 => (*stacked, frame),
            shape => (1, shape),
        };
        let (height, width, channels, is_channel_first) = match *shape {
            [height, width] if height.min(width) >= SHORTEST_SIDE => (height, width, 1, false),
            [height, width, channels] if channels <= height => (height, width, channels, false),
            [channels, height, width] => (height, width, channels, true),
            _ => return None,
        };
        let is_picture = (1..=MOST_CHANNELS).contains(&channels)
            && height.min(width) >= SHORTEST_SIDE_WITH_CHANNELS
            && !field.is_ragged();
        let (dtype, longest_side) = (field.dtype(), LONGEST_SIDE);
        is_picture.then_some(Self {
            dtype,
            height,
            width,
            channels,
            is_channel_first,
            stacked,
            longest_side,
        })
    }

    pub fn within(self, longest_side: usize) -> Self {
        Self { longest_side, ..self }
    }

    /// Those of a thumbnail that does not compress.
    pub fn bytes(&self) -> usize {
        self.size().0 * self.size().1 * self.values_per_pixel()
    }

    pub fn is_colour(&self) -> bool {
        self.channels == 3
    }

    /// Channels that are not colours, such as those of a frame stack, go side by side.
    pub fn panels(&self) -> usize {
        if self.is_colour() { 1 } else { self.channels.min(MOST_PANELS) }
    }

    /// So many pixels each way become one.
    pub fn shrinkage(&self) -> usize {
        self.height.max(self.width).div_ceil(self.longest_side)
    }

    /// The width and height of a thumbnail.
    pub fn size(&self) -> (usize, usize) {
        let shrunk = |side: usize| side.div_ceil(self.shrinkage());
        (shrunk(self.width) * self.panels(), shrunk(self.height))
    }

    fn values_per_pixel(&self) -> usize {
        if self.is_colour() { 3 } else { 1 }
    }

    /// Averages boxes of pixels. `step` is one step's value.
    pub fn shrink(&self, step: &[u8]) -> Thumbnail {
        let (shrinkage, (width, height)) = (self.shrinkage(), self.size());
        let area = self.height * self.width;
        let frame = &step[step.len() - step.len() / self.stacked..];
        let mut sums = vec![0.0; width * height * self.values_per_pixel()];
        let (mut counts, mut numbers) = (vec![0.0; sums.len()], Vec::new());
        let parts = frame.chunks(ELEMENTS_AT_ONCE * self.dtype.size().unwrap_or(1));
        for (part, first) in parts.zip((0..).step_by(ELEMENTS_AT_ONCE)) {
            widen(part, self.dtype, &mut numbers);
            for (index, number) in (first..).zip(&numbers) {
                let (pixel, channel) = match self.is_channel_first {
                    true => (index % area, index / area),
                    false => (index / self.channels, index % self.channels),
                };
                let at = pixel / self.width / shrinkage * width + pixel % self.width / shrinkage;
                let at = match self.is_colour() {
                    true => 3 * at + channel,
                    false if channel < self.panels() => at + channel * width / self.panels(),
                    false => continue,
                };
                sums[at] += number;
                counts[at] += 1.0;
            }
        }
        Thumbnail(sums.iter().zip(counts).map(|(sum, count)| sum / count).collect())
    }

    /// The values that are to be black and white.
    pub fn levels<'a>(&self, thumbnails: impl Iterator<Item = &'a Thumbnail>) -> (f64, f64) {
        let finite = thumbnails.flat_map(|frame| &frame.0).filter(|value| value.is_finite());
        let (min, max) = finite.fold((f64::MAX, f64::MIN), |(a, b), &v| (a.min(v), b.max(v)));
        match self.dtype {
            DType::U8 if max >= DARKEST_WHITE => (0.0, 255.0),
            _ if min >= 0.0 && max <= 1.0 => (0.0, 1.0),
            _ if min == max => (min.min(0.0), max.max(0.0)),
            _ => (min, max),
        }
    }

    pub fn png(&self, thumbnail: &Thumbnail, (black, white): (f64, f64)) -> Result<Vec<u8>> {
        let level = |value: f64| ((value - black) / (white - black) * 255.0).round() as u8;
        let is_colour = self.is_colour() || thumbnail.has_non_finite();
        let mut pixels = Vec::new();
        for pixel in thumbnail.0.chunks(self.values_per_pixel()) {
            if pixel.iter().all(|value| value.is_finite()) {
                let values = pixel.iter().cycle().take(if is_colour { 3 } else { 1 });
                pixels.extend(values.map(|&value| level(value)));
            } else {
                pixels.extend(NOT_FINITE_COLOUR);
            }
        }
        let ((width, height), mut png) = (self.size(), Vec::new());
        let mut encoder = png::Encoder::new(&mut png, width as u32, height as u32);
        encoder.set_color(if is_colour { png::ColorType::Rgb } else { png::ColorType::Grayscale });
        encoder
            .write_header()
            .and_then(|mut writer| writer.write_image_data(&pixels).and_then(|()| writer.finish()))
            .map_err(|cause| error!(InvalidInput, "cannot make a PNG: {cause}"))?;
        Ok(png)
    }
}
