//! `castiron run --batch`: many requests at once, with their results in the order of the file.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Mutex, PoisonError, mpsc},
    thread,
    time::Instant,
};

use castiron::{Grammar, MAX_TEXT_BYTES, Message, Settings, Tool};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value, json};

use crate::{
    Result, output,
    run::Runner,
    sampling::SamplingArgs,
    terminal,
    text_file::{self, MAX_COLLECTION_BYTES, NOT_TEXT},
};

/// The text of a batch file.
pub struct Batch {
    text: String,
    /// Whether some bytes were not text. Only their lines are lost.
    is_damaged: bool,
}

/// What a line may hold, beside an `id`.
#[derive(Deserialize)]
struct Request {
    prompt: Option<String>,
    messages: Option<Vec<Message>>,
    tools: Option<Vec<Tool>>,
    max_tokens: Option<usize>,
    seed: Option<u64>,
    stop: Option<Stop>,
    json_schema: Option<Value>,
    regex: Option<String>,
    #[serde(flatten)]
    sampling: SamplingArgs,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

impl Batch {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = text_file::bytes(path, MAX_COLLECTION_BYTES)?;
        let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
        let problem = if text.contains('\0') {
            NOT_TEXT
        } else if text.trim().is_empty() {
            "it holds no requests"
        } else if (text.trim().starts_with('[') || text.trim().contains('\n'))
            && serde_json::from_str::<IgnoredAny>(&text).is_ok()
        {
            "this is one JSON document; write one object on each line, as `jq -c` does"
        } else {
            return Ok(Self { text: text.into(), is_damaged });
        };
        Err(format!("{}: {problem}", path.display()).into())
    }

    /// The lines that are not blank, with their numbers.
    pub fn lines(&self) -> impl Iterator<Item = (usize, &str)> {
        // Files that were joined have a byte-order mark at each seam.
        (1..)
            .zip(text_file::lines(&self.text).map(|line| line.trim_start_matches('\u{feff}')))
            .filter(|(_, line)| !line.trim().is_empty())
    }

    /// Each thread reads one reply at a time, so a long one holds up only the printing.
    pub fn run(&self, runner: &Runner, threads: usize) -> Result {
        let (start, total) = (Instant::now(), self.lines().count());
        let (waiting, (sender, results)) = (Mutex::new(self.lines().enumerate()), mpsc::channel());
        let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next();
        let (mut failed, mut generated) = (0, 0);
        thread::scope(|scope| {
            for sender in vec![sender; threads] {
                thread::Builder::new().spawn_scoped(scope, move || {
                    while let Some((index, (number, line))) = next() {
                        let _ = sender.send((index, self.result(runner, number, line)));
                    }
                })?;
            }
            let (bar, mut early, mut printed) = (terminal::bar("{pos}/{len} requests, {eta} left"), BTreeMap::new(), 0);
            terminal::advance(&bar, "running", 0, total as u64);
            for (index, result) in results {
                failed += usize::from(result.get("error").is_some());
                generated += result["tokens"].as_array().map_or(0, Vec::len);
                early.insert(index, result.to_string());
                while let Some(result) = early.remove(&printed) {
                    bar.suspend(|| terminal::json(result));
                    printed += 1;
                }
                bar.inc(1);
            }
            Ok::<_, std::io::Error>(())
        })?;
        let speed = generated as f64 / start.elapsed().as_secs_f64();
        terminal::note(format_args!(
            "{}: {total} requests, {generated} generated at {speed:.1}/s",
            runner.model.device()
        ));
        if failed > 0 {
            Err(format!("{failed} of {total} requests failed; their lines say why").into())
        } else {
            Ok(())
        }
    }

    fn result(&self, runner: &Runner, number: usize, line: &str) -> Value {
        let mut result = Map::from_iter([("line".into(), number.into())]);
        let summary = self.parse(line).and_then(|mut fields| {
            result.extend(fields.remove_entry("id"));
            Request::new(fields)?.run(runner)
        });
        if let Value::Object(fields) = summary.unwrap_or_else(|error| json!({"error": error.to_string()})) {
            result.extend(fields);
        }
        result.into()
    }

    fn parse(&self, line: &str) -> Result<Map<String, Value>> {
        if line.len() > MAX_TEXT_BYTES {
            return Err(format!("the line is past the limit of {MAX_TEXT_BYTES} bytes").into());
        } else if self.is_damaged && line.contains(char::REPLACEMENT_CHARACTER) {
            return Err(NOT_TEXT.into());
        }
        let explain = |error: serde_json::Error| error.to_string().replace("at line 1 column", "at column");
        Ok(serde_json::from_str(line).map_err(|error| format!("not a JSON object: {}", explain(error)))?)
    }
}

impl Request {
    fn new(fields: Map<String, Value>) -> Result<Self> {
        Self::deserialize(&fields).map_err(|error| {
            // serde's message does not say which key it is about.
            let is_wrong = |(key, value): &(&String, &Value)| Self::deserialize(json!({*key: value})).is_err();
            fields.iter().find(is_wrong).map_or(error.to_string(), |(key, _)| format!("`{key}`: {error}")).into()
        })
    }

    fn run(self, runner: &Runner) -> Result<Value> {
        let (prompt, messages) = (self.prompt.as_deref(), self.messages.unwrap_or_default());
        if let Some(key) = self.unknown.keys().next() {
            return Err(format!("the key {key:?} is unknown; a line takes `prompt` or `messages`, settings, and an `id` for data of your own").into());
        } else if prompt.is_none() && messages.is_empty() {
            return Err("it has neither `prompt` nor `messages`".into());
        }
        let grammar = match (self.json_schema, self.regex) {
            (Some(_), Some(_)) => return Err("give `json_schema` or `regex`, not both".into()),
            (schema, regex) => schema.map(Grammar::JsonSchema).or(regex.map(Grammar::Regex)),
        };
        let shared = self.sampling.over(runner.settings.clone());
        let stop = match self.stop {
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stops)) => stops,
            None => shared.stop,
        };
        let settings = Settings {
            max_tokens: self.max_tokens.or(shared.max_tokens),
            seed: self.seed.or(shared.seed),
            stop,
            grammar: grammar.or(shared.grammar),
            ..shared
        };
        let mut reply = runner.start(prompt, messages, self.tools, &settings)?;
        output::summary(&runner.model, &mut reply, runner.load_time)
    }
}
