//! A reader and writer of GGUF files, in versions 2 and 3.
//!
//! A file is a header, typed metadata, a table of tensors, and then the tensors' aligned data. Every length and offset
//! is checked against the file's size before it is used.

mod cursor;
mod field;
mod split;
#[cfg(test)]
mod tests;
mod value;
mod write;

use std::{borrow::Cow, collections::HashMap, ops::Range, path::Path};

use castiron_graph::{Bytes, WeightType};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use self::{
    cursor::Cursor,
    value::{Array, Kind},
};
pub(crate) use self::{
    field::Field,
    write::{Outgoing, write},
};
use crate::{
    Error, Result, files, limits,
    settings::Settings,
    tensor::{Tensor, Tensors, proven},
};

/// The key of the tokens' texts.
pub(crate) const TOKENS: &str = "tokenizer.ggml.tokens";

const DEFAULT_ALIGNMENT: usize = 32;
const MAX_RANK: u32 = 4;
/// An empty key, a type and a value of one byte.
const LEAST_METADATA_BYTES: u64 = 13;
/// An empty name, a rank of zero, a type and an offset.
const LEAST_TENSOR_BYTES: u64 = 24;

pub(crate) struct Gguf {
    /// Every key. An array shows as empty here; its elements come from `strings` or `numbers`.
    pub metadata: Settings,
    arrays: HashMap<String, Array>,
    /// Where each key's type and value are.
    fields: Vec<(String, Range<usize>)>,
    file: Bytes,
    tensor_count: usize,
    tensor_table: usize,
}

/// A row of the table of tensors.
struct Entry {
    name: String,
    weight_type: WeightType,
    shape: Vec<usize>,
    offset: u64,
    size: usize,
}

impl Gguf {
    /// Maps the file and reads the model's metadata.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_file(path)?.first_file()
    }

    fn open_file(path: &Path) -> Result<Self> {
        let file = files::map(path)?;
        let mut cursor = Cursor { path, file: &file, position: 0, subject: "the header".into() };
        check_magic_and_version(&mut cursor)?;
        cursor.subject = "the table of tensors".into();
        let tensor_count = cursor.count(LEAST_TENSOR_BYTES)?;
        cursor.subject = "the metadata".into();
        let (mut values, mut arrays, mut fields) = (Map::new(), HashMap::new(), Vec::new());
        for _ in 0..limits::KEYS.check(path, cursor.count(LEAST_METADATA_BYTES)?)? {
            cursor.subject = "the metadata".into();
            let (key, start) = (cursor.name()?, cursor.position);
            let value = match Kind::read(&mut cursor)? {
                Kind::Array => {
                    arrays.insert(key.clone(), Array::skip(&mut cursor)?);
                    Value::Array(Vec::new())
                }
                kind => kind.read_value(&mut cursor)?,
            };
            fields.push((key.clone(), start..cursor.position));
            if values.insert(key, value).is_some() {
                return Err(cursor.malformed("occurs twice"));
            }
        }
        let tensor_table = cursor.position;
        Ok(Self { metadata: Settings::new(path, values), arrays, fields, file, tensor_count, tensor_table })
    }

    /// All metadata, as it is stored.
    pub fn fields(&self) -> Vec<(String, Field)> {
        self.fields.iter().map(|(key, range)| (key.clone(), Field(self.file[range.clone()].into()))).collect()
    }

    /// See [`Bytes::release`].
    pub fn release(&self) {
        self.file.release();
    }

    pub fn array_length(&self, key: &str) -> Option<usize> {
        self.arrays.get(key).map(|array| array.length)
    }

    pub fn strings<'a>(&'a self, key: &'a str) -> Result<Vec<Cow<'a, str>>> {
        self.elements(key, |kind, cursor| match kind {
            Kind::String => cursor.string(),
            _ => Err(cursor.malformed("does not hold strings")),
        })
    }

    pub fn numbers<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        self.elements(key, |kind, cursor| {
            T::deserialize(kind.read_value(cursor)?).map_err(|error| cursor.malformed(error))
        })
    }

    /// A list of token ids, which is empty if the key is absent.
    pub fn ids(&self, key: &str) -> Result<Vec<u32>> {
        if self.metadata.has(key) { self.numbers(key) } else { Ok(Vec::new()) }
    }

    /// The id of the token in a role such as `bos`, which is within the vocabulary.
    pub fn token_id(&self, role: &str) -> Result<Option<u32>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let tokens = self.array_length(TOKENS).unwrap_or(0);
        match self.metadata.optional::<u32>(&key)? {
            Some(id) if id as usize >= tokens => {
                Err(self.metadata.invalid(&key, format!("{id} is beyond the {tokens} tokens")))
            }
            id => Ok(id),
        }
    }

    /// Adds this file's tensors.
    fn read_tensors(&self, tensors: &mut Tensors) -> Result<()> {
        let alignment = self.metadata.size("general.alignment", Some(DEFAULT_ALIGNMENT))?;
        let mut cursor = self.cursor(self.tensor_table, "");
        limits::TENSORS.check(cursor.path, tensors.len() + self.tensor_count)?;
        let mut entries = (0..self.tensor_count).map(|_| Entry::read(&mut cursor)).collect::<Result<Vec<_>>>()?;
        entries.sort_by_key(|entry| (entry.offset, entry.size));
        let data = cursor.position.next_multiple_of(alignment);
        let mut free = data;

        for Entry { name, weight_type, shape, offset, size } in entries {
            let start = data.saturating_add(usize::try_from(offset).unwrap_or(usize::MAX));
            let cursor = self.cursor(start, &name);
            if !offset.is_multiple_of(alignment as u64) {
                return Err(cursor.malformed(format!("its offset {offset} is not a multiple of {alignment}")));
            }
            let bytes = self.file.slice(start..start.saturating_add(size));
            let bytes = bytes.ok_or_else(|| cursor.cut_short(size as u64))?;
            if tensors.insert(name.clone(), Tensor::new(weight_type, proven(shape), bytes)).is_some() {
                return Err(cursor.malformed("occurs twice"));
            }
            // Shared bytes would let a small file fill any memory.
            if start < free {
                return Err(cursor.malformed("lies within another tensor"));
            }
            free = start + size;
        }
        Ok(())
    }

    fn elements<'a, T>(&'a self, key: &'a str, read: impl Fn(Kind, &mut Cursor<'a>) -> Result<T>) -> Result<Vec<T>> {
        let array = self.arrays.get(key).ok_or_else(|| self.metadata.missing(key))?;
        let mut cursor = self.cursor(array.position, key);
        (0..array.length).map(|_| read(array.element, &mut cursor)).collect()
    }

    fn cursor<'a>(&'a self, position: usize, subject: &'a str) -> Cursor<'a> {
        Cursor { path: self.metadata.path(), file: &self.file, position, subject: subject.into() }
    }
}

