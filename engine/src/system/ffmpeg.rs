//! FFmpeg's decoders, from libraries that are loaded when the first video is read. Nothing of FFmpeg
//! is linked or shipped, so a program without video needs none of it.
//!
//! Only calls and leading struct members are used that are the same in all of `VERSIONS`.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsString, c_char, c_int, c_uint, c_void};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;

/// Of libavcodec: FFmpeg 5 to 9.
const VERSIONS: RangeInclusive<u32> = 59..=63;
const FOLDER_VARIABLE: &str = "REPLAYDB_FFMPEG_LIBRARIES";
/// Decoders and converters read and write past the ends of their buffers.
const PADDING: usize = 64;
const END_OF_FILE: c_int = -i32::from_le_bytes(*b"EOF ");
const TRY_AGAIN: c_int = if cfg!(target_vendor = "apple") { -35 } else { -11 };
const SWS_BILINEAR: c_int = 2;
const FULL_RANGE: i64 = 2;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();
static LOADED: OnceLock<Calls> = OnceLock::new();

/// For the Python package: where to look before the system's own folders.
pub fn look_in(folder: PathBuf) {
    FOLDER.get_or_init(|| folder);
}

type Opaque = *mut c_void;

#[repr(C)]
struct Parameters {
    codec_type: c_int,
    codec_id: c_int,
    codec_tag: u32,
    extradata: *mut u8,
    extradata_size: c_int,
}

#[repr(C)]
struct Packet {
    buffer: Opaque,
    pts: i64,
    dts: i64,
    data: *mut u8,
}

#[repr(C)]
struct Frame {
    data: [*const u8; 8],
    line_bytes: [c_int; 8],
    extended_data: Opaque,
    width: c_int,
    height: c_int,
    samples: c_int,
    format: c_int,
    /// These differ between versions, but not their size.
    others: [c_int; 4],
    pts: i64,
}

macro_rules! calls {
    ($($library:ident { $(fn $name:ident($($Argument:ty),*) $(-> $Out:ty)?;)* })*) => {
        #[allow(non_snake_case)]
        struct Calls {
            $($($name: unsafe extern "C" fn($($Argument),*) $(-> $Out)?,)*)*
            _libraries: [Library; 3],
        }

        impl Calls {
            fn load([$($library),*]: [OsString; 3]) -> Result<Self, libloading::Error> {
                // SAFETY: these are FFmpeg's libraries, and the types are those of its headers. The
                // libraries stay loaded for as long as the pointers live.
                unsafe {
                    $(let $library = Library::new(&$library)?;)*
                    Ok(Self { $($($name: *$library.get(stringify!($name))?,)*)* _libraries: [$($library),*] })
                }
            }
        }
    };
}

calls! {
    avutil {
        fn av_mallocz(usize) -> *mut u8;
        fn av_frame_alloc() -> *mut Frame;
        fn av_frame_free(*mut *mut Frame);
        fn av_get_pix_fmt(*const c_char) -> c_int;
        fn av_opt_set(Opaque, *const c_char, *const c_char, c_int) -> c_int;
        fn av_opt_get_int(Opaque, *const c_char, c_int, *mut i64) -> c_int;
        fn av_strerror(c_int, *mut c_char, usize) -> c_int;
    }
    avcodec {
        fn avcodec_version() -> c_uint;
        fn avcodec_find_decoder_by_name(*const c_char) -> Opaque;
        fn avcodec_alloc_context3(Opaque) -> Opaque;
        fn avcodec_free_context(*mut Opaque);
        fn avcodec_parameters_alloc() -> *mut Parameters;
        fn avcodec_parameters_free(*mut *mut Parameters);
        fn avcodec_parameters_from_context(*mut Parameters, Opaque) -> c_int;
        fn avcodec_parameters_to_context(Opaque, *const Parameters) -> c_int;
        fn avcodec_open2(Opaque, Opaque, Opaque) -> c_int;
        fn avcodec_send_packet(Opaque, *const Packet) -> c_int;
        fn avcodec_receive_frame(Opaque, *mut Frame) -> c_int;
        fn avcodec_flush_buffers(Opaque);
        fn av_packet_alloc() -> *mut Packet;
        fn av_packet_free(*mut *mut Packet);
        fn av_new_packet(*mut Packet, c_int) -> c_int;
    }
    swscale {
        fn sws_getContext(
            c_int, c_int, c_int, c_int, c_int, c_int, c_int, Opaque, Opaque, *const f64
        ) -> Opaque;
        fn sws_freeContext(Opaque);
        fn sws_getCoefficients(c_int) -> *const c_int;
        fn sws_setColorspaceDetails(
            Opaque, *const c_int, c_int, *const c_int, c_int, c_int, c_int, c_int
        ) -> c_int;
        fn sws_scale(
            Opaque, *const *const u8, *const c_int, c_int, c_int, *const *mut u8, *const c_int
        ) -> c_int;
    }
}

