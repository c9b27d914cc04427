//! Fetches a model into the Hugging Face cache.

mod selection;
mod tally;

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use castiron_model::{ModelFile, Vocabulary};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel, repository::RepoTreeEntry};
use selection::*;
use tally::Tally;

use crate::{
    Error, Result, environment,
    source::{HubId, Report},
};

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
        // The client keeps whatever a server sends for a file, be it a page of errors, and trusts it from then on.
        let mut wanted = files;
        for is_again in [false, true] {
            let download = self.client.snapshot_download().allow_patterns(wanted.clone()).force_download(is_again);
            let snapshot = download.progress(Tally::new(&self.report)).send().map_err(|error| self.failure(error))?;
            wanted = self.discard_damaged(&snapshot, wanted)?;
            if wanted.is_empty() {
                return Ok(snapshot);
            }
        }
        Err(self.id.refusal(format!("the hub did not send all of {}; try again", wanted.join(", "))))
    }

    /// Removes the files whose sizes are not the hub's, and names them.
    fn discard_damaged(&self, snapshot: &Path, mut files: Vec<String>) -> Result<Vec<String>> {
        let sizes = self.sizes(&snapshot.file_name().unwrap_or_default().to_string_lossy())?;
        let size = |name: &String| snapshot.join(name).metadata().map(|found| found.len());
        files.retain(|name| size(name).is_ok_and(|found| sizes.get(name).is_some_and(|&size| size != found)));
        for link in files.iter().map(|name| snapshot.join(name)) {
            let removed = link.canonicalize().and_then(fs::remove_file);
            removed.map_err(|cause| Error::Io { action: format!("remove {}", link.display()), cause })?;
        }
        Ok(files)
    }

    fn sizes(&self, revision: &str) -> Result<HashMap<String, u64>> {
        let entries = self.client.list_tree().revision(revision).recursive(true).send();
        let size = |entry| if let RepoTreeEntry::File { path, size, .. } = entry { Some((path, size)) } else { None };
        Ok(entries.map_err(|error| self.failure(error))?.into_iter().filter_map(size).collect())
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
        let size = self.sizes("main")?.remove(name);
        let size = size.ok_or_else(|| self.id.refusal(format!("the hub gives no size for {name}")))?;
        let mut wanted = FIRST_HEAD_BYTES;
        loop {
            let download = self.client.download_file_to_bytes().filename(name).range(0..wanted.min(size));
            let head = download.progress(Tally::new(&self.report)).send().map_err(|error| self.failure(error))?;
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
        HFError::Io(cause) => format!("cannot write it to the Hugging Face cache: {cause}; make room, or set HF_HOME"),
        error => {
            let error = error.to_string();
            format!("no such path, and the hub did not supply it: {}", error.lines().next().unwrap_or_default())
        }
    }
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
