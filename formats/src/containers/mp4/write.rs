//! Writing packets as an MP4 file whose frames are evenly spaced.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use engine::model::{Result, error};
use mp4_atom::*;

use super::Stream;

const FILE_TYPE: &[u8] = b"\0\0\0\x14ftypisom\0\0\x02\0isom";
/// With a length of 64 bits to follow.
const PACKETS_HEADER: &[u8] = b"\0\0\0\x01mdat";
const FIRST_PACKET: u64 = (FILE_TYPE.len() + PACKETS_HEADER.len() + size_of::<u64>()) as u64;

pub(crate) struct Mp4Writer {
    file: BufWriter<File>,
    pub stream: Stream,
    codec: Codec,
    pub bytes: u64,
    /// For each packet: its length, the number of its frame, and whether that is a key frame.
    packets: Vec<(u32, u32, bool)>,
}

impl Mp4Writer {
    /// `None` for a codec that it cannot write.
    pub fn create(path: &Path, stream: Stream) -> Result<Option<Self>> {
        let Some(codec) = codec_of(&stream) else { return Ok(None) };
        let mut file = BufWriter::new(File::create_new(path)?);
        file.write_all(&[FILE_TYPE, PACKETS_HEADER, &[0; 8]].concat())?;
        Ok(Some(Self { file, stream, codec, bytes: 0, packets: Vec::new() }))
    }

    pub fn frames(&self) -> u32 {
        self.packets.len() as u32
    }

    pub fn push(&mut self, packet: &[u8], frame: u32, is_key: bool) -> Result<()> {
        self.packets.push((packet.len() as u32, frame, is_key));
        self.bytes += packet.len() as u64;
        Ok(self.file.write_all(packet)?)
    }

    pub fn finish(mut self, frames_per_second: f64) -> Result<()> {
        let mut index = Vec::new();
        let encoded = self.index(frames_per_second).encode(&mut index);
        encoded.map_err(|cause| error!(Io, "writing MP4 failed: {cause}"))?;
        self.file.write_all(&index)?;
        self.file.seek(SeekFrom::Start(FIRST_PACKET - size_of::<u64>() as u64))?;
        self.file.write_all(&(FIRST_PACKET - FILE_TYPE.len() as u64 + self.bytes).to_be_bytes())?;
        Ok(self.file.flush()?)
    }

    fn index(&self, frames_per_second: f64) -> Moov {
        let frame_ticks = ticks_per_frame(frames_per_second);
        let (count, ticks) = (self.frames(), i64::from(frame_ticks));
        let timescale = (frames_per_second * f64::from(frame_ticks)).round() as u32;
        let duration = u64::from(count) * u64::from(frame_ticks);
        // No frame may be shown before it is decoded, so all are shown later, and an edit undoes that.
        let delays = || self.packets.iter().zip(0..).map(|(own, number)| i64::from(own.1) - number);
        let lead = -delays().min().unwrap_or(0).min(0);
        let delay = |delay| CttsEntry { sample_count: 1, sample_offset: (delay + lead) * ticks };
        let keys = self.packets.iter().zip(1..).filter(|(own, _)| own.2).map(|(_, number)| number);
        let sizes = self.packets.iter().map(|own| own.0).collect();
        let chunk =
            StscEntry { first_chunk: 1, samples_per_chunk: count, sample_description_index: 1 };
        let stbl = Stbl {
            stsd: Stsd { codecs: vec![self.codec.clone()] },
            stts: Stts {
                entries: vec![SttsEntry { sample_count: count, sample_delta: frame_ticks }],
            },
            ctts: (lead > 0).then(|| Ctts { entries: delays().map(delay).collect() }),
            stss: Some(Stss { entries: keys.collect() }),
            stsc: Stsc { entries: vec![chunk] },
            stsz: Stsz { samples: StszSamples::Different { sizes } },
            co64: Some(Co64 { entries: vec![FIRST_PACKET] }),
            ..Stbl::default()
        };
        let dinf = Dinf { dref: Dref { entries: vec![DrefEntry::Url(Url::default())] } };
        let edit = ElstEntry {
            segment_duration: duration,
            media_time: Some((lead * ticks) as u64),
            media_rate: 1.into(),
        };
        let (height, width) =
            ((self.stream.height as u16).into(), (self.stream.width as u16).into());
        let track = Trak {
            tkhd: Tkhd {
                track_id: 1,
                duration,
                enabled: true,
                in_movie: true,
                width,
                height,
                ..Tkhd::default()
            },
            edts: Some(Edts { elst: Some(Elst { entries: vec![edit] }) }),
            mdia: Mdia {
                mdhd: Mdhd { timescale, duration, language: "und".into(), ..Mdhd::default() },
                hdlr: Hdlr { handler: b"vide".into(), name: String::new() },
                minf: Minf { vmhd: Some(Vmhd::default()), dinf, stbl, ..Minf::default() },
            },
            ..Trak::default()
        };
        let mvhd =
            Mvhd { timescale, duration, rate: 1.into(), next_track_id: 2, ..Mvhd::default() };
        Moov { mvhd, trak: vec![track], ..Moov::default() }
    }
}

/// A second must be a whole number of ticks too, or times drift at rates such as 30000/1001.
fn ticks_per_frame(frames_per_second: f64) -> u32 {
    let drift = |&ticks: &u32| {
        let second = frames_per_second * f64::from(ticks);
        ((second - second.round()).abs() * 1e9) as u64
    };
    (1000..2000).min_by_key(drift).unwrap_or(1000)
}

fn codec_of(stream: &Stream) -> Option<Codec> {
    fn parsed<A: Atom>(stream: &Stream) -> Option<A> {
        A::decode_body(&mut &stream.configuration[..]).ok()
    }
    let (height, width) = (stream.height.try_into().ok()?, stream.width.try_into().ok()?);
    let visual = Visual { data_reference_index: 1, width, height, ..Visual::default() };
    Some(match &stream.codec {
        b"av01" => Av01 { visual, av1c: parsed(stream)?, ..Av01::default() }.into(),
        b"avc1" => Avc1 { visual, avcc: parsed(stream)?, ..Avc1::default() }.into(),
        b"avc3" => Avc3 { visual, avcc: parsed(stream)?, ..Avc3::default() }.into(),
        b"hvc1" => Hvc1 { visual, hvcc: parsed(stream)?, ..Hvc1::default() }.into(),
        b"hev1" => Hev1 { visual, hvcc: parsed(stream)?, ..Hev1::default() }.into(),
        b"vp09" => Vp09 { visual, vpcc: parsed(stream)?, ..Vp09::default() }.into(),
        _ => return None,
    })
}
