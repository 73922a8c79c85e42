//! Frames of a video by their times, decoded by the `ffmpeg` program.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};

use engine::model::{DType, Error, Field, Result, bail, error, memory};

use crate::containers::head;

/// Raw video has no times, so they come from the log. The frames are then numbered as seconds, so
/// that at `-r 1` no version of ffmpeg repeats or drops any.
const FILTERS: &str = "settb=AVTB,showinfo=checksum=0,setpts=N/TB";
/// Further ahead than this, seeking is faster than decoding.
const LONGEST_SKIP_SECONDS: f64 = 10.0;

/// A frame that ffmpeg is about to write.
#[derive(Clone, Copy)]
struct Announced {
    seconds: f64,
    height: usize,
    width: usize,
    is_deep_grey: bool,
}

fn announced(line: &str) -> Option<Announced> {
    let value = |name| line.split_once(name)?.1.split_whitespace().next();
    let (microseconds, size) =
        (value(" pts:")?.parse::<f64>().ok()?, value(" s:")?.split_once('x')?);
    let (width, height) = (size.0.parse().ok()?, size.1.parse().ok()?);
    // As in `gray12le`.
    let depth = value(" fmt:").and_then(|format| format.strip_prefix("gray"));
    let is_deep_grey = depth.is_some_and(|bits| !["", "8"].contains(&bits));
    let frame = Announced { seconds: microseconds / 1e6, height, width, is_deep_grey };
    line.starts_with("[Parsed_showinfo").then_some(frame)
}

fn follow_log(log: ChildStderr, frames: &Sender<Result<Announced, String>>) {
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let complaint = line.split_once("[error] ").or(line.split_once("[fatal] "));
        if let Some(news) = announced(&line).map(Ok).or(complaint.map(|c| Err(c.1.trim().into()))) {
            // Nobody listens once the video has been dropped.
            let _ = frames.send(news);
        }
    }
}

pub(super) struct Video {
    path: PathBuf,
    ffmpeg: Child,
    frames: Receiver<Result<Announced, String>>,
    /// The time of the frame in `pixels`.
    current: Option<f64>,
    next: Option<Announced>,
    pixels: Vec<u8>,
    pub field: Field,
    /// Whether it has one channel of over 8 bits, which `field` cannot hold.
    pub is_deep_grey: bool,
}

impl Video {
    /// Starts at a key frame that is no later than `seconds`.
    pub fn open(path: &Path, seconds: f64, threads: usize) -> Result<Self> {
        head(path)?;
        let (mut command, mut input) = (Command::new("ffmpeg"), OsString::from("file:"));
        input.push(path);
        command.args(["-nostdin", "-hide_banner", "-nostats"]);
        command.args(["-loglevel", "level+info", "-copyts"]);
        // A playlist in a video's place must not lead to other files or hosts.
        command.args(["-protocol_whitelist", "file", "-format_whitelist", "mov,matroska,avi"]);
        command.args(["-threads", &threads.to_string(), "-filter_threads", "1"]);
        if seconds > 0.0 {
            command.args(["-noaccurate_seek", "-seek_timestamp", "1"]);
            command.args(["-ss", &format!("{seconds:.6}")]);
        }
        command.arg("-i").arg(input).args(["-map", "0:v:0", "-vf", FILTERS, "-r", "1"]);
        command.args(["-threads", "1", "-f", "rawvideo", "-pix_fmt", "rgb24", "pipe:1"]);
        command.env("AV_LOG_FORCE_NOCOLOR", "1");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C is for the import, which would take a dying ffmpeg for a damaged video.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut ffmpeg = command.spawn().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => error!(
                MissingFile,
                "videos need the ffmpeg program, which is not on the PATH; install it (apt install \
                 ffmpeg, brew install ffmpeg, or conda install -c conda-forge ffmpeg)"
            ),
            _ => error!(Io, "cannot start ffmpeg: {cause}"),
        })?;
        let ((sender, frames), log) = (mpsc::channel(), ffmpeg.stderr.take());
        let (path, field, pixels) = (path.into(), Field::new("", DType::U8, &[]), Vec::new());
        let (current, next, is_deep_grey) = (None, None, false);
        let mut video = Self { path, ffmpeg, frames, current, next, pixels, field, is_deep_grey };
        std::thread::Builder::new().spawn(move || log.map(|log| follow_log(log, &sender)))?;
        video.next = video.announcement()?;
        let Some(Announced { height, width, is_deep_grey, .. }) = video.next else {
            bail!(InvalidInput, "it has no frame at {seconds:.3} s or later, so it may be cut off");
        };
        video.is_deep_grey = is_deep_grey;
        video.field = Field::new("a frame", DType::U8, &[height, width, 3]);
        video.field.check().map(|()| video)
    }

    /// Whether it can get to this frame without starting again.
    pub fn reaches(&self, path: &Path, seconds: f64, frame_seconds: f64) -> bool {
        let ahead = self.current.map(|current| seconds - current);
        self.path == path
            && ahead.is_none_or(|s| (-frame_seconds / 2.0..LONGEST_SKIP_SECONDS).contains(&s))
    }

    /// `None` at the end.
    fn announcement(&mut self) -> Result<Option<Announced>> {
        match self.frames.recv() {
            Ok(Ok(frame)) => Ok(Some(frame)),
            Ok(Err(complaint)) => Err(undecodable(&complaint)),
            Err(_) => self.check_exit().map(|()| None),
        }
    }

    fn check_exit(&mut self) -> Result<()> {
        drop(self.ffmpeg.stdout.take());
        match self.ffmpeg.wait()? {
            status if status.code().is_none() => bail!(Io, "ffmpeg was stopped ({status})"),
            status if !status.success() => Err(undecodable(&status.to_string())),
            _ => Ok(()),
        }
    }

    /// The frame nearest to `seconds`, and how far off it is.
    pub fn frame_at(&mut self, seconds: f64) -> Result<(&[u8], f64)> {
        let distance = |time: f64| (time - seconds).abs();
        while let Some(next) = self.next
            && self.current.is_none_or(|now| distance(next.seconds) <= distance(now))
        {
            if self.pixels.is_empty() {
                self.pixels = memory::zeroed(self.field.width().unwrap_or(0))?;
            }
            let output = self.ffmpeg.stdout.as_mut();
            if output.is_none_or(|output| output.read_exact(&mut self.pixels).is_err()) {
                while self.announcement()?.is_some() {}
                return Err(undecodable("it ends within a frame"));
            }
            self.current = Some(next.seconds);
            self.next = self.announcement()?;
        }
        Ok((&self.pixels, self.current.map_or(f64::INFINITY, distance)))
    }
}

fn undecodable(cause: &str) -> Error {
    error!(InvalidInput, "ffmpeg cannot decode it, so it may be cut off or damaged: {cause}")
}

impl Drop for Video {
    fn drop(&mut self) {
        // Either fails only if it has already gone.
        let _ = self.ffmpeg.kill();
        let _ = self.ffmpeg.wait();
    }
}
