//! The types of metadata values.

use serde_json::Value;

use super::cursor::Cursor;
use crate::{Result, limits};

/// A type of value, in the order of GGUF's ids.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

/// Where an array's elements are. Vocabularies are large, so they are decoded only on demand.
pub(super) struct Array {
    pub element: Kind,
    pub length: usize,
    pub position: usize,
}

impl Kind {
    pub fn read(cursor: &mut Cursor) -> Result<Self> {
        use Kind::*;
        let id = cursor.u32()?;
        let kind = [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64].get(id as usize).copied();
        kind.ok_or_else(|| cursor.malformed(format!("{id} is not a type of value")))
    }

    /// Reads one value of any type but an array.
    pub fn read_value(self, cursor: &mut Cursor) -> Result<Value> {
        // JSON has no NaN or infinity. As text, they fail whoever asks for a number.
        let float = |number: f64| if number.is_finite() { number.into() } else { number.to_string().into() };
        Ok(match self {
            Self::U8 => u8::from_le_bytes(cursor.bytes()?).into(),
            Self::I8 => i8::from_le_bytes(cursor.bytes()?).into(),
            Self::U16 => u16::from_le_bytes(cursor.bytes()?).into(),
            Self::I16 => i16::from_le_bytes(cursor.bytes()?).into(),
            Self::U32 => cursor.u32()?.into(),
            Self::I32 => i32::from_le_bytes(cursor.bytes()?).into(),
            Self::U64 => cursor.u64()?.into(),
            Self::I64 => i64::from_le_bytes(cursor.bytes()?).into(),
            Self::F32 => float(f32::from_le_bytes(cursor.bytes()?).into()),
            Self::F64 => float(f64::from_le_bytes(cursor.bytes()?)),
            Self::Bool => (cursor.bytes()? != [0]).into(),
            Self::String => cursor.string()?.into(),
            Self::Array => return Err(cursor.malformed("is an array of arrays")),
        })
    }

    /// The size of a value, or of a string's length.
    fn least_bytes(self) -> u64 {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::String | Self::Array => 8,
        }
    }
}

impl Array {
    /// Notes where an array is, and moves past it.
    pub fn skip(cursor: &mut Cursor) -> Result<Self> {
        let element = Kind::read(cursor)?;
        let length = limits::ARRAY.check(cursor.path, cursor.count(element.least_bytes())?)?;
        let position = cursor.position;
        match element {
            Kind::Array => return Err(cursor.malformed("is an array of arrays")),
            Kind::String => (0..length).try_for_each(|_| cursor.raw_string().map(drop))?,
            _ => cursor.position += length * element.least_bytes() as usize,
        }
        Ok(Self { element, length, position })
    }
}
