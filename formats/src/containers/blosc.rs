//! Blosc 1: a chunk in blocks, each shuffled and then compressed, whole or in a stream for each
//! byte of an element.
//!
//! The C library needs CMake, and its Rust ports undo the bit shuffle as Blosc 2 does, which gives
//! wrong values where a block's length is no multiple of eight elements.

use std::io::Read;

use engine::model::{Result, bail, error, memory};

const HEADER_BYTES: usize = 16;
const BYTE_SHUFFLE: u8 = 1;
const UNCOMPRESSED: u8 = 2;
const BIT_SHUFFLE: u8 = 4;
const UNSPLIT: u8 = 16;
const MAX_STREAMS: usize = 16;
const MIN_STREAM_BYTES: usize = 128;

type Decompress = fn(&[u8], &mut [u8]) -> Option<usize>;

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// `len` is the size that the chunk must have.
pub(super) fn decompress(packed: &[u8], len: usize) -> Result<Vec<u8>> {
    let codec: Decompress = match packed.get(2).map_or(0, |flags| flags >> 5) {
        0 => blosclz,
        1 => |packed, out| lz4_flex::block::decompress_into(packed, out).ok(),
        3 => |packed, out| {
            flate2::bufread::ZlibDecoder::new(packed).read_exact(out).ok().map(|()| out.len())
        },
        4 => |packed, out| zstd::bulk::decompress_to_buffer(packed, out).ok(),
        _ => bail!(
            InvalidInput,
            "it is compressed by Snappy, or another codec that Blosc no longer has"
        ),
    };
    let mut chunk = memory::zeroed(len)?;
    fill(packed, codec, &mut chunk)
        .map(|()| chunk)
        .ok_or_else(|| error!(InvalidInput, "it is cut off or damaged"))
}

fn fill(packed: &[u8], codec: Decompress, chunk: &mut [u8]) -> Option<()> {
    let (&[version, _, flags, size], block_bytes) = (packed.first_chunk()?, number(packed, 8)?);
    let (size, lengths) = (usize::from(size), (number(packed, 4)?, number(packed, 12)?));
    if version > 2 || size == 0 || block_bytes == 0 || lengths != (chunk.len(), packed.len()) {
        return None;
    }
    if flags & UNCOMPRESSED != 0 {
        chunk.copy_from_slice(packed.get(HEADER_BYTES..HEADER_BYTES + chunk.len())?);
        return Some(());
    }
    let mut shuffled = Vec::new();
    for (index, block) in chunk.chunks_mut(block_bytes).enumerate() {
        let elements = block.len() / size;
        let is_split = flags & UNSPLIT == 0
            && size <= MAX_STREAMS
            && elements >= MIN_STREAM_BYTES
            && block.len() == block_bytes;
        let stream_bytes = if is_split { elements } else { block.len() };
        let mut rest = packed.get(number(packed, HEADER_BYTES + 4 * index)?..)?;
        for out in block.chunks_mut(stream_bytes) {
            let len = number(rest.split_off(..4)?, 0)?;
            match rest.split_off(..len)? {
                stream if len == out.len() => out.copy_from_slice(stream),
                stream => codec(stream, out).filter(|&written| written == out.len()).map(drop)?,
            }
        }
        let unshuffle = match flags {
            _ if elements == 0 => continue,
            _ if flags & BYTE_SHUFFLE != 0 && size > 1 => unshuffle_bytes,
            _ if flags & BIT_SHUFFLE != 0 && elements.is_multiple_of(8) => unshuffle_bits,
            _ => continue,
        };
        block[..elements * size].clone_into(&mut shuffled);
        unshuffle(&shuffled, size, block);
    }
    Some(())
}

/// `shuffled` has all the elements' first bytes, then all their second bytes, and so on.
fn unshuffle_bytes(shuffled: &[u8], size: usize, out: &mut [u8]) {
    for (position, plane) in shuffled.chunks_exact(shuffled.len() / size).enumerate() {
        out.chunks_exact_mut(size).zip(plane).for_each(|(element, &byte)| element[position] = byte);
    }
}

/// The same with bits, from the lowest on.
fn unshuffle_bits(shuffled: &[u8], size: usize, out: &mut [u8]) {
    let plane_bytes = shuffled.len() / size / 8;
    for (position, planes) in shuffled.chunks_exact(8 * plane_bytes).enumerate() {
        for (group, elements) in out.chunks_exact_mut(8 * size).take(plane_bytes).enumerate() {
            let mut bits =
                u64::from_le_bytes(std::array::from_fn(|bit| planes[bit * plane_bytes + group]));
            // Transposes eight by eight bits.
            for (shift, mask) in
                [(7, 0x00aa_00aa_00aa_00aa), (14, 0x0000_cccc_0000_cccc), (28, 0xf0f0_f0f0)]
            {
                let swapped = (bits ^ (bits >> shift)) & mask;
                bits ^= swapped ^ (swapped << shift);
            }
            let elements = elements.chunks_exact_mut(size).zip(bits.to_le_bytes());
            elements.for_each(|(element, byte)| element[position] = byte);
        }
    }
}

/// Each control byte announces literals, or a copy of earlier output.
fn blosclz(mut packed: &[u8], out: &mut [u8]) -> Option<usize> {
    const NEAR: usize = 8191;
    let next = |packed: &mut &[u8]| packed.split_off_first().map(|&byte| usize::from(byte));
    let (mut control, mut written) = (next(&mut packed).map(|first| first & 31), 0);
    while let Some(byte) = control {
        let mut len = if byte < 32 { byte + 1 } else { (byte >> 5) + 2 };
        if byte < 32 {
            out.get_mut(written..written + len)?.copy_from_slice(packed.split_off(..len)?);
        } else {
            let mut is_longer = byte >> 5 == 7;
            while is_longer {
                let more = next(&mut packed)?;
                (len, is_longer) = (len + more, more == 255);
            }
            let mut distance = (byte & 31) << 8 | next(&mut packed)?;
            if distance == NEAR {
                distance += next(&mut packed)? << 8 | next(&mut packed)?;
            }
            let copied = out.get_mut(written.checked_sub(distance + 1)?..written + len)?;
            (0..len).for_each(|index| copied[index + distance + 1] = copied[index]);
        }
        (control, written) = (next(&mut packed), written + len);
    }
    Some(written)
}
