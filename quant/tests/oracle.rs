//! Holds the decoders and the floats' encoders to llama.cpp's `gguf` Python package, bit for bit.
//!
//! The digests below are of that package's results and are always checked. To compare with the package itself:
//!
//! ```text
//! pip install path/to/llama.cpp/gguf-py
//! CASTIRON_GGUF_PYTHON=python3 cargo test -p castiron-quant --test oracle
//! ```

use std::{
    env,
    ffi::OsStr,
    io::{self, Write},
    process::{Command, Stdio},
};

use castiron_quant::WeightType::{self, *};

const DECODED: [(WeightType, u64); 29] = [
    (F32, 0xc124_10bd_c628_39e2),
    (F16, 0xbd48_0f7b_a66e_daea),
    (BF16, 0x91c7_5700_cd69_69de),
    (F8_E4M3, 0xc458_6c91_eef8_df94),
    (MXFP4, 0x0aaf_3b64_2381_7664),
    (NVFP4, 0x76ca_9379_6d40_35bb),
    (Q1_0, 0x8443_0a7f_c4d8_0fa5),
    (Q2_0, 0x2a86_3a5b_f7c7_a863),
    (Q4_0, 0x4eca_5c8c_9993_f47b),
    (Q4_1, 0xea44_67b2_4a4c_60e9),
    (Q5_0, 0x63f0_d5a9_2d99_147f),
    (Q5_1, 0xb76a_22df_e30b_96d1),
    (Q8_0, 0x00b9_9e11_58dd_6f00),
    (TQ1_0, 0xb8a1_608b_ef9f_0d3c),
    (TQ2_0, 0x0b77_74bc_58c1_0dbf),
    (Q2_K, 0x2ab7_9576_fe9a_661e),
    (Q3_K, 0x6458_f607_949e_c89a),
    (Q4_K, 0x26ae_5764_3808_611b),
    (Q5_K, 0x22a6_b589_5521_700d),
    (Q6_K, 0xa897_5972_80ce_f686),
    (IQ1_S, 0x4b1d_dca9_a8a5_bcb2),
    (IQ1_M, 0xb309_828c_4344_b3c9),
    (IQ2_XXS, 0x8a1b_5024_6986_c671),
    (IQ2_XS, 0xa4b8_ede3_46f2_f105),
    (IQ2_S, 0x883f_bf13_5785_2619),
    (IQ3_XXS, 0x7007_aa1f_847a_db42),
    (IQ3_S, 0xf435_7e00_dfff_2403),
    (IQ4_NL, 0x67f5_3b0b_0f7b_97d3),
    (IQ4_XS, 0x7232_bacb_cb7e_4a4d),
];

const ENCODED: [(WeightType, u64); 3] =
    [(F32, 0x4ee1_1c2c_661f_6bcb), (F16, 0xa7a0_4a52_8313_1241), (BF16, 0xa48d_0740_a584_4a49)];

#[test]
fn decoders_give_the_pinned_weights() {
    let found: Vec<_> = in_gguf().map(|each| (each, digest(&decoded(each, &arbitrary_blocks(each))))).collect();
    assert_eq!(found, DECODED);
}

#[test]
fn encoders_give_the_pinned_blocks() {
    let found: Vec<_> = encodable().map(|each| (each, digest(&encoded(each, &awkward_weights())))).collect();
    assert_eq!(found, ENCODED);
}

#[test]
fn the_gguf_package_agrees() {
    let Some(python) = env::var_os("CASTIRON_GGUF_PYTHON") else {
        // Not `eprintln!`, which the harness would hide.
        let notice = b"skipped the_gguf_package_agrees: set CASTIRON_GGUF_PYTHON to a Python that can import gguf\n";
        return io::stderr().write_all(notice).unwrap();
    };
    for each in in_gguf() {
        for blocks in [arbitrary_blocks(each), each.random_blocks(1 << 16, 1)] {
            let expected = decoded(F32, &ask(&python, "decode", each, &blocks));
            assert_same(&decoded(each, &blocks), &expected, each);
        }
    }
    let weights = awkward_weights();
    for each in encodable() {
        assert_same(&encoded(each, &weights), &ask(&python, "encode", each, &encoded(F32, &weights)), each);
    }
}

/// The package's answer, once its id for the type is found to be ours.
fn ask(python: &OsStr, action: &str, weight_type: WeightType, input: &[u8]) -> Vec<u8> {
    let mut child = Command::new(python)
        .args(["-c", include_str!("oracle.py"), action, weight_type.name()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("CASTIRON_GGUF_PYTHON names a program");
    let sent = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    assert!(sent.is_ok() && output.status.success(), "gguf could not {action} {weight_type}");
    let (id, answer) = output.stdout.split_first_chunk().unwrap();
    assert_eq!(WeightType::from_ggml_id(u32::from_le_bytes(*id)), Some(weight_type));
    answer.to_vec()
}

fn assert_same(ours: &[u8], theirs: &[u8], weight_type: WeightType) {
    assert_eq!(ours.len(), theirs.len(), "{weight_type}");
    assert_eq!(ours.iter().zip(theirs).position(|(a, b)| a != b), None, "{weight_type}: first differing byte");
}

fn in_gguf() -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().filter(|each| each.ggml_id().is_some())
}

fn encodable() -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().filter(|each| each.can_encode() && each.is_float())
}

/// The weights' bytes, with every NaN made the same.
fn decoded(weight_type: WeightType, blocks: &[u8]) -> Vec<u8> {
    let mut weights = vec![0.0; blocks.len() / weight_type.block_bytes() * weight_type.block_len()];
    weight_type.decode(blocks, &mut weights);
    weights.iter().flat_map(|x| if x.is_nan() { u32::MAX } else { x.to_bits() }.to_le_bytes()).collect()
}

fn encoded(weight_type: WeightType, weights: &[f32]) -> Vec<u8> {
    let mut blocks = vec![0; weight_type.row_bytes(weights.len()).unwrap()];
    weight_type.encode(weights, &mut blocks).unwrap();
    blocks
}

/// Enough uniform bytes to reach every point of every grid, under scales that are subnormal, infinite and NaN too.
fn arbitrary_blocks(weight_type: WeightType) -> Vec<u8> {
    noise().map(|bits| bits as u8).take(weight_type.row_bytes(1 << 19).unwrap()).collect()
}

/// Blocks of every size that f16 holds or flushes to zero, then rounding ties, opposite peaks and zeros.
fn awkward_weights() -> Vec<f32> {
    let sized = noise().zip(0..46 * 1024).map(|(bits, i)| {
        let size = f32::from_bits((127 - 61 + i / 1024) << 23);
        bits.cast_signed() as f32 * size
    });
    let ties = (0..32).map(|i| i as f32 / 2.0 - 8.0).chain((0..31).map(|i| i as f32 - 15.5)).chain([127.0]);
    let float_ties = (0..32).map(|i| 1.0 + i as f32 / if i < 16 { 2048.0 } else { 256.0 });
    sized.chain(ties).chain(float_ties).chain([3.0, -3.0].repeat(16)).chain([0.0; 32]).collect()
}

fn noise() -> impl Iterator<Item = u32> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| (state >> 32) as u32)
}

/// FNV-1a.
fn digest(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
