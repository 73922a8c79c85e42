//! Decoding the frames of a packet group, with decoders that are kept from batch to batch.

use std::ffi::CStr;

use parking_lot::Mutex;

use super::packets::{DepthScale, Label, PacketGroup};
use crate::model::error::{Context, Error, Result, error};
use crate::model::schema::Field;
use crate::system::ffmpeg::{Decoder, Failure, PixelFormat, Received};
use crate::system::process::PerProcess;

/// Beyond those at work, so many may wait in the middle of a group, for a scan to come back.
const MOST_PAUSED: usize = 6;
/// With fewer packets behind it, starting again costs little.
const PACKETS_WORTH_A_PAUSE: usize = 4;
const HOW_TO_INSTALL: &str = "`pip install 'replaydb[video]'` brings a decoder, and so does the \
    system's FFmpeg; other fields can be read without one";

static IDLE: PerProcess<Mutex<Vec<Player>>> = PerProcess::new();

/// `None` for a codec that cannot be stored.
pub fn decoder_name(codec: [u8; 4]) -> Option<&'static CStr> {
    Some(match &codec {
        b"av01" => c"libdav1d",
        b"avc1" | b"avc3" => c"h264",
        b"hvc1" | b"hev1" => c"hevc",
        b"vp09" => c"vp9",
        b"mp4v" => c"mpeg4",
        _ => return None,
    })
}

/// A decoder, and how far it has come.
pub(super) struct Player {
    decoder: Decoder,
    /// The codec, its configuration and the size of a frame.
    stream: ([u8; 4], Vec<u8>, (usize, usize)),
    millimetres: Option<(DepthScale, Vec<u16>)>,
    place: Option<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    group: [u8; 16],
    /// The position of the key frame that it has started at.
    start: u32,
    next_packet: usize,
    next_position: u32,
}

/// Calls `show` for each frame on the way to the `wanted` ones, whose positions ascend, and for those.
pub(super) fn play(
    group: &PacketGroup<'_>,
    field: &Field,
    wanted: &[Label],
    mut show: impl FnMut(u32, &mut Player) -> Result<()>,
) -> Result<()> {
    let (mut player, (file, first_frame)) = (None, group.origin);
    for &label in wanted {
        let mut reach = || {
            let taken = player.take().map_or_else(|| Player::take(label, group, field), Ok)?;
            player.insert(taken).reach(label, group, &mut show)
        };
        let frame = first_frame.saturating_add(label.position);
        reach().at(|| format!("{file}: episode {}, frame {frame}", label.episode))?;
    }
    player.into_iter().for_each(|player| player.put_back(group));
    Ok(())
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Absent(cause) => {
                error!(Unsupported, "it is video, and {cause}; {HOW_TO_INSTALL}")
            }
            Failure::Refused(cause) => error!(InvalidInput, "the video is damaged: {cause}"),
        }
    }
}

impl Player {
    fn take(label: Label, group: &PacketGroup<'_>, field: &Field) -> Result<Self> {
        let size @ (height, width) = (field.shape[0], field.shape[1]);
        let mut idle = IDLE.get().lock();
        let fits = |player: &Self| {
            let (codec, configuration, own_size) = &player.stream;
            (*codec, &configuration[..], *own_size) == (group.codec, group.configuration, size)
        };
        let is_before = |at: Place| at.group == label.group && at.next_position <= label.position;
        let is_crowded = idle.iter().filter(|player| player.place.is_some()).count() >= MOST_PAUSED;
        let paused = idle.iter().position(|own| fits(own) && own.place.is_some_and(is_before));
        let free = || idle.iter().position(|own| fits(own) && (own.place.is_none() || is_crowded));
        if let Some(found) = paused.or_else(free) {
            return Ok(idle.remove(found));
        }
        drop(idle);
        let unknown = || error!(Unsupported, "its video codec needs a newer replaydb");
        let name = decoder_name(group.codec).ok_or_else(unknown)?;
        // Codecs round a frame up to whole blocks.
        let decoder = Decoder::new(name, group.configuration, (height + 256) * (width + 256))?;
        let stream = (group.codec, group.configuration.into(), size);
        Ok(Self { decoder, stream, millimetres: None, place: None })
    }

    fn put_back(mut self, group: &PacketGroup<'_>) {
        self.place.take_if(|place| {
            place.next_position >= group.frames || place.next_packet < PACKETS_WORTH_A_PAUSE
        });
        let mut idle = IDLE.get().lock();
        idle.push(self);
        if idle.len() > MOST_PAUSED + rayon::current_num_threads() {
            idle.remove(0);
        }
    }

    fn reach(
        &mut self,
        label: Label,
        group: &PacketGroup<'_>,
        show: &mut impl FnMut(u32, &mut Self) -> Result<()>,
    ) -> Result<()> {
        let (packets, position) = (&group.packets, label.position);
        let lost = || error!(InvalidInput, "the video is damaged: its packets give no such frame");
        let key = packets.iter().rposition(|packet| packet.is_key && packet.position <= position);
        let key = key.ok_or_else(lost)?;
        let goes_on = |at: &Place| {
            at.group == label.group && at.next_position <= position && at.next_packet >= key
        };
        let mut at = self.place.take().filter(goes_on).unwrap_or_else(|| {
            self.decoder.reset();
            let start = packets[key].position;
            Place { group: label.group, start, next_packet: key, next_position: start }
        });
        if self.millimetres.as_ref().map(|known| known.0) != group.depth {
            self.millimetres = group.depth.map(|scale| (scale, scale.millimetres()));
        }
        while at.next_position <= position {
            match self.decoder.receive()? {
                Received::Frame(number) if number == at.next_position => {
                    show(at.next_position, self)?;
                    at.next_position += 1;
                }
                Received::NeedsPacket if at.next_packet <= packets.len() => {
                    let packet = packets.get(at.next_packet);
                    at.next_packet += 1;
                    // A frame that is shown before the key frame depends on what came before that.
                    if packet.is_none_or(|packet| packet.position >= at.start) {
                        self.decoder.send(packet.map(|own| (own.bytes, own.position)))?;
                    }
                }
                _ => return Err(lost()),
            }
        }
        self.place = Some(at);
        Ok(())
    }

    /// The pixels of the frame that is being shown.
    pub fn copy_frame(&mut self, out: &mut [u8]) -> Result<()> {
        let size = self.stream.2;
        let Some((_, millimetres)) = &self.millimetres else {
            return Ok(self.decoder.copy_frame(size, PixelFormat::Rgb, out)?);
        };
        self.decoder.copy_frame(size, PixelFormat::Grey12, out)?;
        for value in out.as_chunks_mut().0 {
            let level = usize::from(u16::from_le_bytes(*value)).min(millimetres.len() - 1);
            *value = millimetres[level].to_le_bytes();
        }
        Ok(())
    }
}
