//! The blocks that architectures are built from. They find tensors by their GGUF names in either format.

use std::{collections::HashSet, sync::Arc};

use castiron_graph::{Graph, Pairing, Rope, Value, Vector, Weight, WeightType};

use super::Architecture;
use crate::{
    Error, Result,
    config::Config,
    quantize::{Recipe, quantize},
    source::Source,
    tensor::{Tensor, Tensors},
};

/// Endings of tensors that do not affect the result: scales for engines that quantize activations, and a table
/// that transformers once saved and now computes.
const IGNORED: [&str; 2] = [".input_scale", ".rotary_emb.inv_freq"];

pub(crate) struct Builder<'a> {
    pub graph: Graph,
    source: &'a Source,
    architecture: &'a Architecture,
    config: &'a Config,
    tensors: &'a Tensors,
    recipe: Recipe,
    used: HashSet<String>,
}

impl<'a> Builder<'a> {
    pub fn new(
        source: &'a Source,
        architecture: &'a Architecture,
        config: &'a Config,
        tensors: &'a Tensors,
        recipe: Recipe,
    ) -> Self {
        Self { graph: Graph::new(), source, architecture, config, tensors, recipe, used: HashSet::new() }
    }

    /// Fails if a tensor was left out, since the graph would then compute another model.
    pub fn finish(self) -> Result<Graph> {
        let matters = |name: &str| !IGNORED.iter().any(|ending| name.ends_with(ending));
        match self.tensors.keys().find(|&name| !self.used.contains(name) && matters(name)) {
            Some(name) => Err(Error::unsupported(
                self.source.path(),
                format!("the tensor {name} in a {}-layer {} model", self.config.layers, self.architecture.name),
            )),
            None => Ok(self.graph),
        }
    }

    /// The token embedding and the output head, which are one weight if they are tied.
    pub fn embedding_and_head(&mut self, embedding: &str, head: &str) -> Result<(Arc<Weight>, Arc<Weight>)> {
        let shape = [self.config.vocabulary_size, self.config.width];
        if self.config.tied && !self.has(&format!("{head}.weight")) {
            let shared = self.matrix(embedding, shape, self.recipe.head)?;
            return Ok((shared.clone(), shared));
        }
        Ok((self.matrix(embedding, shape, self.recipe.usual)?, self.matrix(head, shape, self.recipe.head)?))
    }

    pub fn rms_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let gains = self.vector(&format!("{name}.weight"), self.graph.node(x).width)?;
        Ok(self.graph.rms_norm(x, gains, self.config.norm_epsilon)?)
    }

    /// A matmul, and a bias if the model has one.
    pub fn linear(&mut self, x: Value, name: &str, outputs: usize) -> Result<Value> {
        let weight = self.matrix(name, [outputs, self.graph.node(x).width], self.recipe.usual)?;
        let product = self.graph.matmul(x, &weight)?;
        match self.optional_vector(&format!("{name}.bias"), outputs)? {
            Some(bias) => Ok(self.graph.bias(product, bias)?),
            None => Ok(product),
        }
    }

    pub fn rope(&mut self) -> Result<Rope> {
        let head_dim = self.config.head_dim;
        let mut frequencies = self.config.rope.frequencies(head_dim);
        if let Some(divisors) = self.optional_vector("rope_freqs.weight", frequencies.len())? {
            frequencies.iter_mut().zip(&*divisors).for_each(|(frequency, &divisor)| *frequency /= f64::from(divisor));
        }
        let pairing = match self.source {
            Source::Gguf(_) => self.architecture.gguf_pairing,
            Source::Folder(_) => Pairing::Halves,
        };
        Ok(Rope::new(head_dim, frequencies.into(), pairing))
    }

    fn matrix(&mut self, name: &str, shape: [usize; 2], target: Option<WeightType>) -> Result<Arc<Weight>> {
        let weight_name = format!("{name}.weight");
        let tensor = self.tensor(&weight_name, &shape)?;
        let [outputs, inputs] = shape;
        let stored_name = self.stored_name(&weight_name);
        let blocks = tensor.blocks()?;
        let mut weight = Weight::new(stored_name, tensor.weight_type, outputs, inputs, blocks.bytes)?;
        if let Some(target) = target {
            weight = quantize(weight, target)?;
        }
        let scale = self.optional_vector(&format!("{name}.scale"), 1)?;
        Ok(Arc::new(weight.scaled(blocks.scale * scale.map_or(1.0, |scale| scale[0]))))
    }

    fn optional_vector(&mut self, name: &str, length: usize) -> Result<Option<Vector>> {
        self.has(name).then(|| self.vector(name, length)).transpose()
    }

    fn vector(&mut self, name: &str, length: usize) -> Result<Vector> {
        Ok(self.tensor(name, &[length])?.decode()?.into())
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<&'a Tensor> {
        let name = self.stored_name(name);
        let malformed = |problem| Error::malformed(self.source.path(), problem);
        let tensor = self.tensors.get(&name).ok_or_else(|| malformed(format!("the tensor {name} is missing")))?;
        if significant(&tensor.shape) != significant(shape) {
            return Err(malformed(format!("{name} is {:?}, but the model's settings make it {shape:?}", tensor.shape)));
        }
        self.used.insert(name);
        Ok(tensor)
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.stored_name(name))
    }

    fn stored_name(&self, name: &str) -> String {
        match self.source {
            Source::Gguf(_) => name.into(),
            Source::Folder(_) => self.architecture.safetensors_name(name),
        }
    }
}

/// A shape without its outer dimensions of one, which writers add and drop freely.
fn significant(shape: &[usize]) -> &[usize] {
    &shape[shape.iter().take_while(|&&size| size == 1).count()..]
}
