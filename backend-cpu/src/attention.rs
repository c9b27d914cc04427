//! An attention stage: stores the step's keys and values, then attends over the cache a page at a time.
//!
//! A sequence is cut into stretches at fixed positions. Each has a softmax of its own, and they are merged in order,
//! whether one thread takes them all or, when there are few queries, each goes to another.

mod page;
mod queries;

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use castiron_graph::{
    Activation, Attention as Shape, CacheType, Error, Gating, Limits, PAGE_POSITIONS, Result, Row,
    fusion::{AttentionStage, Keys},
};
use half::{bf16, f16};
use page::{GROUP, Side, Stored};
use queries::{Pages, Partial, Queries, STRETCH};

use crate::{
    buffer::{Buffer, size},
    cores::{Cores, Disjoint},
    math,
    plan::Batch,
    rope::{Angles, Rotation},
    simd::Simd,
    workspace::Inputs,
};

/// With fewer groups of queries for each thread, their stretches are shared out.
const GROUPS_PER_THREAD: usize = 4;
/// Unless the results that wait to be merged would be more floats than this.
const MOST_PARTIAL_SUMS: usize = 1 << 22;

/// The keys and values of one attention node.
pub struct Cache {
    cache_type: CacheType,
    /// Every page of the first head's keys, then those of its values, then the next head's.
    pages: Buffer,
}

/// The size of a page over all heads.
pub fn page_bytes(shape: Shape, cache_type: CacheType) -> usize {
    shape.kv_heads * 2 * side_bytes(shape, cache_type)
}

fn side_bytes(shape: Shape, cache_type: CacheType) -> usize {
    let group_bytes = match cache_type {
        CacheType::F16 => f16::GROUP_BYTES,
        CacheType::Bf16 => bf16::GROUP_BYTES,
        CacheType::Q8_0 => i8::GROUP_BYTES,
    };
    PAGE_POSITIONS * shape.head_dim.div_ceil(GROUP) * group_bytes
}

/// What the parts of the stage share in one step.
struct Pass<'a, S> {
    cores: Cores<'a, S>,
    stage: &'a AttentionStage,
    batch: &'a Batch<'a>,
    inputs: &'a Inputs<'a>,
    rotation: Option<Rotation<'a>>,
    side_bytes: usize,
    /// The width of a padded head.
    width: usize,
}

/// Queries that share a sequence and a key head.
struct Group {
    key_head: usize,
    /// Counted over those of the key head, row after row.
    queries: Range<usize>,
    stretches: Range<usize>,
}

impl Cache {
    pub fn new(shape: Shape, limits: &Limits) -> Result<Self> {
        let count = if shape.window.is_some() { limits.window_pages } else { limits.pages };
        let pages = Buffer::new(size([count, page_bytes(shape, limits.cache_type)]))?;
        Ok(Self { cache_type: limits.cache_type, pages })
    }

    /// Runs a stage that owns or shares this cache.
    pub fn attend<S: Simd>(
        &mut self,
        cores: Cores<S>,
        stage: &AttentionStage,
        batch: &Batch,
        inputs: &Inputs,
        result: &mut [f32],
        angles: &mut Angles,
    ) -> Result<()> {
        let rotation = stage.rope.as_ref().map(|rope| angles.rotation(cores, rope, &batch.rows));
        let (side_bytes, width) =
            (side_bytes(stage.shape, self.cache_type), stage.shape.head_dim.next_multiple_of(GROUP));
        let run = match self.cache_type {
            CacheType::F16 => Pass::run::<f16>,
            CacheType::Bf16 => Pass::run::<bf16>,
            CacheType::Q8_0 => Pass::run::<i8>,
        };
        let held = run(&Pass { cores, stage, batch, inputs, rotation, side_bytes, width }, &mut self.pages, result);
        if held { Ok(()) } else { Err(Error::CacheRange(self.cache_type)) }
    }
}

