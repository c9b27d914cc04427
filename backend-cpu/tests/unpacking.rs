//! Single weights, read back through a matmul. A wrong one would hide within the tolerance of a whole product.

use std::sync::Arc;

use castiron_cpu::{CpuBackend, InstructionSet, Options};
use castiron_graph::{Backend, Bytes, Limits, Step, Weight, WeightType, conformance::matmul_graph};

const INPUTS: usize = 256;

/// Multiplies by the identity, and compares with the reference decoder.
fn assert_reads_back(weight_type: WeightType, blocks: Vec<u8>, inputs: usize) {
    let outputs = blocks.len() / weight_type.row_bytes(inputs).unwrap();
    let mut expected = vec![0.0; outputs * inputs];
    weight_type.decode(&blocks, &mut expected);
    let weight = Arc::new(Weight::new("weight", weight_type, outputs, inputs, Bytes::new(blocks)).unwrap());
    let graph = matmul_graph(&weight).unwrap();
    let identity: Vec<f32> = (0..inputs * inputs).map(|at| f32::from(at / inputs == at % inputs)).collect();

    for set in [InstructionSet::Portable, InstructionSet::Neon, InstructionSet::Avx2, InstructionSet::Avx512] {
        let backend = CpuBackend::new(&Options { threads: Some(1), instruction_set: Some(set) }).unwrap();
        let mut plan = backend.compile(&graph, &Limits::for_rows(inputs), &|_, _| ()).unwrap();
        let columns = plan.run(&Step::from_rows(identity.clone(), inputs)).unwrap().values;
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
