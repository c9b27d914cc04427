//! Metadata values to write.

use super::value::Kind;

/// A value as a file stores it: its type's id, and then its bytes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Field(pub(super) Vec<u8>);

/// What a field, or each element of one, can be.
pub(super) trait Element {
    const KIND: Kind;

    fn write(&self, out: &mut Vec<u8>);
}

macro_rules! elements {
    ($($type:ty as $kind:ident: |$value:ident, $out:ident| $write:expr;)*) => {$(
        impl Element for $type {
            const KIND: Kind = Kind::$kind;

            fn write(&self, $out: &mut Vec<u8>) {
                let $value = self;
                $write
            }
        }

        impl From<$type> for Field {
            fn from(value: $type) -> Self {
                let mut bytes = Vec::new();
                (<$type>::KIND as u32).write(&mut bytes);
                value.write(&mut bytes);
                Self(bytes)
            }
        }

        impl From<Vec<$type>> for Field {
            fn from(values: Vec<$type>) -> Self {
                let mut bytes = Vec::new();
                [Kind::Array, <$type>::KIND].iter().for_each(|&kind| (kind as u32).write(&mut bytes));
                (values.len() as u64).write(&mut bytes);
                values.iter().for_each(|value| value.write(&mut bytes));
                Self(bytes)
            }
        }
    )*};
}

elements! {
    u8 as U8: |number, out| out.push(*number);
    u32 as U32: |number, out| out.extend(number.to_le_bytes());
    i32 as I32: |number, out| out.extend(number.to_le_bytes());
    u64 as U64: |number, out| out.extend(number.to_le_bytes());
    f32 as F32: |number, out| out.extend(number.to_le_bytes());
    bool as Bool: |flag, out| out.push((*flag).into());
    String as String: |text, out| text.as_str().write(out);
    &str as String: |text, out| {
        (text.len() as u64).write(out);
        out.extend(text.as_bytes());
    };
}
