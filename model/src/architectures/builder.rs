//! Turning a catalog's tensors into the weights of a graph.

use std::sync::Arc;

use castiron_graph::{Graph, Pairing, Rope, Value, Vector, Weight};

use super::{
    Architecture, Catalog,
    catalog::{Cut, Part},
    names::in_layer,
};
use crate::{
    Error, Result,
    config::{Config, LayerKind, RopeConfig},
    quantize::Recipe,
};

/// Finds tensors by their GGUF names. Within [`Builder::layers`], those are names within the current layer.
pub(crate) struct Builder<'a> {
    pub(super) graph: Graph,
    pub(super) config: &'a Config,
    pub(super) architecture: &'a Architecture,
    pub(super) catalog: Catalog<'a>,
    pub(super) recipe: Recipe,
    layer: Option<usize>,
    /// For full layers and for sliding ones.
    ropes: [Rope; 2],
    /// The embedding, if it is the output head too.
    tied_head: Option<Arc<Weight>>,
}

impl<'a> Builder<'a> {
    pub fn new(
        architecture: &'a Architecture,
        config: &'a Config,
        mut catalog: Catalog<'a>,
        recipe: Recipe,
    ) -> Result<Self> {
        let pairing = if catalog.is_gguf() { architecture.gguf_pairing } else { Pairing::Halves };
        let full = with_stored_divisors(config.rope.clone(), &mut catalog)?.rope(pairing);
        let sliding = config.window_rope.as_ref().map_or(full.clone(), |rope| rope.rope(pairing));
        let (graph, ropes) = (Graph::new(), [full, sliding]);
        Ok(Self { graph, config, architecture, catalog, recipe, layer: None, ropes, tied_head: None })
    }

    /// Fails if a tensor is left over, since the graph would then compute another model.
    pub fn build(mut self) -> Result<Graph> {
        (self.architecture.build)(&mut self)?;
        let (path, layers, architecture) = (self.catalog.path, self.config.layers.len(), self.architecture.name);
        match self.catalog.into_entries().into_values().flat_map(|parts| parts.into_values()).next() {
            Some(Part { name, .. }) => {
                Err(Error::unsupported(path, format!("the tensor {name} in a {layers}-layer {architecture} model")))
            }
            None => Ok(self.graph),
        }
    }

    /// The token embedding.
    pub(super) fn embed(&mut self) -> Result<Value> {
        let tied = self.config.tied && !self.has("output");
        let shape = [self.config.vocabulary_size, self.config.width];
        let table = Arc::new(self.table("token_embd", if tied { "output" } else { "token_embd" }, shape)?);
        self.tied_head = tied.then(|| table.clone());
        Ok(self.graph.embed(&table)?)
    }

    /// Every layer: the half that mixes rows, and then the half that does not.
    pub(super) fn layers(
        &mut self,
        mut x: Value,
        mut mix: impl FnMut(&mut Self, Value) -> Result<Value>,
        mut feed_forward: impl FnMut(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        for layer in 0..self.config.layers.len() {
            self.layer = Some(layer);
            x = mix(self, x)?;
            x = self.narrow_if_last(x)?;
            x = feed_forward(self, x)?;
        }
        self.layer = None;
        Ok(x)
    }

    /// Keeps only the output rows in the last layer, after which nothing mixes rows.
    pub(super) fn narrow_if_last(&mut self, x: Value) -> Result<Value> {
        if self.layer() + 1 == self.config.layers.len() { Ok(self.graph.select_outputs(x)?) } else { Ok(x) }
    }

    /// The last norm and the output head.
    pub(super) fn logits(&mut self, x: Value) -> Result<()> {
        let normed = self.norm(x, "output_norm")?;
        let logits = match self.tied_head.take() {
            Some(head) => self.graph.matmul(normed, &head)?,
            None => self.linear(normed, "output", self.config.vocabulary_size)?,
        };
        self.config.logit_cap.map(|cap| self.graph.soft_cap(logits, cap)).transpose()?;
        Ok(())
    }

    pub(super) fn layer(&self) -> usize {
        self.layer.expect("only a layer's blocks ask")
    }

    pub(super) fn kind(&self) -> LayerKind {
        self.config.layers[self.layer()].kind
    }

    pub(super) fn malformed(&self, problem: String) -> Error {
        Error::malformed(self.catalog.path, problem)
    }

    pub(super) fn rotate(&mut self, x: Value) -> Result<Value> {
        let rope = &self.ropes[usize::from(self.kind() == LayerKind::Sliding)];
        Ok(self.graph.rope(x, rope)?)
    }

    pub(super) fn norm(&mut self, x: Value, name: &str) -> Result<Value> {
        self.norm_runs(x, name, self.graph.node(x).width)
    }

    /// A norm over each run of so many columns.
    pub(super) fn norm_runs(&mut self, x: Value, name: &str, run: usize) -> Result<Value> {
        let gains = self.vector(&format!("{name}.weight"), &[run])?;
        Ok(self.graph.rms_norm(x, gains, self.config.norm_epsilon)?)
    }

    /// Whether there is a matrix or norm of this name.
    pub(super) fn has(&self, name: &str) -> bool {
        self.catalog.has(&self.whole_name(&format!("{name}.weight")))
    }

    /// See [`Catalog::cut`].
    pub(super) fn cut(&mut self, fused: &str, pieces: &[(&str, usize)], cut: Cut) -> Result<()> {
        self.catalog.cut(self.layer(), fused, pieces, cut)
    }

    /// Leaves out a matrix or norm that a file may hold and the model does not use.
    pub(super) fn discard(&mut self, name: &str) {
        self.catalog.discard(&self.whole_name(name));
    }

    pub(super) fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        Ok(self.catalog.take(&self.whole_name(name), 1, shape)?[0].tensor.decode()?.into())
    }

    pub(super) fn optional_vector(&mut self, name: &str, length: usize) -> Result<Option<Vector>> {
        Ok(self.optional_vectors(name, 1, length)?.and_then(|mut vectors| vectors.pop()))
    }

    /// The vectors of a stack, if the model has it.
    pub(super) fn optional_vectors(&mut self, name: &str, count: usize, length: usize) -> Result<Option<Vec<Vector>>> {
        let name = self.whole_name(name);
        let parts = self.catalog.has(&name).then(|| self.catalog.take(&name, count, &[length])).transpose()?;
        parts.map(|parts| parts.iter().map(|part| part.tensor.decode().map(Vector::from)).collect()).transpose()
    }

    pub(super) fn whole_name(&self, name: &str) -> String {
        in_layer(self.layer, name)
    }
}

/// The tensors in which GGUF keeps the divisors of RoPE's frequencies.
pub(super) const DIVISORS: &str = "rope_freqs.weight";
pub(super) const SHORT_DIVISORS: &str = "rope_factors_short.weight";
pub(super) const LONG_DIVISORS: &str = "rope_factors_long.weight";

fn with_stored_divisors(mut rope: RopeConfig, catalog: &mut Catalog) -> Result<RopeConfig> {
    let (is_long, is_plain, pairs) = (catalog.has(LONG_DIVISORS), catalog.has(DIVISORS), rope.rotated / 2);
    let mut take = |name| -> Result<_> {
        Ok(Some(catalog.take(name, 1, &[pairs])?[0].tensor.decode()?.into_iter().map(f64::from).collect()))
    };
    if is_long {
        (rope.divisors, rope.long_divisors) = (take(SHORT_DIVISORS)?, take(LONG_DIVISORS)?);
    } else if is_plain {
        rope.divisors = take(DIVISORS)?;
    }
    Ok(rope)
}
