//! Each type's GPU decoder, compiled for the host, against the reference decoder.

mod support;

use std::{fmt::Write, sync::LazyLock};

use castiron_gpu::{
    TILE_COLUMNS, Tiling,
    format::{self, Format},
};
use castiron_quant::WeightType::{self, *};
use half::{bf16, f16};
use support::HostProgram;

/// One short of a strip, whose last row is then zero slots.
const ROWS: usize = 15;
const COLUMNS: usize = 1024;
/// Formats with nested scales round a scale, an offset and the weight, each by 2e-4 in rms.
const TOLERANCE: f64 = 7e-4;

static DECODERS: LazyLock<Option<HostProgram>> = LazyLock::new(|| {
    let (mut includes, mut list) = (String::new(), String::new());
    for weight_type in WeightType::ALL {
        writeln!(includes, "{}", Format::of(weight_type).include()).unwrap();
        write!(list, " TYPE({weight_type}, {})", Format::of(weight_type).decoder).unwrap();
    }
    let types = format!("{includes}#define EVERY_TYPE{list}\n");
    HostProgram::compile("decoders", &[("types.cuh", types), ("codebooks.cuh", format::codebooks())])
});

fn tiling(weight_type: WeightType, columns: usize) -> Tiling {
    Tiling { upper: Format::of(weight_type), lower: Format::of(weight_type), strips: 1, columns }
}

/// A row as a kernel sees it, and as it should be under the same gain.
struct Row {
    name: String,
    peak: f32,
    decoded: Vec<f32>,
    expected: Vec<f32>,
}

impl Row {
    /// Checks each stretch of `length` weights on its own.
    fn assert_close(&self, length: usize, tolerance: f64) {
        for (decoded, expected) in self.decoded.chunks(length).zip(self.expected.chunks(length)) {
            let error: f64 = decoded.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            let size: f64 = expected.iter().map(|&weight| f64::from(weight).powi(2)).sum();
            assert!(error <= size * tolerance.powi(2), "{}: relative error {:.1e}", self.name, (error / size).sqrt());
        }
    }

    fn assert_rounded_once(&self) {
        for (column, (decoded, expected)) in self.decoded.iter().zip(&self.expected).enumerate() {
            assert!(decoded.is_finite(), "{}, column {column}: {decoded}", self.name);
            assert_eq!(*decoded, f16::from_f32(*expected).to_f32(), "{}, column {column}", self.name);
        }
    }
}

/// Takes rows through a strip and back, and checks that all of the strip beyond them is zero.
fn round_trip(weight_type: WeightType, columns: usize, blocks: &[u8]) -> Vec<Row> {
    let Some(program) = &*DECODERS else { return vec![] };
    let tiling = tiling(weight_type, columns);
    let sizes =
        [columns, weight_type.block_len(), weight_type.block_bytes(), tiling.tile_bytes(), tiling.strip_bytes()];
    let arguments: Vec<_> = [weight_type.to_string()].into_iter().chain(sizes.map(|size| size.to_string())).collect();
    let output: Vec<f32> = program.run(&arguments, blocks);
    let output_row = 3 + tiling.tiles() * TILE_COLUMNS;
    assert_eq!(output.len(), 16 * output_row);

    let mut sources = blocks.chunks(weight_type.row_bytes(columns).unwrap());
    let mut rows = vec![];
    for (index, output) in output.chunks(output_row).enumerate() {
        let (name, source) = (format!("{weight_type}, row {index} of {columns} columns"), sources.next());
        let (&[peak, gain, unit], weights) = output.split_first_chunk().unwrap();
        let (decoded, padding) = weights.split_at(if source.is_some() { columns } else { 0 });
        assert!(padding.iter().all(|&weight| weight == 0.0), "{name}: the padding is not zero");
        let Some(source) = source else { continue };
        let mut expected = vec![0.0; columns];
        weight_type.decode(source, &mut expected);
        expected.iter_mut().for_each(|weight| *weight = *weight * gain * unit);
        rows.push(Row { name, peak, decoded: decoded.into(), expected });
    }
    rows
}

fn random_rows(weight_type: WeightType, columns: usize) -> Vec<u8> {
    weight_type.random_blocks_and_scale(ROWS * columns, columns as u64).0
}

