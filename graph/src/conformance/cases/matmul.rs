//! One matrix, of every type and of awkward shapes.

use std::sync::Arc;

use super::{FEW_ROW_COUNTS, ROW_COUNTS, Table, changed_rows, plain_rows, step, trial, values};
use crate::{
    Bytes, Graph, Result, Signature, Weight,
    WeightType::{self, BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0},
    conformance::{Trial, matmul_graph, random_rows, random_weight},
};

/// A row length that is whole blocks, but not a whole number of any likely tile.
pub(super) fn ragged_inputs(weight_type: WeightType) -> usize {
    576usize.next_multiple_of(weight_type.block_len())
}

pub(super) fn add(table: &mut Table) {
    for weight_type in WeightType::ALL {
        let graph = move || matmul_graph(&random_weight(weight_type, 163, ragged_inputs(weight_type), 1)?);
        table.case(format!("matmul/{weight_type}/rows"), move || plain_rows(graph()?, &ROW_COUNTS));
        table.case(format!("matmul/{weight_type}/same_bits"), move || same_bits(graph()?));
    }

    let few: &[usize] = &FEW_ROW_COUNTS;
    for (weight_type, outputs, inputs, counts) in [
        // Rows that end within a tile.
        (Q4_0, 33, 32, few),
        (Q8_0, 70, 96, few),
        (Q5_0, 129, 896, few),
        (Q4_0, 65, 2880, few),
        (F16, 47, 1, few),
        (BF16, 33, 77, few),
        (F32, 50, 1001, few),
        // Long rows and few outputs, which a GPU splits along the row.
        (Q8_0, 40, 29_568, &[1, 50]),
        (Q6_K, 96, 14_336, few),
        // More outputs than a device takes in one wave.
        (Q4_K, 50_257, 256, &[1, 20]),
        (Q8_0, 73_448, 32, &[1, 50]),
        // Short rows, in several patches for each of a large GPU's multiprocessors.
        (Q4_0, 17_000, 160, &[260]),
        // Several tiles each way.
        (Q4_K, 1100, 1024, &[600, 257]),
    ] {
        table.case(format!("matmul/{weight_type}/{outputs}x{inputs}"), move || {
            plain_rows(matmul_graph(&random_weight(weight_type, outputs, inputs, 2)?)?, counts)
        });
    }

    table.case("matmul/Q4_K/1x512", || {
        // Rows lean toward the weights, as a lone product near zero would have no meaningful relative error.
        let (weight, mut decoded) = (random_weight(Q4_K, 1, 512, 3)?, [0.0; 512]);
        weight.decode_row(0, &mut decoded);
        let lean = |_, row: &mut [f32]| row.iter_mut().zip(decoded).for_each(|(x, weight)| *x += 50.0 * weight);
        changed_rows(matmul_graph(&weight)?, &FEW_ROW_COUNTS, lean)
    });

    for weight_type in [Q4_K, BF16] {
        table.case(format!("matmul/{weight_type}/scaled"), move || {
            let inputs = ragged_inputs(weight_type);
            let blocks = Bytes::new(weight_type.random_blocks(163 * inputs, 4));
            let weight = Weight::new("scaled", weight_type, 163, inputs, blocks)?.scaled(-3e-6);
            plain_rows(matmul_graph(&Arc::new(weight))?, &FEW_ROW_COUNTS)
        });
    }
}

/// One row alone, and then first among the rows of more and more sequences.
pub(super) fn same_bits(graph: Graph) -> Result<Trial> {
    let width = Signature::of(&graph)?.input_width;
    let steps = [1, 2, 8, 9, 16].map(|count| step((0..count).map(|seed| values(random_rows(1, width, seed), width))));
    Ok(Trial { same_bits: (0..steps.len()).collect(), ..trial(graph, steps)? })
}
