//! From a batch's stored frames to its pixels. Each file and each packet group is decoded once,
//! however many stacks, windows and next values have it.

use std::sync::Arc;

use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use super::kept::{FrameKey, KeptFrames};
use super::packets::{Label, PacketGroup};
use super::rendering::Rendering;
use super::{ImageFormat, decode, label_of, video};
use crate::model::array::Array;
use crate::model::dtype::DType;
use crate::model::error::{Context, Result, bail};
use crate::model::schema::Field;

/// One array of a batch.
pub struct Frames<'a> {
    pub field: &'a Field,
    pub rendering: Rendering,
    /// Items, or plain pixels with one leading axis.
    pub stored: &'a Array,
    pub out: &'a mut Array,
}

struct Cell<'a> {
    field: &'a Field,
    item: &'a [u8],
    /// Its hash is zeros if there is nothing to decode.
    key: FrameKey,
    out: &'a mut [u8],
}

/// The frames that are kept, and the most that they may take.
type Keeping<'a> = Option<(&'a KeptFrames, usize)>;

/// Works in the current rayon pool.
pub fn decode_all<'a>(arrays: impl Iterator<Item = Frames<'a>>, kept: Keeping<'_>) -> Result<()> {
    let mut cells = Vec::new();
    for Frames { field, rendering, stored, out } in arrays {
        let count = stored.shape()[0];
        let bytes = (out.as_bytes().len() / count.max(1)).max(1);
        for (row, out) in out.bytes_mut().chunks_exact_mut(bytes).enumerate() {
            let (item, key) =
                (stored.row(row), FrameKey { hash: [0; 16], rendering, bytes, position: 0 });
            cells.push(Cell { field, item, key, out });
        }
    }
    cells.par_iter_mut().with_min_len(16).for_each(Cell::identify);
    cells.sort_unstable_by_key(|cell| cell.key);
    let have_one_source = |a: &Cell, b: &Cell| {
        a.key.hash != [0; 16] && FrameKey { position: b.key.position, ..a.key } == b.key
    };
    let jobs: Vec<_> = cells.chunk_by_mut(have_one_source).collect();
    let fill = |cells: &mut [Cell]| {
        let field = cells[0].field;
        fill(cells, kept).at(|| format!("field {:?}", field.name))
    };
    let results: Vec<Result<()>> = jobs.into_par_iter().with_max_len(1).map(fill).collect();
    results.into_iter().collect()
}

/// The pixels of one array, which has items or pixels with one leading axis.
pub fn pixels_of(field: &Field, stored: &Array, rendering: Rendering) -> Result<Array> {
    let mut out = Array::try_zeroed_rows(field.dtype, stored.shape()[0], &rendering.shape(field))?;
    decode_all([Frames { field, rendering, stored, out: &mut out }].into_iter(), None).map(|()| out)
}

impl Cell<'_> {
    fn are_pixels(&self) -> bool {
        Some(self.item.len()) == self.field.width()
    }

    fn identify(&mut self) {
        if let Some(Label { group, position, .. }) = label_of(self.item, self.field) {
            (self.key.hash, self.key.position) = (group, position);
        } else if !self.item.is_empty()
            && (!self.are_pixels() || self.field.image_format == Some(ImageFormat::Jpeg))
        {
            self.key.hash = xxh3_128(self.item).to_le_bytes();
        }
    }

    fn decode_file(&mut self) -> Result<()> {
        let Self { field, item, key: FrameKey { rendering, .. }, .. } = *self;
        if !self.are_pixels() {
            return rendering.render_from(field, self.out, |out| decode(item, field, out));
        }
        // It must read the same before the file has it as afterwards.
        let file = ImageFormat::Jpeg.encode(item, field)?;
        rendering.render_from(field, self.out, |out| decode(&file, field, out))
    }
}

/// `cells` have one file or one packet group, and are in order of position.
fn fill(cells: &mut [Cell<'_>], kept: Keeping<'_>) -> Result<()> {
    let Cell { field, item, key, .. } = cells[0];
    if item.is_empty() {
        cells[0].out.fill(0);
        return Ok(());
    } else if key.hash == [0; 16] {
        return key.rendering.render(field, item, cells[0].out);
    }
    let label = label_of(item, field);
    let packets = label.and_then(|label| label.group_in(cells.iter().map(|cell| cell.item)));
    let mut missing = Vec::new();
    for equal in cells.chunk_by_mut(|a, b| a.key == b.key) {
        match kept.and_then(|(kept, _)| kept.get(&equal[0].key)) {
            Some(frame) => equal.iter_mut().for_each(|cell| cell.out.copy_from_slice(&frame)),
            None => missing.push(equal),
        }
    }
    match (label, &mut missing[..]) {
        (_, []) => {}
        (None, [equal, ..]) => equal[0].decode_file()?,
        (Some(_), missing) => {
            decode_video(&PacketGroup::parse(packets.unwrap_or_default())?, missing, kept)?
        }
    }
    for equal in missing {
        let [first, others @ ..] = equal else { continue };
        others.iter_mut().for_each(|other| other.out.copy_from_slice(first.out));
        if let Some((kept, room)) = kept {
            kept.make_way(&first.key, room);
            if kept.would_keep(&first.key, room) {
                kept.keep(first.key, Arc::from(&*first.out));
            }
        }
    }
    Ok(())
}

/// Fills the first of each of the `missing`, and keeps the frames on the way while there is room.
fn decode_video(
    group: &PacketGroup<'_>,
    missing: &mut [&mut [Cell<'_>]],
    kept: Keeping<'_>,
) -> Result<()> {
    let Cell { field, key, .. } = missing[0][0];
    let pixel = if group.depth.is_some() { (DType::U16, 1) } else { (DType::U8, 3) };
    if (field.dtype, field.shape.get(2).copied().unwrap_or(1)) != pixel {
        bail!(Corrupt, "it is {field}, which its video is not");
    }
    let wanted = Vec::from_iter(missing.iter().filter_map(|equal| Label::of(equal[0].item)));
    video::play(group, field, &wanted, |position, player| {
        let mut render =
            |out: &mut [u8]| key.rendering.render_from(field, out, |out| player.copy_frame(out));
        let key = FrameKey { position, ..key };
        match (wanted.binary_search_by_key(&position, |label| label.position), kept) {
            (Ok(found), _) => render(missing[found][0].out),
            (_, Some((kept, room))) if kept.would_keep(&key, room) => {
                let mut frame: Arc<[u8]> = std::iter::repeat_n(0, key.bytes).collect();
                render(Arc::make_mut(&mut frame)).map(|()| kept.keep(key, frame))
            }
            _ => Ok(()),
        }
    })
}