/// As a wheel or an installation of FFmpeg names them.
fn files_in(folder: &Path) -> Option<[OsString; 3]> {
    let mut files = Vec::from_iter(folder.read_dir().ok()?.flatten().map(|file| file.file_name()));
    files.sort();
    let find = |library: &str| {
        let is_named = |name: &&OsString| {
            let name = name.to_string_lossy();
            name.trim_start_matches("lib").starts_with(library) && !name.ends_with(".a")
        };
        files.iter().rfind(is_named).map(|name| folder.join(name).into_os_string())
    };
    Some([find("avutil")?, find("avcodec")?, find("swscale")?])
}

/// A wheel's libraries do not say where the others are, so each loads only after those that it needs.
fn load_all_in(wheel_folder: &Path) -> Vec<Library> {
    let files = wheel_folder.read_dir().into_iter().flatten().flatten();
    let (mut files, mut loaded) = (Vec::from_iter(files.map(|file| file.path())), Vec::new());
    loop {
        let before = files.len();
        // SAFETY: these are the libraries that the `av` package loads when it is imported.
        files.retain(|file| unsafe { Library::new(file) }.map(|own| loaded.push(own)).is_err());
        if files.len() == before {
            return loaded;
        }
    }
}

fn system_files(version: u32) -> [OsString; 3] {
    [("avutil", version - 2), ("avcodec", version), ("swscale", version - 53)].map(
        |(name, major)| match std::env::consts::OS {
            "macos" => format!("lib{name}.{major}.dylib").into(),
            "windows" => format!("{name}-{major}.dll").into(),
            _ => format!("lib{name}.so.{major}").into(),
        },
    )
}

fn calls() -> Result<&'static Calls, Failure> {
    if let Some(calls) = LOADED.get() {
        return Ok(calls);
    }
    let chosen = std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from);
    let _needed = FOLDER.get().filter(|_| chosen.is_none()).map(|folder| load_all_in(folder));
    let candidates: Vec<_> = match &chosen {
        Some(folder) => files_in(folder).into_iter().collect(),
        None => (FOLDER.get().and_then(|folder| files_in(folder)).into_iter())
            .chain(VERSIONS.rev().map(system_files))
            .collect(),
    };
    // SAFETY: the call takes nothing.
    let is_known = |calls: &Calls| VERSIONS.contains(&unsafe { (calls.avcodec_version)() >> 16 });
    let found = candidates.into_iter().filter_map(|files| Calls::load(files).ok()).find(is_known);
    let absent = || match chosen {
        Some(folder) => {
            format!("FFmpeg 5 to 9 is not in {}, its {FOLDER_VARIABLE}", folder.display())
        }
        None => "no libraries of FFmpeg 5 to 9 were found".into(),
    };
    found.map(|calls| LOADED.get_or_init(|| calls)).ok_or_else(|| Failure::Absent(absent()))
}

#[derive(Debug)]
pub(crate) enum Failure {
    /// The libraries, or the decoder in them.
    Absent(String),
    Refused(String),
}