/// Replaces each float of a block: its scales, or the weight itself. 8-bit floats are left as they are.
fn map_floats(weight_type: WeightType, block: &mut [u8], change: impl Fn(f32) -> f32) {
    let change_f16 = |bits: u16| f16::from_f32(change(f16::from_bits(bits).to_f32())).to_bits();
    let u16_at = |block: &[u8], at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
    let offsets: &[usize] = match weight_type {
        F32 | U4_G32 | U4_G128 | U8_G32 | U8_G128 | F8_G32 | F8_G128 => {
            let changed = change(bytemuck::pod_read_unaligned(&block[..4]));
            return block[..4].copy_from_slice(&changed.to_le_bytes());
        }
        BF16 => {
            return block
                .copy_from_slice(&bf16::from_f32(change(bf16::from_bits(u16_at(block, 0)).into())).to_le_bytes());
        }
        MXFP4 => return block[0] = (change(f32::from_bits(u32::from(block[0]) << 23)).to_bits() >> 23) as u8,
        IQ1_M => {
            let bits = change_f16((0..4).map(|i| u16_at(block, 48 + 2 * i) >> 12 << (4 * i)).sum());
            return (0..4).for_each(|i| block[49 + 2 * i] = block[49 + 2 * i] & 15 | ((bits >> (4 * i)) as u8) << 4);
        }
        F8_E4M3 | NVFP4 => &[],
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
        Q2_K => &[80, 82],
        Q3_K | Q6_K | TQ1_0 | TQ2_0 => &[block.len() - 2],
        _ => &[0],
    };
    for &at in offsets {
        let bits = change_f16(u16_at(block, at));
        block[at..at + 2].copy_from_slice(&bits.to_le_bytes());
    }
}

/// Random rows whose floats go through `change`, which is also told which 256 columns they are in.
fn changed_rows(weight_type: WeightType, change: impl Fn(usize, f32) -> f32) -> Vec<Row> {
    let mut blocks = random_rows(weight_type, COLUMNS);
    for (index, block) in blocks.chunks_mut(weight_type.block_bytes()).enumerate() {
        map_floats(weight_type, block, |value| change(index * weight_type.block_len() / TILE_COLUMNS, value));
    }
    round_trip(weight_type, COLUMNS, &blocks)
}

/// Whether a block's scale is rounded before it meets the codes: it is an f32, or is multiplied by small integers.
fn has_rounded_scales(weight_type: WeightType) -> bool {
    weight_type.ggml_id().is_none() || weight_type.block_len() == 256 && !matches!(weight_type, TQ1_0 | TQ2_0)
}

#[test]
fn rows_of_every_length_match_the_reference() {
    for weight_type in WeightType::ALL {
        let lengths = (32..=512).step_by(32).chain([1, 45, 301, 4096]);
        for columns in lengths.filter(|columns| columns % weight_type.block_len() == 0) {
            for row in round_trip(weight_type, columns, &random_rows(weight_type, columns)) {
                // A short row has few scales, whose errors do not average out.
                row.assert_close(columns, if columns < COLUMNS { 1e-3 } else { TOLERANCE });
                if !has_rounded_scales(weight_type) {
                    row.assert_rounded_once();
                }
            }
        }
    }
}

#[test]
fn scales_that_are_powers_of_two_leave_one_rounding() {
    for weight_type in WeightType::ALL {
        let rows = changed_rows(weight_type, |_, value| f32::from_bits(value.to_bits() & 0xff80_0000));
        rows.iter().for_each(Row::assert_rounded_once);
    }
}

#[test]
fn symmetric_groups_with_16_bit_scales_are_rounded_once() {
    for (weight_type, zero) in [(U4_G32, 8), (U4_G128, 8), (U8_G32, 128), (U8_G128, 128)] {
        let mut blocks = random_rows(weight_type, COLUMNS);
        for block in blocks.chunks_mut(weight_type.block_bytes()) {
            map_floats(weight_type, block, |scale| f16::from_f32(scale).to_f32());
            block[4] = zero;
        }
        round_trip(weight_type, COLUMNS, &blocks).iter().for_each(Row::assert_rounded_once);
    }
}

