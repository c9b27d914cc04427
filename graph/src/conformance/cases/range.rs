//! Values beyond what f16 holds, which have given other engines wrong results without an error.

use std::sync::Arc;

use super::{FEW_ROW_COUNTS, ROW_COUNTS, Table, changed_rows, scale, step};
use crate::{
    Bytes, CacheType, Graph, Input, PAGE_POSITIONS, Result, Span, Weight,
    WeightType::{BF16, F16, Q4_K, Q6_K, Q8_0},
    conformance::{
        Trial, attention_shape,
        graphs::{feed_forward, graph_on},
        matmul_graph, random_rows, random_weight, span,
    },
};

const HEAD_DIM: usize = 64;

pub(super) fn add(table: &mut Table) {
    type Change = fn(usize, &mut [f32]);
    let changes: [(&str, Change); 4] = [
        ("large_neighbours", |index, row| row[index % 8 * 32..][..32].fill(4096.0)),
        ("one_outlier", |index, row| row[index * 37 % row.len()] = 1e5),
        ("tiny", |_, row| scale(row, 1e-7)),
        ("unlike_rows", |index, row| scale(row, [1e9, 1.0, 1e-9, 0.0][index % 4])),
    ];
    for (weight_type, inputs) in [(Q4_K, 768), (F16, 576)] {
        for (name, change) in changes {
            table.case(format!("range/{weight_type}/{name}"), move || {
                changed_rows(matmul_graph(&random_weight(weight_type, 163, inputs, 1)?)?, &ROW_COUNTS, change)
            });
        }
    }
    table.case("range/BF16/wide_weights", || {
        let rows = random_rows(163, 576, 1);
        let weights = rows.chunks(576).zip([1e-12, 1e-7, 1.0, 1e6].iter().cycle());
        let weights = weights.flat_map(|(row, factor)| row.iter().map(move |x| half::bf16::from_f32(x * factor)));
        let bytes = Bytes::new(weights.flat_map(half::bf16::to_le_bytes).collect::<Vec<u8>>());
        // A second matrix undoes the factors, so that the small rows count in the error.
        let graph = graph_on(576, |graph, x| {
            let product = graph.matmul(x, &Arc::new(Weight::new("wide", BF16, 163, 576, bytes)?))?;
            graph.rms_norm(product, [1e12, 1e7, 1.0, 1e-6].into_iter().cycle().take(163).collect(), 0.0)
        })?;
        changed_rows(graph, &FEW_ROW_COUNTS, |_, _| ())
    });
    for (name, factor) in [("large", 1e4), ("tiny", 1e-4)] {
        table.case(format!("range/gate/{name}"), move || {
            let graph = graph_on(512, |graph, x| feed_forward(graph, x, [Q4_K, Q4_K, Q6_K], 768))?;
            changed_rows(graph, &FEW_ROW_COUNTS, |index, row| scale(row, if index % 5 == 0 { factor } else { 1.0 }))
        });
    }
    table.case("range/Q8_0/nan_scale", || {
        let mut blocks = Q8_0.random_blocks(70 * 96, 1);
        blocks[100 * Q8_0.block_bytes()..][..2].copy_from_slice(&half::f16::NAN.to_le_bytes());
        let weight = Arc::new(Weight::new("spoiled", Q8_0, 70, 96, Bytes::new(blocks))?);
        let mut trial = changed_rows(matmul_graph(&weight)?, &FEW_ROW_COUNTS, |_, _| ())?;
        trial.steps.iter_mut().for_each(|step| step.readback = crate::Readback::Choices);
        Ok(trial)
    });
    table.case("range/attention/65536_keys", many_keys);
    for cache_type in [CacheType::F16, CacheType::Bf16] {
        table.case(format!("range/attention/{cache_type}/beyond_f16"), move || beyond_f16(cache_type));
    }
}

/// One head whose queries are zero, and whose keys and values are the input.
fn averaging_graph() -> Result<Graph> {
    let zeros = Weight::new("zeros", F16, HEAD_DIM, HEAD_DIM, Bytes::new(vec![0; 2 * HEAD_DIM * HEAD_DIM]))?;
    graph_on(HEAD_DIM, |graph, x| {
        let query = graph.matmul(x, &Arc::new(zeros))?;
        graph.attention(query, x, x, attention_shape(1, 1, HEAD_DIM))
    })
}

fn constant_rows(value: f32, rows: usize, position: usize, pages: &[u32]) -> Span {
    span(Input::Values(vec![value; rows * HEAD_DIM]), position, pages, HEAD_DIM)
}

/// Equal weights on 65,536 values of 1,000, whose sum no f16 holds. One page stands for all but the last two, and the
/// rows that straddle those see nothing of the last.
fn many_keys() -> Result<Trial> {
    let pages = [vec![0; 1022], vec![1, 2]].concat();
    let end = pages.len() * PAGE_POSITIONS;
    let spans = [
        constant_rows(1000.0, PAGE_POSITIONS, 0, &[0]),
        constant_rows(1000.0, 2 * PAGE_POSITIONS, 0, &[1, 2]),
        constant_rows(1000.0, 1, end - 1, &pages),
        constant_rows(1000.0, 20, end - PAGE_POSITIONS - 10, &pages),
    ];
    Trial::new(averaging_graph()?, CacheType::F16, spans.map(|span| step([span])).into())
}

/// Values of 1e5, and then a sound sequence on the same page, which must not suffer from them.
fn beyond_f16(cache_type: CacheType) -> Result<Trial> {
    let steps = [constant_rows(1e5, 9, 0, &[0]), constant_rows(2.0, 3, 0, &[0]), constant_rows(5.0, 1, 3, &[0])];
    let trial = Trial::new(averaging_graph()?, cache_type, steps.map(|span| step([span])).into())?;
    Ok(Trial { overflows: (cache_type == CacheType::F16).then_some(0), ..trial })
}
