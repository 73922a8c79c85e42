//! The decompressors that the Zarr library is given. Its own take whatever memory a chunk claims,
//! and would bring C and C++ copies of libraries that are here already.

use std::any::Any;
use std::borrow::Cow;
use std::io::{self, Read};
use std::sync::{Arc, Once};

use engine::model::limits::MAX_SOURCE_CHUNK_BYTES;
use engine::model::{Result, bail, memory};
use flate2::bufread::{GzDecoder, ZlibDecoder};
use zarrs::array::codec::api::{
    ArrayBytesRaw, BytesRepresentation, BytesToBytesCodecTraits, Codec, CodecError,
    CodecMetadataOptions, CodecOptions, CodecRuntimePluginV2, CodecRuntimePluginV3, CodecTraits,
    PartialDecoderCapability, PartialEncoderCapability, RecommendedConcurrency, register_codec_v2,
    register_codec_v3,
};
use zarrs::metadata::Configuration;
use zarrs::plugin::{ExtensionName, ZarrVersion};

use crate::containers::hdf5::decompress_blosc;
use crate::errors::unreadable;

/// What a codec may add to a chunk that it cannot compress, beside a small share of it.
const CODEC_BYTES: u64 = 1 << 16;
/// The library's registry is the whole process's, and a program may write Zarr with it too.
const OWN_PREFIX: &str = "replaydb.";

#[derive(Clone, Copy, Debug)]
struct Decompressor {
    name: &'static str,
    decode: fn(&[u8], Room) -> Result<Vec<u8>>,
}

const DECOMPRESSORS: [Decompressor; 6] = [
    Decompressor { name: "blosc", decode: blosc },
    Decompressor { name: "crc32c", decode: checked },
    Decompressor { name: "gzip", decode: |packed, room| room.fill("gzip", GzDecoder::new(packed)) },
    Decompressor { name: "lz4", decode: lz4 },
    Decompressor {
        name: "zlib",
        decode: |packed, room| room.fill("zlib", ZlibDecoder::new(packed)),
    },
    Decompressor {
        name: "zstd",
        decode: |packed, room| room.fill("Zstandard", zstd::Decoder::with_buffer(packed)?),
    },
];

/// The name by which the library finds our decompressor for a codec, if there is one.
pub(super) fn registered_name(codec: &str) -> Option<String> {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        for own in DECOMPRESSORS {
            let is_named = move |name: &str| name.strip_prefix(OWN_PREFIX) == Some(own.name);
            let create = move || Ok(Codec::BytesToBytes(Arc::new(own)));
            register_codec_v2(CodecRuntimePluginV2::new(is_named, move |_| create()));
            register_codec_v3(CodecRuntimePluginV3::new(is_named, move |_| create()));
        }
    });
    let codec = codec.strip_prefix("numcodecs.").unwrap_or(codec);
    DECOMPRESSORS.iter().any(|own| own.name == codec).then(|| format!("{OWN_PREFIX}{codec}"))
}

/// How large a chunk may turn out.
#[derive(Clone, Copy)]
struct Room {
    most_bytes: usize,
    /// 0 for strings, whose length only the chunk knows.
    expected_bytes: usize,
}

impl Room {
    fn check(self, bytes: usize) -> Result<()> {
        let most = self.most_bytes;
        if bytes > most {
            bail!(
                InvalidInput,
                "it is damaged: it unpacks to over the {most} bytes that it can have"
            );
        }
        Ok(())
    }

    fn fill(self, codec: &str, stream: impl Read) -> Result<Vec<u8>> {
        let mut chunk = memory::with_capacity(self.expected_bytes + 1)?;
        match stream.take(self.most_bytes as u64 + 1).read_to_end(&mut chunk) {
            Ok(bytes) => self.check(bytes).map(|()| chunk),
            Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => Err(cause.into()),
            Err(cause) => Err(unreadable(codec, &cause)),
        }
    }