impl Calls {
    fn check(&self, code: c_int) -> Result<(), Failure> {
        if code >= 0 {
            return Ok(());
        }
        let mut text = [0u8; 128];
        // SAFETY: it writes no more than it is told.
        unsafe { (self.av_strerror)(code, text.as_mut_ptr().cast(), text.len() - 1) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        Err(Failure::Refused(text.to_string_lossy().to_lowercase()))
    }
}

fn allocated<T>(pointer: *mut T) -> Result<*mut T, Failure> {
    if pointer.is_null() { Err(Failure::Refused("out of memory".into())) } else { Ok(pointer) }
}

pub(crate) enum Received {
    /// With the number that its packet was sent with.
    Frame(u32),
    NeedsPacket,
    End,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PixelFormat {
    Rgb,
    /// In 16 bits.
    Grey12,
}

/// It works on the caller's thread alone.
pub(crate) struct Decoder {
    calls: &'static Calls,
    context: Opaque,
    frame: *mut Frame,
    converter: Opaque,
    /// What `converter` was made for.
    conversion: Option<([c_int; 3], [i64; 2], PixelFormat)>,
    padded: Vec<u8>,
    /// It goes with each packet, since FFmpeg 7's HEVC decoder gives out frames from before a reset.
    resets: u16,
}

// SAFETY: FFmpeg's contexts belong to no thread, and `&mut self` keeps calls apart.
unsafe impl Send for Decoder {}

impl Decoder {
    /// It refuses frames of over `max_pixels` before it allocates them.
    pub fn new(name: &CStr, configuration: &[u8], max_pixels: usize) -> Result<Self, Failure> {
        let calls = calls()?;
        let (context, frame, converter) = (null_mut(), null_mut(), null_mut());
        let mut decoder = Self {
            calls,
            context,
            frame,
            converter,
            conversion: None,
            padded: Vec::new(),
            resets: 0,
        };
        let max_pixels = format!("{}\0", max_pixels.min(c_int::MAX as usize));
        let options = [
            (c"threads", c"1".as_ptr()),
            (c"max_pixels", max_pixels.as_ptr().cast()),
            // Damage is an error, where it would be painted over.
            (c"err_detect", c"crccheck+explode".as_ptr()),
            // The error says it, and the library's log is the whole process's.
            (c"log_level_offset", c"100".as_ptr()),
        ];
        // SAFETY: each pointer is checked before its use, and `decoder` frees those that it has.
        // The parameters own the padded copy of the configuration, and the context copies it.
        unsafe {
            let codec = (calls.avcodec_find_decoder_by_name)(name.as_ptr());
            if codec.is_null() {
                return Err(Failure::Absent(format!("the FFmpeg that was found lacks {name:?}")));
            }
            decoder.frame = allocated((calls.av_frame_alloc)())?;
            decoder.context = allocated((calls.avcodec_alloc_context3)(codec))?;
            let mut parameters = allocated((calls.avcodec_parameters_alloc)())?;
            let mut code = (calls.avcodec_parameters_from_context)(parameters, decoder.context);
            let copy = (calls.av_mallocz)(configuration.len() + PADDING);
            if !copy.is_null() {
                copy.copy_from_nonoverlapping(configuration.as_ptr(), configuration.len());
                (*parameters).extradata = copy;
                (*parameters).extradata_size = configuration.len() as c_int;
                code = code.min((calls.avcodec_parameters_to_context)(decoder.context, parameters));
            }
            (calls.avcodec_parameters_free)(&raw mut parameters);
            allocated(copy).and(calls.check(code))?;
            for (option, value) in options {
                calls.check((calls.av_opt_set)(decoder.context, option.as_ptr(), value, 0))?;
            }
            calls.check((calls.avcodec_open2)(decoder.context, codec, null_mut()))?;
        }
        Ok(decoder)
    }

    /// Forgets all packets, so that a key frame can follow.
    pub fn reset(&mut self) {
        self.resets = self.resets.wrapping_add(1);
        // SAFETY: the context is open.
        unsafe { (self.calls.avcodec_flush_buffers)(self.context) }
    }

    /// Takes a packet with a number for its frame, or `None` after the last.
    pub fn send(&mut self, packet: Option<(&[u8], u32)>) -> Result<(), Failure> {
        let calls = self.calls;
        // SAFETY: the context is open, and a new packet has room for as many bytes as were asked for.
        calls.check(unsafe {
            let Some((bytes, number)) = packet else {
                return calls.check((calls.avcodec_send_packet)(self.context, null()));
            };
            let mut packet = allocated((calls.av_packet_alloc)())?;
            let mut code = (calls.av_new_packet)(packet, bytes.len().try_into().unwrap_or(-1));
            if code >= 0 {
                (*packet).data.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                (*packet).pts = i64::from(self.resets) << 32 | i64::from(number);
                code = (calls.avcodec_send_packet)(self.context, packet);
            }
            (calls.av_packet_free)(&raw mut packet);
            code
        })
    }

