//! What inputs are made from: the fixtures, and the words that the crate's source knows.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The files with this name among the fixtures, and in the folder that `CASTIRON_TINY_MODELS` names.
pub fn named(name: &str) -> Vec<PathBuf> {
    let folders = [project("fixtures")].into_iter().chain(env::var_os("CASTIRON_TINY_MODELS").map(PathBuf::from));
    folders.flat_map(|folder| files(&folder)).filter(|path| path.ends_with(name)).collect()
}

pub fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.into()] };
    let entries: BTreeSet<_> = entries.map(|entry| entry.unwrap().path()).collect();
    entries.iter().flat_map(|entry| files(entry)).collect()
}

/// The short string literals of `model/src`, among which is every key and every name that it reads.
pub static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let sources = files(&project("model/src")).into_iter().map(|path| fs::read_to_string(path).unwrap());
    let is_word = |text: &&str| text.len() < 50 && !text.contains([' ', '{', '(', ')']);
    let words = sources.flat_map(|source| Vec::from_iter(source.split('"').filter(is_word).map(String::from)));
    BTreeSet::from_iter(words).into_iter().collect()
});

pub fn pick<T>(choices: &[T], index: impl Into<usize>) -> &T {
    &choices[index.into() % choices.len()]
}
