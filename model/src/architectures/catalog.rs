//! Where the two formats are reconciled, for loading and for export alike.

use std::{collections::BTreeMap, path::Path};

use super::{
    Architecture,
    names::{Naming, Place, in_layer, split_layer},
};
use crate::{
    Error, Result,
    config::Config,
    limits,
    source::Source,
    tensor::{Tensor, Tensors},
};

/// A language model's tensors with the names, values and shapes that GGUF gives them, though in their stored order of
/// rows. A stack of experts is held as one part for each.
#[derive(Clone)]
pub(crate) struct Catalog<'a> {
    pub(super) path: &'a Path,
    naming: Naming,
    entries: BTreeMap<String, Parts>,
    /// The parts that were ever added, of which one stack may make thousands.
    added: usize,
}

/// By expert. Any other tensor is a single part.
pub(super) type Parts = BTreeMap<usize, Part>;

#[derive(Clone)]
pub(super) struct Part {
    /// What the file calls it, for errors.
    pub name: String,
    pub tensor: Tensor,
    /// The matrix that it was cut from, if a new file would hold that whole. It is quantized as that would be.
    pub fused: Option<Fused>,
}

#[derive(Clone)]
pub(super) struct Fused {
    /// Its GGUF name, without `.weight`.
    pub role: String,
    pub tensor: Tensor,
}

/// How the rows of a fused tensor are shared among its pieces.
#[derive(Clone, Copy)]
pub(super) enum Cut {
    /// One piece after another, so that none is copied.
    Ranges,
    /// Equal pieces take turns, with this many rows each time.
    Alternating(usize),
}

impl<'a> Catalog<'a> {
    pub fn new(source: &'a Source, architecture: &Architecture, config: &Config, tensors: &Tensors) -> Result<Self> {
        let naming = match source {
            Source::Gguf(_) => Naming::Gguf,
            Source::Folder(_) => Naming::Folder(architecture.names),
        };
        let mut catalog = Self { path: source.path(), naming, entries: BTreeMap::new(), added: 0 };
        let drafts = config.layers.len()..config.layers.len() + config.draft_layers;
        for (name, tensor) in tensors {
            let place = naming.place(name).filter(|place| place.layer.is_none_or(|layer| !drafts.contains(&layer)));
            if let Some(place) = place {
                catalog.add(place, Part { name: name.clone(), tensor: tensor.clone(), fused: None }, config)?;
            }
        }
        if !catalog.is_gguf() {
            (architecture.reconcile)(&mut catalog, config)?;
        }
        catalog.cut_experts(config, Cut::Ranges)?;
        Ok(catalog)
    }

    fn add(&mut self, Place { layer, name, expert }: Place, part: Part, config: &Config) -> Result<()> {
        let name = in_layer(layer, &name);
        match config.experts.filter(|_| expert.is_none() && is_stack(&name)).map(|experts| experts.count) {
            Some(count) if part.tensor.row_count() == count => {
                let part = |expert| Part {
                    name: format!("{}[{expert}]", part.name),
                    tensor: part.tensor.row(expert),
                    fused: None,
                };
                (0..count).try_for_each(|expert| self.insert(name.clone(), expert, part(expert)))
            }
            Some(count) => Err(self.misshapen(&part, format!("a stack of {count} experts"))),
            None => self.insert(name, expert.unwrap_or(0), part),
        }
    }

    fn insert(&mut self, name: String, index: usize, part: Part) -> Result<()> {
        self.added = limits::TENSORS.check(self.path, self.added + 1)?;
        let parts = self.entries.entry(name).or_default();
        let Some(other) = parts.insert(index, part) else { return Ok(()) };
        Err(Error::malformed(self.path, format!("{} and {} hold the same weights", other.name, parts[&index].name)))
    }

