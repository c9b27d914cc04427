//! Fetches a model into the Hugging Face cache.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use castiron_model::{ModelFile, Vocabulary};
use hf_hub::{
    HFClient, HFError, HFRepositorySync, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
    repository::RepoTreeEntry,
};

use crate::{
    Error, Progress, Result, Stage, environment,
    source::{HubId, Report},
};

/// What is taken from a repository of GGUF files when no type is named.
const DEFAULT_QUANT: &str = "Q4_K_M";

const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// How much of a GGUF file is fetched for its metadata, at first and at most. Gemma 4's takes 15 MiB.
const FIRST_HEAD_BYTES: u64 = 16 << 20;
const MOST_HEAD_BYTES: u64 = 256 << 20;

/// Opens a model, and asks the hub only if the cache does not hold all of it.
pub(crate) fn open(id: &HubId, report: Report) -> Result<ModelFile> {
    let repository = Repository::new(id, report)?;
    if let Some(file) = repository.cached(has_safetensors).and_then(|path| ModelFile::open(path).ok()) {
        return Ok(file);
    }
    let path = match repository.select(has_safetensors)? {
        Selection::Folder(files) => {
            let snapshot = repository.fetch_settings(&files)?;
            repository.fetch(weights(&files, &fs::read_to_string(snapshot.join(INDEX)).unwrap_or_default()))?
        }
        Selection::Gguf(shards) => repository.fetch(shards.clone())?.join(&shards[0]),
    };
    Ok(ModelFile::open(path)?)
}

/// Opens a model's vocabulary from the cache, or else fetches that alone.
pub(crate) fn open_vocabulary(id: &HubId, report: Report) -> Result<Vocabulary> {
    let repository = Repository::new(id, report)?;
    if let Some(vocabulary) = repository.cached(has_vocabulary_as_folder).and_then(|path| Vocabulary::open(path).ok()) {
        return Ok(vocabulary);
    }
    match repository.select(has_vocabulary_as_folder)? {
        Selection::Folder(files) => Ok(Vocabulary::open(repository.fetch_settings(&files)?)?),
        Selection::Gguf(shards) => repository.fetch_head(&shards[0]),
    }
}

/// Whether a repository with these files is to be read as a folder.
type IsFolder = fn(&[String]) -> bool;

struct Repository<'a> {
    id: &'a HubId<'a>,
    client: HFRepositorySync<RepoTypeModel>,
    report: Report,
}

impl<'a> Repository<'a> {
    fn new(id: &'a HubId, report: Report) -> Result<Self> {
        let client =
            HFClient::builder().retry_max_attempts(2).build_sync().map_err(|error| id.refusal(explain(error)))?;
        Ok(Self { id, client: client.model(id.owner, id.name), report })
    }

    /// Where the model is in the cache, though some of its weights may be missing.
    fn cached(&self, is_folder: IsFolder) -> Option<PathBuf> {
        let snapshot = self.client.snapshot_download().local_files_only(true).send().ok()?;
        let files = files_in(&snapshot, "");
        match select(&files, self.id.quant, is_folder).ok()? {
            Selection::Folder(_) => has_tokenizer(&files).then_some(snapshot),
            Selection::Gguf(shards) => Some(snapshot.join(&shards[0])),
        }
    }

    fn select(&self, is_folder: IsFolder) -> Result<Selection> {
        if environment::hub_is_offline() {
            return Err(self
                .id
                .refusal("no such path, it is not in the Hugging Face cache, and HF_HUB_OFFLINE is set"));
        }
        let siblings = self.client.info().send().map_err(|error| self.failure(error))?.siblings.unwrap_or_default();
        let files: Vec<_> = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        select(&files, self.id.quant, is_folder).or_else(|problem| {
            match Vec::from_iter(gguf_models(&files).into_values()) {
                mut models if models.len() == 1 && self.id.quant.is_none() => Ok(Selection::Gguf(models.remove(0))),
                _ => Err(self.id.refusal(problem)),
            }
        })
    }

    /// Gives the snapshot's folder.
    fn fetch(&self, files: Vec<String>) -> Result<PathBuf> {
        // The client would take no patterns to mean every file.
        if files.is_empty() {
            return Err(self.id.refusal("it lacks a model's configuration, tokenizer.json or weights"));
        }
        let tally = Tally { report: self.report.clone(), bytes: Mutex::default() };
        self.client
            .snapshot_download()
            .allow_patterns(files)
            .progress(tally)
            .send()
            .map_err(|error| self.failure(error))
    }

