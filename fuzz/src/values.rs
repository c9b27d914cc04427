//! Values that lie at an edge or mean something, and edits that put them in a JSON document.

use arbitrary::Arbitrary;
use serde_json::{Value, json};

use crate::samples::{WORDS, pick};

#[derive(Arbitrary, Debug)]
pub enum Datum {
    Null,
    Flag(bool),
    Small(u8),
    NearPowerOfTwo { power: u8, distance: i8 },
    Real(f64),
    Word(u16),
    Text(String),
    Repeated(Box<Datum>, u8),
    List(Vec<Datum>),
    Object(Vec<(u16, Datum)>),
}

impl Datum {
    pub fn json(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Flag(flag) => json!(flag),
            Self::Small(number) => json!(number),
            Self::NearPowerOfTwo { power, distance } => {
                json!((1u64 << (power % 64)).wrapping_add_signed(i64::from(distance % 3)))
            }
            Self::Real(number) => json!(number),
            Self::Word(index) => json!(pick(&WORDS, *index)),
            Self::Text(text) => json!(text),
            Self::Repeated(item, count) => match item.json() {
                list @ (Value::Array(_) | Value::Object(_)) => json!([list, list.is_array()]),
                scalar => json!(vec![scalar; usize::from(*count)]),
            },
            Self::List(items) => items.iter().map(Self::json).collect(),
            Self::Object(fields) => fields.iter().map(|(key, item)| (pick(&WORDS, *key), item.json())).collect(),
        }
    }
}

#[derive(Arbitrary, Debug)]
pub struct Edit {
    /// The child to take at each level.
    path: [u8; 6],
    depth: u8,
    change: Change,
}

#[derive(Arbitrary, Debug)]
enum Change {
    Replace(Datum),
    Add(u16, Datum),
    Remove(u8),
    /// Puts a word in place of one part of a key, or of all of it.
    Rename {
        child: u8,
        part: u8,
        word: u16,
    },
}

impl Edit {
    pub fn apply(&self, document: &mut Value) {
        let node = self.path[..usize::from(self.depth) % 7].iter().fold(document, |node, &index| child(node, index));
        match (&self.change, node) {
            (Change::Add(key, datum), Value::Object(fields)) => {
                fields.insert(pick(&WORDS, *key).clone(), datum.json());
            }
            (Change::Add(_, datum), Value::Array(items)) => items.push(datum.json()),
            (Change::Replace(datum) | Change::Add(_, datum), node) => *node = datum.json(),
            (Change::Remove(index), Value::Array(items)) => items.truncate(usize::from(*index)),
            (Change::Remove(index), Value::Object(fields)) => {
                let key = fields.keys().cycle().nth(usize::from(*index)).cloned();
                fields.remove(&key.unwrap_or_default());
            }
            (Change::Rename { child, part, word }, Value::Object(fields)) => {
                let Some(key) = fields.keys().cycle().nth(usize::from(*child)).cloned() else { return };
                let mut parts = Vec::from_iter(key.split('.'));
                let part = usize::from(*part) % parts.len();
                parts[part] = pick(&WORDS, *word).as_str();
                let value = fields.remove(&key).unwrap();
                fields.insert(parts.join("."), value);
            }
            _ => {}
        }
    }
}

/// The node itself, if it has no children.
fn child(node: &mut Value, index: u8) -> &mut Value {
    let count = node.as_array().map(Vec::len).or(node.as_object().map(|fields| fields.len())).unwrap_or(0);
    match (usize::from(index).checked_rem(count), node) {
        (Some(index), Value::Array(items)) => &mut items[index],
        (Some(index), Value::Object(fields)) => fields.values_mut().nth(index).unwrap(),
        (_, node) => node,
    }
}
