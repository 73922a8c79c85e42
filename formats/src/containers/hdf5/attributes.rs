//! The single values that are attached to a group.

use engine::model::limits::MAX_SOURCE_ATTRIBUTE_BYTES;
use engine::model::{Attribute, Attributes, Context, DType, Result};
use rust_hdf5::{H5Attribute, H5Group};

use super::{dtype, unreadable};
use crate::containers::text;

pub(super) fn of(group: &H5Group) -> Result<Attributes> {
    let mut attributes = Attributes::new();
    for name in group.attr_names().map_err(unreadable)? {
        let Ok(stored) = group.attr(&name) else { continue };
        let Some(value) = value(&stored) else { continue };
        let place = || format!("the group {:?}", group.name());
        // The library gives names only with such replacements, and texts too if they are marked
        // as ASCII, which h5py does to all bytes.
        if name.contains(char::REPLACEMENT_CHARACTER) {
            return Err(text::invalid("an attribute's name", format!("{name:?}"))).at(place);
        }
        if let Attribute::Text(text) = &value
            && let Some(at) = text.find(char::REPLACEMENT_CHARACTER)
            && stored.read_strings().is_err()
        {
            let cause = text::invalid(format!("its attribute {name:?}"), format!("at byte {at}"));
            return Err(cause).at(place);
        }
        attributes.insert(name, value);
    }
    Ok(attributes)
}

/// `None` for an array, a long text, or a type that attributes do not have.
fn value(stored: &H5Attribute) -> Option<Attribute> {
    if stored.shape().ok()?.iter().any(|&side| side != 1) {
        return None;
    }

    match dtype(&stored.datatype().ok()?)? {
        DType::Text => {
            let text = stored.read_strings_lossy().ok()?.pop()?;
            (text.len() <= MAX_SOURCE_ATTRIBUTE_BYTES).then(|| text.into())
        }
        DType::Bool => Some((stored.read_raw().ok()? != [0]).into()),
        dtype if dtype.is_float() => Some(stored.read_numeric_as::<f64>().ok()?.pop()?.into()),
        _ => stored.read_numeric_as::<i128>().ok()?.pop().map(Attribute::Int),
    }
}
