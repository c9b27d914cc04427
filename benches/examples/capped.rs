//! The KL divergence of a model under a cap on GPU memory from the same model with none, on arbitrary tokens.
//!
//! `cargo run --release -p castiron-bench --example capped MODEL GIBIBYTES`

use castiron::{Model, Options};
use castiron_bench::perplexity::divergence;

const PROMPT: usize = 512;
/// Rows that are scored at the prompt's end, and then as many that are decoded one by one.
const ROWS: usize = 64;

fn logits(path: &str, gpu_memory: Option<u64>) -> castiron::Result<Vec<Vec<f32>>> {
    let options = Options { gpu_memory, context: Some(PROMPT + ROWS), max_sequences: 1, ..Options::default() };
    let model = Model::load(path, &Options { logit_rows: ROWS, ..options })?;
    println!("{}", model.placement());
    let (mut sequence, width) = (model.sequence(PROMPT + ROWS), model.info().vocabulary_size);
    let tokens = Vec::from_iter((0..PROMPT + ROWS).map(|index| (index * index * 7919 % width) as u32));
    let mut rows = Vec::from_iter(sequence.logits(&tokens[..PROMPT], ROWS)?.chunks(width).map(Vec::from));
    for token in &tokens[PROMPT..] {
        rows.push(sequence.logits(&[*token], 1)?);
    }
    Ok(rows)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, cap] = &Vec::from_iter(std::env::args())[..] else { return Err("give MODEL GIBIBYTES".into()) };
    let cap = (cap.parse::<f64>()? * f64::from(1 << 30)) as u64;
    let (whole, capped) = (logits(path, None)?, logits(path, Some(cap))?);
    let each = Vec::from_iter(whole.iter().zip(&capped).map(|(whole, capped)| divergence(whole, capped)));
    for (name, rows) in ["prompt", "decode"].into_iter().zip(each.chunks(ROWS)) {
        println!("{name}: KL {:.2e}", rows.iter().sum::<f64>() / ROWS as f64);
    }
    Ok(())
}
