//! A mixture of experts: score, pick, gather, two grouped matmuls, and mix. Routing never leaves the device.
//!
//! One row needs no picking or gathering launch, if the matmuls can pick for themselves.

mod constants;
mod layout;

use std::sync::Arc;

use castiron_graph::{EXACT_ROWS, Error, Expert, Experts, Limits, Result, Value};
use constants::Scorer;
use layout::{Layout, Sizes, row_bytes};

use super::{
    THREADS, Task,
    prepare::{prepare_kernel, row_kernel},
};
use crate::{
    Gate, Kernel, Launch, MatmulKernels, MatmulShape, Routing,
    args::{Activations, Address, ExpertsArgs, Groups, MatmulArgs, Part, Preparation, PrepareArgs},
    kernels::Fixed,
    launches::Launches,
    program::{ALIGNMENT, BufferId, Lowering, NormRef, Placed},
};

/// 32 threads hold a row's scores, and one slot each.
const MOST_EXPERTS: usize = 1024;
const MOST_SLOTS: usize = 32;
/// A block holds two rows of the router in registers.
const WIDEST: usize = 1 << 14;
/// Scores for each block of `experts_score.cu`.
const OWN_SCORES: usize = 2;
const GROUP_ROWS: [usize; 5] = [Routing::FEWEST_GROUP_ROWS, 32, 64, 128, 256];

/// The routed experts' matrices one after another, or the shared expert's.
struct Stack {
    first: Placed,
    kind: usize,
    bias: Option<usize>,
    outputs: usize,
}

/// One of the two grouped matmuls.
struct Product {
    kernels: Arc<dyn MatmulKernels>,
    stacks: Vec<Stack>,
}

struct Mixture {
    sizes: Sizes,
    score: Fixed,
    /// For more rows: the launch that splits them, and the matmul with the split router.
    split: Fixed,
    scorer: Arc<dyn MatmulKernels>,
    split_router: Placed,
    router_gains: usize,
    pick: Fixed,
    gather: Fixed,
    gates: Product,
    downs: Product,
    /// The sizes of group that both take, each with its clocks.
    group_clocks: Vec<(usize, usize)>,
    mix: Fixed,
    norm: NormRef,
    router: usize,
    router_bias: usize,
    expert_scales: Option<usize>,
    gate_offsets: [f32; 2],
    residual: bool,
    input: BufferId,
    output: BufferId,
}

/// The launches up to the picks, which leave each expert's number of rows in the counters.
struct Picking(Arc<Mixture>);
/// The rest.
struct Mixing(Arc<Mixture>);

