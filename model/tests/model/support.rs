//! The fixtures, ways to edit them, and a run on the reference evaluator.

use std::{
    fs,
    path::{Path, PathBuf},
};

use castiron_graph::{Backend, Choice, Graph, Input, Limits, Readback, Span, Step, reference::Reference};
use castiron_model::{LoadOptions, Message, ModelFile, Result};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

#[derive(Deserialize)]
pub struct Expected {
    pub raw: Case,
    pub chat: Case,
    pub stop: Case,
    pub texts: Vec<Text>,
    pub conversation: Conversation,
}

#[derive(Deserialize)]
pub struct Case {
    pub prompt: String,
    pub prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<f32>,
}

#[derive(Deserialize)]
pub struct Text {
    pub text: String,
    pub tokens: Vec<u32>,
}

#[derive(Deserialize)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tokens: Vec<u32>,
}

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(path)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> T {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn expected(name: &str) -> Expected {
    read_json(&fixture(name).join("expected.json"))
}

/// Every fixture in both formats.
pub fn every_model() -> impl Iterator<Item = (ModelFile, Expected)> {
    let open = |name, file| (ModelFile::open(fixture(name).join(file)).unwrap(), expected(name));
    ["llama", "llama-spm"].into_iter().flat_map(move |name| [open(name, "model.gguf"), open(name, "hf")])
}

pub fn graph_of(path: impl AsRef<Path>) -> Graph {
    ModelFile::open(path).unwrap().graph(&LoadOptions::default()).unwrap()
}

/// Reads all that a model holds.
pub fn load(path: impl AsRef<Path>) -> Result<()> {
    let model = ModelFile::open(path)?;
    model.graph(&LoadOptions::default())?;
    model.tokenizer()?;
    model.chat_template().map(drop)
}

#[track_caller]
pub fn assert_rejected(path: impl AsRef<Path>, cause: &str) {
    let message = load(path).expect_err(cause).to_string();
    assert!(message.contains(cause) && !message.contains('\n'), "wanted {cause:?} in {message:?}");
}

/// The choice after each of the last `outputs` tokens, from one step.
fn choose(graph: &Graph, tokens: &[u32], outputs: usize, long: bool) -> Vec<Choice> {
    let limits = Limits::for_rows(tokens.len());
    let span = Span { long, ..Span::new(Input::Tokens(tokens.into()), 0, (0..limits.pages as u32).collect(), outputs) };
    let mut plan = Reference.compile(graph, &limits, &|_, _| {}).unwrap();
    plan.run(&Step { spans: vec![span], readback: Readback::Choices }).unwrap().choices
}

/// Runs the prompt and its continuation together, and checks the choice at each position.
#[track_caller]
pub fn assert_continues(graph: &Graph, case: &Case, tolerance: f32) {
    let tokens = [&case.prompt_tokens, &case.tokens[..case.tokens.len() - 1]].concat();
    let mut choices = choose(graph, &tokens, case.tokens.len(), false);
    if let Some(after) = graph.long_after() {
        let short = (after + 1).saturating_sub(case.prompt_tokens.len()).min(choices.len());
        choices[short..].copy_from_slice(&choose(graph, &tokens, case.tokens.len(), true)[short..]);
    }
    assert_eq!(choices.iter().map(|choice| choice.token).collect::<Vec<_>>(), case.tokens);
    for (choice, logprob) in choices.iter().zip(&case.logprobs) {
        assert!((choice.logprob - logprob).abs() < tolerance, "{choice:?} should have a logprob of {logprob}");
    }
}

pub fn copy_folder(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(fixture(name).join("hf")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

pub fn edited_folder(name: &str, file: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    let copy = copy_folder(name);
    let path = copy.path().join(file);
    let mut document = read_json(&path);
    edit(&mut document);
    fs::write(path, document.to_string()).unwrap();
    copy
}

/// The bytes of the `llama` fixture's GGUF file, for editing.
pub struct Gguf(pub Vec<u8>);

impl Gguf {
    pub const TENSOR_COUNT: usize = 8;
    pub const KEY_COUNT: usize = 16;
    const FIRST_KEY: usize = 24;
    const ALIGNMENT: usize = 32;

    pub fn new() -> Self {
        Self(fs::read(fixture("llama/model.gguf")).unwrap())
    }

    /// Where a key's type, or a tensor's rank, is.
    pub fn after(&self, name: &str) -> Option<usize> {
        let name = string(name);
        self.0.windows(name.len()).position(|window| window == name).map(|at| at + name.len())
    }

    pub fn write(mut self, at: usize, bytes: &[u8]) -> Self {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Overwrites bytes some way after a key's or a tensor's name.
    pub fn write_after(self, name: &str, distance: usize, bytes: &[u8]) -> Self {
        let at = self.after(name).unwrap() + distance;
        self.write(at, bytes)
    }

    /// Misspells a key or a tensor's name, if it is there.
    pub fn hide(self, name: &str) -> Self {
        match self.after(name) {
            Some(end) => self.write(end - 1, b"~"),
            None => self,
        }
    }

    pub fn set(self, key: &str, value: impl Into<Value>) -> Self {
        let (kind, bytes): (u32, Vec<u8>) = match value.into() {
            Value::String(text) => (8, string(&text)),
            Value::Bool(flag) => (7, vec![flag.into()]),
            Value::Number(number) if number.is_u64() => (10, number.as_u64().unwrap().to_le_bytes().into()),
            number => (12, number.as_f64().unwrap().to_le_bytes().into()),
        };
        self.hide(key).insert(
            Self::FIRST_KEY,
            Self::KEY_COUNT,
            [&string(key), &kind.to_le_bytes()[..], &bytes].concat(),
        )
    }

    /// Adds an F32 tensor of one element, which is 8, after all the others.
    pub fn with_scalar(mut self, name: &str) -> Self {
        // The last entry of the table is that of a vector: a rank, a length, a type and an offset.
        let data = (self.after("output_norm.weight").unwrap() + 24).next_multiple_of(Self::ALIGNMENT);
        let offset = (self.0.len() - data) as u64;
        self.0.extend(8f32.to_le_bytes().repeat(Self::ALIGNMENT / 4));
        let first = "rope_freqs.weight";
        let table = self.after(first).unwrap() - string(first).len();
        let (rank, length, weight_type) = (1u32, 1u64, 0u32);
        let fields =
            [&rank.to_le_bytes()[..], &length.to_le_bytes(), &weight_type.to_le_bytes(), &offset.to_le_bytes()];
        self.insert(table, Self::TENSOR_COUNT, [string(name), fields.concat()].concat())
    }

    pub fn save(self) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, self.0).unwrap();
        file
    }

    /// Inserts a counted entry, and a key whose length keeps the tensors' data aligned.
    fn insert(mut self, at: usize, count: usize, entry: Vec<u8>) -> Self {
        let key = string(&format!("filler.{}", self.0.len()));
        let filler = |padding| [&key, &8u32.to_le_bytes()[..], &string(&" ".repeat(padding))].concat();
        let filler =
            (0..).map(filler).find(|filler| (filler.len() + entry.len()).is_multiple_of(Self::ALIGNMENT)).unwrap();
        self.0.splice(at..at, entry);
        self.0.splice(Self::FIRST_KEY..Self::FIRST_KEY, filler);
        self.0[count] += 1;
        self.0[Self::KEY_COUNT] += 1;
        self
    }
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}
