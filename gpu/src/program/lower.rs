//! Turns fused stages into tasks, and decides which values are written straight as a matmul's operand.

use std::{collections::HashMap, sync::Arc};

use castiron_graph::{
    CacheType, Footprint, Graph, Op, Result, Rows, Signature, Value, Weight, WeightType,
    fusion::{self, Accepts, MatmulStage, Products, Stage},
};

use super::{ALIGNMENT, Buffer, BufferId, Cargo, Loan, Placed, Program, RopeShape, SOURCE, Shipment};
use crate::{
    AttentionKernels, AttentionShape, Kernel, KernelSet, Kernels, MatmulKernels, MatmulShape, Tiling,
    args::MOST_PARTS,
    choice::Chooser,
    format::Format,
    kernels::Fixed,
    tasks::{THREADS, Task, WIDEST_NORM_SUM},
};

impl Program {
    pub(crate) fn lower(graph: &Graph, cache_type: CacheType, kernels: &dyn Kernels) -> Result<(Self, Cargo)> {
        let signature = Signature::of(graph)?;
        let mut graph = graph.clone();
        if signature.result_rows == Rows::All {
            graph.select_outputs(graph.result()?)?;
        }
        let stages =
            fusion::fuse(&graph, Accepts { merged: MOST_PARTS, norm_sums: WIDEST_NORM_SUM, ..Accepts::EVERYTHING });
        let mut readers = HashMap::<_, Vec<_>>::new();
        for stage in &stages {
            let (mut read, inner) =
                (stage.inputs(&graph), if let Stage::Guest(guest) = stage { &guest.stages[..] } else { &[] });
            // A guest's outputs are f32, whoever makes them.
            read.extend(stage.outputs().into_iter().filter(|_| !inner.is_empty()));
            read.into_iter().for_each(|input| readers.entry(input).or_default().push(stage));
            for stage in inner {
                stage.inputs(&graph).into_iter().for_each(|input| readers.entry(input).or_default().push(stage));
            }
        }
        let mut lowering = Lowering {
            graph: &graph,
            cache_type,
            chooser: kernels,
            readers,
            kernels: KernelSet::default(),
            cargo: Cargo::default(),
            buffers: Vec::new(),
            tasks: Vec::new(),
            attentions: Vec::new(),
            caches: HashMap::new(),
            footprint: Footprint::default(),
            values: HashMap::new(),
            input_operand: None,
            loan: None,
            matrices: HashMap::new(),
            repacks: HashMap::new(),
            matmuls: HashMap::new(),
        };
        stages.iter().try_for_each(|stage| lowering.stage(stage))?;
        let result = lowering.read(graph.result()?);
        // A step's own rows last through it, so that it can be run again to be timed.
        for buffer in lowering.input_operand.into_iter().chain(signature.vocabulary.is_none().then_some(SOURCE)) {
            lowering.keep(buffer);
        }
        let Lowering { mut kernels, cargo, buffers, tasks, attentions, footprint, .. } = lowering;
        let copy = Fixed::new(Kernel::new("copy"), THREADS, &mut kernels);
        let choose = Chooser::new(&mut kernels);
        Ok((Self { signature, kernels, buffers, tasks, attentions, result, copy, choose, footprint }, cargo))
    }
}

/// A program in the making.
pub(crate) struct Lowering<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) cache_type: CacheType,
    pub(crate) chooser: &'a dyn Kernels,
    pub(crate) readers: HashMap<Value, Vec<&'a Stage>>,
    pub(crate) kernels: KernelSet,
    pub(crate) cargo: Cargo,
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) tasks: Vec<(Rows, Box<dyn Task>)>,
    pub(crate) attentions: Vec<(AttentionShape, Arc<dyn AttentionKernels>)>,
    /// By attention node: the bytes of a page that lie before its own, and how its keys were turned.
    pub(crate) caches: HashMap<Value, (u64, RopeShape)>,
    /// What the tasks so far keep of each page and each slot of state.
    pub(crate) footprint: Footprint,
    pub(crate) values: HashMap<Value, BufferId>,
    /// The operand made of the step's own rows.
    pub(crate) input_operand: Option<BufferId>,
    /// That of the guest whose stages are being lowered.
    pub(crate) loan: Option<Loan>,
    /// By the addresses of their weights.
    pub(crate) matrices: HashMap<Vec<*const Weight>, Placed>,
    repacks: HashMap<WeightType, Fixed>,
    pub(crate) matmuls: HashMap<MatmulShape, Arc<dyn MatmulKernels>>,
}

