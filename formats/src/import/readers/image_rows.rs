//! Arrays whose rows are JPEG or PNG files, of their own lengths or padded with zeros to one.

use engine::model::image::{self, REVERSED_CHANNELS};
use engine::model::{Array, DType, Field};

use crate::containers::ArrayReader;

/// The field for frames like `file`, if it is an image. Grey ones have two axes.
pub(super) fn image_field(name: &str, file: &[u8]) -> Option<Field> {
    let mut field = image::field_of(name, file).ok().filter(|field| field.dtype == DType::U8)?;
    field.shape.pop_if(|channels| *channels == 1);
    Some(field)
}

/// The field, if the array's first row is an image file.
pub(super) fn encoded_field(name: &str, mut array: ArrayReader) -> Option<Field> {
    let has_files = array.may_have_byte_strings() && array.shape.first() > Some(&0);
    let mut first = Array::try_zeroed_rows(DType::Bytes, 1, &[]).ok()?;
    array.check_chunks().ok().filter(|()| has_files)?;
    array.read(0, &mut first, 0..1).ok()?;
    image_field(name, first.row(0))
}

/// Neither kind of file ends in a zero.
pub(super) fn drop_padding(file: &mut Vec<u8>) {
    file.truncate(file.iter().rposition(|&byte| byte != 0).map_or(file.len(), |last| last + 1));
}

pub(super) fn reverse_channels(file: &mut Vec<u8>) {
    file.splice(..0, REVERSED_CHANNELS.iter().copied());
}