    pub(super) fn is_gguf(&self) -> bool {
        matches!(self.naming, Naming::Gguf)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Removes a tensor of `count` parts, each of this shape.
    pub(super) fn take(&mut self, name: &str, count: usize, shape: &[usize]) -> Result<Vec<Part>> {
        let mut parts = self.entries.remove(name).unwrap_or_default();
        let mut taken = Vec::new();
        for index in 0..count {
            let missing = || format!("the tensor {} is missing", self.naming.stored_name(name, index));
            let part = parts.remove(&index).ok_or_else(|| Error::malformed(self.path, missing()))?;
            if significant(&part.tensor.shape) != significant(shape) {
                return Err(self.misshapen(&part, format!("{shape:?}")));
            }
            taken.push(part);
        }
        self.entries.extend((!parts.is_empty()).then(|| (name.into(), parts)));
        Ok(taken)
    }

    /// Removes a matrix or norm, with whatever goes with it.
    pub(super) fn discard(&mut self, stem: &str) {
        ENDINGS.iter().for_each(|ending| drop(self.entries.remove(&format!("{stem}.{ending}"))));
    }

    /// What has not been taken, by GGUF name.
    pub(super) fn into_entries(self) -> BTreeMap<String, Parts> {
        self.entries
    }

    /// Changes every part of the tensors whose name within their layer is chosen. `None` means a wrong shape.
    pub(super) fn change(
        &mut self,
        chosen: impl Fn(&str) -> bool,
        change: impl Fn(&Tensor) -> Result<Option<Tensor>>,
    ) -> Result<()> {
        let entries = self.entries.iter_mut().filter(|(name, _)| chosen(split_layer(name, "blk.").1));
        for part in entries.flat_map(|(_, parts)| parts.values_mut()) {
            let problem = || format!("{} cannot be {:?}", part.name, part.tensor.shape);
            part.tensor = change(&part.tensor)?.ok_or_else(|| Error::malformed(self.path, problem()))?;
        }
        Ok(())
    }

    /// Changes each value of the chosen vectors.
    pub(super) fn change_values(&mut self, chosen: impl Fn(&str) -> bool, change: fn(f32) -> f32) -> Result<()> {
        self.change(chosen, |tensor| {
            let values = (significant(&tensor.shape).len() <= 1).then(|| tensor.decode()).transpose()?;
            Ok(values.map(|values| Tensor::from_values(tensor.shape.clone(), values.into_iter().map(change))))
        })
    }

    /// Replaces a fused matrix, if there is one, by pieces with these names and numbers of rows. They share its scale.
    pub(super) fn cut(&mut self, layer: usize, fused: &str, pieces: &[(&str, usize)], cut: Cut) -> Result<()> {
        let total = pieces.iter().fold(0, |total: usize, (_, rows)| total.saturating_add(*rows));
        for ending in ENDINGS {
            let name = |stem| format!("blk.{layer}.{stem}.{ending}");
            for (index, whole) in self.entries.remove(&name(fused)).unwrap_or_default() {
                if ending != "scale" && (whole.tensor.row_count() != total || total == 0) {
                    return Err(self.misshapen(&whole, format!("{total} rows")));
                }
                // A folder's experts are cut before they are exported.
                let own = || Fused { role: in_layer(Some(layer), fused), tensor: whole.tensor.clone() };
                let source = whole.fused.clone().or_else(|| (self.is_gguf() || !is_stack(&name(fused))).then(own));
                let mut start = 0;
                for (turn, &(piece, rows)) in pieces.iter().enumerate() {
                    let tensor = match cut {
                        _ if ending == "scale" => whole.tensor.clone(),
                        Cut::Ranges => whole.tensor.row_range(start..start + rows),
                        Cut::Alternating(run) => {
                            whole.tensor.pick_rows(pieces.len() * run, (turn * run..(turn + 1) * run).collect())
                        }
                    };
                    self.insert(name(piece), index, Part { name: whole.name.clone(), tensor, fused: source.clone() })?;
                    start = start.saturating_add(rows);
                }
            }
        }
        Ok(())
    }

    /// Parts the gate and up matrices of experts that hold them in one tensor.
    pub(super) fn cut_experts(&mut self, config: &Config, cut: Cut) -> Result<()> {
        let Some(experts) = config.experts else { return Ok(()) };
        let pieces = [("ffn_gate_exps", experts.width), ("ffn_up_exps", experts.width)];
        (0..config.layers.len()).try_for_each(|layer| self.cut(layer, "ffn_gate_up_exps", &pieces, cut))
    }

    fn misshapen(&self, Part { name, tensor, .. }: &Part, wanted: String) -> Error {
        Error::malformed(self.path, format!("{name} is {:?}, but the model's settings make it {wanted}", tensor.shape))
    }
}

const ENDINGS: [&str; 3] = ["weight", "bias", "scale"];

/// Whether a GGUF tensor has a part for each expert.
fn is_stack(name: &str) -> bool {
    name.contains("_exps.")
}

/// A shape without its outer dimensions of one, which writers add and drop freely.
fn significant(shape: &[usize]) -> &[usize] {
    &shape[shape.iter().take_while(|&&size| size == 1).count()..]
}
