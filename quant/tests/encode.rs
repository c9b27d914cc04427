//! The searching encoders.

use castiron_quant::{
    Columns,
    WeightType::{self, *},
};

/// Each type's relative rms error on `bell`, a little above what it is.
const ERRORS: [(WeightType, f32); 9] = [
    (Q4_0, 0.082),
    (Q5_0, 0.0405),
    (Q5_1, 0.035),
    (Q8_0, 0.0054),
    (Q4_K, 0.07),
    (Q5_K, 0.035),
    (Q6_K, 0.017),
    (IQ4_NL, 0.0745),
    (IQ4_XS, 0.0752),
];

/// Nearly normal, with an rms near 0.02.
fn bell(len: usize) -> Vec<f32> {
    let mut values = vec![0.0; 4 * len];
    F32.decode(&F32.random_blocks(4 * len, 1), &mut values);
    values.chunks(4).map(|four| four.iter().sum::<f32>() / 2.0).collect()
}

fn encoded(weight_type: WeightType, values: &[f32]) -> Vec<u8> {
    let mut blocks = vec![0xa5; weight_type.row_bytes(values.len()).unwrap()];
    weight_type.encode(values, &mut blocks).unwrap();
    blocks
}

fn error(weight_type: WeightType, values: &[f32]) -> f32 {
    let mut decoded = vec![0.0; values.len()];
    weight_type.decode(&encoded(weight_type, values), &mut decoded);
    let squares = |terms: &mut dyn Iterator<Item = f32>| terms.map(|term| f64::from(term).powi(2)).sum::<f64>();
    (squares(&mut values.iter().zip(decoded).map(|(a, b)| a - b)) / squares(&mut values.iter().copied())).sqrt() as f32
}

#[test]
fn errors_are_low_at_every_size_of_weight() {
    for (each, bound) in ERRORS {
        for (factor, slack) in [(1.0, 1.0), (-1e5, 1.01), (0.01, 1.1)] {
            let found = error(each, &bell(1 << 16).iter().map(|value| value * factor).collect::<Vec<_>>());
            assert!(found < bound * slack, "{each} times {factor}: {found}");
        }
    }
}

#[test]
fn awkward_blocks_stay_close() {
    let shapes: [fn(usize, f32) -> f32; 6] = [
        |_, _| 0.3,
        |_, _| -0.3,
        |_, value| 1.0 + value,
        |index, value| if index == 77 { 50.0 } else { value },
        |index, value| if index / 32 % 2 == 0 { 0.0 } else { value },
        |index, _| if index % 2 == 0 { 1.0 } else { -1.0 },
    ];
    for (each, bound) in ERRORS {
        for (number, shape) in shapes.iter().enumerate() {
            let values: Vec<f32> =
                bell(512).into_iter().enumerate().map(|(index, value)| shape(index, value)).collect();
            assert!(error(each, &values) < 1.2 * bound, "{each}, shape {number}: {}", error(each, &values));
        }
    }
}

#[test]
fn weights_that_plain_rounding_holds_stay_exact() {
    for (each, lowest, count) in [(Q4_0, -8, 16), (Q5_0, -16, 32), (Q5_1, -3, 32), (Q8_0, -127, 255), (Q6_K, -32, 64)] {
        let code = |index: i32| [0, count - 1, index * 7 % count][(index as usize % 16).min(2)];
        let values: Vec<f32> = (0..256).map(|index| (lowest + code(index)) as f32 / 64.0).collect();
        assert_eq!(error(each, &values), 0.0, "{each}");
    }
}

#[test]
fn a_block_does_not_depend_on_its_neighbours() {
    let values = bell(5 * 256);
    for (each, _) in ERRORS {
        let singly: Vec<u8> = values.chunks(each.block_len()).flat_map(|block| encoded(each, block)).collect();
        assert_eq!(singly, encoded(each, &values), "{each}");
    }
}

#[test]
fn zeros_stay_zeros_and_what_does_not_fit_is_named() {
    for (each, _) in ERRORS {
        let mut decoded = [1.0; 256];
        each.decode(&encoded(each, &[0.0; 256]), &mut decoded);
        assert_eq!(decoded, [0.0; 256], "{each}");
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, -1e10] {
            let mut values = bell(1024);
            values[777] = bad;
            let message = each.encode(&values, &mut vec![0; each.row_bytes(1024).unwrap()]).unwrap_err().to_string();
            assert!(message.starts_with("weight 777 is"), "{each}: {message}");
        }
    }
}

#[test]
fn an_important_column_gets_less_error() {
    let values = bell(1 << 16);
    let importance: Vec<_> = (0..values.len()).map(|index| if index % 256 == 7 { 1000.0 } else { 1.0 }).collect();
    for (each, _) in ERRORS.into_iter().filter(|&(each, _)| each != Q8_0) {
        let [alike, favoured] = [&[], &importance[..]].map(|importance| {
            let (mut blocks, mut decoded) = (vec![0; each.row_bytes(values.len()).unwrap()], vec![0.0; values.len()]);
            each.encode_by_importance(&values, importance, &mut blocks).unwrap();
            each.decode(&blocks, &mut decoded);
            values.iter().zip(decoded).skip(7).step_by(256).map(|(a, b)| (a - b).powi(2)).sum::<f32>()
        });
        assert!(favoured < 0.5 * alike, "{each}: {favoured} against {alike}");
    }
}

#[test]
fn columns_that_are_quiet_or_spiked_or_lean_are_important() {
    let mut matrix = bell(1024 * 64);
    for row in matrix.chunks_mut(64) {
        (row[0], row[1], row[3]) = (row[0] / 5.0, row[1] + 0.02, 0.0);
    }
    matrix[2] = 0.5;
    let mut columns = Columns::new(64);
    columns.add(&matrix);
    let importance = columns.importance();
    assert!(importance[..3].iter().all(|&factor| factor > 10.0), "{importance:?}");
    assert!(importance[3..].iter().all(|factor| (1.0..3.0).contains(factor)), "{importance:?}");

    let mut backwards = Columns::new(64);
    for rows in matrix.rchunks(100 * 64) {
        let mut band = Columns::new(64);
        band.add(rows);
        backwards.merge(band);
    }
    assert_eq!(backwards, columns);
}
