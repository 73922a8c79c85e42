//! The video track of an MP4 file, as packets. Nothing here decodes.

mod framing;
mod write;

pub(crate) use write::Mp4Writer;

use std::io::{Read, Seek, SeekFrom};
use std::iter::repeat_n;
use std::path::Path;

use engine::model::limits::MAX_SOURCE_METADATA_BYTES;
use engine::model::{Error, Result, bail, error, memory};
use engine::system::panics;
use mp4_atom::{
    Atom, Codec, Header, Hvcc, Moov, ReadAtom, ReadFrom, Stbl, StszSamples, Trak, Visual,
};

use super::head;
use crate::containers::{SourceFile, open_file};

const MAX_FRAMES: u64 = 1 << 26;
const REMEDY: &str = "`ffmpeg -i OLD -c copy NEW.mp4` rewrites it as a plain MP4 file";
/// The parameter sets. The others are notes, which can be larger than a frame.
const NEEDED_HEVC_UNITS: std::ops::RangeInclusive<u8> = 32..=34;
const MPEG4_SEQUENCE_START: &[u8] = b"\0\0\x01\xb0";

/// What a decoder needs before any packet.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stream {
    pub codec: [u8; 4],
    pub configuration: Vec<u8>,
    pub height: usize,
    pub width: usize,
}

/// Where one packet is.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    offset: u64,
    pub len: u32,
    pub is_key: bool,
    /// When its frame is shown.
    pub seconds: f64,
}

pub(crate) struct Mp4 {
    file: SourceFile,
    file_bytes: u64,
    pub stream: Stream,
    /// Whether it has one channel of over 8 bits.
    pub is_deep_grey: bool,
    /// In the order in which they are decoded.
    pub samples: Vec<Sample>,
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(InvalidInput, "its index of frames is damaged or cut off: {cause}")
}

impl Mp4 {
    pub fn open(path: &Path) -> Result<Self> {
        if head(path)?.get(4..8).is_none_or(|kind| ![b"ftyp", b"moov"].iter().any(|k| kind == *k)) {
            bail!(InvalidInput, "it is no MP4 file; if it is another kind of video, {REMEDY}");
        }
        let mut file = open_file(path)?;
        let file_bytes = file.size()?;
        let moov = panics::caught(|| read_index(&mut file, file_bytes)).map_err(malformed)??;
        let Some(track) = moov.trak.iter().find(|track| track.mdia.hdlr.handler == b"vide".into())
        else {
            bail!(InvalidInput, "it has no video track");
        };
        if moov.mvex.is_some() {
            bail!(InvalidInput, "it is fragmented; {REMEDY}");
        } else if track.tkhd.matrix.a <= 0 || track.tkhd.matrix.d <= 0 {
            bail!(InvalidInput, "its frames are to be shown turned or mirrored; encode it again");
        }
        let (stream, is_deep_grey) = stream_of(&track.mdia.minf.stbl)?;
        let samples = samples_of(track, moov.mvhd.timescale, file_bytes)?;
        Ok(Self { file, file_bytes, stream, is_deep_grey, samples })
    }

    /// Also checks that it is made of whole units.
    pub fn packet(&mut self, number: usize) -> Result<Vec<u8>> {
        let Sample { offset, len, .. } = self.samples[number];
        if offset.saturating_add(len.into()) > self.file_bytes {
            bail!(InvalidInput, "the file is cut off before it, at byte {}", self.file_bytes);
        }
        let mut packet = memory::with_capacity(len as usize)?;
        self.file.seek(SeekFrom::Start(offset))?;
        (&mut self.file).take(len.into()).read_to_end(&mut packet)?;
        if packet.len() != len as usize || !framing::is_whole(&packet, &self.stream) {
            bail!(InvalidInput, "its packet, at byte {offset}, is damaged");
        }
        Ok(packet)
    }
}

fn read_index(file: &mut SourceFile, file_bytes: u64) -> Result<Moov> {
    while let Some(header) = Option::<Header>::read_from(file).map_err(malformed)? {
        let (start, len) = (file.stream_position()?, header.size.map(|size| size as u64));
        let Some(len) = len.filter(|&len| len <= file_bytes.saturating_sub(start)) else { break };
        if header.kind == Moov::KIND && len <= MAX_SOURCE_METADATA_BYTES {
            return Moov::read_atom(&header, file).map_err(malformed);
        }
        file.seek(SeekFrom::Start(start + len))?;
    }
    bail!(InvalidInput, "it has no index of its frames, so it is cut off or was never finished")
}

fn body_of(atom: &impl Atom) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    atom.encode_body(&mut body).map_err(malformed).map(|()| body)
}

