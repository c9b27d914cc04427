//! Names, sizes, errors and the promises of random weights.

use std::collections::HashSet;

use castiron_quant::{
    Error,
    WeightType::{self, *},
};

const WEIGHTS: usize = 1 << 18;

fn decoded(weight_type: WeightType, blocks: &[u8]) -> Vec<f32> {
    let mut weights = vec![f32::NAN; WEIGHTS];
    weight_type.decode(blocks, &mut weights);
    weights
}

fn encode(weight_type: WeightType, values: &[f32]) -> Result<Vec<u8>, Error> {
    let mut blocks = vec![0; weight_type.row_bytes(values.len()).unwrap()];
    weight_type.encode(values, &mut blocks).map(|()| blocks)
}

#[test]
fn names_and_ids_lead_back_to_their_type() {
    for each in WeightType::ALL {
        assert_eq!(each.to_string().to_lowercase().parse(), Ok(each));
        assert!(each.ggml_id().is_none_or(|id| WeightType::from_ggml_id(id) == Some(each)));
    }
    assert_eq!(format!("{Q4_K:>6} {Q4_K:?}"), "  Q4_K Q4_K");
    assert_eq!([4, U4_G32 as u32].map(WeightType::from_ggml_id), [None; 2]);
    let message = "Q4_K_M".parse::<WeightType>().unwrap_err().to_string();
    assert!(message.starts_with("unknown weight type `Q4_K_M`; the types are F32, F16,"), "{message}");
}

#[test]
fn rows_are_whole_blocks() {
    assert_eq!(Q5_0.row_bytes(576), Some(396));
    assert_eq!(Q4_K.row_bytes(576), None);
    assert_eq!(F32.row_bytes(usize::MAX), None);
}

#[test]
fn blocks_decode_at_an_odd_address() {
    for each in WeightType::ALL {
        let blocks = each.random_blocks(WEIGHTS, 1);
        let shifted = [&[0], &blocks[..]].concat();
        assert!(decoded(each, &shifted[1..]) == decoded(each, &blocks), "{each}");
    }
}

#[test]
#[should_panic(expected = "18 bytes of Q4_0 blocks are not 31 weights")]
fn decoding_into_the_wrong_length_is_caught() {
    Q4_0.decode(&[0; 18], &mut [0.0; 31]);
}

#[test]
fn encoding_names_the_weight_that_does_not_fit() {
    let largest = [(F32, f32::MAX), (F16, 65_519.0), (BF16, 3.39e38), (Q4_0, 524_000.0), (Q8_0, 8_320_000.0)];
    for (weight_type, largest) in largest {
        let mut values = [1.0; 96];
        values[41] = -largest;
        assert!(encode(weight_type, &values).is_ok(), "{weight_type}");
        for bad in [largest * 1.003, largest * -1.003, f32::INFINITY, f32::NAN] {
            values[41] = bad;
            let result = encode(weight_type, &values);
            assert!(matches!(result, Err(Error::Range { index: 41, .. })), "{weight_type}, {bad}: {result:?}");
        }
    }
}

#[test]
fn encoding_refuses_other_types_and_sizes() {
    let message = encode(Q2_K, &[0.0; 256]).unwrap_err().to_string();
    assert!(message.starts_with("Q2_K can be read but not written; use one of F32, F16, BF16, Q4_0,"), "{message}");
    for (weights, bytes) in [(33, 34), (32, 35), (64, 34)] {
        let result = Q8_0.encode(&vec![0.0; weights], &mut vec![0; bytes]);
        assert_eq!(result, Err(Error::Size { weight_type: Q8_0, weights, bytes }));
    }
}

#[test]
fn weights_too_small_to_scale_encode_as_zeros() {
    for each in [Q4_0, Q8_0] {
        assert_eq!(encode(each, &[-0.0; 32]), encode(each, &[0.0; 32]));
        assert_eq!(encode(each, &[1e-40; 32]), encode(each, &[0.0; 32]));
    }
}

#[test]
fn random_weights_look_like_trained_ones() {
    for each in WeightType::ALL {
        for (blocks, scale) in [(each.random_blocks(WEIGHTS, 3), 1.0), each.random_blocks_and_scale(WEIGHTS, 3)] {
            let weights = decoded(each, &blocks);
            let moment =
                |power| weights.iter().map(|&x| f64::from(x * scale).powi(power)).sum::<f64>() / WEIGHTS as f64;
            let (mean, rms) = (moment(1), moment(2).sqrt());
            assert!(mean.abs() < 0.001 && (0.017..0.025).contains(&rms), "{each}: mean {mean}, rms {rms}");
        }
    }
}

#[test]
fn random_weights_follow_their_seed_and_fill_whole_blocks() {
    for each in WeightType::ALL {
        assert_eq!(each.random_blocks(512, 4), each.random_blocks(512, 4));
        assert_ne!(each.random_blocks(512, 4), each.random_blocks(512, 5));
        assert_eq!(each.random_blocks(1, 4).len(), each.block_bytes());
        assert!(each.random_blocks(0, 4).is_empty());
    }
}

#[test]
fn random_weights_use_every_code_and_both_signs() {
    // The bytes of each type's f16 scales.
    for (each, floats) in [(Q1_0, 0..2), (Q3_K, 108..110), (Q4_K, 0..4), (Q5_1, 0..4), (Q6_K, 208..210), (Q8_0, 0..2)] {
        let blocks = each.random_blocks(8192 * each.block_len(), 6);
        let values = |at: usize| blocks[at..].iter().step_by(each.block_bytes()).copied().collect::<HashSet<_>>();
        assert!((0..each.block_bytes()).all(|at| floats.contains(&at) || values(at).len() == 256), "{each}");
        assert_eq!(values(floats.start + 1).iter().map(|byte| byte >> 7).collect::<HashSet<_>>().len(), 2, "{each}");
    }
}

#[test]
fn scaled_random_weights_use_every_finite_8_bit_float() {
    let weights: HashSet<u8> = F8_E4M3.random_blocks_and_scale(WEIGHTS, 7).0.into_iter().collect();
    assert_eq!(weights.len(), 254);
    let scales: HashSet<u8> = NVFP4.random_blocks_and_scale(WEIGHTS, 7).0.into_iter().step_by(36).collect();
    assert_eq!(scales.len(), 127);
}
