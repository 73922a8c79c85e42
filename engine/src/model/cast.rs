//! Conversions between element types, limited to those that a NumPy user expects.

use std::fmt::{self, Display};

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use super::dtype::DType;
use super::error::{Result, bail};
use super::memory;

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    /// Reads one element. `bytes` has the size of `dtype`.
    #[inline]
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::Bool | DType::U8 => Self::Int(bytes[0].into()),
            DType::I8 => Self::Int(read::<i8>(bytes).into()),
            DType::I16 => Self::Int(read::<i16>(bytes).into()),
            DType::I32 => Self::Int(read::<i32>(bytes).into()),
            DType::I64 => Self::Int(read::<i64>(bytes).into()),
            DType::U16 => Self::Int(read::<u16>(bytes).into()),
            DType::U32 => Self::Int(read::<u32>(bytes).into()),
            DType::U64 => Self::Int(read::<u64>(bytes).into()),
            DType::F16 => Self::Float(read::<f16>(bytes).into()),
            DType::BF16 => Self::Float(read::<bf16>(bytes).into()),
            DType::F32 => Self::Float(read::<f32>(bytes).into()),
            DType::F64 => Self::Float(read(bytes)),
            DType::Bytes | DType::Text => Self::Float(f64::NAN),
        }
    }

    #[inline]
    pub fn to_f64(self) -> f64 {
        // Inlined, this slow conversion would be computed ahead for floats too.
        #[inline(never)]
        fn nearest(value: i128) -> f64 {
            value as f64
        }
        match self {
            Self::Int(value) => i64::try_from(value).map_or_else(|_| nearest(value), |v| v as f64),
            Self::Float(value) => value,
        }
    }

    /// Writes the nearest value of `dtype`, which for an integer type keeps the low bytes.
    #[inline]
    pub fn write(self, dtype: DType, out: &mut [u8]) {
        match (dtype, self) {
            (DType::F16, _) => out.copy_from_slice(&f16::from_f64(self.to_f64()).to_le_bytes()),
            (DType::BF16, _) => out.copy_from_slice(&bf16::from_f64(self.to_f64()).to_le_bytes()),
            (DType::F32, _) => out.copy_from_slice(&(self.to_f64() as f32).to_le_bytes()),
            (DType::F64, _) => out.copy_from_slice(&self.to_f64().to_le_bytes()),
            (DType::Bool, _) => out[0] = u8::from(self.to_f64() != 0.0),
            (_, Self::Int(value)) => out.copy_from_slice(&value.to_le_bytes()[..out.len()]),
            (_, Self::Float(value)) => Self::Int(value as i128).write(dtype, out),
        }
    }

    /// As [`Self::write`], and returns whether the number fits.
    #[inline]
    pub fn store(self, dtype: DType, out: &mut [u8]) -> bool {
        self.write(dtype, out);
        self.survives_as(Self::read(dtype, out))
    }

    /// Whether `stored` still stands for `self`: an integer exactly, a float but for rounding.
    fn survives_as(self, stored: Self) -> bool {
        match (self, stored) {
            (Self::Int(given), Self::Int(stored)) => given == stored,
            (Self::Int(given), Self::Float(stored)) => stored as i128 == given,
            (Self::Float(given), Self::Int(stored)) => given == stored as f64,
            (Self::Float(given), Self::Float(stored)) => given.is_finite() == stored.is_finite(),
        }
    }
}

impl Display for Number {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(formatter, "{value}"),
            Self::Float(value) => write!(formatter, "{value:?}"),
        }
    }
}

/// Whether values of `from` may go into a field of `to`, provided that each one fits.
pub fn is_allowed(from: DType, to: DType, is_scalar: bool) -> bool {
    match (from.size(), to.size()) {
        _ if from == to => true,
        (Some(_), Some(size)) => !from.is_float() || (to.is_float() && (size >= 4 || is_scalar)),
        _ => false,
    }
}

/// Converts every element. An error names the first that does not fit.
pub fn convert(bytes: &[u8], from: DType, to: DType) -> Result<Vec<u8>> {
    let (Some(from_size), Some(to_size)) = (from.size(), to.size()) else {
        bail!(InvalidInput, "{from} cannot be stored as {to}");
    };
    let converted_bytes = bytes.len() / from_size * to_size;
    memory::check(converted_bytes)?;
    // NumPy has no bfloat16, so its bits travel as uint16.
    if (from, to) == (DType::U16, DType::BF16) {
        return Ok(bytes.to_vec());
    }
    if (from, to) == (DType::F64, DType::F32) {
        let narrow = |bytes: &[u8; 8]| (f64::from_le_bytes(*bytes) as f32).to_le_bytes();
        let narrowed: Vec<[u8; 4]> = bytes.as_chunks().0.iter().map(narrow).collect();
        if narrowed.iter().fold(true, |all, &bytes| all & f32::from_le_bytes(bytes).is_finite()) {
            return Ok(narrowed.into_flattened());
        }
    }
    let mut converted = vec![0; converted_bytes];
    let pairs = bytes.chunks_exact(from_size).zip(converted.chunks_exact_mut(to_size));
    for (index, (source, target)) in pairs.enumerate() {
        let given = Number::read(from, source);
        if !given.store(to, target) {
            bail!(InvalidInput, "element {index} is {given}, which does not fit {to}");
        }
    }
    Ok(converted)
}

/// Replaces the contents of `numbers` by the elements of a tensor.
pub fn widen(bytes: &[u8], dtype: DType, numbers: &mut Vec<f64>) {
    numbers.clear();
    match dtype {
        DType::U8 => numbers.extend(bytes.iter().map(|&byte| f64::from(byte))),
        DType::F32 => {
            numbers.extend(bytes.as_chunks().0.iter().map(|b| f64::from(f32::from_le_bytes(*b))))
        }
        _ => {
            let elements = bytes.chunks_exact(dtype.size().unwrap_or(1));
            numbers.extend(elements.map(|element| Number::read(dtype, element).to_f64()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Element;

    fn cast<A: Element, B: Element>(value: A) -> Option<B> {
        let bytes = convert(bytemuck::bytes_of(&value), A::DTYPE, B::DTYPE).ok()?;
        Some(bytemuck::checked::pod_read_unaligned(&bytes))
    }

    #[test]
    fn integers_convert_only_when_they_fit() {
        assert_eq!(cast(255i64), Some(255u8));
        assert_eq!(cast(-128i64), Some(-128i8));
        assert_eq!(cast::<i64, u8>(256), None);
        assert_eq!(cast::<i8, u64>(-1), None);
        assert_eq!(cast::<u64, i64>(u64::MAX), None);
        assert_eq!(cast::<i32, bool>(2), None);
        assert_eq!(cast(1i64 << 24), Some(16_777_216f32));
        assert_eq!(cast::<i64, f32>((1 << 24) + 1), None);
    }

    #[test]
    fn floats_round_but_do_not_overflow() {
        assert_eq!(cast(0.1f64), Some(0.1f32));
        assert_eq!(cast(f64::INFINITY), Some(f32::INFINITY));
        assert_eq!(cast::<f64, f32>(1e300), None);
    }

    #[test]
    fn lossy_kinds_are_not_allowed() {
        assert!(!is_allowed(DType::F32, DType::I64, true));
        assert!(!is_allowed(DType::F32, DType::F16, false));
        assert!(!is_allowed(DType::Text, DType::U8, false));
        assert!(is_allowed(DType::F64, DType::F16, true));
    }
}
