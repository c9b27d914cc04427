//! Turns fused stages into tasks, and decides which values are written straight as a matmul's operand.

use std::{collections::HashMap, sync::Arc};

use castiron_graph::{
    Activation, CacheType, Error, Graph, Norm, Op, Result, Rows, Signature, Value, Weight,
    fusion::{self, Accepts, AttentionStage, MatmulStage, Products, Stage},
};

use super::{
    ALIGNMENT, Buffer, BufferId, Cargo, NormRef, PartRef, Placed, Prepare, Program, RopeRef, SOURCE, Shipment, Task,
};
use crate::{
    AttentionKernels, AttentionShape, Kernel, KernelSet, Kernels, MatmulKernels, MatmulShape, SPAN_COLUMNS,
    TILE_COLUMNS, Tiling, args::MOST_PARTS, format::Format, kernels::Fixed,
};

const THREADS: usize = 256;

impl Program {
    pub(crate) fn lower(graph: &Graph, cache_type: CacheType, kernels: &dyn Kernels) -> Result<(Self, Cargo)> {
        let signature = Signature::of(graph)?;
        let mut graph = graph.clone();
        if signature.result_rows == Rows::All {
            graph.select_outputs(graph.result()?)?;
        }
        let stages = fusion::fuse(&graph, Accepts { merged: MOST_PARTS, ..Accepts::EVERYTHING });
        let mut readers = HashMap::<_, Vec<_>>::new();
        for stage in &stages {
            stage.inputs(&graph).into_iter().for_each(|input| readers.entry(input).or_default().push(stage));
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
            page_bytes: 0,
            values: HashMap::new(),
            input_operand: None,
            matrices: HashMap::new(),
            matmuls: HashMap::new(),
        };
        for stage in &stages {
            match stage {
                Stage::Matmul(stage) => lowering.matmul(stage)?,
                Stage::Attention(stage) => lowering.attention(stage)?,
                Stage::Single(value) => lowering.single(*value)?,
            }
        }
        let result = lowering.read(graph.result()?);
        // A step's own rows last through it, so that it can be run again to be timed.
        for buffer in lowering.input_operand.into_iter().chain(signature.vocabulary.is_none().then_some(SOURCE)) {
            lowering.keep(buffer);
        }
        let Lowering { mut kernels, cargo, buffers, tasks, attentions, page_bytes, .. } = lowering;
        let copy = Fixed::new(Kernel::new("copy"), THREADS, &mut kernels);
        let choose = Fixed::new(Kernel::new("choose"), THREADS, &mut kernels);
        Ok((Self { signature, kernels, buffers, tasks, attentions, result, copy, choose, page_bytes }, cargo))
    }
}

struct Lowering<'a> {
    graph: &'a Graph,
    cache_type: CacheType,
    chooser: &'a dyn Kernels,
    readers: HashMap<Value, Vec<&'a Stage>>,
    kernels: KernelSet,
    cargo: Cargo,
    buffers: Vec<Buffer>,
    tasks: Vec<Task>,
    attentions: Vec<(AttentionShape, Box<dyn AttentionKernels>)>,
    page_bytes: usize,
    values: HashMap<Value, BufferId>,
    /// The operand made of the step's own rows.
    input_operand: Option<BufferId>,
    /// By the addresses of their weights.
    matrices: HashMap<Vec<*const Weight>, Placed>,
    matmuls: HashMap<MatmulShape, Arc<dyn MatmulKernels>>,
}

