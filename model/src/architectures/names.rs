//! The names of tensors in both formats.

/// Names in GGUF and in a folder, without their layer. `#` is an expert's index, and `*` an ending such as `bias`.
pub(super) type Names = &'static [(&'static str, &'static str)];

pub(super) const USUAL: Names = &[
    ("token_embd.*", "embed_tokens.*"),
    ("output_norm.*", "norm.*"),
    ("output.*", "lm_head.*"),
    ("attn_norm.*", "input_layernorm.*"),
    ("attn_q.*", "self_attn.q_proj.*"),
    ("attn_k.*", "self_attn.k_proj.*"),
    ("attn_v.*", "self_attn.v_proj.*"),
    ("attn_q_norm.*", "self_attn.q_norm.*"),
    ("attn_k_norm.*", "self_attn.k_norm.*"),
    ("attn_output.*", "self_attn.o_proj.*"),
    ("ffn_norm.*", "post_attention_layernorm.*"),
    ("ffn_gate.*", "mlp.gate_proj.*"),
    ("ffn_up.*", "mlp.up_proj.*"),
    ("ffn_down.*", "mlp.down_proj.*"),
    ("ffn_gate_inp.*", "mlp.gate.*"),
    ("ffn_gate_exps.*", "mlp.experts.#.gate_proj.*"),
    ("ffn_up_exps.*", "mlp.experts.#.up_proj.*"),
    ("ffn_down_exps.*", "mlp.experts.#.down_proj.*"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_gate_up_exps.*", "mlp.experts.gate_up_proj.*"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_down_exps.*", "mlp.experts.down_proj.*"),
];

/// The first GGUF files of Mixtral held each expert apart.
const EARLY_GGUF: Names =
    &[("ffn_gate_exps.*", "ffn_gate.#.*"), ("ffn_up_exps.*", "ffn_up.#.*"), ("ffn_down_exps.*", "ffn_down.#.*")];

/// What a folder may put before a language model's names, in any order.
const PREFIXES: [&str; 2] = ["model.", "language_model."];

/// The modules of a folder that see, hear or draft.
const OTHER_MODULES: [&str; 8] = [
    "visual",
    "vision_tower",
    "vision_embedder",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "multi_modal_projector",
    "mtp",
];

/// Endings of tensors that do not affect the result: scales for engines that quantize activations, and a table
/// that transformers once saved and now computes.
const IGNORED: [&str; 2] = [".input_scale", ".rotary_emb.inv_freq"];

/// What a stored tensor is.
pub(super) struct Place {
    pub layer: Option<usize>,
    /// Its GGUF name within the layer, or what is left of its own if it has none.
    pub name: String,
    /// The expert, if the tensor is of one alone.
    pub expert: Option<usize>,
}

/// Translates the names of one format.
#[derive(Clone, Copy)]
pub(super) enum Naming {
    Gguf,
    Folder(Names),
}

impl Naming {
    /// `None` for a tensor that is no part of the language model.
    pub fn place(self, stored: &str) -> Option<Place> {
        let mut name = stored;
        while let (Self::Folder(_), Some(rest)) = (self, PREFIXES.iter().find_map(|start| name.strip_prefix(start))) {
            name = rest;
        }
        let module = name.split('.').next().unwrap_or(name);
        if OTHER_MODULES.contains(&module) || IGNORED.iter().any(|ending| stored.ends_with(ending)) {
            return None;
        }
        let (layer, name) = split_layer(name, if let Self::Gguf = self { "blk." } else { "layers." });
        let index = name.split('.').find_map(|word| Some((word, word.parse().ok()?)));
        let pattern = index.map_or(name.into(), |(word, _)| name.replacen(&format!(".{word}."), ".#.", 1));
        let tables = if let Self::Folder(own) = self { [own, USUAL] } else { [EARLY_GGUF, &[]] };
        Some(match tables.into_iter().flatten().find_map(|(gguf, stored)| translate(&pattern, stored, gguf)) {
            Some(name) => Place { layer, name, expert: index.map(|(_, index)| index) },
            None => Place { layer, name: name.into(), expert: None },
        })
    }

    /// What the format would call the tensor with this GGUF name, for errors.
    pub fn stored_name(self, gguf_name: &str, expert: usize) -> String {
        let Self::Folder(own) = self else { return gguf_name.into() };
        let (layer, name) = split_layer(gguf_name, "blk.");
        let stored = own.iter().chain(USUAL).find_map(|(gguf, stored)| translate(name, gguf, stored));
        let stored = stored.unwrap_or(name.into()).replace('#', &expert.to_string());
        layer.map_or(stored.clone(), |layer| format!("layers.{layer}.{stored}"))
    }
}

/// A whole GGUF name.
pub(super) fn in_layer(layer: Option<usize>, name: &str) -> String {
    layer.map_or(name.into(), |layer| format!("blk.{layer}.{name}"))
}

/// The index that follows `start`, and the name after it.
pub(super) fn split_layer<'a>(name: &'a str, start: &str) -> (Option<usize>, &'a str) {
    let split = || {
        let (layer, rest) = name.strip_prefix(start)?.split_once('.')?;
        Some((Some(layer.parse().ok()?), rest))
    };
    split().unwrap_or((None, name))
}

fn translate(name: &str, from: &str, to: &str) -> Option<String> {
    match from.strip_suffix('*') {
        Some(stem) => name.strip_prefix(stem).map(|ending| to.replace('*', ending)),
        None => (name == from).then(|| to.into()),
    }
}
