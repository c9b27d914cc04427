//! The stages that are found from their last node backwards: attention, and sums with a norm.

use std::collections::HashMap;

use super::{AttentionStage, Branch, Keys, NormSumStage, Stage, pass::Pass};
use crate::{Activation, Norm, Op, Rope, Value};

impl<'a> Pass<'a> {
    /// Those stages, by their outputs. Their other nodes are no longer pending.
    pub(super) fn gather(&mut self) -> HashMap<Value, Stage> {
        let mut stages = HashMap::new();
        for (value, _) in self.graph.values().rev() {
            let attention = || self.attention(value).map(Stage::Attention);
            let found = || attention().or_else(|| self.norm_sum(value).map(Stage::NormSum));
            if let Some(stage) = self.pending[value.0].then(found).flatten() {
                self.absorb(value, &stage.inputs(self.graph));
                stages.insert(value, stage);
            }
        }
        stages
    }

    /// Takes every node between a stage's inputs and `value` into the stage.
    fn absorb(&mut self, value: Value, inputs: &[Value]) {
        for inner in self.op(value).inputs().into_iter().filter(|inner| !inputs.contains(inner)) {
            self.pending[inner.0] = false;
            self.absorb(inner, inputs);
        }
    }

    /// The op behind a value that one node alone reads.
    fn private(&self, value: Value) -> Option<&'a Op> {
        self.sole_reader(value).map(|_| self.op(value))
    }

    /// The input and the parameters of a private norm over runs of `width`.
    fn private_norm(&self, value: Value, width: usize) -> Option<(Value, Norm)> {
        let Op::RmsNorm(plain, norm) = self.private(value)? else { return None };
        (norm.gains.len() == width).then(|| (*plain, norm.clone()))
    }

    fn private_rope(&self, value: Value) -> Option<(Value, &'a Rope)> {
        let Op::Rope(plain, rope) = self.private(value)? else { return None };
        Some((*plain, rope))
    }

    fn attention(&self, output: Value) -> Option<AttentionStage> {
        match *self.op(output) {
            Op::Mul(a, b) => self.gated_attention(a, b, output).or_else(|| self.gated_attention(b, a, output)),
            _ => self.plain_attention(output),
        }
    }

    fn gated_attention(&self, node: Value, activated: Value, output: Value) -> Option<AttentionStage> {
        let &Op::Activate(gate, Activation::Sigmoid) = self.private(activated)? else { return None };
        self.private(node).filter(|_| self.accepts.attention_gate)?;
        // The stage runs in the place of its output, which must not be after a reader of its cache.
        let mut between = self.graph.nodes()[node.0..output.0].iter();
        let shared = between.any(|other| matches!(other.op, Op::SharedAttention { source, .. } if source == node));
        Some(AttentionStage { gate: Some(gate), output, ..self.plain_attention(node).filter(|_| !shared)? })
    }

    fn plain_attention(&self, node: Value) -> Option<AttentionStage> {
        let shape = self.graph.attention_shape(node)?;
        let normed = |value| match self.private_norm(value, shape.head_dim).filter(|_| self.accepts.head_norms) {
            Some((plain, norm)) => (plain, Some(norm)),
            None => (value, None),
        };
        let (query, rope, keys, [key_norm, value_norm], sinks) = match *self.op(node) {
            Op::Attention { query, key, value, ref sinks, .. } => {
                let (query, key, rope) = self.rotation(node).map_or((query, key, None), |(q, k, by)| (q, k, Some(by)));
                let ((key, key_norm), (value, value_norm)) = (normed(key), normed(value));
                (query, rope, Keys::New { key, value }, [key_norm, value_norm], sinks.clone())
            }
            Op::SharedAttention { query, source } => {
                let of_source = self.rotation(source).filter(|_| self.accepts.shared_rope).map(|(.., rope)| rope);
                let turned = self.private_rope(query).filter(|&(_, rope)| Some(rope) == of_source);
                let (query, rope) = turned.map_or((query, None), |(plain, rope)| (plain, Some(rope)));
                (query, rope, Keys::Shared(source), [None, None], None)
            }
            _ => return None,
        };
        let (query, query_norm) = normed(query);
        let norms = [query_norm, key_norm, value_norm];
        Some(AttentionStage { node, query, keys, norms, rope: rope.cloned(), shape, sinks, gate: None, output: node })
    }

    /// The unrotated queries and keys of an attention node that can rotate them itself.
    fn rotation(&self, attention: Value) -> Option<(Value, Value, &'a Rope)> {
        let &Op::Attention { query, key, shape, .. } = self.op(attention) else { return None };
        let ((query, rope), (key, key_rope)) = (self.private_rope(query)?, self.private_rope(key)?);
        (self.accepts.rope && rope == key_rope && rope.head_dim == shape.head_dim).then_some((query, key, rope))
    }

    fn norm_sum(&self, output: Value) -> Option<NormSumStage> {
        let width = Some(self.graph.node(output).width).filter(|&width| width <= self.accepts.norm_sums)?;
        let (sum, factor) = match self.op(output) {
            &Op::Scale(sum, factor) => (self.private(sum)?, factor),
            op => (op, 1.0),
        };
        let &Op::Add(a, b) = sum else { return None };
        let normed = |(residual, normed)| Some((residual, self.private_norm(normed, width)?));
        let (residual, (inner, norm)) = [(a, b), (b, a)].into_iter().find_map(normed)?;
        let two = || {
            let &Op::Add(a, b) = self.private(inner)? else { return None };
            Some(Branch::Two([self.private_norm(a, width)?, self.private_norm(b, width)?]))
        };
        Some(NormSumStage { residual, branch: two().unwrap_or(Branch::One(inner)), norm, factor, output })
    }
}
