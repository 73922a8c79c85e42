//! A video's frames by their times, as the packet groups that a table stores.

use std::ops::Range;
use std::path::Path;

use engine::model::image::{DepthScale, Label, Packet, PacketGroup};
use engine::model::limits::MAX_VALUE_BYTES;
use engine::model::{Context, DType, Field, Result, bail};

use crate::containers::mp4::{Mp4, Stream};

/// Where frames depend on the key frame after them, a group stores that too. So it then takes in
/// several key frames' worth.
const KEYS_PER_OPEN_GROUP: usize = 8;
/// Any smaller frame could be taken for a label.
const FEWEST_PIXELS: usize = 16;

pub(super) struct Video {
    pub name: String,
    file: Mp4,
    /// The packet of each frame, and the frame of each packet.
    packets: Vec<u32>,
    frames: Vec<u32>,
    /// The packet that each group starts with.
    starts: Vec<u32>,
    last_group: Option<ReadGroup>,
}

struct ReadGroup {
    frames: Range<u32>,
    label: Label,
    bytes: Vec<u8>,
}

impl Video {
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let file = Mp4::open(&folder.join(name))?;
        let samples = &file.samples;
        let mut packets = Vec::from_iter(0..samples.len() as u32);
        packets
            .sort_by(|&a, &b| samples[a as usize].seconds.total_cmp(&samples[b as usize].seconds));
        let mut frames = vec![0; samples.len()];
        packets.iter().zip(0..).for_each(|(&packet, frame)| frames[packet as usize] = frame);
        let (mut starts, mut keys) = (Vec::new(), 0);
        for key in (0..samples.len()).filter(|&packet| samples[packet].is_key) {
            let is_open = frames.get(key + 1).is_some_and(|&next| next < frames[key]);
            keys += 1;
            if !is_open || starts.is_empty() || keys >= KEYS_PER_OPEN_GROUP {
                starts.push(key as u32);
                keys = 0;
            }
        }
        if !starts.is_sorted_by_key(|&key| frames[key as usize]) {
            bail!(InvalidInput, "its key frames are not in order of time");
        }
        Ok(Self { name: name.into(), file, packets, frames, starts, last_group: None })
    }

    /// Whether it has one channel of over 8 bits.
    pub fn is_deep_grey(&self) -> bool {
        self.file.is_deep_grey
    }

    pub fn field(&self, name: &str, is_depth: bool) -> Result<Field> {
        let Stream { height, width, .. } = self.file.stream;
        if height * width < FEWEST_PIXELS {
            bail!(InvalidInput, "its frames are {height} x {width}, under {FEWEST_PIXELS} pixels");
        }
        let (dtype, channels) = if is_depth { (DType::U16, 1) } else { (DType::U8, 3) };
        Ok(Field { is_encoded: true, ..Field::new(name, dtype, &[height, width, channels]) })
    }

    /// The frame nearest to `seconds`, and how far off it is.
    pub fn frame_at(&self, seconds: f64) -> (u32, f64) {
        let time = |packet: &u32| self.file.samples[*packet as usize].seconds;
        let later = self.packets.partition_point(|packet| time(packet) < seconds);
        let [before, after] = [later.saturating_sub(1), later.min(self.packets.len() - 1)]
            .map(|frame| (frame as u32, (time(&self.packets[frame]) - seconds).abs()));
        if before.1 < after.1 { before } else { after }
    }

    /// A frame's label, and its group.
    pub fn read(
        &mut self,
        (episode, frame): (u64, u32),
        field: &Field,
        depth: Option<DepthScale>,
    ) -> Result<(Label, &[u8])> {
        let has_it = |last: &ReadGroup| last.frames.contains(&frame);
        let known = self.last_group.take().filter(has_it);
        let group = known.map_or_else(|| self.read_group(frame, field, depth), Ok)?;
        let group = self.last_group.insert(group);
        let mut label = group.label.at(frame - group.frames.start);
        label.episode = episode as u32;
        Ok((label, &group.bytes))
    }

    fn read_group(
        &mut self,
        frame: u32,
        field: &Field,
        depth: Option<DepthScale>,
    ) -> Result<ReadGroup> {
        let frame_of = |packet: &u32| self.frames[*packet as usize];
        let next = self.starts.partition_point(|key| frame_of(key) <= frame);
        let Some(&key) = self.starts.get(next.wrapping_sub(1)) else {
            bail!(InvalidInput, "frame {frame}: no key frame comes before it");
        };
        let own = frame_of(&key)..self.starts.get(next).map_or(self.frames.len() as u32, frame_of);
        let own_packets = &self.packets[own.start as usize..own.end as usize];
        let last = own_packets.iter().max().copied().unwrap_or(key);
        // What is shown before the key frame is the earlier group's.
        let needed = Vec::from_iter((key..=last).filter(|packet| frame_of(packet) >= own.start));
        let len = |&packet: &u32| u64::from(self.file.samples[packet as usize].len);
        if needed.iter().map(len).sum::<u64>() > MAX_VALUE_BYTES as u64 {
            bail!(
                InvalidInput,
                "frame {frame}: it needs over {MAX_VALUE_BYTES} bytes of packets, which is the \
                 limit; encode the video again with more key frames"
            );
        }
        let mut contents = Vec::new();
        for &packet in &needed {
            let frame = self.frames[packet as usize];
            contents.push(self.file.packet(packet as usize).at(|| format!("frame {frame}"))?);
        }
        let packets = needed.iter().zip(&contents).map(|(&packet, bytes)| Packet {
            bytes,
            position: self.frames[packet as usize] - own.start,
            is_key: self.file.samples[packet as usize].is_key,
        });
        let group = PacketGroup {
            codec: self.file.stream.codec,
            configuration: &self.file.stream.configuration,
            depth,
            origin: (&self.name, own.start),
            frames: own.len() as u32,
            packets: packets.collect(),
        };
        let bytes = group.to_bytes(field.width().unwrap_or(0));
        Ok(ReadGroup { frames: own, label: Label::new(&bytes), bytes })
    }
}
