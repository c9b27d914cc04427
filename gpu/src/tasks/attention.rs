//! Attention over a paged cache.

use std::sync::Arc;

use castiron_graph::{
    CacheType, Limits, Result, Sharpening,
    fusion::{AttentionStage, Keys},
};

use super::Task;
use crate::{
    AttentionExtras, AttentionKernels, AttentionShape, Launch, SPAN_COLUMNS,
    args::AttentionArgs,
    launches::Launches,
    program::{BufferId, Lowering, NormRef, RopeRef, RopeShape},
};

struct Attention {
    kernels: Arc<dyn AttentionKernels>,
    /// Its index among the program's shapes of attention.
    index: usize,
    shape: castiron_graph::Attention,
    /// Queries, keys, values and the gate.
    inputs: [Option<BufferId>; 4],
    norms: [Option<NormRef>; 3],
    rope: Option<RopeRef>,
    sinks: Option<usize>,
    /// The bytes of a page that earlier tasks hold in its pool.
    page_offset: u64,
    output: BufferId,
}

impl Lowering<'_> {
    pub(crate) fn attention(&mut self, stage: &AttentionStage) -> Result<()> {
        let plain = AttentionShape::new(stage.shape, self.cache_type);
        plain.check(stage.shape.scale)?;
        let own_rope = stage.rope.as_ref().map(RopeShape::of);
        let (page_offset, rope, [key, value]) = match stage.keys {
            Keys::New { key, value } => {
                let pool =
                    if plain.window.is_some() { &mut self.footprint.window_page } else { &mut self.footprint.page };
                let (offset, rope) = (*pool, own_rope.unwrap_or_default());
                *pool += plain.page_bytes() as u64;
                self.caches.insert(stage.node, (offset, rope));
                (offset, rope, [Some(key), Some(value)])
            }
            // Queries take the order that the keys have in the cache, even if they are turned already.
            Keys::Shared(source) => {
                let (offset, of_keys) = self.caches[&source];
                (offset, own_rope.unwrap_or(of_keys.still()), [None; 2])
            }
        };
        let shape = AttentionShape { extras: AttentionExtras::of(stage, rope), ..plain };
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
            index,
            shape: stage.shape,
            inputs: [Some(stage.query), key, value, stage.gate].map(|input| Some(self.read(input?))),
            norms: stage.norms.each_ref().map(|norm| Some(self.cargo.constants.norm(norm.as_ref()?))),
            rope: stage.rope.as_ref().map(|rope| self.cargo.constants.rope(rope)),
            sinks: stage.sinks.as_ref().map(|sinks| self.cargo.constants.vector(sinks)),
            page_offset,
            output: self.write(stage.output, to_operand),
        };
        self.push(task.output, task);
        Ok(())
    }
}

impl Task for Attention {
    fn launches(&self, step: &Launches, index: usize) -> Vec<Launch> {
        let context = step.context(index);
        let [queries, keys, values, gate] =
            self.inputs.map(|input| input.map(|id| step.values(id)).unwrap_or_default());
        let [query_norm, key_norm, value_norm] =
            self.norms.map(|norm| norm.map(|norm| norm.at(step)).unwrap_or_default());
        let Sharpening { rate, period } = self.shape.sharpening.unwrap_or(Sharpening { rate: 0.0, period: 1 });
        let args = AttentionArgs {
            step: step.info(self.index),
            queries,
            keys,
            values,
            cache: step.pages(self.page_offset, self.shape.window.is_some()),
            partials: context.scratch,
            counters: context.counters,
            output: step.activations(self.output),
            scale: self.shape.scale,
            soft_cap: self.shape.soft_cap.unwrap_or_default(),
            rope: self.rope.map(|rope| rope.at(step)).unwrap_or_default(),
            sharpening_rate: rate,
            sharpening_period: period.try_into().unwrap_or(u32::MAX),
            query_norm,
            key_norm,
            value_norm,
            sinks: self.sinks.map(|sinks| step.constant(sinks)).unwrap_or_default(),
            gate,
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
