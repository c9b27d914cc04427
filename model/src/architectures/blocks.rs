//! The blocks that layers are built from, in the shapes that backends fuse.

use std::sync::Arc;

use castiron_graph::{Attention, Expert, Experts, Norm, Router, SharedExpert, Value, Vector};

use super::{Builder, catalog::Cut};
use crate::{Result, config::Mixture};

/// A layer's queries, keys and values, before RoPE.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub query: Value,
    pub key: Value,
    pub value: Value,
}

impl Builder<'_> {
    pub(super) fn attention_shape(&self) -> Attention {
        self.config.attention(self.layer())
    }

    /// The width of the queries, and that of the keys or values.
    pub(super) fn head_widths(&self) -> (usize, usize) {
        let Attention { heads, kv_heads, head_dim, .. } = self.attention_shape();
        (heads * head_dim, kv_heads * head_dim)
    }

    /// Parts the three matrices, if the file holds them as one.
    pub(super) fn cut_heads(&mut self, query_rows: usize) -> Result<()> {
        let (_, rows) = self.head_widths();
        self.cut("attn_qkv", &[("attn_q", query_rows), ("attn_k", rows), ("attn_v", rows)], Cut::Ranges)
    }

    pub(super) fn heads(&mut self, normed: Value) -> Result<Heads> {
        let (query_width, key_width) = self.head_widths();
        self.cut_heads(query_width)?;
        Ok(Heads {
            query: self.linear(normed, "attn_q", query_width)?,
            key: self.linear(normed, "attn_k", key_width)?,
            value: self.linear(normed, "attn_v", key_width)?,
        })
    }

    /// Norms each head of the queries and keys.
    pub(super) fn norm_heads(&mut self, Heads { query, key, value }: Heads) -> Result<Heads> {
        let head_dim = self.attention_shape().head_dim;
        let query = self.norm_runs(query, "attn_q_norm", head_dim)?;
        Ok(Heads { query, key: self.norm_runs(key, "attn_k_norm", head_dim)?, value })
    }

    /// RoPE, and attention over a cache of the layer's own.
    pub(super) fn attend(&mut self, Heads { query, key, value }: Heads, sinks: Option<Vector>) -> Result<Value> {
        let (query, key, shape) = (self.rotate(query)?, self.rotate(key)?, self.attention_shape());
        Ok(self.graph.attention_with_sinks(query, key, value, shape, sinks)?)
    }

    /// `x` plus a projection of `update`.
    pub(super) fn add_linear(&mut self, x: Value, update: Value, name: &str) -> Result<Value> {
        let update = self.linear(update, name, self.config.width)?;
        Ok(self.graph.add(x, update)?)
    }

    /// `x` plus a norm of `update`.
    pub(super) fn add_norm(&mut self, x: Value, update: Value, name: &str) -> Result<Value> {
        let update = self.norm(update, name)?;
        Ok(self.graph.add(x, update)?)
    }

    /// `x` plus a norm of attention's projected output.
    pub(super) fn add_normed_attention(&mut self, x: Value, attended: Value) -> Result<Value> {
        let update = self.linear(attended, "attn_output", self.config.width)?;
        self.add_norm(x, update, "post_attention_norm")
    }

    /// The named norm, and a gated feed-forward network.
    pub(super) fn feed_forward(&mut self, x: Value, norm: &str) -> Result<Value> {
        let normed = self.norm(x, norm)?;
        self.gated(normed)
    }

    /// `x` plus what the layer's experts make of it, or else its feed-forward network.
    pub(super) fn add_feed_forward(&mut self, x: Value, norm: &str) -> Result<Value> {
        if let Some(mixture) = self.config.experts {
            let experts = self.experts(mixture, norm)?;
            return Ok(self.graph.experts(x, experts)?);
        }
        let update = self.feed_forward(x, norm)?;
        Ok(self.graph.add(x, update)?)
    }

    /// The layer's experts, with the named norm before them and the residual after.
    pub(super) fn experts(&mut self, mixture: Mixture, norm: &str) -> Result<Experts> {
        let (Mixture { count, chosen, renormalize, gating, .. }, width) = (mixture, self.config.width);
        let norm = Norm { gains: self.vector(&format!("{norm}.weight"), &[width])?, epsilon: self.config.norm_epsilon };
        let router = Router {
            weight: self.matrices("ffn_gate_inp", "ffn_gate_inp", 1, [count, width])?.remove(0).into(),
            bias: self.optional_vector("ffn_gate_inp.bias", count)?,
            gains: None,
            chosen,
            renormalize,
            scales: None,
        };
        let routed = self.stack("exps", count, mixture.width)?;
        let shared = match mixture.shared_width {
            Some(hidden) => Some(SharedExpert {
                expert: self.stack("shexp", 1, hidden)?.remove(0),
                score: self.vector("ffn_gate_inp_shexp.weight", &[width])?,
            }),
            None => None,
        };
        Ok(Experts { norm, router, routed, shared, gating, residual: true })
    }

    fn stack(&mut self, suffix: &str, count: usize, hidden: usize) -> Result<Vec<Expert>> {
        let (width, mut matrices, mut biases) = (self.config.width, Vec::new(), Vec::new());
        for (role, shape) in [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])] {
            let name = format!("ffn_{role}_{suffix}");
            matrices.push(self.matrices(&name, &name, count, shape)?.into_iter().map(Arc::new).collect::<Vec<_>>());
            biases.extend(self.optional_vectors(&format!("{name}.bias"), count, shape[0])?);
        }
        if !biases.is_empty() && biases.len() != matrices.len() {
            return Err(self.malformed(format!("only some matrices of layer {}'s experts have biases", self.layer())));
        }
        let expert = |index: usize| Expert {
            matrices: [0, 1, 2].map(|role| matrices[role][index].clone()),
            biases: (!biases.is_empty()).then(|| [0, 1, 2].map(|role| biases[role][index].clone())),
        };
        Ok((0..count).map(expert).collect())
    }
}