impl Lowering<'_> {
    pub(crate) fn experts(&mut self, input: Value, experts: &Experts, output: Value) -> Result<()> {
        let (router, width) = (&experts.router, experts.norm.gains.len());
        let (count, shared) = (experts.routed.len(), experts.shared.is_some());
        let routing = Routing { experts: count, chosen: router.chosen, shared, renormalize: router.renormalize };
        if count > MOST_EXPERTS || routing.slots() > MOST_SLOTS || width > WIDEST {
            return Err(Error::Unsupported(format!(
                "{}: rows of {width} use {} of {count} experts, but a GPU takes at most {WIDEST}, {MOST_SLOTS} and {MOST_EXPERTS}",
                router.weight.name(),
                routing.slots()
            )));
        }
        let kernel = |file| routing.constants(Kernel::new(file));
        let score = kernel("experts_score").constant("OWN", OWN_SCORES).constant("WIDTH", width);
        let (scorer, gains) = (Scorer::new(experts), router.gains.as_ref().unwrap_or(&experts.norm.gains));
        let split_router = self.ship(&[&Arc::new(scorer.split(router.weight.name())?)], None)?;
        let hidden_width = experts.all().map(Expert::hidden_width).max().unwrap_or(0);
        let (gates, downs) = (self.product(experts, routing, true)?, self.product(experts, routing, false)?);
        let clocks = |size| Some((size, gates.kernels.group_clocks(size)? + downs.kernels.group_clocks(size)?));
        let task = Mixture {
            sizes: Sizes { routing, width, hidden_width },
            score: Fixed::new(score, THREADS, &mut self.kernels),
            split: prepare_kernel(width, true, &mut self.kernels),
            scorer: self.matmul_kernels(MatmulShape {
                parts: vec![split_router.tiling],
                gate: None,
                routing: None,
                may_prepare: false,
            }),
            split_router,
            router_gains: self.cargo.constants.vector(gains),
            pick: Fixed::new(kernel("experts_pick"), 128, &mut self.kernels),
            mix: Fixed::new(kernel("experts_mix"), 128, &mut self.kernels),
            gather: row_kernel(kernel("experts_gather"), width, &mut self.kernels),
            group_clocks: GROUP_ROWS.into_iter().filter_map(clocks).collect(),
            gates,
            downs,
            norm: self.cargo.constants.norm(&experts.norm),
            router: self.cargo.constants.append(&scorer.gained(gains)),
            router_bias: self.cargo.constants.append(&constants::router_bias(experts)),
            expert_scales: router.scales.as_ref().map(|scales| self.cargo.constants.vector(scales)),
            gate_offsets: constants::gate_offsets(experts),
            residual: experts.residual,
            input: self.read(input),
            output: self.write(output, false),
        };
        let (input, output, task) = (task.input, task.output, Arc::new(task));
        self.push(output, Picking(task.clone()));
        self.borrow_picked_experts(output, count);
        self.keep(input);
        self.keep(output);
        self.push(output, Mixing(task));
        Ok(())
    }

    /// The gates with their up matrices, or else the down matrices.
    fn product(&mut self, experts: &Experts, routing: Routing, gated: bool) -> Result<Product> {
        let (biased, mut stacks) = (experts.all().any(|expert| expert.biases.is_some()), Vec::<Stack>::new());
        let shared = experts.shared.as_ref().map(|shared| std::slice::from_ref(&shared.expert));
        for stack in [&experts.routed[..]].into_iter().chain(shared) {
            let mut ship = |Expert { matrices: [gate, up, down], .. }: &Expert, family| {
                if gated { self.ship(&[gate, up], family) } else { self.ship(&[down], family) }
            };
            let first = ship(&stack[0], stacks.first().map(|routed| routed.first))?;
            stack[1..].iter().try_for_each(|expert| ship(expert, Some(first)).map(drop))?;
            let bias = biased.then(|| self.cargo.constants.append(&constants::biases(stack, gated, first.tiling)));
            stacks.push(Stack {
                first,
                kind: 0,
                bias,
                outputs: stack[0].matrices[if gated { 0 } else { 2 }].outputs(),
            });
        }
        let shape = MatmulShape {
            parts: stacks.iter().map(|stack| stack.first.tiling).collect(),
            gate: gated.then(|| Gate::new(experts.gating, biased, true)),
            routing: Some(routing),
            may_prepare: gated,
        };
        stacks.iter_mut().for_each(|stack| stack.kind = shape.kind_of(&stack.first.tiling));
        Ok(Product { kernels: self.matmul_kernels(shape), stacks })
    }
}

impl Product {
    fn args(&self, step: &Launches, x: Activations, output: Activations, groups: Groups) -> MatmulArgs {
        let mut args = MatmulArgs { x, groups, ..MatmulArgs::default() };
        for (part, stack) in args.parts.iter_mut().zip(&self.stacks) {
            *part = Part {
                matrix: step.matrix(&stack.first),
                bias: stack.bias.map(|bias| step.constant(bias)).unwrap_or_default(),
                output: Activations { width: stack.outputs as i32, ..output },
                kind: stack.kind as i32,
                columns: stack.first.tiling.columns as i32,
                expert_bytes: stack.first.tiling.bytes().next_multiple_of(ALIGNMENT) as u64,
                ..Part::default()
            };
            args.groups.most_strips = args.groups.most_strips.max(part.matrix.strips);
        }
        args
    }
}

impl Mixture {
    /// The size of group that the two matmuls are likely to finish soonest.
    fn group_rows(&self, rows: usize) -> usize {
        let clocks =
            |&(size, each): &(usize, usize)| ((each as f64 * self.sizes.likely_groups(rows, size)) as u64, size);
        let best = self.group_clocks.iter().filter(|_| rows > EXACT_ROWS).map(clocks).min();
        best.map_or(Routing::FEWEST_GROUP_ROWS, |(_, size)| size)
    }

    /// The launches that leave the scores.
    fn score(&self, args: ExpertsArgs, step: &Launches, index: usize) -> Vec<Launch> {
        let (rows, scores) = (args.x.rows as usize, self.sizes.scores());
        if args.split == 0 {
            return vec![self.score.launch([scores.div_ceil(OWN_SCORES), rows], args)];
        }
        let x = Activations { rows: 2 * args.x.rows, ..args.x };
        let how = Preparation { gains: step.constant(self.router_gains), ..args.how };
        let mut product = MatmulArgs { x, ..MatmulArgs::default() };
        product.parts[0].matrix = step.matrix(&self.split_router);
        product.parts[0].output = Activations { values: args.scores, width: 2 * scores as i32, ..x };
        vec![
            self.split.launch([rows, 1], PrepareArgs { x, how }),
            self.scorer.launch(product, None, &step.context(index + 1)),
        ]
    }

