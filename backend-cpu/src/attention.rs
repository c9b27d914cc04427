//! An attention stage: stores the step's keys and values, then attends over the cache a page at a time.

mod page;
mod queries;

use castiron_graph::{
    Attention as Shape, CacheType, Error, Limits, PAGE_POSITIONS, Result, Row,
    fusion::{AttentionStage, Keys},
};
use half::{bf16, f16};
use page::{GROUP, Side, Stored};
use queries::{Pages, Query};
use rayon::prelude::*;

use crate::{
    buffer::{Buffer, size},
    math,
    rope::{Angles, Rotation},
    simd::Simd,
    workspace::Inputs,
};

/// The heads that a thread stores at least, which is about the cost of handing it the work.
const LEAST_STORED: usize = 8;

/// The keys and values of one attention node.
pub struct Cache {
    cache_type: CacheType,
    /// Every page of the first key head, then those of the next.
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

/// What the two halves of the stage share in one step.
#[derive(Clone, Copy)]
struct Pass<'a, S> {
    simd: S,
    shape: Shape,
    sinks: Option<&'a [f32]>,
    rows: &'a [Row<'a>],
    rotation: Option<Rotation<'a>>,
    side_bytes: usize,
    /// The width of a padded head.
    width: usize,
}

impl Cache {
    pub fn new(shape: Shape, limits: &Limits) -> Result<Self> {
        let count = if shape.window.is_some() { limits.window_pages } else { limits.pages };
        Ok(Self {
            cache_type: limits.cache_type,
            pages: Buffer::new(size([count, page_bytes(shape, limits.cache_type)]))?,
        })
    }

    /// Runs a stage that owns or shares this cache.
    pub fn attend<S: Simd>(
        &mut self,
        simd: S,
        stage: &AttentionStage,
        rows: &[Row],
        inputs: &Inputs,
        result: &mut [f32],
        angles: &mut Angles,
    ) -> Result<()> {
        let AttentionStage { query, keys, ref rope, shape, ref sinks, .. } = *stage;
        let rotation = rope.as_ref().map(|rope| angles.rotation(rope, rows));
        let (side_bytes, width) = (side_bytes(shape, self.cache_type), shape.head_dim.next_multiple_of(GROUP));
        let run = match self.cache_type {
            CacheType::F16 => Pass::run::<f16>,
            CacheType::Bf16 => Pass::run::<bf16>,
            CacheType::Q8_0 => Pass::run::<i8>,
        };
        let new = match keys {
            Keys::New { key, value } => Some([inputs.get(key), inputs.get(value)]),
            Keys::Shared(_) => None,
        };
        let pass = Pass { simd, shape, sinks: sinks.as_deref(), rows, rotation, side_bytes, width };
        let held = run(pass, &mut self.pages, inputs.get(query), new, result);
        if held { Ok(()) } else { Err(Error::CacheRange(self.cache_type)) }
    }
}

impl<S: Simd> Pass<'_, S> {
    /// Says whether the cache could hold the new keys and values.
    fn run<T: Stored>(self, cache: &mut [u8], queries: &[f32], new: Option<[&[f32]; 2]>, result: &mut [f32]) -> bool {
        let head_bytes = cache.len() / self.shape.kv_heads;
        let heads = cache.par_chunks_mut(head_bytes).enumerate().with_min_len(LEAST_STORED.div_ceil(self.rows.len()));
        let held = new.is_none_or(|[keys, values]| {
            heads.all(|(head, pages)| {
                self.simd.enable(
                    #[inline(always)]
                    || self.store::<T>(head, pages, keys, values),
                )
            })
        });
        if held {
            self.tasks(queries, result).par_iter_mut().with_max_len(1).for_each(|(head, queries)| {
                let bytes = &cache[*head * head_bytes..][..head_bytes];
                self.simd.enable(
                    #[inline(always)]
                    || self.attend::<T>(bytes, queries),
                )
            });
        }
        held
    }

    #[inline(always)]
    fn store<T: Stored>(self, head: usize, pages: &mut [u8], keys: &[f32], values: &[f32]) -> bool {
        let Shape { kv_heads, head_dim, .. } = self.shape;
        let (mut padded, mut held) = (vec![0.0; self.width], true);
        for (index, row) in self.rows.iter().enumerate() {
            let slot = row.span.slot(&self.shape, row.position);
            let page = &mut pages[slot / PAGE_POSITIONS * 2 * self.side_bytes..];
            for ((side, source), bytes) in
                [(Side::Keys, keys), (Side::Values, values)].into_iter().zip(page.chunks_mut(self.side_bytes))
            {
                padded[..head_dim].copy_from_slice(&source[(index * kv_heads + head) * head_dim..][..head_dim]);
                if let (Side::Keys, Some(rotation)) = (side, self.rotation) {
                    rotation.turn(index, &mut padded[..head_dim]);
                }
                held &= T::store(bytes, side, slot % PAGE_POSITIONS, &padded);
            }
        }
        held
    }

    /// Divides the queries into lists that share a sequence and a key head, each with that head.
    fn tasks<'a>(self, queries: &'a [f32], result: &'a mut [f32]) -> Vec<(usize, Vec<Query<'a>>)> {
        let Shape { heads, kv_heads, head_dim, .. } = self.shape;
        let most = (self.rows.len() * heads).div_ceil(rayon::current_num_threads()).min(queries::MOST);
        let mut tasks: Vec<(usize, Vec<Query>)> = Vec::new();
        let mut open_tasks: Vec<Option<usize>> = vec![None; kv_heads];
        for (index, (values, result)) in queries.chunks(head_dim).zip(result.chunks_mut(head_dim)).enumerate() {
            let (row, head) = (index / heads, index % heads / (heads / kv_heads));
            let Row { span, position, .. } = self.rows[row];
            if position == span.position && index % heads == 0 {
                open_tasks.fill(None);
            }
            let task = open_tasks[head].filter(|&task| tasks[task].1.len() < most).unwrap_or_else(|| {
                tasks.push((head, Vec::with_capacity(most)));
                tasks.len() - 1
            });
            open_tasks[head] = Some(task);
            tasks[task].1.push(Query {
                row,
                position,
                sink: self.sinks.map(|sinks| sinks[index % heads]),
                values,
                result,
            });
        }
        tasks
    }

    #[inline(always)]
    fn attend<T: Stored>(self, bytes: &[u8], queries: &mut [Query]) {
        let mut scaled = vec![0.0; queries.len() * self.width];
        for (query, padded) in queries.iter().zip(scaled.chunks_exact_mut(self.width)) {
            let head = &mut padded[..self.shape.head_dim];
            head.copy_from_slice(query.values);
            if let Some(rotation) = self.rotation {
                rotation.turn(query.row, head);
            }
            math::scale(head, self.shape.scale_at(query.position) as f32);
        }
        let pages = Pages { bytes, side_bytes: self.side_bytes, width: self.width };
        queries::attend::<S, T>(self.simd, &self.shape, pages, self.rows[queries[0].row].span, &scaled, queries);
    }
}
