//! Video as it is stored: in *packet groups*, each of which can be decoded without any other.
//!
//! A step's item is a label that names a group and a frame of it. The group itself follows the label
//! in at least one item of each array or chunk that names it.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, pod_collect_to_vec, pod_read_unaligned};
use xxhash_rust::xxh3::xxh3_128;

use crate::model::error::{Result, error};

const MAGIC: [u8; 4] = *b"\0vid";
pub const LABEL_BYTES: usize = size_of::<Label>();

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Label {
    magic: [u8; 4],
    /// The frame's place among the group's, in the order in which they are shown.
    pub position: u32,
    /// For errors: its episode, as the source numbers them.
    pub episode: u32,
    /// A hash of the group.
    pub group: [u8; 16],
}

impl Label {
    pub fn new(group: &[u8]) -> Self {
        Self { magic: MAGIC, position: 0, episode: 0, group: xxh3_128(group).to_le_bytes() }
    }

    pub fn at(self, position: u32) -> Self {
        Self { position, ..self }
    }

    /// `None` unless the item is a frame of a video.
    #[inline]
    pub fn of(item: &[u8]) -> Option<Self> {
        let label = item.get(..LABEL_BYTES).filter(|label| label.starts_with(&MAGIC));
        label.map(pod_read_unaligned)
    }

    /// An item. `group` is empty if another item has it.
    pub fn with(self, group: &[u8]) -> Vec<u8> {
        [bytes_of(&self), group].concat()
    }

    /// Its group, from the first of `items` that has it.
    pub fn group_in<'a>(self, mut items: impl Iterator<Item = &'a [u8]>) -> Option<&'a [u8]> {
        let has_group = |item: &&[u8]| {
            item.len() > LABEL_BYTES && Self::of(item).is_some_and(|own| own.group == self.group)
        };
        items.find(has_group).map(|item| &item[LABEL_BYTES..])
    }
}

/// How 12-bit levels stand for distances, which are in metres.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct DepthScale {
    pub least: f64,
    pub greatest: f64,
    pub shift: f64,
    /// 1 if levels are even in the logarithm of distance plus `shift`, and 0 if in the distance.
    pub is_logarithmic: u64,
}

impl DepthScale {
    const TOP_LEVEL: u16 = 4095;
    /// Each level becomes itself.
    pub const LEVELS: Self = Self { least: 0.0, greatest: 4.095, shift: 0.0, is_logarithmic: 0 };

    /// For each level. The steps are taken in float32, as LeRobot takes them.
    pub fn millimetres(self) -> Vec<u16> {
        let Self { least, greatest, shift, .. } = self;
        let is_logarithmic = self.is_logarithmic != 0;
        let [start, end] =
            [least, greatest].map(|edge| if is_logarithmic { (edge + shift).ln() } else { edge });
        let step = ((end - start) / f64::from(Self::TOP_LEVEL)) as f32;
        let distance = |level: u16| {
            let even = f32::from(level) * step + start as f32;
            let metres =
                if is_logarithmic { f64::from(even).exp() as f32 - shift as f32 } else { even };
            (metres.max(least as f32).min(greatest as f32) * 1000.0).round_ties_even() as u16
        };
        (0..=Self::TOP_LEVEL).map(distance).collect()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub bytes: &'a [u8],
    /// That of its frame.
    pub position: u32,
    pub is_key: bool,
}

#[derive(Clone, Debug)]
pub struct PacketGroup<'a> {
    /// As an MP4 file names it, such as `av01`.
    pub codec: [u8; 4],
    /// What that file has for the decoder.
    pub configuration: &'a [u8],
    pub depth: Option<DepthScale>,
    /// For errors: its file, and the number of its first frame in that file.
    pub origin: (&'a str, u32),
    /// How many frames are its own. Later positions are there only because these depend on them.
    pub frames: u32,
    /// In the order in which they are decoded. The first is a key frame, at position 0.
    pub packets: Vec<Packet<'a>>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    codec: [u8; 4],
    frames: u32,
    first_frame: u32,
    /// The lengths of the configuration, the depth scale, the origin and the packets' entries.
    sections: [u32; 4],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    len: u32,
    /// Twice the position, plus 1 for a key frame.
    place: u32,
}

impl<'a> PacketGroup<'a> {
    /// An item with it never has `pixel_bytes`, which would stand for pixels.
    pub fn to_bytes(&self, pixel_bytes: usize) -> Vec<u8> {
        let entry = |packet: &Packet| Entry {
            len: packet.bytes.len() as u32,
            place: packet.position << 1 | u32::from(packet.is_key),
        };
        let entries = Vec::from_iter(self.packets.iter().map(entry));
        let Self { codec, frames, origin: (origin, first_frame), .. } = *self;
        let sections: [&[u8]; 4] = [
            self.configuration,
            cast_slice(self.depth.as_slice()),
            origin.as_bytes(),
            cast_slice(&entries),
        ];
        let header =
            Header { codec, frames, first_frame, sections: sections.map(|all| all.len() as u32) };
        let packets = self.packets.iter().map(|packet| packet.bytes);
        let parts = [bytes_of(&header)].into_iter().chain(sections).chain(packets);
        let mut bytes = Vec::from_iter(parts).concat();
        bytes.extend((LABEL_BYTES + bytes.len() == pixel_bytes).then_some(0));
        bytes
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self::try_parse(bytes).ok_or_else(|| error!(Corrupt, "a frame lacks its video's packets"))
    }

    fn try_parse(mut bytes: &'a [u8]) -> Option<Self> {
        let mut take = |len: u32| bytes.split_off(..len as usize);
        let Header { codec, frames, first_frame, sections } =
            pod_read_unaligned(take(size_of::<Header>() as u32)?);
        let [configuration, depth, origin, entries] = sections.map(&mut take);
        let packet = |Entry { len, place }| {
            Some(Packet { bytes: take(len)?, position: place >> 1, is_key: place & 1 != 0 })
        };
        let packets =
            pod_collect_to_vec(entries?).into_iter().map(packet).collect::<Option<_>>()?;
        let origin = (str::from_utf8(origin?).ok()?, first_frame);
        let depth = bytemuck::try_pod_read_unaligned(depth?).ok();
        Some(Self { codec, configuration: configuration?, depth, origin, frames, packets })
    }
}
