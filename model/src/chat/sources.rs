//! Where a model keeps its chat templates.

use serde::Deserialize;

use crate::{Result, files, folder::Folder, gguf::Field, limits, source::Source};

const KEY: &str = "tokenizer.chat_template";
const TOOL_USE_KEY: &str = "tokenizer.chat_template.tool_use";

/// The text of a model's templates.
pub(super) struct Sources {
    pub default: String,
    /// Some models have a second one, for conversations with tools.
    pub tool_use: Option<String>,
}

impl Sources {
    pub fn read(source: &Source) -> Result<Option<Self>> {
        match source {
            Source::Gguf(file) => Ok(Self::new(file.metadata.optional(KEY)?, file.metadata.optional(TOOL_USE_KEY)?)),
            Source::Folder(folder) => Self::of_folder(folder),
        }
    }

    fn new(default: Option<String>, tool_use: Option<String>) -> Option<Self> {
        default.filter(|source| !source.is_empty()).map(|default| Self { default, tool_use })
    }

    /// Files of their own take precedence over the settings, as in transformers.
    fn of_folder(folder: &Folder) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a template or a list of named ones")]
        enum Templates {
            One(String),
            Many(Vec<Named>),
        }

        #[derive(Deserialize)]
        struct Named {
            name: String,
            template: String,
        }

        let file = |name| {
            Some(folder.path.join(name))
                .filter(|path| path.exists())
                .map(|path| files::read_text(&path, limits::SETTINGS))
        };
        if let Some(default) = file("chat_template.jinja") {
            return Ok(Self::new(Some(default?), file("additional_chat_templates/tool_use.jinja").transpose()?));
        }
        // The second is where older multimodal checkpoints have it.
        for settings in [folder.tokenizer_settings()?, &folder.settings("chat_template.json")?] {
            match settings.optional("chat_template")? {
                None => {}
                Some(Templates::One(source)) => return Ok(Self::new(Some(source), None)),
                Some(Templates::Many(list)) => {
                    let named = |name| list.iter().find(|each| each.name == name).map(|each| each.template.clone());
                    let lacking = || settings.invalid("chat_template", "none of the templates is named \"default\"");
                    return Ok(Self::new(Some(named("default").ok_or_else(lacking)?), named("tool_use")));
                }
            }
        }
        Ok(None)
    }
}

/// A folder's templates as GGUF metadata.
pub(crate) fn export(folder: &Folder) -> Result<Vec<(String, Field)>> {
    let Some(Sources { default, tool_use }) = Sources::of_folder(folder)? else { return Ok(Vec::new()) };
    let mut fields = vec![(KEY.into(), default.into())];
    if let Some(source) = tool_use {
        fields.push((TOOL_USE_KEY.into(), source.into()));
        fields.push(("tokenizer.chat_templates".into(), vec!["tool_use"].into()));
    }
    Ok(fields)
}
