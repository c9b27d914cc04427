//! Properties of encoding, assembling and decoding, over seeded random inputs.

use castiron_quant::{
    Scaling,
    WeightType::{self, *},
};

const SEEDS: u64 = 200;
const LEN: usize = 512;

/// Independent random numbers for each seed and purpose.
fn bytes(seed: u64, purpose: u64) -> Vec<u8> {
    let blocks = Q8_0.random_blocks(LEN, seed * 8 + purpose);
    blocks.chunks(Q8_0.block_bytes()).flat_map(|block| &block[2..]).copied().collect()
}

fn decoded(weight_type: WeightType, blocks: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; LEN];
    weight_type.decode(blocks, &mut values);
    values
}

fn encoded(weight_type: WeightType, values: &[f32], importance: &[f32]) -> Vec<u8> {
    let mut blocks = vec![0xa5; weight_type.row_bytes(LEN).unwrap()];
    weight_type.encode_by_importance(values, importance, &mut blocks).unwrap();
    blocks
}

/// Weights of some size, which may be off centre, with zeros and outliers among them.
fn weights(seed: u64) -> Vec<f32> {
    let (choices, kinds) = (bytes(seed, 0), bytes(seed, 1));
    let (size, centre) = (2f32.powi(i32::from(choices[0] % 12)), f32::from(choices[1] % 3) * 0.02 - 0.02);
    let weight = |(value, kind): (f32, u8)| match kind {
        0 => value * f32::from(choices[2]),
        _ if kind < choices[3] / 2 => 0.0,
        _ => value + centre,
    };
    decoded(F32, &F32.random_blocks(LEN, seed)).into_iter().zip(kinds).map(|each| weight(each) * size).collect()
}

#[test]
fn no_weight_strays_far_whatever_its_importance() {
    let steps = [(Q4_0, 8), (Q5_0, 16), (Q5_1, 16), (Q8_0, 127), (Q4_K, 8), (Q5_K, 16), (Q6_K, 32)];
    for seed in 0..SEEDS {
        let importance: Vec<_> = bytes(seed, 2).into_iter().map(|byte| 1000.0 / f32::from(byte).max(1.0)).collect();
        let values = weights(seed);
        for (each, steps) in steps.into_iter().chain([(IQ4_NL, 5), (IQ4_XS, 5)]) {
            let found = decoded(each, &encoded(each, &values, &importance));
            for (block, found) in values.chunks(each.block_len()).zip(found.chunks(each.block_len())) {
                let step = block.iter().fold(0.0, |peak, value| value.abs().max(peak)) / steps as f32;
                let is_near = |(value, found): (&f32, &f32)| (value - found).abs() <= 3.0 * step;
                assert!(block.iter().zip(found).all(is_near), "{each}, seed {seed}");
            }
        }
    }
}

#[test]
fn floats_encode_to_the_bytes_that_they_were_decoded_from() {
    for seed in 0..SEEDS {
        for each in [F32, F16, BF16] {
            let blocks = encoded(each, &weights(seed), &[]);
            assert_eq!(encoded(each, &decoded(each, &blocks), &[]), blocks, "{each}, seed {seed}");
        }
    }
}

#[test]
fn assembled_blocks_decode_to_their_codes_and_scalings() {
    for seed in 0..SEEDS {
        for (each, mask) in [(Q4_0, 15), (U4_G32, 15), (U4_G128, 15), (U8_G32, 255), (U8_G128, 255)] {
            let codes: Vec<_> = bytes(seed, 3).into_iter().map(|code| code & mask).collect();
            let zeros = bytes(seed, 4).into_iter().map(|zero| if each == Q4_0 { 8 } else { zero & mask });
            let groups = decoded(F16, &F16.random_blocks(LEN, seed)).into_iter().zip(zeros);
            let groups = groups.take(LEN / each.scaling_len());
            let scalings: Vec<_> = groups.clone().map(|(scale, zero)| Scaling::Linear { scale, zero }).collect();
            let mut blocks = vec![0xa5; each.row_bytes(LEN).unwrap()];
            each.assemble(&codes, &scalings, &mut blocks).unwrap();

            let expected = codes.chunks(each.scaling_len()).zip(groups).flat_map(|(codes, (scale, zero))| {
                codes.iter().map(move |&code| scale * (f32::from(code) - f32::from(zero)))
            });
            assert!(expected.eq(decoded(each, &blocks)), "{each}, seed {seed}");
        }
    }
}

#[test]
fn any_bytes_decode_block_by_block() {
    let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    for seed in 0..SEEDS {
        for each in WeightType::ALL {
            let blocks: Vec<_> = bytes(seed, 5).into_iter().cycle().take(each.row_bytes(LEN).unwrap()).collect();
            let mut half = [0.0; LEN / 2];
            each.decode(&blocks[blocks.len() / 2..], &mut half);
            assert_eq!(bits(&half), bits(&decoded(each, &blocks)[LEN / 2..]), "{each}, seed {seed}");
        }
    }
}