    /// The tokenizer comes last, so that a cache which has it lacks none of the files that are optional.
    fn fetch_settings(&self, files: &[String]) -> Result<PathBuf> {
        let settings = files.iter().filter(|file| !file.ends_with(".safetensors")).cloned();
        let (tokenizer, others): (Vec<_>, Vec<_>) = settings.partition(|file| file == TOKENIZER);
        if !others.is_empty() {
            self.fetch(others)?;
        }
        self.fetch(tokenizer)
    }

    /// Reads the start of a GGUF file. It stays out of the cache, where it would pass for the whole.
    fn fetch_head(&self, name: &str) -> Result<Vocabulary> {
        let entries = self.client.list_tree().recursive(true).send().map_err(|error| self.failure(error))?;
        let size = entries.into_iter().find_map(|entry| match entry {
            RepoTreeEntry::File { path, size, .. } if path == name => Some(size),
            _ => None,
        });
        let size = size.ok_or_else(|| self.id.refusal(format!("the hub gives no size for {name}")))?;
        let mut wanted = FIRST_HEAD_BYTES;
        loop {
            let tally = Tally { report: self.report.clone(), bytes: Mutex::default() };
            let download = self.client.download_file_to_bytes().filename(name).range(0..wanted.min(size));
            let head = download.progress(tally).send().map_err(|error| self.failure(error))?;
            let file = tempfile::NamedTempFile::new().and_then(|file| fs::write(&file, head).map(|()| file));
            let file = file.map_err(|cause| Error::Io { action: format!("keep the start of {name}"), cause })?;
            match Vocabulary::open(&file) {
                Err(_) if wanted < size.min(MOST_HEAD_BYTES) => wanted *= 4,
                Err(castiron_model::Error::Malformed { problem, .. }) => {
                    return Err(self.id.refusal(format!("{name}: {problem}")));
                }
                result => return Ok(result?),
            }
        }
    }

    fn failure(&self, error: HFError) -> Error {
        self.id.refusal(explain(error))
    }
}

fn explain(error: HFError) -> String {
    match error {
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            "no such path, and the hub has no such public model; if it is private or gated, set HF_TOKEN".into()
        }
        error => {
            let error = error.to_string();
            format!("no such path, and the hub did not supply it: {}", error.lines().next().unwrap_or_default())
        }
    }
}

/// The files of a repository that make up one model.
#[derive(Debug, PartialEq)]
enum Selection {
    /// Settings, and all that may be weights.
    Folder(Vec<String>),
    /// Shards, in order.
    Gguf(Vec<String>),
}

fn has_safetensors(files: &[String]) -> bool {
    files.iter().any(|file| file == WEIGHTS || file == INDEX)
}

fn has_tokenizer(files: &[String]) -> bool {
    files.iter().any(|file| file == TOKENIZER)
}

fn has_vocabulary_as_folder(files: &[String]) -> bool {
    has_safetensors(files) || (has_tokenizer(files) && gguf_models(files).is_empty())
}

/// The files of weights that a folder is read from, given the text of its index. Repositories often hold other copies.
fn weights(files: &[String], index: &str) -> Vec<String> {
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
fn select(files: &[String], quant: Option<&str>, is_folder: IsFolder) -> Result<Selection, String> {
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
fn gguf_models(files: &[String]) -> BTreeMap<&str, Vec<String>> {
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

/// The files under a folder, named as the hub names them.
fn files_in(folder: &Path, prefix: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.flat_map(|entry| {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_folder { files_in(&entry.path(), &format!("{name}/")) } else { vec![name] }
    });
    names.collect()
}

/// Adds up the progress of files that download at the same time.
struct Tally {
    report: Report,
    bytes: Mutex<Bytes>,
}

#[derive(Default)]
struct Bytes {
    total: u64,
    by_file: HashMap<String, u64>,
    /// Xet storage counts its files together, and may count them one by one as well.
    by_xet: u64,
}

impl ProgressHandler for Tally {
    fn on_progress(&self, event: &ProgressEvent) {
        let (ProgressEvent::Download(event), Ok(mut bytes)) = (event, self.bytes.lock()) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => bytes.total = bytes.total.max(*total_bytes),
            DownloadEvent::Progress { files } => {
                bytes.by_file.extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bytes.by_xet = *bytes_completed,
            DownloadEvent::Complete => {}
        }
        let done = bytes.by_xet.max(bytes.by_file.values().sum()).min(bytes.total);
        (self.report)(Progress { stage: Stage::Download, done, total: bytes.total });
    }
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