    /// Whether there is one row, for which the matmuls pick.
    fn is_alone(&self, rows: usize) -> bool {
        rows == 1 && self.gates.kernels.prepares(1) && self.gates.kernels.picks() && self.downs.kernels.picks()
    }

    fn layout(&self, rows: usize, multiprocessors: usize) -> Layout {
        self.sizes.layout(rows, self.scorer.scratch_bytes(multiprocessors))
    }

    fn args(&self, step: &Launches, index: usize) -> ExpertsArgs {
        let (context, input) = (step.context(index), step.activations(self.input));
        let (rows, scratch) = (input.rows as usize, context.scratch);
        let at = self.layout(rows, context.multiprocessors);
        ExpertsArgs {
            x: Activations {
                operand: scratch.offset(at.gathered),
                scales: scratch.offset(at.gathered_scales),
                ..input
            },
            how: Preparation {
                gate_rows: step.matrix(&self.gates.stacks[0].first).longest_rows,
                gate_offsets: self.gate_offsets,
                gains: step.constant(self.norm.gains),
                epsilon: self.norm.epsilon,
            },
            router: step.constant(self.router),
            router_bias: step.constant(self.router_bias),
            expert_scales: self.expert_scales.map(|scales| step.constant(scales)).unwrap_or_default(),
            scores: scratch.offset(at.scores),
            picks: if self.is_alone(rows) { Address::default() } else { scratch.offset(at.picks) },
            counts: context.counters,
            groups: scratch.offset(at.groups),
            group_count: scratch.offset(at.group_count),
            products: scratch.offset(at.gathered),
            residual: if self.residual { input.values } else { Address::default() },
            output: step.values(self.output),
            split: (rows > EXACT_ROWS).into(),
            group_rows: self.group_rows(rows) as i32,
        }
    }
}

impl Task for Picking {
    fn launches(&self, step: &Launches, index: usize) -> Vec<Launch> {
        let (mixture, args) = (&self.0, self.0.args(step, index));
        let (rows, mut launches) = (args.x.rows as usize, mixture.score(args, step, index));
        if !mixture.is_alone(rows) {
            launches.push(mixture.pick.launch([rows.div_ceil(mixture.pick.threads() / 32), 1], args));
        }
        launches
    }
}

impl Task for Mixing {
    fn launches(&self, step: &Launches, index: usize) -> Vec<Launch> {
        let (mixture, args, context) = (&self.0, self.0.args(step, index), step.context(index));
        let (rows, group_rows, sizes) = (args.x.rows as usize, args.group_rows as usize, mixture.sizes);
        let (alone, at, scratch) =
            (mixture.is_alone(rows), mixture.layout(rows, context.multiprocessors), context.scratch);
        let mut launches = Vec::from_iter((!alone).then(|| mixture.gather.launch([rows, 1], args)));

        let groups = |known_early: bool, output_row_bytes: usize| Groups {
            list: args.groups,
            count: args.group_count,
            scores: if alone { args.scores } else { Address::default() },
            known_early: known_early.into(),
            most: sizes.most_groups(rows, group_rows) as i32,
            most_rows: group_rows.min(rows) as i32,
            most_strips: 0,
            output_row_bytes: output_row_bytes as u32,
        };
        let (operand, scales) = (scratch.offset(at.hidden), scratch.offset(at.hidden_scales));
        let hidden = Activations {
            values: Address::default(),
            operand,
            scales,
            rows: args.x.rows,
            width: sizes.hidden_width as i32,
        };
        let gates = mixture.gates.args(step, args.x, hidden, groups(false, row_bytes::<u16>(sizes.hidden_width)));
        launches.push(mixture.gates.kernels.launch(
            gates,
            alone.then_some(args.how),
            &step.context(index + launches.len()),
        ));
        let products = Activations { values: args.products, ..step.activations(mixture.input) };
        let downs = mixture.downs.args(step, hidden, products, groups(true, row_bytes::<f32>(sizes.width)));
        launches.push(mixture.downs.kernels.launch(downs, None, &step.context(index + launches.len())));
        launches.push(mixture.mix.launch([sizes.width.div_ceil(4 * mixture.mix.threads()), rows], args));
        launches
    }

    fn scratch_bytes(&self, limits: &Limits, multiprocessors: usize) -> usize {
        self.0.layout(limits.rows, multiprocessors).bytes
    }

    fn counters(&self, _: &Limits) -> usize {
        self.0.sizes.scores()
    }
}
