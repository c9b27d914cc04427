//! Attention over a paged cache.

use std::sync::Arc;

use castiron_graph::{
    CacheType, Error, Limits, Result,
    fusion::{AttentionStage, Keys},
};

use super::Task;
use crate::{
    AttentionKernels, AttentionShape, Launch, SPAN_COLUMNS,
    args::AttentionArgs,
    launches::Launches,
    program::{BufferId, Lowering, RopeRef},
};

struct Attention {
    kernels: Arc<dyn AttentionKernels>,
    shape: AttentionShape,
    /// Its index among the program's shapes of attention.
    index: usize,
    /// Queries, keys and values.
    inputs: [BufferId; 3],
    rope: Option<RopeRef>,
    scale: f32,
    /// The bytes of a page that earlier tasks hold.
    page_offset: u64,
    output: BufferId,
}

impl Lowering<'_> {
    pub(crate) fn attention(&mut self, stage: &AttentionStage) -> Result<()> {
        let Keys::New { key, value } = stage.keys else {
            return Err(Error::Unsupported("a GPU cannot share a cache".into()));
        };
        let shape = AttentionShape::new(stage.shape, self.cache_type);
        shape.check(stage.shape.scale)?;
        let index = self.attentions.iter().take_while(|(known, _)| *known != shape).count();
        if index == self.attentions.len() {
            self.attentions.push((shape, self.chooser.attention(shape, &mut self.kernels).into()));
        }
        // A mean of values that f16 holds needs no guard, and whole spans need no padding.
        let to_operand = self.only_multiplied(stage.output)
            && self.cache_type != CacheType::Bf16
            && (shape.heads * shape.head_dim).is_multiple_of(SPAN_COLUMNS);
        let task = Attention {
            kernels: self.attentions[index].1.clone(),
            shape,
            index,
            inputs: [stage.query, key, value].map(|input| self.read(input)),
            rope: stage.rope.as_ref().map(|rope| self.cargo.constants.rope(rope)),
            scale: stage.shape.scale,
            page_offset: self.footprint.page,
            output: self.write(stage.output, to_operand),
        };
        self.footprint.page += shape.page_bytes() as u64;
        self.push(task.output, task);
        Ok(())
    }
}

impl Task for Attention {
    fn launches(&self, step: &Launches, index: usize) -> Vec<Launch> {
        let (context, [queries, keys, values]) = (step.context(index), self.inputs.map(|input| step.values(input)));
        let args = AttentionArgs {
            step: step.info(self.index),
            queries,
            keys,
            values,
            cache: step.pages(self.page_offset, false),
            partials: context.scratch,
            counters: context.counters,
            output: step.activations(self.output),
            rope: self.rope.map(|rope| rope.at(step)).unwrap_or_default(),
            scale: self.scale,
        };
        self.kernels.launches(args, &step.work[self.index], &context)
    }

    fn scratch_bytes(&self, limits: &Limits, multiprocessors: usize) -> usize {
        self.kernels.most_splits(limits, multiprocessors) * self.kernels.split_bytes()
    }

    fn counters(&self, limits: &Limits) -> usize {
        limits.rows * self.shape.heads
    }
}