fn stream_of(tables: &Stbl) -> Result<(Stream, bool)> {
    let stream = |codec: &[u8; 4], visual: &Visual, configuration| {
        let (height, width) = (visual.height.into(), visual.width.into());
        Stream { codec: *codec, configuration, height, width }
    };
    let hevc = |codec, visual, given: &Hvcc| {
        let mut kept = given.clone();
        kept.arrays.retain(|units| NEEDED_HEVC_UNITS.contains(&units.nal_unit_type));
        let is_deep_grey = kept.chroma_format_idc == 0 && kept.bit_depth_luma_minus8 > 0;
        Ok((stream(codec, visual, body_of(&kept)?), is_deep_grey))
    };
    match &tables.stsd.codecs[..] {
        [Codec::Av01(av1)] => {
            let is_deep_grey = av1.av1c.monochrome && av1.av1c.high_bitdepth;
            Ok((stream(b"av01", &av1.visual, body_of(&av1.av1c)?), is_deep_grey))
        }
        [Codec::Avc1(avc)] => Ok((stream(b"avc1", &avc.visual, body_of(&avc.avcc)?), false)),
        [Codec::Avc3(avc)] => Ok((stream(b"avc3", &avc.visual, body_of(&avc.avcc)?), false)),
        [Codec::Hvc1(entry)] => hevc(b"hvc1", &entry.visual, &entry.hvcc),
        [Codec::Hev1(entry)] => hevc(b"hev1", &entry.visual, &entry.hvcc),
        [Codec::Vp09(vp9)] => Ok((stream(b"vp09", &vp9.visual, body_of(&vp9.vpcc)?), false)),
        // What OpenCV writes by default.
        [Codec::Unknown(kind, body)] if *kind == b"mp4v".into() => {
            let visual = mp4_atom::Decode::decode(&mut &body[..]).map_err(malformed)?;
            let start = body.windows(4).position(|bytes| bytes == MPEG4_SEQUENCE_START);
            Ok((stream(b"mp4v", &visual, body[start.unwrap_or(body.len())..].into()), false))
        }
        _ => bail!(
            InvalidInput,
            "it is not one stream of AV1, H.264, HEVC, VP9 or MPEG-4; encode it again as one of those"
        ),
    }
}

fn samples_of(track: &Trak, movie_timescale: u32, file_bytes: u64) -> Result<Vec<Sample>> {
    let tables = &track.mdia.minf.stbl;
    let (count, size_of): (u64, &dyn Fn(usize) -> u32) = match &tables.stsz.samples {
        StszSamples::Identical { count, size } => ((*count).into(), &|_| *size),
        StszSamples::Different { sizes } => (sizes.len() as u64, &|number| sizes[number]),
    };
    if !(1..=MAX_FRAMES.min(file_bytes)).contains(&count) {
        bail!(InvalidInput, "it has {count} frames; it must have from 1 to {MAX_FRAMES}");
    }
    let sample = |n| Sample { len: size_of(n), is_key: tables.stss.is_none(), ..Sample::default() };
    let mut samples = memory::collect((0..count as usize).map(sample))?;
    for &number in tables.stss.iter().flat_map(|keys| &keys.entries) {
        let key = samples.get_mut((number as usize).wrapping_sub(1));
        key.ok_or_else(|| malformed("a key frame is none of its frames"))?.is_key = true;
    }

    let short = tables.stco.iter().flat_map(|all| &all.entries).map(|&offset| u64::from(offset));
    let chunks = short.chain(tables.co64.iter().flat_map(|all| all.entries.iter().copied()));
    let (mut runs, mut per_chunk) = (tables.stsc.entries.iter().peekable(), 0);
    let mut unplaced = samples.iter_mut();
    for (mut offset, number) in chunks.zip(1..) {
        per_chunk = runs
            .next_if(|run| run.first_chunk <= number)
            .map_or(per_chunk, |run| run.samples_per_chunk);
        for sample in unplaced.by_ref().take(per_chunk as usize) {
            sample.offset = offset;
            offset = offset.saturating_add(sample.len.into());
        }
    }
    if unplaced.next().is_some() {
        return Err(malformed("it does not say where all of them are"));
    }

    let (timescale, start) =
        (f64::from(track.mdia.mdhd.timescale), start_of(track, movie_timescale)?);
    let mut durations = (tables.stts.entries.iter())
        .flat_map(|run| repeat_n(f64::from(run.sample_delta), run.sample_count as usize));
    let mut delays = (tables.ctts.iter().flat_map(|all| &all.entries))
        .flat_map(|run| repeat_n(run.sample_offset as f64, run.sample_count as usize));
    let mut decoded = 0.0;
    for sample in &mut samples {
        sample.seconds = start + (decoded + delays.next().unwrap_or(0.0)) / timescale;
        decoded += durations.next().ok_or_else(|| malformed("not all of them have a time"))?;
    }
    Ok(samples)
}

/// The time at which the track's own time 0 is shown.
fn start_of(track: &Trak, movie_timescale: u32) -> Result<f64> {
    let edits = track.edts.iter().flat_map(|edits| &edits.elst).flat_map(|list| &list.entries);
    let (mut delay, mut skipped) = (0.0, None);
    for edit in edits {
        match (edit.media_time, skipped) {
            (None, None) => delay += edit.segment_duration as f64 / f64::from(movie_timescale),
            (Some(time), None) => skipped = Some(time as f64),
            (None, Some(_)) => {}
            (Some(_), Some(_)) => bail!(InvalidInput, "it is edited from pieces; encode it again"),
        }
    }
    Ok(delay - skipped.unwrap_or(0.0) / f64::from(track.mdia.mdhd.timescale))
}
