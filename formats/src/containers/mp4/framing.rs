//! What can be told of a packet without decoding it: whether its units' lengths add up.

use super::Stream;

pub(super) fn is_whole(mut packet: &[u8], stream: &Stream) -> bool {
    let length_bytes =
        |at: usize| stream.configuration.get(at).map_or(4, |b| 1 + usize::from(b & 3));
    let skip_unit = |packet: &mut &[u8]| match &stream.codec {
        b"av01" => skip_av1_unit(packet),
        b"avc1" | b"avc3" => skip_nal_unit(packet, length_bytes(4)),
        b"hvc1" | b"hev1" => skip_nal_unit(packet, length_bytes(21)),
        // These have no lengths, and start with a marker.
        b"vp09" => std::mem::take(packet).first().filter(|&first| first >> 6 == 2).map(drop),
        _ => std::mem::take(packet).starts_with(b"\0\0\x01").then_some(()),
    };
    while skip_unit(&mut packet).is_some() {
        if packet.is_empty() {
            return true;
        }
    }
    false
}

fn skip_nal_unit(packet: &mut &[u8], length_bytes: usize) -> Option<()> {
    let len = packet.split_off(..length_bytes)?.iter().fold(0, |len, &b| len << 8 | usize::from(b));
    // Its first bit is always 0.
    let (first, rest) = packet.split_off(..len)?.split_first()?;
    (first & 0x80 == 0 && !is_wiped(rest)).then_some(())
}

fn skip_av1_unit(packet: &mut &[u8]) -> Option<()> {
    const IS_EXTENDED: u8 = 4;
    const HAS_LENGTH: u8 = 2;
    let header = *packet.split_off_first().filter(|&header| matches!(header >> 3, 1..=8 | 15))?;
    packet.split_off(..usize::from(header & IS_EXTENDED != 0))?;
    let mut len = if header & HAS_LENGTH == 0 { packet.len() } else { 0 };
    for shift in (0..56).step_by(7).take_while(|_| header & HAS_LENGTH != 0) {
        let byte = packet.split_off_first()?;
        len |= usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            break;
        }
    }
    let is_padding = header >> 3 == 15;
    packet.split_off(..len).filter(|unit| is_padding || !is_wiped(unit)).map(drop)
}

/// Whether it has as many zeros in a row as an unfinished download leaves, and no coder writes.
fn is_wiped(unit: &[u8]) -> bool {
    unit.as_chunks::<512>().0.contains(&[0; 512])
}
