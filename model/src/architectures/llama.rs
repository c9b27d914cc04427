//! Llama 1 to 3, and the models that share its layers, such as SmolLM2 and TinyLlama.

use castiron_graph::{Activation, Pairing, Rope, Value};

use super::{Architecture, Builder};
use crate::{Result, config::Config};

pub(super) const LLAMA: Architecture = Architecture {
    name: "llama",
    model_type: "llama",
    safetensors_names: &[
        ("token_embd", "model.embed_tokens"),
        ("blk", "model.layers"),
        ("attn_norm", "input_layernorm"),
        ("attn_q", "self_attn.q_proj"),
        ("attn_k", "self_attn.k_proj"),
        ("attn_v", "self_attn.v_proj"),
        ("attn_output", "self_attn.o_proj"),
        ("ffn_norm", "post_attention_layernorm"),
        ("ffn_gate", "mlp.gate_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("ffn_down", "mlp.down_proj"),
        ("output_norm", "model.norm"),
        ("output", "lm_head"),
    ],
    gguf_pairing: Pairing::Adjacent,
    build,
};

fn build(builder: &mut Builder, config: &Config) -> Result<()> {
    let (embedding, head) = builder.embedding_and_head("token_embd", "output")?;
    let rope = builder.rope()?;
    let mut x = builder.graph.embed(&embedding)?;
    for layer in 0..config.layers {
        x = attention(builder, config, &rope, layer, x)?;
        if layer + 1 == config.layers {
            // Nothing after the last attention mixes rows.
            x = builder.graph.select_outputs(x)?;
        }
        x = feed_forward(builder, config, layer, x)?;
    }
    let normed = builder.rms_norm(x, "output_norm")?;
    builder.graph.matmul(normed, &head)?;
    Ok(())
}

fn attention(builder: &mut Builder, config: &Config, rope: &Rope, layer: usize, x: Value) -> Result<Value> {
    let name = |part| format!("blk.{layer}.attn_{part}");
    let normed = builder.rms_norm(x, &name("norm"))?;
    let query = builder.linear(normed, &name("q"), config.heads * config.head_dim)?;
    let key = builder.linear(normed, &name("k"), config.kv_heads * config.head_dim)?;
    let value = builder.linear(normed, &name("v"), config.kv_heads * config.head_dim)?;
    let query = builder.graph.rope(query, rope)?;
    let key = builder.graph.rope(key, rope)?;
    let attended = builder.graph.attention(query, key, value, config.attention())?;
    let output = builder.linear(attended, &name("output"), config.width)?;
    Ok(builder.graph.add(x, output)?)
}

fn feed_forward(builder: &mut Builder, config: &Config, layer: usize, x: Value) -> Result<Value> {
    let name = |part| format!("blk.{layer}.ffn_{part}");
    let normed = builder.rms_norm(x, &name("norm"))?;
    let gate = builder.linear(normed, &name("gate"), config.feed_forward_width)?;
    let up = builder.linear(normed, &name("up"), config.feed_forward_width)?;
    let gate = builder.graph.activate(gate, Activation::Silu)?;
    let hidden = builder.graph.mul(gate, up)?;
    let output = builder.linear(hidden, &name("down"), config.width)?;
    Ok(builder.graph.add(x, output)?)
}
