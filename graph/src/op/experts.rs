//! The constants of a mixture of experts.

use std::sync::Arc;

use crate::{Activation, Error, Norm, Result, Vector, Weight};

/// A mixture of experts. Each row is normed, and becomes the weighted sum of what its chosen experts make of it.
#[derive(Clone, Debug)]
pub struct Experts {
    /// Applied to the row first.
    pub norm: Norm,
    /// Chooses among `routed`.
    pub router: Router,
    /// They have the same shapes, types and kinds of bias.
    pub routed: Vec<Expert>,
    /// An expert that every row uses.
    pub shared: Option<SharedExpert>,
    /// How an expert's two first products combine.
    pub gating: Gating,
    /// Whether the row, as it was before the norm, is added to the result.
    pub residual: bool,
}

/// Scores the experts in f32 or better, and takes the best. The lower index wins a tie.
#[derive(Clone, Debug)]
pub struct Router {
    /// A row for each expert.
    pub weight: Arc<Weight>,
    /// Added to the scores.
    pub bias: Option<Vector>,
    /// What replaces the norm's gains in the row that it scores.
    pub gains: Option<Vector>,
    /// Experts for each row.
    pub chosen: usize,
    /// Whether their weights are a softmax over their own scores, or else over all.
    pub renormalize: bool,
    /// For each expert, a factor on its weight.
    pub scales: Option<Vector>,
}

/// `down(gating(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Expert {
    /// The gate, up and down matrices.
    pub matrices: [Arc<Weight>; 3],
    /// Added to their products.
    pub biases: Option<[Vector; 3]>,
}

/// An expert whose weight is the sigmoid of one more score.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    /// Its width and types may differ from the others'.
    pub expert: Expert,
    /// The score is its dot product with the row that the router scores.
    pub score: Vector,
}

/// How the products of a gate and its up matrix combine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gating {
    /// `activation(gate) * up`, with an activation that [never grows](Activation::never_grows).
    Plain(Activation),
    /// `g * sigmoid(slope * g) * (u + 1)`, where `g` is the gate capped at `limit` and `u` is up clamped to `±limit`.
    Clamped {
        /// The factor within the sigmoid.
        slope: f32,
        /// Above zero.
        limit: f32,
    },
}

impl Expert {
    /// The width between its matrices.
    pub fn hidden_width(&self) -> usize {
        self.matrices[0].outputs()
    }

    fn check(&self, width: usize) -> Result<()> {
        let hidden = self.hidden_width();
        for (index, (outputs, inputs)) in [(hidden, width), (hidden, width), (width, hidden)].into_iter().enumerate() {
            let (matrix, bias) = (&self.matrices[index], self.biases.as_ref().map(|biases| biases[index].len()));
            if (matrix.outputs(), matrix.inputs(), bias.unwrap_or(outputs)) != (outputs, inputs, outputs) {
                return Err(Error::Shape(format!(
                    "{}: it or its bias is not for {outputs} rows of {inputs}",
                    matrix.name()
                )));
            }
        }
        Ok(())
    }
}

impl Experts {
    /// The routed experts, and then the shared one.
    pub fn all(&self) -> impl Iterator<Item = &Expert> {
        self.routed.iter().chain(self.shared.as_ref().map(|shared| &shared.expert))
    }

    /// Every matrix, the router's first.
    pub fn weights(&self) -> impl Iterator<Item = &Arc<Weight>> {
        [&self.router.weight].into_iter().chain(self.all().flat_map(|expert| &expert.matrices))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (width, count, router) = (self.norm.gains.len(), self.routed.len(), &self.router);
        let fail = |problem: String| Err(Error::Shape(format!("{}: {problem}", router.weight.name())));
        if !(1..=count).contains(&router.chosen) {
            return fail(format!("cannot choose {} of {count} experts", router.chosen));
        }
        let score = self.shared.as_ref().map(|shared| shared.score.clone());
        let vectors = [(&router.bias, count), (&router.scales, count), (&router.gains, width), (&score, width)];
        let fits = |(vector, length): (&Option<Vector>, usize)| vector.as_ref().is_none_or(|v| v.len() == length);
        if (router.weight.outputs(), router.weight.inputs()) != (count, width) || !vectors.into_iter().all(fits) {
            return fail(format!("the router is not for {count} experts and rows of {width}"));
        }
        let kind = |expert: &Expert| {
            (
                expert.hidden_width(),
                expert.matrices.each_ref().map(|matrix| matrix.weight_type()),
                expert.biases.is_some(),
            )
        };
        if self.routed.iter().any(|expert| kind(expert) != kind(&self.routed[0])) {
            return fail("its experts differ in width, type or bias".into());
        }
        match self.gating {
            Gating::Plain(activation) if activation.never_grows() => (),
            Gating::Clamped { slope, limit } if slope.is_finite() && limit.is_finite() && limit > 0.0 => (),
            gating => return fail(format!("experts cannot use {gating:?}")),
        }
        self.all().try_for_each(|expert| expert.check(width))
    }
}
