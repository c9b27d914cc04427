//! A mixture of experts: rows are routed in f32, grouped by expert, and all the experts' products run together.

mod router;

use std::sync::Arc;

use castiron_graph::{Expert, Experts, Norm, Weight};
use router::Router;

use crate::{
    buffer::size,
    cores::{Cores, Disjoint},
    math,
    matmul::{self, Activations, Demand, Job, Linear, Matrices, Product, Scratch, Source, Use},
    simd::Simd,
};

pub struct Mixture<S: Simd> {
    norm: Norm,
    router: Router<S>,
    /// The two products of each routed expert, and then of the shared one.
    experts: Vec<[Product<S>; 2]>,
    residual: bool,
}

fn picks_per_row(experts: &Experts) -> usize {
    experts.router.chosen + usize::from(experts.shared.is_some())
}

/// Makes room for the picks of some rows.
pub fn allow(experts: &Experts, rows: usize, demand: &mut Demand) {
    demand.allow(size([rows, picks_per_row(experts)]), experts.all().count(), widest(experts));
}

fn widest(experts: &Experts) -> usize {
    experts.all().map(Expert::hidden_width).fold(experts.norm.gains.len(), usize::max)
}

/// The spare values that each row needs: for its scores, or for both products of each pick.
pub fn spare_width(experts: &Experts) -> usize {
    router::spare_width(experts).max(size([picks_per_row(experts), 2, widest(experts)]))
}

pub fn weights(experts: &Experts) -> impl Iterator<Item = (&Arc<Weight>, Use)> {
    let matrices = experts.all().flat_map(|expert| &expert.matrices).map(|weight| (weight, Use::Plain));
    [(&experts.router.weight, Use::Exact)].into_iter().chain(matrices)
}

/// The picks of one expert.
struct Group<'a> {
    expert: usize,
    /// Whether each goes to the tile unit.
    tiled: &'a [bool],
}

impl<S: Simd> Mixture<S> {
    pub fn new(experts: &Experts, matrices: &Matrices) -> Self {
        let products = |expert: &Expert| {
            let [gate, up, down] = std::array::from_fn(|index| Linear {
                matrix: matrices.get(&expert.matrices[index], Use::Plain),
                bias: expert.biases.as_ref().map(|biases| biases[index].clone()),
            });
            [Product { linear: up, gate: Some((gate, experts.gating)) }, Product { linear: down, gate: None }]
        };
        Self {
            norm: experts.norm.clone(),
            router: Router::new(experts, matrices),
            experts: experts.all().map(products).collect(),
            residual: experts.residual,
        }
    }

    /// `tiled` says of each row whether it goes to the tile unit.
    pub fn run(
        &self,
        cores: Cores<S>,
        x: &[f32],
        tiled: &[bool],
        result: &mut [f32],
        (activations, scratch): (&mut Activations, &Scratch),
        mut spare: &mut [f32],
    ) {
        let width = self.norm.gains.len();
        let rows: Vec<_> = x.chunks(width).collect();
        let picks = self.router.route(cores, &rows, (activations, scratch), spare);
        let per_row = picks.len() / rows.len();

        let mut order: Vec<usize> = (0..picks.len()).collect();
        order.sort_unstable_by_key(|&pick| (picks[pick].expert, tiled[pick / per_row], pick));
        let tiled: Vec<bool> = order.iter().map(|pick| tiled[pick / per_row]).collect();
        let mut rest = &tiled[..];
        let groups: Vec<_> = (order.chunk_by(|&a, &b| picks[a].expert == picks[b].expert))
            .filter_map(|all| Some(Group { expert: picks[all[0]].expert, tiled: rest.split_off(..all.len())? }))
            .collect();

        let mut values: Vec<&[f32]> = order.iter().map(|pick| rows[pick / per_row]).collect();
        for (pass, norm) in [Some(&self.norm), None].into_iter().enumerate() {
            let widths = order.iter().map(|&pick| self.experts[picks[pick].expert][pass].outputs());
            let products;
            (products, spare) = spare.split_at_mut(widths.clone().sum());
            self.multiply(cores, (pass, norm), &groups, &values, products, (activations, scratch));
            let mut rest = &*products;
            values = widths.filter_map(|width| rest.split_off(..width)).collect();
        }

        let mut outputs = vec![&[][..]; picks.len()];
        order.iter().zip(values).for_each(|(&pick, output)| outputs[pick] = output);
        cores.rows(
            result,
            width,
            width * per_row,
            #[inline(always)]
            |row, sums| {
                if self.residual {
                    sums.copy_from_slice(rows[row])
                } else {
                    sums.fill(0.0)
                }
                for pick in row * per_row..(row + 1) * per_row {
                    math::add_scaled(cores.simd, sums, outputs[pick], picks[pick].weight);
                }
            },
        );
    }

    /// One of the two products, of every group at once.
    fn multiply(
        &self,
        cores: Cores<S>,
        (pass, norm): (usize, Option<&Norm>),
        groups: &[Group],
        mut rows: &[&[f32]],
        mut results: &mut [f32],
        (activations, scratch): (&mut Activations, &Scratch),
    ) {
        let (mut sources, mut places) = (Vec::new(), Vec::new());
        let mut last: &[&[f32]] = &[];
        for group in groups {
            let (own, mut bands) =
                (rows.split_off(..group.tiled.len()).unwrap_or_default(), places.last().cloned().unwrap_or(0..0));
            // In a step of one row, all its experts start from the same band.
            if !own.iter().map(|row| row.as_ptr()).eq(last.iter().map(|row| row.as_ptr())) {
                sources.extend(Source::bands(own, group.tiled));
                bands = bands.end..sources.len();
            }
            places.push(bands);
            last = own;
        }
        let products = groups.iter().map(|group| &self.experts[group.expert][pass]);
        let bands = activations.prepare(cores, &sources, norm, products.clone().map(Product::forms).sum());
        let jobs = products.zip(groups).zip(places).filter_map(|((product, group), place)| {
            let result = Disjoint::new(results.split_off_mut(..group.tiled.len() * product.outputs())?);
            Some(Job { product, bands: &bands[place], residual: None, result })
        });
        matmul::multiply(cores, &jobs.collect::<Vec<_>>(), scratch);
    }
}