    pub fn receive(&mut self) -> Result<Received, Failure> {
        loop {
            // SAFETY: the context is open, and the frame is ours.
            let (code, stamp) = unsafe {
                ((self.calls.avcodec_receive_frame)(self.context, self.frame), (*self.frame).pts)
            };
            match code {
                TRY_AGAIN => return Ok(Received::NeedsPacket),
                END_OF_FILE => return Ok(Received::End),
                code => self.calls.check(code)?,
            }
            if stamp >> 32 == i64::from(self.resets) {
                return Ok(Received::Frame(stamp as u32));
            }
        }
    }

    /// Fills `out`, which has `(height, width)` pixels, with the frame that was last received.
    pub fn copy_frame(
        &mut self,
        (height, width): (usize, usize),
        to: PixelFormat,
        out: &mut [u8],
    ) -> Result<(), Failure> {
        // SAFETY: the frame is ours. Unless one has been received, its sides are 0.
        let frame = unsafe { &*self.frame };
        if (frame.height as usize, frame.width as usize) != (height, width) || out.is_empty() {
            let (height, width) = (frame.height, frame.width);
            return Err(Failure::Refused(format!("its size changes to {height} x {width}")));
        }
        self.prepare_converter([frame.width, frame.height, frame.format], to)?;
        let row_bytes = width * if to == PixelFormat::Rgb { 3 } else { 2 };
        let stride = row_bytes.next_multiple_of(PADDING) + PADDING;
        self.padded.resize(stride * (height + 1), 0);
        let start = self.padded.as_ptr().align_offset(PADDING);
        let rows = &mut self.padded[start..];
        let planes = [rows.as_mut_ptr(), null_mut(), null_mut(), null_mut()];
        // SAFETY: the converter was made for this frame's size and format, and `rows` has all of
        // its rows with padding.
        self.calls.check(unsafe {
            let (data, line_bytes) = (frame.data.as_ptr(), frame.line_bytes.as_ptr());
            let strides = [stride as c_int, 0, 0, 0];
            let scale = self.calls.sws_scale;
            scale(
                self.converter,
                data,
                line_bytes,
                0,
                frame.height,
                planes.as_ptr(),
                strides.as_ptr(),
            )
        })?;
        for (out, row) in out.chunks_exact_mut(row_bytes).zip(rows.chunks_exact(stride)) {
            out.copy_from_slice(&row[..row_bytes]);
        }
        Ok(())
    }

    fn prepare_converter(&mut self, from: [c_int; 3], to: PixelFormat) -> Result<(), Failure> {
        let (calls, [width, height, format], mut colours) = (self.calls, from, [0; 2]);
        // SAFETY: the context is open, and the converter is null or ours.
        unsafe {
            for (option, value) in [c"colorspace", c"color_range"].iter().zip(&mut colours) {
                calls.check((calls.av_opt_get_int)(self.context, option.as_ptr(), 0, value))?;
            }
            if self.conversion == Some((from, colours, to)) {
                return Ok(());
            }
            let name = if to == PixelFormat::Rgb { c"rgb24" } else { c"gray12le" };
            let (target, none) = ((calls.av_get_pix_fmt)(name.as_ptr()), null_mut());
            (calls.sws_freeContext)(self.converter);
            self.conversion = None;
            self.converter = (calls.sws_getContext)(
                width,
                height,
                format,
                width,
                height,
                target,
                SWS_BILINEAR,
                none,
                none,
                null(),
            );
            if self.converter.is_null() {
                return Err(Failure::Refused("its pixels cannot be converted".into()));
            }
            if to == PixelFormat::Rgb {
                let table = (calls.sws_getCoefficients)(colours[0] as c_int);
                let (is_full, one) = (c_int::from(colours[1] == FULL_RANGE), 1 << 16);
                (calls.sws_setColorspaceDetails)(
                    self.converter,
                    table,
                    is_full,
                    table,
                    1,
                    0,
                    one,
                    one,
                );
            }
        }
        self.conversion = Some((from, colours, to));
        Ok(())
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        // SAFETY: each is ours or null, which these calls accept.
        unsafe {
            (self.calls.sws_freeContext)(self.converter);
            (self.calls.av_frame_free)(&raw mut self.frame);
            (self.calls.avcodec_free_context)(&raw mut self.context);
        }
    }
}
