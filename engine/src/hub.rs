//! Fetches a model into the Hugging Face cache.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use castiron_model::ModelFile;
use hf_hub::{
    HFClient, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};

use crate::{
    Error, Progress, Result, Stage, environment,
    source::{HubId, Report},
};

/// What is taken from a repository of GGUF files when no type is named.
const DEFAULT_QUANT: &str = "Q4_K_M";

/// Opens a model, and asks the hub only if the cache does not hold all of it.
pub(crate) fn open(id: &HubId, report: Report) -> Result<ModelFile> {
    let refuse = |problem| Error::Hub { model: id.to_string(), problem };
    let explain = |error| refuse(explain(error));
    let repository = HFClient::builder().retry_max_attempts(2).build_sync().map_err(explain)?.model(id.owner, id.name);

    if let Ok(snapshot) = repository.snapshot_download().local_files_only(true).send()
        && let Ok(selection) = select(&files_in(&snapshot, ""), id.quant)
        && let Ok(file) = ModelFile::open(selection.path_in(&snapshot))
    {
        return Ok(file);
    }
    if environment::hub_is_offline() {
        return Err(refuse("no such path, it is not in the Hugging Face cache, and HF_HUB_OFFLINE is set".into()));
    }
    let siblings = repository.info().send().map_err(explain)?.siblings.unwrap_or_default();
    let files: Vec<_> = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
    let selection =
        select(&files, id.quant).or_else(|problem| match Vec::from_iter(gguf_models(&files).into_values()) {
            mut models if models.len() == 1 && id.quant.is_none() => Ok(Selection::Gguf(models.remove(0))),
            _ => Err(refuse(problem)),
        })?;
    let download = repository.snapshot_download().allow_patterns(selection.files().to_vec());
    let snapshot = download.progress(Tally { report, bytes: Mutex::default() }).send().map_err(explain)?;
    Ok(ModelFile::open(selection.path_in(&snapshot))?)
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
    Folder(Vec<String>),
    /// Shards, in order.
    Gguf(Vec<String>),
}

impl Selection {
    fn files(&self) -> &[String] {
        let (Self::Folder(files) | Self::Gguf(files)) = self;
        files
    }

    fn path_in(&self, snapshot: &Path) -> PathBuf {
        match self {
            Self::Folder(_) => snapshot.into(),
            Self::Gguf(shards) => snapshot.join(&shards[0]),
        }
    }
}

/// Safetensors if there are any and no type is named; else the GGUF model with the type as a word of its name.
fn select(files: &[String], quant: Option<&str>) -> Result<Selection, String> {
    let is_weights = |file: &str| file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/');
    let has_safetensors = files.iter().any(|file| is_weights(file));
    if has_safetensors && quant.is_none() {
        let is_setting = |file: &str| (file.ends_with(".json") || file.ends_with(".jinja")) && !file.contains('/');
        return Ok(Selection::Folder(
            files.iter().filter(|file| is_weights(file) || is_setting(file)).cloned().collect(),
        ));
    }
    let (mut models, quant) = (gguf_models(files), quant.unwrap_or(DEFAULT_QUANT));
    let words = |name: &str| format!("-{}-", name.to_ascii_lowercase().replace(['.', '/'], "-"));
    let names: Vec<_> = models.keys().copied().collect();
    let matching: Vec<_> = names.iter().copied().filter(|name| words(name).contains(&words(quant))).collect();
    match matching[..] {
        [name] => Ok(Selection::Gguf(models.remove(name).unwrap_or_default())),
        [] if names.is_empty() && has_safetensors => {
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
        select(&files.split(' ').map(String::from).collect::<Vec<_>>(), quant).map(|found| found.files().join(" "))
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
        assert_eq!(chosen(files, None).unwrap(), "config.json model.safetensors");
        assert!(chosen(files, Some("Q8_0")).unwrap_err().contains("no GGUF"));
    }
}
