use std::collections::BTreeMap;

/// Named facts about an episode, such as its seed, task or source file.
pub type Attributes = BTreeMap<String, Attribute>;

/// One value of [`Attributes`].
#[derive(Clone, Debug, PartialEq)]

pub enum Attribute {
    /// True or false.
    Bool(bool),
    /// An integer, wide enough for signed and unsigned 64-bit values.
    Int(i128),
    /// A float.
    Float(f64),
    /// Text.
    Text(String),
    /// A byte string.
    Bytes(Vec<u8>),
}

macro_rules! attribute_from {
    ($($rust:ty => $variant:ident),*) => {$(
        impl From<$rust> for Attribute {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

attribute_from!(bool => Bool, i32 => Int, i64 => Int, u64 => Int, f64 => Float, &str => Text,
    String => Text, Vec<u8> => Bytes);
