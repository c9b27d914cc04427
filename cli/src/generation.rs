//! The arguments that say how a reply is generated.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use castiron::{Grammar, Settings};
use serde_json::Value;

use crate::{Result, sampling::SamplingArgs, text_file};

#[derive(clap::Args)]
#[command(next_help_heading = "Generation")]
pub struct GenerationArgs {
    /// The most tokens to generate [default: until the model stops]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// The same seed gives the same text [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Add to a token's logit; -inf bans it. May be given more than once
    #[arg(long, value_name = "ID=BIAS", value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Never check guessed tokens in a step; the text is the same either way
    #[arg(long)]
    no_speculation: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    form: FormArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Form of the answer")]
struct FormArgs {
    /// End the answer before this text; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Answer in JSON that this schema accepts
    #[arg(long, value_name = "FILE", group = "form")]
    json_schema: Option<PathBuf>,
    /// Answer with text that this regular expression matches as a whole
    #[arg(long, group = "form", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Answer with text that this Lark grammar derives from its rule `start`
    #[arg(long, value_name = "FILE", group = "form")]
    grammar: Option<PathBuf>,
}

impl GenerationArgs {
    pub fn settings(&self) -> Result<Settings> {
        let FormArgs { stop, json_schema, regex, grammar } = &self.form;
        let grammar = match (json_schema, grammar) {
            (Some(path), _) => Some(Grammar::JsonSchema(schema(path)?)),
            (_, Some(path)) => Some(Grammar::Lark(lark(path)?)),
            _ => regex.clone().map(Grammar::Regex),
        };
        Ok(self.sampling.over(Settings {
            max_tokens: self.max_tokens,
            stop: stop.clone(),
            grammar,
            logit_bias: self.logit_bias.iter().copied().collect(),
            seed: self.seed,
            speculate: !self.no_speculation,
            ..Settings::default()
        }))
    }
}

fn bias(assignment: &str) -> std::result::Result<(u32, f32), &'static str> {
    let parse = |(token, bias): (&str, &str)| token.parse().ok().zip(bias.parse().ok());
    assignment.split_once('=').and_then(parse).ok_or("write it as ID=BIAS, such as 13=-2.5")
}

fn schema(path: &Path) -> Result<Value> {
    let explain = |problem: &dyn Display| format!("{}: not a JSON schema: {problem}", path.display());
    let schema: Value = serde_json::from_str(&text_file::read(path)?).map_err(|error| explain(&error))?;
    // Unknown keywords are ignored, so an API's wrapper around a schema would let any JSON pass.
    match ["schema", "json_schema", "parameters"].into_iter().find(|&key| schema[key].is_object()) {
        Some(key) => Err(explain(&format_args!("it holds one under {key:?}; save that alone")).into()),
        None => Ok(schema),
    }
}

fn lark(path: &Path) -> Result<String> {
    let source = text_file::read(path)?;
    if text_file::lines(&source).any(|line| line.split_whitespace().take(2).eq(["root", "::="])) {
        return Err(format!(
            "{}: this is GBNF; convert it to Lark, as llguidance's gbnf_to_lark.py does",
            path.display()
        )
        .into());
    }
    Ok(text_file::lines(&source).flat_map(|line| [line, "\n"]).collect())
}
