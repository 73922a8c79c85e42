use std::fmt::{self, Display};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::error::{Error, Result, error};

/// The type of a field's elements. The discriminants are stored in files.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(try_from = "String", into = "&str")]
pub enum DType {
    /// One byte, 0 or 1.
    Bool = 0,
    /// An 8-bit signed integer.
    I8 = 1,
    /// A 16-bit signed integer.
    I16 = 2,
    /// A 32-bit signed integer.
    I32 = 3,
    /// A 64-bit signed integer.
    I64 = 4,
    /// An 8-bit unsigned integer.
    U8 = 5,
    /// A 16-bit unsigned integer.
    U16 = 6,
    /// A 32-bit unsigned integer.
    U32 = 7,
    /// A 64-bit unsigned integer.
    U64 = 8,
    /// An IEEE half-precision float.
    F16 = 9,
    /// A bfloat16.
    BF16 = 10,
    /// A single-precision float.
    F32 = 11,
    /// A double-precision float.
    F64 = 12,
    /// A byte string of any length.
    Bytes = 13,
    /// UTF-8 text of any length.
    Text = 14,
}

/// Each type with its name and size, in the order of the discriminants.
const DTYPES: [(DType, &str, Option<usize>); 15] = [
    (DType::Bool, "bool", Some(1)),
    (DType::I8, "int8", Some(1)),
    (DType::I16, "int16", Some(2)),
    (DType::I32, "int32", Some(4)),
    (DType::I64, "int64", Some(8)),
    (DType::U8, "uint8", Some(1)),
    (DType::U16, "uint16", Some(2)),
    (DType::U32, "uint32", Some(4)),
    (DType::U64, "uint64", Some(8)),
    (DType::F16, "float16", Some(2)),
    (DType::BF16, "bfloat16", Some(2)),
    (DType::F32, "float32", Some(4)),
    (DType::F64, "float64", Some(8)),
    (DType::Bytes, "bytes", None),
    (DType::Text, "text", None),
];

impl DType {
    /// The name, which is NumPy's where it has one.
    pub fn name(self) -> &'static str {
        DTYPES[self as usize].1
    }

    /// The type with this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        DTYPES.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
    }

    /// Bytes per element, or `None` for bytes and text.
    pub fn size(self) -> Option<usize> {
        DTYPES[self as usize].2
    }

    pub(crate) fn from_tag(tag: u8) -> Option<Self> {
        DTYPES.get(usize::from(tag)).map(|entry| entry.0)
    }
}

#[doc(hidden)]
impl DType {
    pub fn integer(size: u64, is_signed: bool) -> Option<Self> {
        let position = [1, 2, 4, 8].iter().position(|&known| known == size)?;
        Self::from_tag(if is_signed { Self::I8 } else { Self::U8 } as u8 + position as u8)
    }

    /// The IEEE float of this size.
    pub fn float(size: u64) -> Option<Self> {
        [Self::F16, Self::F32, Self::F64].into_iter().find(|f| f.size() == Some(size as usize))
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

impl From<DType> for &str {
    fn from(dtype: DType) -> Self {
        dtype.name()
    }
}

impl TryFrom<String> for DType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Self::from_name(&name).ok_or_else(|| error!(InvalidInput, "{name:?} is not a dtype"))
    }
}

impl Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
        /// Reuses the memory of `bits`, whose elements have this type's size.
        fn from_bits<B: bytemuck::Pod>(bits: Vec<B>) -> Vec<Self>;
    }
}

/// A Rust type that tensors can hold: `bool`, the integers, `f32`, `f64`, and the `half` crate's
/// `f16` and `bf16`.
pub trait Element: sealed::Sealed {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {
            fn from_bits<B: bytemuck::Pod>(bits: Vec<B>) -> Vec<Self> {
                bytemuck::cast_vec(bits)
            }
        }
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

impl sealed::Sealed for bool {
    fn from_bits<B: bytemuck::Pod>(bits: Vec<B>) -> Vec<Self> {
        bytemuck::cast_vec::<B, u8>(bits).into_iter().map(|byte| byte != 0).collect()
    }
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16,
    u32 => U32, u64 => U64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
