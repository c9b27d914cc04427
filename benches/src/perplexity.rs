//! Perplexity by llama.cpp's method, and the KL divergence from exact arithmetic.
//!
//! The text's tokens are cut into chunks of one context, each read from an empty cache with its first token replaced
//! by BOS if the model has one. The predictions made in the second half of each chunk are scored.

use std::fmt;

use castiron::{
    Model, Options,
    graph::{Backend, Input, Limits, Plan, Span, Step, reference::Reference},
};
use rayon::prelude::*;
use serde::Serialize;

use crate::{Error, Result, Row};

/// What to measure.
#[derive(Clone, Debug)]
pub struct Suite {
    /// Tokens in a chunk.
    pub context: usize,
    /// The most chunks to read.
    pub chunks: Option<usize>,
    /// The text is read once with each of these rows in a step. If there are none, as prompts are.
    pub batches: Vec<usize>,
    /// Also runs the same weights on the reference evaluator.
    pub reference: bool,
}

impl Suite {
    /// `options` with room for the measurement.
    pub fn options(&self, options: Options) -> Options {
        let (context, batch) = (Some(self.context), self.batches.iter().copied().max());
        Options { context, batch, max_sequences: 1, logit_rows: self.context.div_ceil(2), ..options }
    }
}

/// The scores of one batch size.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    /// Rows in a step.
    pub batch: usize,
    /// Chunks read.
    pub chunks: usize,
    /// Predictions scored.
    pub tokens: usize,
    /// `exp` of their mean negative log-probability.
    pub perplexity: f64,
    /// Its standard error.
    pub standard_error: f64,
    /// The perplexity under exact arithmetic.
    pub reference_perplexity: Option<f64>,
    /// The mean KL divergence from exact arithmetic, in nats.
    pub kl: Option<f64>,
}

impl Row for Measurement {
    const HEADING: &str = "batch  chunks  perplexity";
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>5}{:>8}{:>12.4} ± {:.4}", self.batch, self.chunks, self.perplexity, self.standard_error)?;
        let exact = self.reference_perplexity.zip(self.kl);
        exact.map_or(Ok(()), |(perplexity, kl)| write!(f, "   exact {perplexity:.4}   KL {kl:.2e}"))
    }
}

/// Scores a text on a model loaded with [`Suite::options`]. `progress` is told the chunks done and their total.
pub fn run(model: &Model, text: &str, suite: &Suite, progress: &dyn Fn(u64, u64)) -> Result<Vec<Measurement>> {
    let context = suite.context;
    if context < 3 || suite.chunks == Some(0) || suite.batches.contains(&0) {
        return Err(Error::Request("perplexity needs a context of 3 or more, and no chunks or batch of 0".into()));
    }
    let text = text.strip_suffix('\n').unwrap_or(text);
    let mut tokens = model.tokenizer().encode_prompt(text).map_err(castiron::Error::from)?;
    let chunks = (tokens.len() / context).min(suite.chunks.unwrap_or(usize::MAX));
    if chunks == 0 {
        let found = tokens.len();
        return Err(Error::Request(format!("the text has {found} tokens, too few for one chunk of {context}")));
    }
    let whole = [model.limits().rows];
    let batches = if suite.batches.is_empty() { &whole[..] } else { &suite.batches };
    let limits = Limits { outputs: context - context / 2, ..Limits::for_rows(context) };
    let long = model.graph().long_after().is_some_and(|after| context > after);
    let mut reference = suite.reference.then(|| Reference.compile(model.graph(), &limits, &|_, _| {})).transpose()?;

    let mut scores = vec![Vec::new(); batches.len()];
    for (index, chunk) in tokens.chunks_exact_mut(context).take(chunks).enumerate() {
        progress(index as u64, chunks as u64);
        chunk[0] = model.tokenizer().bos().unwrap_or(chunk[0]);
        let exact = reference.as_mut().map(|plan| exact_logits(&mut **plan, chunk, &limits, long)).transpose()?;
        for (&batch, scores) in batches.iter().zip(&mut scores) {
            scores.extend(score_chunk(model, chunk, batch, exact.as_deref())?);
        }
    }
    progress(chunks as u64, chunks as u64);
    Ok(batches.iter().zip(&scores).map(|(&batch, scores)| summarize(batch, chunks, scores)).collect())
}