impl<S: Simd> Pass<'_, S> {
    /// Says whether the cache could hold the new keys and values.
    fn run<T: Stored>(&self, cache: &mut [u8], result: &mut [f32]) -> bool {
        let (shape, overflowed) = (self.stage.shape, AtomicBool::new(false));
        if let Keys::New { key, value } = self.stage.keys {
            self.cores.rows(
                cache,
                cache.len() / (2 * shape.kv_heads),
                // Each element of a key is in a cache line of its own.
                (self.batch.rows.len() * 4 + 32) * self.width,
                #[inline(always)]
                |index, pages| {
                    let (side, source) = [(Side::Keys, key), (Side::Values, value)][index % 2];
                    if !self.store::<T>(side, index / 2, self.inputs.get(source), pages) {
                        overflowed.store(true, Relaxed);
                    }
                },
            );
        }
        let held = !overflowed.into_inner();
        if held {
            self.attend::<T>(cache, &Disjoint::new(result));
        }
        held
    }

    #[inline(always)]
    fn store<T: Stored>(&self, side: Side, head: usize, source: &[f32], pages: &mut [u8]) -> bool {
        let shape @ Shape { kv_heads, head_dim, .. } = self.stage.shape;
        let [_, key_norm, value_norm] = &self.stage.norms;
        let (mut padded, mut held) = (vec![0.0; self.width], true);
        for (index, row) in self.batch.rows.iter().enumerate() {
            padded[..head_dim].copy_from_slice(&source[(index * kv_heads + head) * head_dim..][..head_dim]);
            if let Some(norm) = if side == Side::Keys { key_norm } else { value_norm } {
                math::rms_norm(self.cores.simd, &mut padded[..head_dim], norm);
            }
            if let (Side::Keys, Some(rotation)) = (side, self.rotation) {
                rotation.turn(index, &mut padded[..head_dim]);
            }
            let slot = row.span.slot(&shape, row.position);
            let page = &mut pages[slot / PAGE_POSITIONS * self.side_bytes..][..self.side_bytes];
            held &= T::store(self.cores.simd, page, side, slot % PAGE_POSITIONS, &padded);
        }
        held
    }

    fn attend<T: Stored>(&self, cache: &[u8], result: &Disjoint<f32>) {
        let (Cores { simd, team }, groups) = (self.cores, self.groups());
        let shared_out = team.members() > 1
            && groups.len() < GROUPS_PER_THREAD * team.members()
            && groups.iter().any(|group| group.stretches.len() > 1)
            && groups.iter().map(|group| group.queries.len() * group.stretches.len() * self.width).sum::<usize>()
                <= MOST_PARTIAL_SUMS;
        if !shared_out {
            return self.cores.run(
                groups.len(),
                #[inline(always)]
                |index, _| {
                    let (group, queries) = (&groups[index], self.queries(&groups[index]));
                    let mut whole = self.start(group);
                    for stretch in group.stretches.clone() {
                        whole.merge(simd, &queries.attend::<S, T>(simd, self.pages(cache, group), stretch));
                    }
                    self.finish(group, &whole, result);
                },
            );
        }
        let stretches = groups
            .iter()
            .flat_map(|group| group.stretches.clone().map(move |stretch| (group, stretch, Partial::default())));
        let mut parts: Vec<_> = stretches.collect();
        self.cores.each(
            &mut parts,
            usize::MAX,
            #[inline(always)]
            |_, (group, stretch, partial)| {
                *partial = self.queries(group).attend::<S, T>(simd, self.pages(cache, group), *stretch)
            },
        );
        let mut by_group: Vec<_> = parts.chunk_by(|a, b| std::ptr::eq(a.0, b.0)).collect();
        self.cores.each(
            &mut by_group,
            parts.len() / groups.len() * groups[0].queries.len() * self.width,
            #[inline(always)]
            |index, parts| {
                let mut whole = self.start(&groups[index]);
                for (.., partial) in *parts {
                    whole.merge(simd, partial);
                }
                self.finish(&groups[index], &whole, result);
            },
        );
    }

    /// Those of one key head follow one another, so that a thread keeps reading the same pages.
    fn groups(&self) -> Vec<Group> {
        let (shape, mut groups) = (self.stage.shape, Vec::new());
        let sharing = shape.heads / shape.kv_heads;
        for rows in &self.batch.spans {
            for key_head in 0..shape.kv_heads {
                for start in (rows.start * sharing..rows.end * sharing).step_by(queries::MOST) {
                    let queries = start..(start + queries::MOST).min(rows.end * sharing);
                    let [first, last] = [start, queries.end - 1].map(|query| self.batch.rows[query / sharing].position);
                    groups.push(Group {
                        key_head,
                        queries,
                        stretches: shape.first_seen(first) / STRETCH..last / STRETCH + 1,
                    });
                }
            }
        }
        groups
    }

    /// The row and the head of each query.
    #[inline(always)]
    fn members(&self, group: &Group) -> impl Iterator<Item = (usize, usize)> {
        let sharing = self.stage.shape.heads / self.stage.shape.kv_heads;
        group.queries.clone().map(move |query| (query / sharing, group.key_head * sharing + query % sharing))
    }

    #[inline(always)]
    fn pages<'a>(&'a self, cache: &'a [u8], group: &Group) -> Pages<'a> {
        let shape = &self.stage.shape;
        let Row { span, .. } = self.batch.rows[group.queries.start / (shape.heads / shape.kv_heads)];
        let len = cache.len() / (2 * shape.kv_heads);
        let (keys, values) = cache[2 * group.key_head * len..][..2 * len].split_at(len);
        Pages { keys, values, table: span.pages_of(shape), side_bytes: self.side_bytes }
    }

    #[inline(always)]
    fn queries(&self, group: &Group) -> Queries {
        let (shape @ Shape { heads, head_dim, .. }, source) = (self.stage.shape, self.inputs.get(self.stage.query));
        let (mut values, mut seen) =
            (vec![0.0; group.queries.len() * self.width], Vec::with_capacity(group.queries.len()));
        for ((row, head), padded) in self.members(group).zip(values.chunks_exact_mut(self.width)) {
            let (query, position) = (&mut padded[..head_dim], self.batch.rows[row].position);
            query.copy_from_slice(&source[(row * heads + head) * head_dim..][..head_dim]);
            if let [Some(norm), ..] = &self.stage.norms {
                math::rms_norm(self.cores.simd, query, norm);
            }
            if let Some(rotation) = self.rotation {
                rotation.turn(row, query);
            }
            math::scale(self.cores.simd, query, shape.scale_at(position) as f32);
            seen.push(shape.first_seen(position)..position + 1);
        }
        Queries { values, seen, width: self.width, soft_cap: shape.soft_cap }
    }

    /// What there is before any key: the sinks.
    #[inline(always)]
    fn start(&self, group: &Group) -> Partial {
        let mut partial = Partial::new(group.queries.len(), self.width);
        for ((_, head), weight) in self.members(group).zip(&mut partial.weights) {
            if let Some(sink) =
                self.stage.sinks.as_ref().map(|sinks| sinks[head]).filter(|&sink| sink != f32::NEG_INFINITY)
            {
                (weight.top, weight.total) = (sink, 1.0);
            }
        }
        partial
    }

    #[inline(always)]
    fn finish(&self, group: &Group, whole: &Partial, result: &Disjoint<f32>) {
        let Shape { heads, head_dim, .. } = self.stage.shape;
        for (((row, head), sums), weight) in
            self.members(group).zip(whole.sums.chunks_exact(self.width)).zip(&whole.weights)
        {
            let start = (row * heads + head) * head_dim;
            // SAFETY: each query is in one group.
            let result = unsafe { result.part(start, head_dim) };
            result.copy_from_slice(&sums[..head_dim]);
            math::scale(self.cores.simd, result, weight.total.recip());
            if let Some(gate) = self.stage.gate {
                math::gate(
                    self.cores.simd,
                    Gating::Plain(Activation::Sigmoid),
                    &self.inputs.get(gate)[start..],
                    result,
                );
            }
        }
    }
}
