//! One file for each architecture, over the blocks of [`Builder`].

mod builder;
mod llama;

pub(crate) use builder::Builder;
use castiron_graph::Pairing;

use crate::{Error, Result, config::Config, source::Source};

const ARCHITECTURES: &[Architecture] = &[llama::LLAMA];

pub(crate) struct Architecture {
    /// `general.architecture` in GGUF files.
    pub name: &'static str,
    /// `model_type` in `config.json`.
    model_type: &'static str,
    /// Graphs name tensors as GGUF does. These are the parts of names that differ in safetensors.
    safetensors_names: &'static [(&'static str, &'static str)],
    /// llama.cpp's converter reorders some architectures' query and key rows.
    gguf_pairing: Pairing,
    pub build: fn(&mut Builder, &Config) -> Result<()>,
}

impl Architecture {
    pub fn of(source: &Source) -> Result<&'static Self> {
        let (name, name_of): (String, fn(&Self) -> &'static str) = match source {
            Source::Gguf(gguf) => (gguf.metadata.required("general.architecture")?, |each| each.name),
            Source::Folder(folder) => (folder.config.required("model_type")?, |each| each.model_type),
        };
        ARCHITECTURES.iter().find(|each| name_of(each) == name).ok_or_else(|| {
            let known: Vec<_> = ARCHITECTURES.iter().map(name_of).collect();
            Error::unsupported(source.path(), format!("the architecture {name:?} (known: {})", known.join(", ")))
        })
    }

    fn safetensors_name(&self, gguf_name: &str) -> String {
        let rename = |part| self.safetensors_names.iter().find(|names| names.0 == part).map_or(part, |names| names.1);
        gguf_name.split('.').map(rename).collect::<Vec<_>>().join(".")
    }
}
