//! Typed access to named settings: a GGUF file's metadata, or a JSON file's fields.

use std::{
    fmt::Display,
    num::NonZeroU32,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, files, limits};

/// Settings whose errors name the file and the key. Null counts as absent.
pub(crate) struct Settings {
    path: PathBuf,
    /// What comes before each key in messages.
    prefix: String,
    values: Map<String, Value>,
}

impl Settings {
    pub fn new(path: &Path, values: Map<String, Value>) -> Self {
        Self { path: path.into(), prefix: String::new(), values }
    }

    /// A file that is not there has no settings.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(path, if path.exists() { files::read_json(path, limits::SETTINGS)? } else { Map::new() }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The settings under `name`, be they a JSON object or GGUF keys that start with `name.`.
    pub fn section(&self, name: &str) -> Result<Self> {
        let mut values: Map<String, Value> = self.optional(name)?.unwrap_or_default();
        let start = format!("{name}.");
        values.extend(
            self.values.iter().filter_map(|(key, value)| Some((key.strip_prefix(&start)?.into(), value.clone()))),
        );
        Ok(Self { path: self.path.clone(), prefix: format!("{}{start}", self.prefix), values })
    }

    /// The same settings, for the caller to amend.
    pub fn to_map(&self) -> Map<String, Value> {
        self.values.clone()
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.get(key).map(T::deserialize).transpose().map_err(|error| self.invalid(key, error))
    }

    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.missing(key))
    }

    /// A size, which is required unless it has a default. It fits in 32 bits, so a product of two cannot overflow.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self.optional::<NonZeroU32>(key)?.map(|size| size.get() as usize);
        size.or(default).ok_or_else(|| self.missing(key))
    }

    /// A number above zero, which is required unless it has a default.
    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        match self.optional(key)?.or(default) {
            Some(number) if number > 0.0 => Ok(number),
            Some(number) => Err(self.invalid(key, format!("{number} is not above zero"))),
            None => Err(self.missing(key)),
        }
    }

    /// Fails unless the setting is absent or has one of the values that are implemented.
    pub fn allow_only<T: DeserializeOwned + PartialEq>(&self, key: &str, implemented: &[T]) -> Result<()> {
        match self.optional(key)? {
            Some(value) if !implemented.contains(&value) => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    /// Fails if the setting is present.
    pub fn forbid(&self, key: &str) -> Result<()> {
        self.allow_only::<Value>(key, &[])
    }

    pub fn unsupported(&self, key: &str) -> Error {
        Error::unsupported(&self.path, format!("{}{key} = {}", self.prefix, self.get(key).unwrap_or(&Value::Null)))
    }

    pub fn invalid(&self, key: &str, problem: impl Display) -> Error {
        Error::malformed(&self.path, format!("{}{key}: {problem}", self.prefix))
    }

    pub fn missing(&self, key: &str) -> Error {
        Error::malformed(&self.path, format!("{}{key} is missing", self.prefix))
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }
}
