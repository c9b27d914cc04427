//! A graph's matrices: quantized if that is asked for, and with their inputs reordered if they are in act-order.

use std::sync::Arc;

use castiron_graph::{Op, Value, Vector, Weight};

use super::{
    Builder,
    catalog::{Fused, Part},
};
use crate::{Error, Result, tensor::Tensor};

struct Matrix {
    weight: Weight,
    /// If its columns are reordered, the input that each of them multiplies.
    columns: Option<Arc<[u32]>>,
}

impl Builder<'_> {
    /// A matmul, and a bias if the model has one.
    pub(super) fn linear(&mut self, x: Value, name: &str, outputs: usize) -> Result<Value> {
        let matrix = self.read_matrices(name, name, 1, [outputs, self.graph.node(x).width], None)?.remove(0);
        let bias = self.optional_vector(&format!("{name}.bias"), outputs)?;
        self.multiply(x, matrix, bias)
    }

    /// `down(activation(gate(x)) * up(x))`. If down's columns are reordered, so are the others' rows, at no cost to a step.
    pub(super) fn gated(&mut self, x: Value) -> Result<Value> {
        let (width, hidden) = (self.graph.node(x).width, self.config.layers[self.layer()].feed_forward_width);
        let Matrix { weight, columns: order } =
            self.read_matrices("ffn_down", "ffn_down", 1, [width, hidden], None)?.remove(0);
        let [gate, up] = ["ffn_gate", "ffn_up"].map(|name| {
            let matrix = self.read_matrices(name, name, 1, [hidden, width], order.as_deref())?.remove(0);
            let bias = self.optional_vector(&format!("{name}.bias"), hidden)?;
            self.multiply(x, matrix, bias.map(|bias| order.as_ref().map_or(bias.clone(), |order| picked(&bias, order))))
        });
        let gate = self.graph.activate(gate?, self.architecture.activation)?;
        let (hidden, bias) = (self.graph.mul(gate, up?)?, self.optional_vector("ffn_down.bias", width)?);
        self.multiply(hidden, Matrix { weight, columns: None }, bias)
    }

    fn multiply(&mut self, x: Value, Matrix { weight, columns }: Matrix, bias: Option<Vector>) -> Result<Value> {
        let x = columns.map_or(Ok(x), |order| self.reordered(x, order))?;
        let product = self.graph.matmul(x, &weight.into())?;
        Ok(bias.map_or(Ok(product), |bias| self.graph.bias(product, bias))?)
    }

    /// A matrix that is used as a table.
    pub(super) fn table(&mut self, name: &str, role: &str, shape: [usize; 2]) -> Result<Weight> {
        Ok(self.matrices(name, role, 1, shape)?.remove(0))
    }

    /// The matrices of a stack, whose columns must be in their own order. The recipe knows them by their role.
    pub(super) fn matrices(&mut self, name: &str, role: &str, count: usize, shape: [usize; 2]) -> Result<Vec<Weight>> {
        let (matrices, path) = (self.read_matrices(name, role, count, shape, None)?, self.catalog.path);
        let in_order = |Matrix { weight, columns }| match columns {
            Some(_) => Err(Error::unsupported(path, format!("act-order (desc_act) in {}", weight.name()))),
            None => Ok(weight),
        };
        matrices.into_iter().map(in_order).collect()
    }

    /// With their rows in the order `rows`, if there is one.
    fn read_matrices(
        &mut self,
        name: &str,
        role: &str,
        count: usize,
        shape: [usize; 2],
        rows: Option<&[u32]>,
    ) -> Result<Vec<Matrix>> {
        let parts = self.catalog.take(&self.whole_name(&format!("{name}.weight")), count, &shape)?;
        let scales = self.optional_vectors(&format!("{name}.scale"), count, 1)?;
        let role = self.whole_name(role);
        let read = |(index, Part { name, tensor, fused }): (usize, Part)| {
            let whole = fused.unwrap_or_else(|| Fused { role: role.clone(), tensor: tensor.clone() });
            let reordered =
                rows.map(|rows| tensor.pick_rows(rows.len(), rows.iter().map(|&row| row as usize).collect()));
            let tensor = reordered.unwrap_or(tensor);
            let Tensor { weight_type, bytes, scale, columns, .. } =
                self.recipe.apply(&whole.role, &whole.tensor, &name, tensor);
            let scale = scale * scales.as_ref().map_or(1.0, |scales| scales[index][0]);
            Ok(Matrix { weight: Weight::new(name, weight_type, shape[0], shape[1], bytes)?.scaled(scale), columns })
        };
        parts.into_iter().enumerate().map(read).collect()
    }

    /// `x` with its columns in a matrix's order. Matrices with the same order share the node, and so can merge.
    fn reordered(&mut self, x: Value, order: Arc<[u32]>) -> Result<Value> {
        // A norm goes after the reordering, where it can fuse with the matmuls.
        let (x, norm) = match &self.graph.node(x).op {
            Op::RmsNorm(plain, norm) if norm.gains.len() == order.len() => {
                (*plain, Some((picked(&norm.gains, &order), norm.epsilon)))
            }
            _ => (x, None),
        };
        let columns = self.shared_node(x, |op| matches!(op, Op::Columns(of, columns) if *of == x && *columns == order));
        let columns = columns.map_or_else(|| self.graph.columns(x, order), Ok)?;
        let Some((gains, epsilon)) = norm else { return Ok(columns) };
        let normed = self
            .shared_node(columns, |op| matches!(op, Op::RmsNorm(of, norm) if *of == columns && norm.gains == gains));
        Ok(normed.map_or_else(|| self.graph.rms_norm(columns, gains, epsilon), Ok)?)
    }

    fn shared_node(&self, after: Value, is_same: impl Fn(&Op) -> bool) -> Option<Value> {
        let mut later = self.graph.values().rev().take_while(|(value, _)| *value > after);
        later.find(|(_, node)| is_same(&node.op)).map(|(value, _)| value)
    }
}

fn picked(values: &[f32], order: &[u32]) -> Vector {
    order.iter().map(|&index| values[index as usize]).collect()
}