impl Lowering<'_> {
    /// A buffer with the value's shape, which the next task writes.
    pub(crate) fn buffer(&mut self, value: Value, is_operand: bool) -> BufferId {
        let (node, task) = (self.graph.node(value), self.tasks.len());
        let (rows, width) = (node.rows, node.width);
        self.buffers.push(Buffer { rows, width, is_operand, first_task: task, last_task: task, selected_from: None });
        self.buffers.len() - 1
    }

    pub(crate) fn write(&mut self, value: Value, is_operand: bool) -> BufferId {
        let buffer = self.buffer(value, is_operand);
        self.values.insert(value, buffer);
        buffer
    }

    pub(crate) fn read(&mut self, value: Value) -> BufferId {
        self.keep(self.values[&value])
    }

    /// Makes a buffer last through the next task.
    pub(crate) fn keep(&mut self, buffer: BufferId) -> BufferId {
        self.buffers[buffer].last_task = self.tasks.len();
        if let Some(source) = self.buffers[buffer].selected_from {
            self.keep(source);
        }
        buffer
    }

    /// Whether one matmul alone reads the value, and needs neither its norm nor its length.
    pub(crate) fn only_multiplied(&self, value: Value) -> bool {
        matches!(
            self.readers.get(&value).map(Vec::as_slice),
            Some([Stage::Matmul(MatmulStage { input, norm: None, products: Products::Separate(products) })])
                if *input == value && products.iter().all(|product| product.residual != Some(value))
        )
    }

    pub(crate) fn matrix(&mut self, weights: &[&Arc<Weight>]) -> Result<Placed> {
        if self.loan.is_some() {
            return self.ship(weights, None);
        }
        let key: Vec<_> = weights.iter().copied().map(Arc::as_ptr).collect();
        if let Some(placed) = self.matrices.get(&key) {
            return Ok(*placed);
        }
        let placed = self.ship(weights, None)?;
        self.matrices.insert(key, placed);
        Ok(placed)
    }

    /// Places a matrix behind the last. Its rows count toward the longest of `family`, or else toward its own.
    pub(crate) fn ship(&mut self, weights: &[&Arc<Weight>], family: Option<Placed>) -> Result<Placed> {
        let tiling = Tiling::of(weights[0], weights.get(1).map(|up| &***up))?;
        // A router's split copy is made for the device, so no guest has it.
        let loan = self.loan.as_mut().filter(|loan| loan.weights.contains_key(&Arc::as_ptr(weights[0]).addr()));
        let is_lent = loan.is_some();
        let (shipments, end) = match loan {
            Some(loan) => (&mut loan.matrices, &mut loan.bytes),
            None => (&mut self.cargo.matrices, &mut self.cargo.matrix_bytes),
        };
        let placed = Placed { tiling, offset: *end, is_lent };
        let repack = |(weight, format): (&&Arc<Weight>, Format)| {
            let source = weight.weight_type();
            let kernel = self.repacks.entry(source).or_insert_with(|| {
                let kernel = decoding_kernel("repack", format, source.name())
                    .constant("BLOCK_COLUMNS", source.block_len())
                    .constant("BLOCK_BYTES", source.block_bytes());
                Fixed::new(kernel, THREADS, &mut self.cargo.kernels)
            });
            (Arc::clone(weight), *kernel)
        };
        let weights = weights.iter().zip([tiling.upper, tiling.lower]).map(repack).collect();
        shipments.push(Shipment { weights, placed, family: family.unwrap_or(placed) });
        *end += tiling.bytes().next_multiple_of(ALIGNMENT);
        Ok(placed)
    }

    /// Adds a task that has work in any step where the buffer `rows_of` has rows.
    pub(crate) fn push(&mut self, rows_of: BufferId, task: impl Task + 'static) {
        self.tasks.push((self.buffers[rows_of].rows, Box::new(task)));
    }

    pub(crate) fn stage(&mut self, stage: &Stage) -> Result<()> {
        match stage {
            Stage::Matmul(stage) => self.matmul(stage)?,
            Stage::Attention(stage) => self.attention(stage)?,
            Stage::NormSum(stage) => self.norm_sum(stage),
            Stage::Single(value) => self.single(*value)?,
            Stage::Guest(stage) => self.guest(stage)?,
        }
        Ok(())
    }

    fn single(&mut self, value: Value) -> Result<()> {
        match &self.graph.node(value).op {
            Op::Input => {
                self.write(value, false);
                Ok(())
            }
            Op::Embed(table) => self.embed(table, value),
            Op::DeltaNet { mixed, gate, decay, strength, net } => {
                self.delta_net([*mixed, *gate, *decay, *strength], net, value)
            }
            Op::Experts(input, experts) => self.experts(*input, experts, value),
            Op::AllReduce(input, ranks) => {
                self.all_reduce(*input, ranks, value);
                Ok(())
            }
            _ => self.rowwise(value),
        }
    }
}

/// A kernel whose `Source` is the struct `name` of a format's header.
pub(crate) fn decoding_kernel(file: &'static str, format: Format, name: &str) -> Kernel {
    Kernel::new(file).label(name).line(format.include()).line(format_args!("using Source = {name};"))
}
