//! Copying a field's packet groups into MP4 files.
//!
//! An episode may start and end anywhere in a file, but its frames must follow one another.

use std::fs;
use std::path::{Path, PathBuf};

use engine::model::image::{DepthScale, Label, PacketGroup, label_of};
use engine::model::{ErrorKind, Field, Result, error};

use crate::containers::mp4::{Mp4Writer, Stream};
use crate::export::exported::Exported;
use crate::export::layout::OutputColumn;

pub(super) const FILES_PER_FOLDER: usize = 1000;
const FILE_BYTES: u64 = 200 << 20;

#[derive(Default)]
pub(super) struct CopiedVideo {
    /// As LeRobot names it.
    pub codec: &'static str,
    pub depth: Option<DepthScale>,
    /// For each episode, the number of its file and of its first frame there.
    pub starts: Vec<(usize, u32)>,
}

/// The group that was written last.
struct Written {
    /// With the position of the last frame that a step has had.
    label: Label,
    /// The number of its first frame, in the file and in its origin.
    first_frame: u32,
    first_frame_of_origin: u32,
    frames: u32,
    /// The key frame after its own frames, if it has that too.
    overhang: Option<Vec<u8>>,
}

struct Copier<'a> {
    field: &'a Field,
    folder: PathBuf,
    fps: f64,
    files: usize,
    file: Option<Mp4Writer>,
    last: Option<Written>,
    copied: CopiedVideo,
}

/// If the field cannot be copied, gives the reason, or `None` if it starts with no video.
pub(super) fn copy(
    table: &mut Exported<'_>,
    (key, field): (&str, &Field),
    (folder, fps): (&Path, f64),
    share: f64,
) -> Result<Result<CopiedVideo, Option<&'static str>>> {
    let (folder, (files, file, last, copied)) =
        (folder.join("videos").join(key), Default::default());
    let (mut copier, mut obstacle) =
        (Copier { field, folder, fps, files, file, last, copied }, None);
    let scanned =
        table.scan(&[OutputColumn::of_field(field, key.into())], share, |_, arrays, pieces| {
            for (piece, row) in pieces.iter().flat_map(|p| p.rows.clone().map(move |row| (p, row)))
            {
                obstacle =
                    copier.add(arrays[0].items(), row, piece.begins && row == piece.rows.start)?;
                if obstacle.is_some() {
                    return Err(error!(Unsupported, "it cannot be copied"));
                }
            }
            Ok(())
        });
    match scanned {
        Err(cause) if cause.kind() == ErrorKind::Unsupported && obstacle.is_some() => {
            drop(copier.file);
            if copier.folder.exists() {
                fs::remove_dir_all(&copier.folder)?;
            }
            Ok(Err(obstacle.filter(|_| copier.files > 0)))
        }
        scanned => scanned.and_then(|()| copier.finish_file()).map(|()| Ok(copier.copied)),
    }
}

impl Copier<'_> {
    /// Returns what is in the way, if anything is.
    fn add(&mut self, items: &[Vec<u8>], row: usize, begins: bool) -> Result<Option<&'static str>> {
        const OUT_OF_ORDER: Option<&str> =
            Some("an episode's frames do not follow one another in it");
        let Some(label) = label_of(&items[row], self.field) else {
            return Ok(Some("not all of its frames are video"));
        };
        let expected = self.last.as_ref().map(|last| last.first_frame + last.label.position + 1);
        if self.last.as_ref().is_none_or(|last| last.label.group != label.group) {
            let nearest = items[..=row].iter().rev().chain(&items[row..]).map(Vec::as_slice);
            let group = PacketGroup::parse(label.group_in(nearest).unwrap_or_default())?;
            if let Some(obstacle) = self.add_group(label, &group, begins)? {
                return Ok(Some(obstacle));
            }
        }
        let Some(last) = &mut self.last else { return Ok(OUT_OF_ORDER) };
        let frame = last.first_frame + label.position;
        last.label = label;
        self.copied.starts.extend(begins.then_some((self.files - 1, frame)));
        Ok(OUT_OF_ORDER.filter(|_| !begins && Some(frame) != expected))
    }

    fn add_group(
        &mut self,
        label: Label,
        group: &PacketGroup<'_>,
        begins: bool,
    ) -> Result<Option<&'static str>> {
        let (height, width) = (self.field.shape[0], self.field.shape[1]);
        let stream =
            Stream { codec: group.codec, configuration: group.configuration.into(), height, width };
        let codec = match &group.codec {
            b"av01" => "av1",
            b"hvc1" | b"hev1" => "hevc",
            b"vp09" => "vp9",
            _ => "h264",
        };
        let later = Vec::from_iter(group.packets.iter().filter(|own| own.position >= group.frames));
        if self.files > 0 && (codec, group.depth) != (self.copied.codec, self.copied.depth) {
            return Ok(Some("its episodes differ in their codec or their range of depths"));
        } else if later.iter().any(|packet| packet.position > group.frames) {
            return Ok(Some("its groups of frames overlap"));
        }
        (self.copied.codec, self.copied.depth) = (codec, group.depth);
        let last = self.last.take();
        let overhang = last.as_ref().and_then(|last| last.overhang.as_deref());
        // Only a file's first key frame is sure to make a decoder forget what came before.
        let follows = last.as_ref().is_some_and(|last| match overhang {
            Some(key) => group.packets.first().is_some_and(|own| own.bytes == key),
            None => [0, last.first_frame_of_origin + last.frames].contains(&group.origin.1),
        });
        let fits = |file: &Mp4Writer| file.stream == stream && (!begins || file.bytes < FILE_BYTES);
        let is_joined = follows && self.file.as_ref().is_some_and(fits);
        if !is_joined && !begins {
            return Ok(Some("an episode's frames do not follow one another in it"));
        } else if !is_joined {
            self.start_file(stream)?;
        }
        let Some(file) = &mut self.file else { return Ok(Some("its codec cannot be written")) };
        let known = usize::from(is_joined && overhang.is_some());
        let first_frame = file.frames() - known as u32;
        for packet in group.packets.iter().skip(known) {
            file.push(packet.bytes, first_frame + packet.position, packet.is_key)?;
        }
        self.last = Some(Written {
            label,
            first_frame,
            first_frame_of_origin: group.origin.1,
            frames: group.frames,
            overhang: later.first().map(|key| key.bytes.into()),
        });
        Ok(None)
    }

    fn start_file(&mut self, stream: Stream) -> Result<()> {
        self.finish_file()?;
        let folder = self.folder.join(format!("chunk-{:03}", self.files / FILES_PER_FOLDER));
        fs::create_dir_all(&folder)?;
        let path = folder.join(format!("file-{:03}.mp4", self.files % FILES_PER_FOLDER));
        (self.file, self.files) = (Mp4Writer::create(&path, stream)?, self.files + 1);
        Ok(())
    }

    fn finish_file(&mut self) -> Result<()> {
        self.file.take().map_or(Ok(()), |file| file.finish(self.fps))
    }
}