impl Lowering<'_> {
    /// A buffer with the value's shape, which the next task writes.
    fn buffer(&mut self, value: Value, is_operand: bool) -> BufferId {
        let (node, task) = (self.graph.node(value), self.tasks.len());
        let (rows, width) = (node.rows, node.width);
        self.buffers.push(Buffer { rows, width, is_operand, first_task: task, last_task: task, selected_from: None });
        self.buffers.len() - 1
    }

    fn write(&mut self, value: Value, is_operand: bool) -> BufferId {
        let buffer = self.buffer(value, is_operand);
        self.values.insert(value, buffer);
        buffer
    }

    fn read(&mut self, value: Value) -> BufferId {
        self.keep(self.values[&value])
    }

    /// Makes a buffer last through the next task.
    fn keep(&mut self, buffer: BufferId) -> BufferId {
        self.buffers[buffer].last_task = self.tasks.len();
        if let Some(source) = self.buffers[buffer].selected_from {
            self.keep(source);
        }
        buffer
    }

    /// Whether one matmul alone reads the value, and needs neither its norm nor its length.
    fn only_multiplied(&self, value: Value) -> bool {
        matches!(
            self.readers.get(&value).map(Vec::as_slice),
            Some([Stage::Matmul(MatmulStage { input, norm: None, products: Products::Separate(products) })])
                if *input == value && products.iter().all(|product| product.residual != Some(value))
        )
    }

    fn matrix(&mut self, weights: &[&Arc<Weight>]) -> Result<Placed> {
        let key: Vec<_> = weights.iter().copied().map(Arc::as_ptr).collect();
        if let Some(placed) = self.matrices.get(&key) {
            return Ok(*placed);
        }
        let tiling = Tiling::of(weights[0], weights.get(1).map(|up| &***up))?;
        let placed = Placed { tiling, offset: self.cargo.matrix_bytes };
        let repack = |(weight, format): (&&Arc<Weight>, Format)| {
            let source = weight.weight_type();
            let kernel = decoding_kernel("repack", format, source.name())
                .constant("BLOCK_COLUMNS", source.block_len())
                .constant("BLOCK_BYTES", source.block_bytes());
            (Arc::clone(weight), Fixed::new(kernel, THREADS, &mut self.cargo.kernels))
        };
        let weights = weights.iter().zip([tiling.upper, tiling.lower]).map(repack).collect();
        self.cargo.matrices.push(Shipment { weights, placed });
        self.cargo.matrix_bytes += tiling.bytes().next_multiple_of(ALIGNMENT);
        self.matrices.insert(key, placed);
        Ok(placed)
    }

    fn prepare(&mut self, value: Value, norm: Option<&Norm>) -> Prepare {
        let tiles = self.graph.node(value).width.div_ceil(TILE_COLUMNS).next_power_of_two();
        let groups = if tiles > 32 { 32 } else { tiles.clamp(4, 8) };
        let kernel = Kernel::new("prepare").constant("HELD", tiles.div_ceil(groups));
        Prepare {
            kernel: Fixed::new(kernel, groups * 32, &mut self.kernels),
            input: self.read(value),
            norm: norm.map(|norm| self.cargo.constants.norm(norm)),
            gate: None,
            operand: self.buffer(value, true),
        }
    }

    /// The stage's operand, and what makes it unless an earlier task has.
    fn operand(&mut self, stage: &MatmulStage) -> (BufferId, Option<Prepare>) {
        if self.buffers[self.values[&stage.input]].is_operand {
            return (self.read(stage.input), None);
        }
        let gated = matches!(stage.products, Products::Gated { .. });
        if gated || stage.norm.is_some() || !matches!(self.graph.node(stage.input).op, Op::Input) {
            let prepare = self.prepare(stage.input, stage.norm.as_ref());
            return (prepare.operand, Some(prepare));
        }
        let operand = self.input_operand.unwrap_or_else(|| {
            let prepare = self.prepare(stage.input, None);
            self.tasks.push(Task::PrepareInput(prepare));
            prepare.operand
        });
        self.input_operand = Some(operand);
        (operand, None)
    }

    fn matmul(&mut self, stage: &MatmulStage) -> Result<()> {
        let (operand, mut prepare) = self.operand(stage);
        match &stage.products {
            Products::Gated { gate, up, activation, output } => {
                let to_operand = self.only_multiplied(*output);
                let (matrix, output) = (self.matrix(&[gate, up])?, self.write(*output, to_operand));
                let part = PartRef { matrix, kind: 0, bias: None, residual: None, output };
                let prepare = prepare.map(|prepare| Prepare { gate: Some(matrix), ..prepare });
                self.push_matmul(operand, prepare, vec![part], Some((*activation, to_operand)), true);
            }
            Products::Separate(products) => {
                // Merging pays where it shares a norm. Other products stay apart, so that each can be timed.
                let together = if stage.norm.is_some() { products.len() } else { 1 };
                for group in products.chunks(together) {
                    let part = |product: &fusion::Product| {
                        Ok(PartRef {
                            matrix: self.matrix(&[&product.weight])?,
                            kind: 0,
                            bias: product.bias.as_ref().map(|bias| self.cargo.constants.vector(bias)),
                            residual: product.residual.map(|residual| self.read(residual)),
                            output: self.write(product.output, false),
                        })
                    };
                    let parts = group.iter().map(part).collect::<Result<_>>()?;
                    self.push_matmul(operand, prepare.take(), parts, None, together == products.len());
                }
            }
        }
        Ok(())
    }

    fn push_matmul(
        &mut self,
        operand: BufferId,
        prepare: Option<Prepare>,
        mut parts: Vec<PartRef>,
        gate: Option<(Activation, bool)>,
        sole_reader: bool,
    ) {
        self.keep(operand);
        let tilings = parts.iter().map(|part| part.matrix.tiling).collect();
        let shape = MatmulShape { parts: tilings, gate, may_prepare: sole_reader && prepare.is_some() };
        let kinds = shape.kinds();
        for part in &mut parts {
            let Tiling { upper, lower, .. } = part.matrix.tiling;
            part.kind = kinds.iter().take_while(|kind| **kind != [upper, lower]).count();
        }
        let kernels =
            self.matmuls.entry(shape).or_insert_with_key(|shape| self.chooser.matmul(shape, &mut self.kernels).into());
        self.tasks.push(Task::Matmul { kernels: kernels.clone(), prepare, operand, parts });
    }

    fn attention(&mut self, stage: &AttentionStage) -> Result<()> {
        let shape = AttentionShape::new(stage.shape, self.cache_type);
        shape.check(stage.shape.scale)?;
        let index = self.attentions.iter().take_while(|(known, _)| *known != shape).count();
        if index == self.attentions.len() {
            self.attentions.push((shape, self.chooser.attention(shape, &mut self.kernels)));
        }
        // A mean of values that f16 holds needs no guard, and whole spans need no padding.
        let to_operand = self.only_multiplied(stage.output)
            && self.cache_type != CacheType::Bf16
            && (shape.heads * shape.head_dim).is_multiple_of(SPAN_COLUMNS);
        let task = Task::Attention {
            shape: index,
            inputs: [stage.query, stage.key, stage.value].map(|input| self.read(input)),
            rope: stage.rope.as_ref().map(|rope| self.cargo.constants.rope(rope)),
            scale: stage.shape.scale,
            page_offset: self.page_bytes,
            output: self.write(stage.output, to_operand),
        };
        self.page_bytes += shape.page_bytes();
        self.tasks.push(task);
        Ok(())
    }

    fn single(&mut self, value: Value) -> Result<()> {
        let (op, constants) = (&self.graph.node(value).op, &mut self.cargo.constants);
        let (name, vector, rope): (String, Option<NormRef>, Option<RopeRef>) = match op {
            Op::Input => {
                self.write(value, false);
                return Ok(());
            }
            Op::Embed(table) => return self.embed(table, value),
            Op::RmsNorm(_, norm) => ("RmsNorm".into(), Some(constants.norm(norm)), None),
            Op::Bias(_, bias) => ("Bias".into(), Some(NormRef { gains: constants.vector(bias), epsilon: 0.0 }), None),
            Op::Add(..) => ("Add".into(), None, None),
            Op::Mul(..) => ("Mul".into(), None, None),
            Op::Activate(_, activation) => (format!("Activate<{activation:?}>"), None, None),
            Op::Softmax(_) => ("Softmax".into(), None, None),
            Op::Rope(_, rope) => ("Rotate".into(), None, Some(constants.rope(rope))),
            Op::SelectOutputs(_) => ("SelectOutputs".into(), None, None),
            Op::Matmul(..) | Op::Attention { .. } => return Err(Error::Shape("a stage was left unfused".into())),
        };
        let kernel = Kernel::new("rowwise").label(name.replace(['<', '>'], "")).line(format_args!("#define OP {name}"));
        let kernel = Fixed::new(kernel, THREADS, &mut self.kernels);
        let inputs: Vec<_> = op.inputs().into_iter().map(|input| self.read(input)).collect();
        let output = self.write(value, false);
        self.buffers[output].selected_from = matches!(op, Op::SelectOutputs(_)).then(|| inputs[0]);
        self.tasks.push(Task::Rowwise { kernel, inputs, vector, rope, output });
        Ok(())
    }

    fn embed(&mut self, table: &Arc<Weight>, value: Value) -> Result<()> {
        let table = self.matrix(&[table])?;
        let format = table.tiling.upper;
        let kernel = Fixed::new(decoding_kernel("embed", format, format.decoder), 128, &mut self.kernels);
        let output = self.write(value, false);
        self.tasks.push(Task::Embed { kernel, table, output });
        Ok(())
    }
}

/// A kernel whose `Source` is the struct `name` of a format's header.
fn decoding_kernel(file: &'static str, format: Format, name: &str) -> Kernel {
    Kernel::new(file).label(name).line(format.include()).line(format_args!("using Source = {name};"))
}