#[test]
fn a_nan_among_scaled_8_bit_floats_is_not_lost() {
    for weight_type in [F8_G32, F8_G128] {
        let mut blocks = random_rows(weight_type, COLUMNS);
        blocks[weight_type.block_bytes() - 1] = 0x7f;
        for (index, row) in round_trip(weight_type, COLUMNS, &blocks).iter().enumerate() {
            assert_eq!(row.peak.is_nan(), index == 0, "{}", row.name);
        }
    }
}

#[test]
fn scales_may_be_tiny_huge_negative_zero_or_all_of_those() {
    let scales = [2f32.powi(-24), -3e-6, 65504.0, -65504.0, 0.0, -0.0, 1.0];
    // An exponent can be neither negative nor zero.
    for weight_type in WeightType::ALL.into_iter().filter(|&each| each != MXFP4) {
        let whole_rows = changed_rows(weight_type, |tile, _| scales[tile * TILE_COLUMNS / COLUMNS % scales.len()]);
        let mixed = changed_rows(weight_type, |tile, _| scales[tile % scales.len()]);
        // Few scales make few offsets, whose errors do not average out.
        let tolerance = if weight_type.ggml_id().is_none() { 1e-3 } else { TOLERANCE };
        whole_rows.iter().chain(&mixed).for_each(|row| row.assert_close(COLUMNS, tolerance));
    }
}

#[test]
fn small_blocks_stay_accurate_beside_large_ones() {
    for weight_type in WeightType::ALL {
        let rows = changed_rows(weight_type, |tile, value| if tile % 4 == 1 { value * 100.0 } else { value });
        rows.iter().for_each(|row| row.assert_close(TILE_COLUMNS, 1e-3));
    }
}

#[test]
fn an_offset_may_dwarf_its_scale() {
    for (weight_type, scale_at) in [(Q4_1, 0), (Q5_1, 0), (Q2_K, 80), (Q4_K, 0), (Q5_K, 0)] {
        let mut blocks = random_rows(weight_type, COLUMNS);
        for (index, block) in blocks.chunks_mut(weight_type.block_bytes()).enumerate() {
            let factors = [f16::from_bits(index as u16 % 2), f16::MIN];
            block[scale_at..][..4].copy_from_slice(bytemuck::cast_slice(&factors));
        }
        round_trip(weight_type, COLUMNS, &blocks).iter().for_each(|row| row.assert_close(COLUMNS, TOLERANCE));
    }
}

#[test]
fn wide_exponents_are_rounded_once() {
    for weight_type in [F32, BF16, MXFP4] {
        for lowest in [-100, -20, 80] {
            let rows = changed_rows(weight_type, |tile, value| value * 2f32.powi(lowest + (tile * 11 % 41) as i32));
            rows.iter().for_each(Row::assert_rounded_once);
        }
    }
}

#[test]
fn every_scale_of_nvfp4_is_exact() {
    let mut blocks = random_rows(NVFP4, 4096);
    let scales = blocks.chunks_mut(NVFP4.block_bytes()).flat_map(|block| &mut block[..4]);
    scales.zip((0..=u8::MAX).cycle()).for_each(|(scale, byte)| *scale = byte);
    round_trip(NVFP4, 4096, &blocks).iter().for_each(|row| row.assert_close(1, 0.0));
}

#[test]
fn nan_is_not_lost() {
    for weight_type in WeightType::ALL.into_iter().filter(|each| !matches!(each, MXFP4 | NVFP4)) {
        let mut blocks = random_rows(weight_type, COLUMNS);
        match weight_type {
            F8_E4M3 => blocks[0] = 0xff,
            _ => map_floats(weight_type, &mut blocks[..weight_type.block_bytes()], |_| f32::NAN),
        }
        for (index, row) in round_trip(weight_type, COLUMNS, &blocks).iter().enumerate() {
            let witness = if weight_type == F8_E4M3 { row.peak } else { row.decoded[0] };
            assert_eq!(witness.is_nan(), index == 0, "{}", row.name);
        }
    }
}

#[test]
fn tiles_are_at_most_three_percent_larger_than_the_file() {
    for weight_type in WeightType::ALL {
        for columns in [576, 896, 2880, 4096] {
            let Some(row_bytes) = weight_type.row_bytes(columns) else { continue };
            let strip_bytes = tiling(weight_type, columns).strip_bytes();
            assert!(strip_bytes * 100 <= 16 * row_bytes * 103, "{weight_type}, {columns} columns: {strip_bytes} bytes");
        }
    }
}