/// Scores the second half a step at a time, as the logits of a long context would take many gigabytes.
fn score_chunk(model: &Model, chunk: &[u32], batch: usize, exact: Option<&[f32]>) -> Result<Vec<Score>> {
    let (half, width) = (chunk.len() / 2, model.info().vocabulary_size);
    let (mut sequence, mut scores) = (model.sequence(chunk.len()), Vec::new());
    // A chunk that is long for RoPE is so throughout, which a first part that is short would not know.
    let first = model.graph().long_after().filter(|&after| after < chunk.len()).map_or(0, |after| after + 1);
    for tokens in [&chunk[..first]].into_iter().chain(chunk[first..].chunks(batch)) {
        let scored = (sequence.len() + tokens.len()).saturating_sub(half);
        let (logits, done) = (sequence.logits(tokens, scored.min(tokens.len()))?, scores.len());
        let rows = logits.par_chunks(width).zip(&chunk[half + 1 + done..]).enumerate();
        scores.par_extend(rows.map(|(row, (logits, &next))| {
            Score::new(logits, exact.map(|exact| &exact[(done + row) * width..][..width]), next as usize)
        }));
    }
    Ok(scores)
}

fn exact_logits(reference: &mut dyn Plan, chunk: &[u32], limits: &Limits, long: bool) -> Result<Vec<f32>> {
    let (input, pages) = (Input::Tokens(chunk.to_vec()), (0..limits.pages as u32).collect());
    let spans = vec![Span { long, ..Span::new(input, 0, pages, limits.outputs) }];
    Ok(reference.run(&Step { spans, ..Step::default() })?.values)
}

/// How one prediction fared.
#[derive(Clone, Copy, Debug)]
struct Score {
    loss: f64,
    exact_loss_and_kl: Option<(f64, f64)>,
}

impl Score {
    fn new(logits: &[f32], exact: Option<&[f32]>, next: usize) -> Self {
        let loss = |logits| -log_softmax(logits)(next);
        Self { loss: loss(logits), exact_loss_and_kl: exact.map(|exact| (loss(exact), divergence(exact, logits))) }
    }
}

/// The KL divergence of one row of logits from the exact one.
pub fn divergence(exact: &[f32], found: &[f32]) -> f64 {
    let (tokens, exact, found) = (0..exact.len(), log_softmax(exact), log_softmax(found));
    tokens.map(|token| exact(token).exp() * (exact(token) - found(token))).sum()
}

/// Gives each token's log-probability.
fn log_softmax(logits: &[f32]) -> impl Fn(usize) -> f64 {
    let largest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total = largest + logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum::<f64>().ln();
    move |token| f64::from(logits[token]) - total
}

fn summarize(batch: usize, chunks: usize, scores: &[Score]) -> Measurement {
    let count = scores.len() as f64;
    let loss = scores.iter().map(|score| score.loss).sum::<f64>() / count;
    let variance = scores.iter().map(|score| (score.loss - loss).powi(2)).sum::<f64>() / count;
    let exact_mean = |part: fn((f64, f64)) -> f64| {
        scores.iter().map(|score| Some(part(score.exact_loss_and_kl?) / count)).sum::<Option<f64>>()
    };
    Measurement {
        batch,
        chunks,
        tokens: scores.len(),
        perplexity: loss.exp(),
        standard_error: loss.exp() * (variance / (count - 1.0).max(1.0)).sqrt(),
        reference_perplexity: exact_mean(|(loss, _)| loss).map(f64::exp),
        kl: exact_mean(|(_, kl)| kl),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_match_the_definitions() {
        // Probabilities of 1/4 and 3/4, where exact arithmetic gives each a half.
        let score = Score::new(&[5.0, 5.0 + 3f32.ln()], Some(&[-1.0, -1.0]), 0);
        let measurement = summarize(1, 1, &[score]);
        assert!((measurement.perplexity - 4.0).abs() < 1e-5);
        assert!((measurement.reference_perplexity.unwrap() - 2.0).abs() < 1e-9);
        assert!((measurement.kl.unwrap() - (4.0f64 / 3.0).ln() / 2.0).abs() < 1e-6);
    }
}
