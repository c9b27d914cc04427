//! Attention over a paged cache.

use super::{Table, scattered_pages, step};
use crate::{
    CacheType, Graph, Pairing, Result,
    conformance::{Trial, attention_graph, attention_history, attention_rows, attention_shape},
};

pub(super) fn add(table: &mut Table) {
    for cache_type in CacheType::ALL {
        for (heads, kv_heads, head_dim, pairing) in [
            (9, 3, 64, Some(Pairing::Adjacent)),
            (8, 2, 128, Some(Pairing::Halves)),
            (2, 2, 96, Some(Pairing::Halves)),
            (8, 1, 256, None),
        ] {
            let name = format!("attention/{cache_type}/head_{head_dim}_group_{}", heads / kv_heads);
            let graph = move || attention_graph(attention_shape(heads, kv_heads, head_dim), pairing);
            table.case(format!("{name}/chunks"), move || chunks(graph()?, cache_type));
            if head_dim == 128 || cache_type == CacheType::F16 {
                table.case(format!("{name}/sequences"), move || sequences(graph()?, cache_type));
            }
            if head_dim == 128 || (cache_type == CacheType::F16 && head_dim == 64) {
                table.case(format!("{name}/long"), move || long(graph()?, cache_type));
                table.case(format!("{name}/same_bits"), move || same_bits(graph()?, cache_type));
            }
        }
    }
}

/// A prompt in chunks that start and end within pages, then single rows across a page's edge.
pub(super) fn chunks(graph: Graph, cache_type: CacheType) -> Result<Trial> {
    let (pages, mut position) = (&scattered_pages(1, 5)[0], 0);
    let steps = [1, 36, 150, 5, 16, 46, 1, 1, 1, 1].map(|rows| {
        position += rows;
        step([attention_rows(rows, position - rows, pages, position as u64)])
    });
    Trial::new(graph, cache_type, steps.into())
}

/// Sequences of unlike lengths: prompts together, single rows together, both at once, and pages used again.
pub(super) fn sequences(graph: Graph, cache_type: CacheType) -> Result<Trial> {
    let pages = scattered_pages(24, 3);
    let mut lengths = [0; 24];
    let mut advance = |rows: &[(usize, usize)]| {
        step(rows.iter().map(|&(sequence, rows)| {
            lengths[sequence] += rows;
            let length = lengths[sequence];
            attention_rows(rows, length - rows, &pages[sequence], (length * 24 + sequence) as u64)
        }))
    };
    let steps = vec![
        advance(&[(0, 64), (1, 3), (2, 127), (3, 1)]),
        advance(&[(3, 1), (2, 1), (1, 1), (0, 1)]),
        advance(&[(2, 1), (4, 70), (0, 1), (1, 20)]),
        advance(&[(0, 4), (1, 1), (4, 3)]),
        advance(&(0..24).map(|sequence| (sequence, 1)).collect::<Vec<_>>()),
        step([attention_rows(9, 0, &pages[2], 0)]),
        step([attention_rows(1, 9, &pages[2], 1)]),
    ];
    Trial::new(graph, cache_type, steps)
}

/// Thousands of positions, which a backend splits and merges. Some rows lie before a likely split and some after.
pub(super) fn long(graph: Graph, cache_type: CacheType) -> Result<Trial> {
    let pages = &scattered_pages(1, 66)[0];
    let mut steps = attention_history(pages);
    for (position, rows) in [(4200, 1), (4096, 1), (4095, 1), (2040, 12), (1000, 70)] {
        steps.push(step([attention_rows(rows, position, pages, position as u64)]));
    }
    Trial::new(graph, cache_type, steps)
}

/// One row alone, and among rows of longer and shorter sequences that share its history.
pub(super) fn same_bits(graph: Graph, cache_type: CacheType) -> Result<Trial> {
    let history: Vec<u32> = (0..24).collect();
    let row = |sequence: usize| {
        let shared = (11 + 7 * sequence) % 25;
        let pages = [&history[..shared], &[24 + sequence as u32]].concat();
        attention_rows(1, shared * crate::PAGE_POSITIONS, &pages, sequence as u64)
    };
    let mut steps = attention_history(&history);
    let first = steps.len();
    steps.extend([1, 3, 16].map(|count| step((0..count).map(row))));
    Ok(Trial { same_bits: (first..steps.len()).collect(), ..Trial::new(graph, cache_type, steps)? })
}
