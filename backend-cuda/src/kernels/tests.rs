//! Launches are sound for every target, with no GPU at hand.

use castiron_gpu::{AttentionWork, SpanInfo, Tiling, format::Format};
use castiron_graph::{Attention, CacheType, WeightType};

use super::*;
use crate::args::{StreamArgs, TiledArgs};

/// Each with the SMs of a real card.
const CARDS: [(&str, usize); 6] =
    [("sm_75", 40), ("sm_80", 108), ("sm_86", 20), ("sm_89", 128), ("sm_90a", 132), ("sm_120", 170)];

fn context(multiprocessors: usize) -> Context {
    let none = Default::default();
    Context { multiprocessors, scratch: Default::default(), counters: none, signals: none, previous_signals: none }
}

/// Calls `check` with the launches of many matmuls at each number of rows.
fn for_each_matmul(rows: &[usize], check: impl Fn(&str, &MatmulShape, &[Launch])) {
    for (name, multiprocessors) in CARDS {
        let target = Target::new(name, None).unwrap();
        for weight_type in WeightType::ALL {
            for (strips, columns) in [(1, 256), (36, 1536), (256, 14336), (1792, 4096), (8016, 8192), (512, 1 << 17)] {
                let format = Format::of(weight_type);
                let parts = vec![Tiling { upper: format, lower: format, strips, columns }];
                let shape = MatmulShape { parts, gate: None, routing: None, may_prepare: true };
                let kernels = target.matmul(&shape, &mut KernelSet::default());
                let launch = |&rows: &usize| {
                    let mut args = MatmulArgs::default();
                    (args.x.rows, args.x.width) = (rows as i32, columns as i32);
                    kernels.launch(args, kernels.prepares(rows).then(Preparation::default), &context(multiprocessors))
                };
                let (case, launches) = (format!("{name} {weight_type} {strips} {columns}"), rows.iter().map(launch));
                let launches: Vec<_> = launches.collect();
                for launch in &launches {
                    let bytes = launch.shared_bytes + DECLARED_SHARED_BYTES + shape.table_bytes();
                    assert!(bytes <= target.shared_bytes && launch.blocks[0] <= multiprocessors, "{case}");
                }
                check(&case, &shape, &launches);
            }
        }
    }
}

#[test]
fn few_rows_share_one_order_of_sums_and_have_a_ring_that_fits() {
    for_each_matmul(&[1, 2, 8, 9, 16], |case, _, launches| {
        let args = |launch: &Launch| *launch.args.downcast_ref::<StreamArgs>().unwrap();
        for (launch, own) in launches.iter().map(|launch| (launch, args(launch))) {
            assert_eq!(own.tile_lanes, args(&launches[0]).tile_lanes, "{case}");
            assert!(
                own.slots >= 2 && own.ring_offset + own.slots * own.slot_bytes <= launch.shared_bytes as i32,
                "{case}"
            );
        }
    });
}

#[test]
fn many_rows_cover_every_patch_and_leave_no_sharer_empty() {
    for_each_matmul(&[17, 24, 64, 200, 512, 4096], |case, shape, launches| {
        for launch in launches {
            let args = launch.args.downcast_ref::<TiledArgs>().unwrap();
            assert_eq!(args.whole_patches + args.cut_patches, args.matmul.parts[0].units * args.row_patches, "{case}");
            let most = args.cut_patches * shape.parts[0].tiles().min(16) as i32;
            assert!(args.cut_patches == 0 || args.sharers <= most.min(launch.blocks[0] as i32), "{case}");
        }
    });
}

#[test]
fn only_many_patches_of_short_rows_are_taken_in_turns() {
    let takes_turns = |outputs: usize, columns: usize, rows| {
        let (format, mut set) = (Format::of(WeightType::Q4_0), KernelSet::default());
        let parts = vec![Tiling { upper: format, lower: format, strips: outputs.div_ceil(16), columns }];
        let shape = MatmulShape { parts, gate: None, routing: None, may_prepare: false };
        let mut args = MatmulArgs::default();
        (args.x.rows, args.x.width) = (rows, columns as i32);
        let launch = Target::new("sm_90a", None).unwrap().matmul(&shape, &mut set).launch(args, None, &context(132));
        let turns = set.kernels().iter().find(|kernel| kernel.name().ends_with("turns")).cloned();
        turns.is_some_and(|kernel| set.add(kernel) == launch.kernel)
    };
    // The second is the conformance table's case for them.
    assert!(takes_turns(28_672, 896, 512) && takes_turns(17_000, 160, 260));
    assert!(!takes_turns(4096, 896, 512) && !takes_turns(28_672, 4096, 512));
}

/// Llama's, gpt-oss's, Gemma 4's two, and the widest.
fn attention_shapes() -> [Attention; 5] {
    [(32, 8, 128, None), (64, 8, 64, Some(128)), (16, 8, 256, Some(1000)), (16, 2, 512, None), (1, 1, 1024, Some(70))]
        .map(|(heads, kv_heads, head_dim, window)| Attention { window, ..Attention::new(heads, kv_heads, head_dim) })
}

#[test]
fn splits_cover_what_a_row_sees_and_never_become_fewer() {
    for ((name, multiprocessors), cap) in CARDS.into_iter().flat_map(|card| [(card, None), (card, Some("portable"))]) {
        for shape in attention_shapes() {
            let target = Target::new(name, cap).unwrap();
            let kernels = target.attention(AttentionShape::new(shape, CacheType::F16), &mut KernelSet::default());
            let mut most = 0;
            for position in (0..1500).chain([32_767, 1 << 20]) {
                let mut work = AttentionWork::default();
                kernels.divide(SpanInfo { rows: 1, position, ..SpanInfo::default() }, multiprocessors, &mut work);
                let end = work.splits.iter().try_fold(shape.first_seen(position) as i32 / 16 * 16, |end, split| {
                    (split.start == end && end % 16 == 0 && split.end > end).then_some(split.end)
                });
                assert_eq!(end, Some(position as i32 + 1), "{name} {shape:?}");
                assert!(work.splits.len() >= most, "{name} {shape:?} at {position}");
                most = work.splits.len();
            }
        }
    }
}

#[test]
fn heads_of_published_models_run_on_tensor_cores_from_ampere_on() {
    for (name, _) in &CARDS[1..] {
        for shape in &attention_shapes()[..4] {
            let (target, shape) = (Target::new(name, None).unwrap(), AttentionShape::new(*shape, CacheType::F16));
            assert!(attention::on_tensor_cores(target, shape, &mut KernelSet::default()).is_some(), "{name} {shape:?}");
        }
    }
}
