//! Which of a repository's files make up a model.

use std::collections::BTreeMap;

/// What is taken from a repository of GGUF files when no type is named.
const DEFAULT_QUANT: &str = "Q4_K_M";

pub(super) const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// Whether a repository with these files is to be read as a folder.
pub(super) type IsFolder = fn(&[String]) -> bool;

/// The files of a repository that make up one model.
#[derive(Debug, PartialEq)]
pub(super) enum Selection {
    /// Settings, and all that may be weights.
    Folder(Vec<String>),
    /// Shards, in order.
    Gguf(Vec<String>),
}

pub(super) fn has_safetensors(files: &[String]) -> bool {
    files.iter().any(|file| file == WEIGHTS || file == INDEX)
}

pub(super) fn has_tokenizer(files: &[String]) -> bool {
    files.iter().any(|file| file == TOKENIZER)
}

pub(super) fn has_vocabulary_as_folder(files: &[String]) -> bool {
    has_safetensors(files) || (has_tokenizer(files) && gguf_models(files).is_empty())
}

/// The files of weights that a folder is read from, given the text of its index. Repositories often hold other copies.
pub(super) fn weights(files: &[String], index: &str) -> Vec<String> {
    if files.iter().any(|file| file == WEIGHTS) {
        return vec![WEIGHTS.into()];
    }
    files
        .iter()
        .filter(|file| file.ends_with(".safetensors") && index.contains(&format!("\"{file}\"")))
        .cloned()
        .collect()
}

/// The folder if there is one and no type is named; else the GGUF model with the type as a word of its name.
pub(super) fn select(files: &[String], quant: Option<&str>, is_folder: IsFolder) -> Result<Selection, String> {
    if is_folder(files) && quant.is_none() {
        let belongs = |file: &&String| {
            let name = file.strip_prefix("additional_chat_templates/").unwrap_or(file);
            !name.contains('/') && [".json", ".jinja", ".safetensors"].iter().any(|suffix| name.ends_with(suffix))
        };
        return Ok(Selection::Folder(files.iter().filter(belongs).cloned().collect()));
    }
    let (mut models, quant) = (gguf_models(files), quant.unwrap_or(DEFAULT_QUANT));
    let words = |name: &str| format!("-{}-", name.to_ascii_lowercase().replace(['.', '/'], "-"));
    let names: Vec<_> = models.keys().copied().collect();
    let matching: Vec<_> = names.iter().copied().filter(|name| words(name).contains(&words(quant))).collect();
    match matching[..] {
        [name] => Ok(Selection::Gguf(models.remove(name).unwrap_or_default())),
        [] if names.is_empty() && has_safetensors(files) => {
            Err(format!("it has no GGUF files; leave out `:{quant}`, and quantize it as it loads"))
        }
        [] if names.is_empty() => Err("it has no safetensors or GGUF model".into()),
        [] => Err(format!("no file is {quant}; after the colon, name one of {}", names.join(", "))),
        _ => Err(format!("several files are {quant}; after the colon, name one of {}", matching.join(", "))),
    }
}

/// Each model's shards, by its name without the suffixes.
pub(super) fn gguf_models(files: &[String]) -> BTreeMap<&str, Vec<String>> {
    let mut models = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        // A vision projector shares its model's name and type.
        let Some(stem) = file.strip_suffix(".gguf").filter(|stem| !stem.contains("mmproj")) else { continue };
        let name = match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
            [count, "of", _, name] if count.parse::<u32>().is_ok() => name,
            _ => stem,
        };
        models.entry(name).or_default().push(file.clone());
    }
    models.values_mut().for_each(|shards| shards.sort());
    models
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(files: &str, quant: Option<&str>) -> Result<String, String> {
        let files: Vec<_> = files.split(' ').map(String::from).collect();
        Ok(match select(&files, quant, has_safetensors)? {
            Selection::Folder(files) => weights(&files, r#"{"weight_map": {"a": "layers-0.safetensors"}}"#).join(" "),
            Selection::Gguf(shards) => shards.join(" "),
        })
    }

    #[test]
    fn a_type_is_a_whole_word_of_the_name_in_any_case() {
        let files = "m-BF16.gguf m.f16.gguf mmproj-m-F16.gguf m-IQ4_XS.gguf m-Q4_K_M.gguf m-Q4_K_S.gguf";
        assert_eq!(chosen(files, Some("F16")).unwrap(), "m.f16.gguf");
        assert_eq!(chosen(files, None).unwrap(), "m-Q4_K_M.gguf");
        assert!(chosen(files, Some("Q4_K")).unwrap_err().contains("m-Q4_K_M, m-Q4_K_S"));
    }

    #[test]
    fn shards_come_together_and_in_order() {
        let files = "Q8_0/m-Q8_0-00002-of-00002.gguf Q8_0/m-Q8_0-00001-of-00002.gguf m-Q4_0.gguf";
        assert_eq!(
            chosen(files, Some("q8_0")).unwrap(),
            "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf"
        );
    }

    #[test]
    fn two_models_of_one_type_are_not_guessed_between() {
        assert!(chosen("1b-Q4_0.gguf 3b-Q4_0.gguf", Some("Q4_0")).unwrap_err().starts_with("several"));
        assert_eq!(chosen("1b-Q4_0.gguf 3b-Q4_0.gguf", Some("3b-Q4_0")).unwrap(), "3b-Q4_0.gguf");
    }

    #[test]
    fn a_folder_leaves_out_other_copies_of_its_weights() {
        let files = "config.json consolidated.safetensors model.safetensors onnx/config.json pytorch_model.bin";
        assert_eq!(chosen(files, None).unwrap(), "model.safetensors");
        let sharded = "consolidated.safetensors layers-0.safetensors model.safetensors.index.json";
        assert_eq!(chosen(sharded, None).unwrap(), "layers-0.safetensors");
        assert!(chosen(files, Some("Q8_0")).unwrap_err().contains("no GGUF"));
    }
}