fn check_magic_and_version(cursor: &mut Cursor) -> Result<()> {
    if cursor.bytes().ok().as_ref() != Some(b"GGUF") {
        let hint = "it does not start with \"GGUF\"; for a safetensors model, name its folder";
        return Err(files::not_a("GGUF file", cursor.path, cursor.file, hint));
    }
    match cursor.u32()? {
        2 | 3 => Ok(()),
        version if matches!(version.swap_bytes(), 2 | 3) => Err(Error::unsupported(cursor.path, "big-endian GGUF")),
        version => Err(Error::unsupported(cursor.path, format!("GGUF version {version}"))),
    }
}

impl Entry {
    fn read(cursor: &mut Cursor) -> Result<Self> {
        cursor.subject = "the table of tensors".into();
        let name = cursor.name()?;
        let rank = cursor.u32()?;
        if rank > MAX_RANK {
            return Err(cursor.malformed(format!("has {rank} dimensions, and the most is {MAX_RANK}")));
        }
        let dimension = |_| Ok(usize::try_from(cursor.u64()?).unwrap_or(usize::MAX));
        let mut shape = (0..rank).map(dimension).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let id = cursor.u32()?;
        let weight_type = WeightType::from_ggml_id(id)
            .ok_or_else(|| Error::unsupported(cursor.path, format!("tensor type {id}, of {name},")))?;
        let (&row, outer) = shape.split_last().unwrap_or((&1, &[]));
        let size = weight_type.row_bytes(row).and_then(|row| outer.iter().copied().try_fold(row, usize::checked_mul));
        let size = size.ok_or_else(|| cursor.malformed(format!("{shape:?} is no shape for {weight_type} blocks")))?;
        Ok(Self { name, weight_type, shape, offset: cursor.u64()?, size })
    }
}
