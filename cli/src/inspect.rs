//! `castiron inspect`

use std::{fmt::Display, path::PathBuf};

use castiron::{Inspection, ModelInfo, SamplingDefaults, graph::Attention};
use indicatif::{BinaryBytes, HumanCount};
use serde_json::{Map, Value, json};

use crate::{
    Result,
    loading::{self, LoadArgs, MODEL_HELP},
    terminal::{self, printable},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> Result {
    let options = args.load.options();
    let model = castiron::inspect(&args.model, &options, loading::progress())?;
    model.device.notice().into_iter().for_each(terminal::note);
    let free = model.device.free_bytes()?;
    if args.json {
        terminal::json(summary(&model, options.cache_type, free));
    } else {
        describe(&model);
        list_types(&model.info);
        list_memory(&model, options.cache_type, free);
    }
    Ok(())
}

fn row(label: impl Display, value: impl Display) {
    terminal::line(format_args!("{:<16}{}", label.to_string(), printable(value)));
}

fn count(number: usize) -> HumanCount {
    HumanCount(number as u64)
}

fn describe(model: &Inspection) {
    let info = &model.info;
    row("name", &info.name);
    row("architecture", &info.architecture);
    row("parameters", HumanCount(info.parameters));
    row("layers", format_args!("{} of width {}", info.layers, count(info.width)));
    for (layers, Attention { heads, kv_heads, head_dim, window, .. }) in attention_kinds(model) {
        let window = window.map_or(String::new(), |window| format!(", a window of {}", count(window)));
        row("  attention", format_args!("{layers} with {heads} heads of {head_dim}, {kv_heads} for keys{window}"));
    }
    if let Some(shape) = model.delta_nets.first() {
        let layers = model.delta_nets.len();
        row("  delta net", format_args!("{layers} with {} heads of {}", shape.value_heads, shape.value_dim));
    }
    if let Some((experts, chosen)) = info.experts {
        row("experts", format_args!("{experts}, of which a token takes {chosen}"));
    }
    row("vocabulary", count(info.vocabulary_size));
    row("trained context", count(info.trained_context));
    let settings = Vec::from_iter(sampling(&model.sampling).iter().map(|(name, value)| format!("{name} {value}")));
    if !settings.is_empty() {
        row("sampling", settings.join(", "));
    }
}

fn list_types(info: &ModelInfo) {
    terminal::line("");
    row("type", format_args!("{:>7}{:>13}{:>8}{:>7}", "tensors", "size", "share", "bits"));
    let line = |label: &dyn Display, tensors: usize, parameters: u64, bytes: u64| {
        let (share, bits) = (100.0 * bytes as f64 / info.weight_bytes as f64, 8.0 * bytes as f64 / parameters as f64);
        row(label, format_args!("{tensors:>7}{:>13}{share:>7.1}%{bits:>7.2}", BinaryBytes(bytes).to_string()));
    };
    info.types.iter().for_each(|share| line(&share.weight_type, share.tensors, share.parameters, share.bytes));
    line(&"all", info.types.iter().map(|share| share.tensors).sum(), info.parameters, info.weight_bytes);
}

fn list_memory(model: &Inspection, cache_type: impl Display, free: u64) {
    let Inspection { device, context, memory, .. } = model;
    terminal::line(format_args!("\nmemory at a context of {context} on {device}"));
    let size = |bytes| format!("{:>11}", BinaryBytes(bytes).to_string());
    row("weights", size(memory.weights));
    row(format_args!("cache, {cache_type}"), size(memory.cache));
    row("total", size(memory.total()) + ", and a step's working memory");
    row("free", size(free));
    match &model.placement {
        None => terminal::line("\nit does not fit in this machine's memory"),
        Some(placement) if placement.shares.len() > 1 => {
            terminal::line("\nplacement");
            placement.shares.iter().for_each(terminal::line);
        }
        Some(_) => (),
    }
}

/// Each distinct shape, with the number of layers that have it.
fn attention_kinds(model: &Inspection) -> Vec<(usize, Attention)> {
    let mut kinds: Vec<(usize, Attention)> = Vec::new();
    for &shape in &model.attentions {
        match kinds.iter_mut().find(|(_, kind)| *kind == shape) {
            Some((layers, _)) => *layers += 1,
            None => kinds.push((1, shape)),
        }
    }
    kinds
}

/// The settings that the model makes, each in the fewest digits that name its f32.
fn sampling(defaults: &SamplingDefaults) -> Map<String, Value> {
    let real = |value: Option<f32>| value?.to_string().parse::<f64>().ok().map(Value::from);
    let settings = [
        ("temperature", real(defaults.temperature)),
        ("top_k", defaults.top_k.map(Value::from)),
        ("top_p", real(defaults.top_p)),
        ("min_p", real(defaults.min_p)),
        ("repetition_penalty", real(defaults.repetition_penalty)),
        ("presence_penalty", real(defaults.presence_penalty)),
        ("frequency_penalty", real(defaults.frequency_penalty)),
    ];
    settings.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

fn summary(model: &Inspection, cache_type: impl Display, free: u64) -> Value {
    let Inspection { info, memory, .. } = model;
    let attention = attention_kinds(model).into_iter().map(|(layers, shape)| {
        let Attention { heads, kv_heads, head_dim, window, .. } = shape;
        json!({"layers": layers, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "window": window})
    });
    let types = info.types.iter().map(|share| {
        let name = share.weight_type.to_string();
        json!({"type": name, "tensors": share.tensors, "parameters": share.parameters, "bytes": share.bytes})
    });
    let placement = model.placement.iter().flat_map(|placement| &placement.shares).map(|share| {
        json!({"device": share.device.to_string(), "weights": share.weights, "cache": share.cache, "layers": share.layers})
    });
    json!({
        "name": printable(&info.name),
        "architecture": info.architecture,
        "parameters": info.parameters,
        "layers": info.layers,
        "width": info.width,
        "attention": Value::from_iter(attention),
        "delta_net_layers": model.delta_nets.len(),
        "experts": info.experts.map(|(count, chosen)| json!({"count": count, "chosen": chosen})),
        "vocabulary_size": info.vocabulary_size,
        "trained_context": info.trained_context,
        "sampling": sampling(&model.sampling),
        "types": Value::from_iter(types),
        "device": model.device.id().to_string(),
        "context": model.context,
        "cache_type": cache_type.to_string(),
        "memory": {"weights": memory.weights, "cache": memory.cache, "total": memory.total(), "free": free},
        "placement": Value::from_iter(placement),
    })
}
