//! A Hugging Face folder: `config.json`, safetensors files and the tokenizer's files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use castiron_graph::{Bytes, WeightType};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;

use crate::{
    Error, Result,
    files::{self, DOWNLOAD_AGAIN},
    limits, quantized,
    settings::Settings,
    tensor::{Tensor, Tensors, proven},
};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(crate) struct Folder {
    pub path: PathBuf,
    pub config: Settings,
    /// Kept because it is often asked for, and can list thousands of tokens.
    tokenizer_settings: OnceLock<Settings>,
}

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// A tensor as a safetensors file holds it. Its bytes are as many as its type and shape need.
pub(crate) struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Stored {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn unsupported(&self, folder: &Path) -> Error {
        Error::unsupported(folder, format!("the type {} of {}", self.dtype, self.name))
    }
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        if !path.join(CONFIG).exists() {
            return Err(Error::malformed(
                path,
                "has no config.json; name a Hugging Face model's folder or a GGUF file",
            ));
        }
        Self::open_any(path)
    }

    /// Opens a folder that may hold only a tokenizer.
    pub fn open_any(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), config: Settings::read(&path.join(CONFIG))?, tokenizer_settings: OnceLock::new() })
    }

    /// The fields of one of the folder's optional JSON files.
    pub fn settings(&self, file: &str) -> Result<Settings> {
        Settings::read(&self.path.join(file))
    }

    pub fn tokenizer_settings(&self) -> Result<&Settings> {
        if let Some(settings) = self.tokenizer_settings.get() {
            return Ok(settings);
        }
        let settings = self.settings("tokenizer_config.json")?;
        Ok(self.tokenizer_settings.get_or_init(|| settings))
    }

    /// The text of the token in a role such as `bos_token`.
    pub fn special_token(&self, role: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a token's text")]
        enum Token {
            Text(String),
            Described { content: String },
        }

        let token = match self.tokenizer_settings()?.optional(role)? {
            None => self.settings("special_tokens_map.json")?.optional(role)?,
            token => token,
        };
        Ok(token.map(|(Token::Text(content) | Token::Described { content })| content))
    }

    pub fn tensors(&self) -> Result<Tensors> {
        let mut stored = BTreeMap::new();
        for shard in self.shards()? {
            read_shard(&self.path.join(shard), &mut stored)?;
        }
        let mut tensors = quantized::gather(self, &mut stored)?;
        for (name, plain) in stored {
            let weight_type = match plain.dtype {
                Dtype::F32 => WeightType::F32,
                Dtype::F16 => WeightType::F16,
                Dtype::BF16 => WeightType::BF16,
                _ => return Err(plain.unsupported(&self.path)),
            };
            if tensors.insert(name, Tensor::new(weight_type, plain.shape, plain.bytes)).is_some() {
                return Err(Error::malformed(&self.path, format!("{} is there in quantized form too", plain.name)));
            }
        }
        Ok(tensors)
    }

    fn shards(&self) -> Result<BTreeSet<String>> {
        if self.path.join(WEIGHTS).exists() {
            return Ok([WEIGHTS.into()].into());
        }
        if !self.path.join(INDEX).exists() {
            return Err(Error::malformed(&self.path, format!("has neither {WEIGHTS} nor {INDEX}")));
        }
        let index = self.path.join(INDEX);
        let shards = BTreeSet::from_iter(files::read_json::<Index>(&index, limits::TABLES)?.weight_map.into_values());
        match shards.iter().find(|shard| Path::new(shard).file_name() != Some(shard.as_ref())) {
            Some(outside) => Err(Error::malformed(&index, format!("{outside:?} is not a file of this folder"))),
            None => Ok(shards),
        }
    }
}

fn read_shard(path: &Path, tensors: &mut BTreeMap<String, Stored>) -> Result<()> {
    let file = files::map(path)?;
    // A length that the file has no room for is a sign of damage, which has a better message below.
    let stated = file.first_chunk().and_then(|length| usize::try_from(u64::from_le_bytes(*length)).ok());
    limits::SHARD_HEADER.check(path, stated.filter(|&bytes| bytes < file.len()).unwrap_or(0))?;
    let (header_bytes, header) = SafeTensors::read_metadata(&file).map_err(|error| {
        let problem = match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
                format!("its header does not suit its {} bytes; {DOWNLOAD_AGAIN}", file.len())
            }
            other => other.to_string(),
        };
        files::not_a("valid safetensors file", path, &file, problem)
    })?;
    let data = size_of::<u64>() + header_bytes;
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        let bytes = file.slice(data + start..data + end);
        let bytes = bytes.ok_or_else(|| Error::malformed(path, format!("{name} lies outside the file")))?;
        limits::NAME.check(path, name.len())?;
        limits::TENSORS.check(path, tensors.len() + 1)?;
        let stored = Stored { name: name.clone(), dtype: info.dtype, shape: proven(info.shape.clone()), bytes };
        if tensors.insert(name.clone(), stored).is_some() {
            return Err(Error::malformed(path, format!("{name} is in another shard too")));
        }
    }
    Ok(())
}
