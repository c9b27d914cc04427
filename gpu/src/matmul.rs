//! What all matmul kernels share: the shape that selects them, and the constants of their skeletons.

use castiron_graph::Gating;

use crate::{
    Context, Kernel, Launch, Tiling,
    args::{MatmulArgs, Preparation},
    format::Format,
};

/// The kernels of one shape of matmul.
pub trait MatmulKernels: Send + Sync {
    /// Whether at this number of rows it can take f32 rows, and make its own operand.
    fn prepares(&self, _rows: usize) -> bool {
        false
    }

    /// With experts: the clocks that one multiprocessor takes for a group of up to `rows` rows, if it takes so many.
    /// Any kernels take [`Routing::FEWEST_GROUP_ROWS`], and then give a row the same bits in any group.
    fn group_clocks(&self, rows: usize) -> Option<usize>;

    /// With experts: whether for one row it can pick them itself, from their scores.
    fn picks(&self) -> bool {
        false
    }

    /// What it needs of [`Context::scratch`].
    fn scratch_bytes(&self, _multiprocessors: usize) -> usize {
        0
    }

    /// Fills in the parts' units. With `prepare` the input is f32.
    fn launch(&self, args: MatmulArgs, prepare: Option<Preparation>, context: &Context) -> Launch;
}

/// All that selects a matmul's kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MatmulShape {
    /// The matrices, which have the same number of columns. With experts, the routed ones and any shared one.
    pub parts: Vec<Tiling>,
    /// Set if each matrix is a gate with its up matrix.
    pub gate: Option<Gate>,
    /// Set if the launch is over groups of rows, each with its expert.
    pub routing: Option<Routing>,
    /// Whether the input is f32 that no other launch needs as an operand.
    pub may_prepare: bool,
}

/// All that selects a gate's epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gate {
    /// A struct of `activation.cuh`.
    function: String,
    biased: bool,
    to_operand: bool,
}

impl Gate {
    /// `to_operand` says whether it writes the next matmul's operand, or else f32.
    pub fn new(gating: Gating, biased: bool, to_operand: bool) -> Self {
        let function = match gating {
            Gating::Plain(activation) => format!("PlainGate<{activation:?}>"),
            Gating::Clamped { slope, limit } => format!("ClampedGate<{}u, {}u>", slope.to_bits(), limit.to_bits()),
        };
        Self { function, biased, to_operand }
    }
}

/// How rows choose their experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    /// Those to choose from.
    pub experts: usize,
    /// Those that a row chooses.
    pub chosen: usize,
    /// Whether there is one more, which every row uses.
    pub shared: bool,
    /// Whether the chosen experts' weights add up to one.
    pub renormalize: bool,
}

impl Routing {
    /// The most rows of a group in a step of few rows.
    pub const FEWEST_GROUP_ROWS: usize = 8;

    /// The experts that one row uses.
    pub fn slots(self) -> usize {
        self.chosen + usize::from(self.shared)
    }

    /// Gives a kernel the constants of `routing.cuh`.
    pub(crate) fn constants(self, kernel: Kernel) -> Kernel {
        kernel
            .line(format_args!("#define EXPERTS {}", self.experts))
            .constant("CHOSEN", self.chosen)
            .constant("SHARED_EXPERTS", self.shared.into())
            .constant("RENORMALIZE", self.renormalize.into())
    }
}

impl MatmulShape {
    /// The distinct pairs of formats.
    pub fn kinds(&self) -> Vec<[Format; 2]> {
        let mut kinds: Vec<_> = self.parts.iter().map(|part| [part.upper, part.lower]).collect();
        kinds.sort_by_key(|kind| kind.map(|format| format.decoder));
        kinds.dedup();
        kinds
    }

    /// The largest tile.
    pub fn tile_bytes(&self) -> usize {
        self.parts.iter().map(Tiling::tile_bytes).max().unwrap_or(0)
    }

    /// Shared memory for the decoders' tables.
    pub fn table_bytes(&self) -> usize {
        let mut formats = self.kinds().concat();
        formats.sort_by_key(|format| format.decoder);
        formats.dedup();
        formats.iter().map(|format| format.table_bytes).sum()
    }

    /// The most tiles in a strip.
    pub fn tiles(&self) -> usize {
        self.parts.iter().map(Tiling::tiles).max().unwrap_or(0)
    }

    /// A part's index in the kernel's `Kinds`.
    pub(crate) fn kind_of(&self, part: &Tiling) -> usize {
        self.kinds().iter().take_while(|kind| **kind != [part.upper, part.lower]).count()
    }

    /// Gives a skeleton its `Kinds` and `Epilogue`, and the constants of `problem.cuh`.
    pub fn skeleton(&self, kernel: Kernel) -> Kernel {
        let kernel = match self.routing {
            Some(routing) => routing.constants(kernel.label("experts")),
            None => kernel.line("#define EXPERTS 0"),
        };
        let mut kernel = kernel.line("#include \"epilogue.cuh\"");
        let (mut tiles, ragged) =
            (Vec::new(), self.parts.iter().any(|part| !part.columns.div_ceil(32).is_multiple_of(8)));
        for [upper, lower] in self.kinds() {
            kernel = kernel.line(upper.include()).label(upper.decoder);
            if lower != upper {
                kernel = kernel.line(lower.include()).label(lower.decoder);
            }
            tiles.push(format!("Tile<{}, {}, {ragged}>", upper.decoder, lower.decoder));
        }
        kernel = kernel.line(format_args!("using Kinds = TileKinds<{}>;", tiles.join(", ")));
        match &self.gate {
            Some(Gate { function, biased, to_operand }) => kernel
                .label("gated")
                .line(format_args!("using Epilogue = GatedEpilogue<{function}, {biased}, {to_operand}>;")),
            None => kernel.line("using Epilogue = PlainEpilogue;"),
        }
    }
}

impl MatmulArgs {
    /// The most rows that meet one matrix.
    pub fn problem_rows(&self) -> usize {
        (if self.groups.most > 0 { self.groups.most_rows } else { self.x.rows }) as usize
    }

    /// Gives each part its number of units, in order, and returns their total.
    pub fn assign_units(&mut self, units: impl IntoIterator<Item = usize>) -> usize {
        self.parts.iter_mut().zip(units).fold(0, |first, (part, units)| {
            (part.first_unit, part.units) = (first as i32, units as i32);
            first + units
        })
    }
}
