//! Single weights, read back through a matmul. A wrong one would hide within the tolerance of a whole product.

use std::sync::Arc;

use castiron_cpu::{CpuBackend, InstructionSet, Options};
use castiron_graph::{
    Backend, Bytes, Limits, Plan, Step, Weight, WeightType,
    conformance::{matmul_graph, random_rows, random_weight},
};

const INPUTS: usize = 256;
/// All but AMX, which rounds weights.
const SETS: [InstructionSet; 4] =
    [InstructionSet::Portable, InstructionSet::Neon, InstructionSet::Avx2, InstructionSet::Avx512];

fn compile(weight: &Arc<Weight>, set: InstructionSet, rows: usize) -> Box<dyn Plan> {
    let backend = CpuBackend::new(&Options { threads: Some(1), instruction_set: Some(set) }).unwrap();
    backend.compile(&matmul_graph(weight).unwrap(), &Limits::for_rows(rows), &|_, _| ()).unwrap()
}

/// Multiplies by the identity, and compares with the reference decoder.
fn assert_reads_back(weight_type: WeightType, blocks: Vec<u8>, inputs: usize) {
    let outputs = blocks.len() / weight_type.row_bytes(inputs).unwrap();
    let mut expected = vec![0.0; outputs * inputs];
    weight_type.decode(&blocks, &mut expected);
    let weight = Arc::new(Weight::new("weight", weight_type, outputs, inputs, Bytes::new(blocks)).unwrap());
    let identity: Vec<f32> = (0..inputs * inputs).map(|at| f32::from(at / inputs == at % inputs)).collect();

    for set in SETS {
        let columns = compile(&weight, set, inputs).run(&Step::from_rows(identity.clone(), inputs)).unwrap().values;
        for (output, row) in expected.chunks(inputs).enumerate() {
            let tolerance = 1e-5 * row.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
            for (input, &expected) in row.iter().enumerate() {
                let found = columns[input * outputs + output];
                let same = (found - expected).abs() <= tolerance || (found.is_nan() && expected.is_nan());
                assert!(same, "{weight_type}, {set}, row {output}, column {input}: {found} for {expected}");
            }
        }
    }
}

#[test]
fn every_type_gives_its_weights() {
    for each in WeightType::ALL {
        // Enough to reach every point of the largest grid.
        assert_reads_back(each, each.random_blocks(1000 * INPUTS, 1), INPUTS);
    }
}

#[test]
fn every_8_bit_float_is_read_as_a_weight() {
    // Neighbours share a word, so each value is tried beside every other.
    let pairs = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    assert_reads_back(WeightType::F8_E4M3, pairs, 1);
}

#[test]
fn every_8_bit_float_is_read_as_a_scale() {
    let block = |scale: u8| [scale; 4].into_iter().chain((0..32).map(|at| at % 16 * 0x11));
    let scales = (0..=u8::MAX).chain(1..=u8::MAX);
    assert_reads_back(WeightType::NVFP4, scales.flat_map(block).collect(), 64);
}

#[test]
fn a_row_with_outliers_has_the_same_bits_alone() {
    let mut rows = random_rows(2, 2 * INPUTS, 1);
    // Every third run is refined, which reaches most places in a block.
    for (run, values) in rows.chunks_mut(32).enumerate().filter(|(run, _)| run % 3 == run / 16) {
        values[run] = 1000.0;
    }
    for (each, set) in WeightType::ALL.into_iter().flat_map(|each| SETS.map(|set| (each, set))) {
        let mut plan = compile(&random_weight(each, 70, 2 * INPUTS, 2).unwrap(), set, 2);
        let mut run = |rows: &[f32]| plan.run(&Step::from_rows(rows.to_vec(), 2 * INPUTS)).unwrap().values;
        assert!(run(&rows) == rows.chunks(2 * INPUTS).flat_map(&mut run).collect::<Vec<_>>(), "{each}, {set}");
    }
}
