//! A GGUF file with keys set, names changed and fields overwritten.

use std::{fs, sync::LazyLock};

use arbitrary::Arbitrary;
use serde_json::Value;

use crate::{
    samples::{self, WORDS, pick},
    values::Datum,
};

const KEY_COUNT: usize = 16;
const FIRST_KEY: usize = 24;
const ALIGNMENT: usize = 32;
/// The fixtures' tables of tensors end before this.
const HEADER_BYTES: usize = 16 << 10;

struct Sample {
    bytes: Vec<u8>,
    /// Each key and each tensor's name, with where it ends.
    names: Vec<(String, usize)>,
}

static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let files = samples::files(&samples::project("fixtures")).into_iter().filter(|path| path.ends_with("model.gguf"));
    files.map(|path| Sample::new(fs::read(path).unwrap())).collect()
});

impl Sample {
    fn new(bytes: Vec<u8>) -> Self {
        let name_at = |at: usize| {
            let length = u64::from_le_bytes(bytes[at..at + 8].try_into().ok()?);
            let end = at + 8 + Some(length).filter(|length| (8..64).contains(length))? as usize;
            let name = str::from_utf8(&bytes[at + 8..end]).ok()?;
            (name.contains('.') && name.bytes().all(|byte| byte.is_ascii_graphic())).then(|| (name.into(), end))
        };
        Self { names: (FIRST_KEY..HEADER_BYTES).filter_map(name_at).collect(), bytes }
    }
}

#[derive(Arbitrary, Debug)]
pub struct Case {
    sample: u8,
    reads_vocabulary: bool,
    /// A name, a distance from its end, a width, and the bits to write there.
    fields: Vec<(u8, u8, u8, Datum)>,
    keys: Vec<(Key, Datum)>,
    bytes: Vec<(u16, u8)>,
}

#[derive(Arbitrary, Debug)]
enum Key {
    Present(u8),
    /// A word, after a section of a key that is present.
    Beside(u8, u8, u16),
}

impl Case {
    pub fn run(&self) {
        let Sample { bytes, names } = pick(&SAMPLES, self.sample);
        let mut bytes = bytes.clone();
        for (name, distance, width, datum) in &self.fields {
            let (at, value) = (pick(names, *name).1 + usize::from(distance % 10) * 4, datum.json());
            let bits = value.as_u64().unwrap_or((value.as_f64().unwrap_or(f64::NAN) as f32).to_bits().into());
            let width = 4 << (width % 2);
            bytes[at..at + width].copy_from_slice(&bits.to_le_bytes()[..width]);
        }
        self.bytes.iter().for_each(|&(at, byte)| bytes[usize::from(at) % HEADER_BYTES] = byte);
        let mut added = Vec::new();
        for (index, (key, datum)) in self.keys.iter().take(8).enumerate() {
            let key = key.text(names);
            names.iter().filter(|(name, _)| *name == key).for_each(|(_, end)| bytes[end - 1] = b'~');
            let (kind, value) = encode(&datum.json());
            added.extend([string(&key), kind.to_le_bytes().into(), value].concat());
            // A key of one byte, whose name keeps the tensors' data aligned.
            let padding = (added.len() + 14).next_multiple_of(ALIGNMENT) - (added.len() + 14);
            added.extend([string(&index.to_string().repeat(padding + 1)), vec![0; 5]].concat());
            bytes[KEY_COUNT] = bytes[KEY_COUNT].wrapping_add(2);
        }
        bytes.splice(FIRST_KEY..FIRST_KEY, added);
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        if self.reads_vocabulary {
            crate::read_vocabulary(file.path())
        } else {
            crate::read_weights(file.path())
        };
    }
}

impl Key {
    fn text(&self, names: &[(String, usize)]) -> String {
        match *self {
            Self::Present(name) => pick(names, name).0.clone(),
            Self::Beside(name, parts, word) => {
                let section = pick(names, name).0.split_inclusive('.').take(usize::from(parts % 4));
                section.chain([pick(&WORDS, word).as_str()]).collect()
            }
        }
    }
}

/// The id of a value's type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let (kinds, bytes): (Vec<_>, Vec<_>) = items.iter().map(encode).unzip();
            let kind = kinds.first().copied().unwrap_or(0);
            (9, [&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &bytes.concat()].concat())
        }
        _ => match value.as_u64() {
            Some(number) => (10, number.to_le_bytes().into()),
            None => (12, value.as_f64().unwrap_or(f64::NAN).to_le_bytes().into()),
        },
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}