    /// Room for the length that `packed` has in 32 bits at `offset`.
    fn claimed(self, packed: &[u8], offset: usize) -> Result<Vec<u8>> {
        let Some(bytes) = packed.get(offset..).and_then(<[u8]>::first_chunk) else {
            bail!(InvalidInput, "it is cut off");
        };
        let bytes = u32::from_le_bytes(*bytes) as usize;
        self.check(bytes).and_then(|()| memory::zeroed(bytes))
    }
}

fn blosc(packed: &[u8], room: Room) -> Result<Vec<u8>> {
    let mut chunk = room.claimed(packed, 4)?;
    decompress_blosc(packed, &mut chunk).map(|()| chunk)
}

/// Within a shard, the library's own would drop the checksum unseen.
fn checked(packed: &[u8], room: Room) -> Result<Vec<u8>> {
    match packed.split_last_chunk() {
        Some((chunk, sum)) if crc32c::crc32c(chunk).to_le_bytes() == *sum => {
            room.fill("Zarr", chunk)
        }
        _ => bail!(InvalidInput, "its checksum does not match, so it is cut off or damaged"),
    }
}

fn lz4(packed: &[u8], room: Room) -> Result<Vec<u8>> {
    let mut chunk = room.claimed(packed, 0)?;
    let written = lz4_flex::block::decompress_into(&packed[4..], &mut chunk);
    chunk.truncate(
        written.map_err(|cause| unreadable("LZ4", &io::Error::other(cause.to_string())))?,
    );
    Ok(chunk)
}

impl ExtensionName for Decompressor {
    fn name(&self, _: ZarrVersion) -> Option<Cow<'static, str>> {
        Some(format!("{OWN_PREFIX}{}", self.name).into())
    }
}

impl CodecTraits for Decompressor {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn configuration(&self, _: ZarrVersion, _: &CodecMetadataOptions) -> Option<Configuration> {
        Some(Configuration::default())
    }

    fn partial_decoder_capability(&self) -> PartialDecoderCapability {
        PartialDecoderCapability { partial_read: false, partial_decode: false }
    }

    fn partial_encoder_capability(&self) -> PartialEncoderCapability {
        PartialEncoderCapability { partial_encode: false }
    }
}

impl BytesToBytesCodecTraits for Decompressor {
    fn into_dyn(self: Arc<Self>) -> Arc<dyn BytesToBytesCodecTraits> {
        self
    }

    fn recommended_concurrency(
        &self,
        _: &BytesRepresentation,
    ) -> Result<RecommendedConcurrency, CodecError> {
        Ok(RecommendedConcurrency::new_maximum(1))
    }

    fn encoded_representation(&self, decoded: &BytesRepresentation) -> BytesRepresentation {
        decoded.size().map_or(BytesRepresentation::UnboundedSize, |bytes| {
            BytesRepresentation::BoundedSize(bytes.saturating_add(bytes / 4 + CODEC_BYTES))
        })
    }

    fn encode<'a>(
        &self,
        _: ArrayBytesRaw<'a>,
        _: &CodecOptions,
    ) -> Result<ArrayBytesRaw<'a>, CodecError> {
        Err(CodecError::Other("a source is only read".into()))
    }

    fn decode<'a>(
        &self,
        packed: ArrayBytesRaw<'a>,
        decoded: &BytesRepresentation,
        _: &CodecOptions,
    ) -> Result<ArrayBytesRaw<'a>, CodecError> {
        let most_bytes = decoded.size().unwrap_or(u64::MAX).min(MAX_SOURCE_CHUNK_BYTES) as usize;
        let is_fixed = matches!(decoded, BytesRepresentation::FixedSize(_));
        let room = Room { most_bytes, expected_bytes: if is_fixed { most_bytes } else { 0 } };
        // The library may copy it, and would abort if it could not.
        let chunk = (self.decode)(&packed, room).and_then(|c| memory::check(c.len()).map(|()| c));
        chunk.map(Cow::Owned).map_err(|error| CodecError::IOError(io::Error::other(error).into()))
    }
}
