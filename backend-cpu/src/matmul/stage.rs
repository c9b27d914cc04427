//! A matmul stage of the graph: one input times some matrices.

use std::sync::Arc;

use castiron_graph::{
    Gating, Norm, Value, Weight,
    fusion::{MatmulStage, Products},
};

use super::{Activations, Job, Linear, Matrices, Product, Scratch, Source, Use, multiply};
use crate::{
    cores::{Cores, Disjoint},
    simd::Simd,
    workspace::Inputs,
};

pub struct Matmul<S: Simd> {
    input: Value,
    norm: Option<Norm>,
    /// One for each of the stage's outputs, with its residual.
    products: Vec<(Product<S>, Option<Value>)>,
}

impl<S: Simd> Matmul<S> {
    pub fn new(stage: MatmulStage, matrices: &Matrices) -> Self {
        let linear = |weight: &Arc<Weight>, bias| Linear { matrix: matrices.get(weight, Use::Plain), bias };
        let products = match stage.products {
            Products::Separate(products) => (products.into_iter())
                .map(|each| (Product { linear: linear(&each.weight, each.bias), gate: None }, each.residual))
                .collect(),
            Products::Gated { gate, up, activation, .. } => {
                let gate = Some((linear(&gate, None), Gating::Plain(activation)));
                vec![(Product { linear: linear(&up, None), gate }, None)]
            }
        };
        Self { input: stage.input, norm: stage.norm, products }
    }

    /// `tiled` says of each row whether it goes to the tile unit.
    pub fn run(
        &self,
        cores: Cores<S>,
        inputs: &Inputs,
        tiled: &[bool],
        results: Vec<&mut [f32]>,
        (activations, scratch): (&mut Activations, &Scratch),
    ) {
        let rows: Vec<_> = inputs.get(self.input).chunks(self.products[0].0.linear.matrix.inputs).collect();
        let forms = self.products.iter().map(|(product, _)| product.forms()).sum();
        let bands = &activations.prepare(cores, &Source::bands(&rows, tiled), self.norm.as_ref(), forms);
        let jobs = self.products.iter().zip(results).map(|((product, residual), result)| Job {
            product,
            bands,
            residual: residual.map(|value| inputs.get(value)),
            result: Disjoint::new(result),
        });
        multiply(cores, &jobs.collect::<Vec<_>>(), scratch);
    }
}
