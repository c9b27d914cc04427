use std::thread;

use super::*;
use crate::{
    Attention, Backend, Bytes, Limits, Pairing, Step, Weight, WeightType,
    conformance::{
        ATTENTION_INPUTS, Transformer, add_bias, attention_graph, feed_forward, graph_on, project, random_rows,
        random_weight,
    },
    fusion::{Accepts, Stage, fuse},
    ranks_on_threads,
    reference::Reference,
};

fn shards(graph: &Graph, ways: usize) -> Vec<Graph> {
    let sharding = Sharding::new(graph, ways).unwrap();
    ranks_on_threads(ways).iter().map(|ranks| sharding.shard(ranks).unwrap()).collect()
}

fn assert_shards_give_the_whole(graph: &Graph, ways: usize) {
    let (rows, width) = (5, graph.nodes()[0].width);
    let step = Step::from_rows(random_rows(rows, width, 1), width);
    let run = |graph: &Graph| {
        Reference.compile(graph, &Limits::for_rows(rows), &|_, _| ()).unwrap().run(&step).unwrap().values
    };
    let (whole, shards) = (run(graph), shards(graph, ways));
    let largest = whole.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    thread::scope(|scope| {
        for shard in shards.iter().map(|shard| scope.spawn(|| run(shard))).collect::<Vec<_>>() {
            let values = shard.join().unwrap();
            assert!(values.len() == whole.len() && largest > 0.0);
            assert!(values.iter().zip(&whole).all(|(a, b)| (a - b).abs() < 1e-6 * largest), "{ways} ways");
        }
    });
}

fn attention_block(heads: usize, kv_heads: usize, closing: WeightType) -> Graph {
    let mut graph = attention_graph(Attention::new(heads, kv_heads, 64), Some(Pairing::Halves)).unwrap();
    let attended = graph.result().unwrap();
    project(&mut graph, attended, closing, ATTENTION_INPUTS).unwrap();
    graph
}

fn feed_forward_block(weight_type: WeightType, hidden: usize) -> Graph {
    let block = |graph: &mut Graph, x| {
        let update = feed_forward(graph, x, [weight_type; 3], hidden)?;
        let update = add_bias(graph, update, 1.0)?;
        graph.add(x, update)
    };
    graph_on(256, block).unwrap()
}

fn refusal(graph: &Graph, ways: usize) -> String {
    Sharding::new(graph, ways).unwrap_err().to_string()
}

#[test]
fn every_type_is_cut_on_its_blocks_with_one_bias_and_one_residual() {
    for weight_type in WeightType::ALL {
        assert_shards_give_the_whole(&feed_forward_block(weight_type, 768), 2);
    }
    assert_shards_give_the_whole(&feed_forward_block(WeightType::F16, 100), 3);
    assert_shards_give_the_whole(&feed_forward_block(WeightType::F16, 7), 7);
}

#[test]
fn heads_are_cut_any_number_of_ways() {
    for (heads, kv_heads, closing, most) in [(9, 3, WeightType::Q8_0, 9), (24, 4, WeightType::Q4_K, 6)] {
        (1..=most).for_each(|ways| assert_shards_give_the_whole(&attention_block(heads, kv_heads, closing), ways));
    }
}

#[test]
fn key_heads_are_repeated_only_when_there_are_too_few() {
    let heads = |heads, kv_heads, ways| {
        let shards = shards(&attention_block(heads, kv_heads, WeightType::Q8_0), ways);
        shards.iter().flat_map(Graph::attentions).map(|shape| (shape.heads, shape.kv_heads)).collect::<Vec<_>>()
    };
    assert_eq!(heads(9, 3, 2), [(6, 2), (3, 1)]);
    assert_eq!(heads(14, 2, 4), [(4, 1), (3, 1), (4, 1), (3, 1)]);
}

#[test]
fn uneven_shares_take_turns() {
    let layer = |graph: &mut Graph, x, _| feed_forward(graph, x, [WeightType::Q4_K; 3], 768);
    let graph = graph_on(256, |graph, x| (0..4).try_fold(x, |x, index| layer(graph, x, index))).unwrap();
    let bytes = |graph: &Graph| {
        graph.nodes().iter().flat_map(|node| node.op.weights()).map(|weight| weight.bytes().len()).sum::<usize>()
    };
    assert_eq!(shards(&graph, 2).iter().map(bytes).collect::<Vec<_>>(), [bytes(&graph) / 2; 2]);
}

#[test]
fn a_layer_keeps_its_fusions_and_gains_two_sums() {
    let graph = Transformer::of(WeightType::Q8_0).graph().unwrap();
    let counts = |graph: &Graph| {
        let is_sum =
            |stage: &Stage| matches!(stage, Stage::Single(x) if matches!(graph.node(*x).op, Op::AllReduce(..)));
        let (sums, others): (Vec<_>, Vec<_>) = fuse(graph, Accepts::EVERYTHING).into_iter().partition(is_sum);
        (sums.len(), others.len())
    };
    let (_, stages) = counts(&graph);
    // The second rank neither selects the outputs nor has the head.
    assert_eq!(shards(&graph, 2).iter().map(counts).collect::<Vec<_>>(), [(4, stages), (4, stages - 2)]);
}

#[test]
fn a_graph_that_cannot_be_cut_says_why() {
    assert_eq!(
        refusal(&feed_forward_block(WeightType::Q4_K, 768), 4),
        "the model cannot be cut 4 ways: 256x768 takes 768 columns, which its Q4_K blocks hold together in sets of 256; \
         use 1 to 3 ranks, or split by layers"
    );
    assert!(refusal(&attention_block(3, 1, WeightType::F16), 4).contains("takes 3 heads; use 1 to 3 ranks"));
    assert!(refusal(&attention_block(4, 4, WeightType::Q6_K), 2).contains("in sets of 4; use one rank"));
    assert!(refusal(&attention_block(4, 4, WeightType::F16), 0).contains("0 ways"));
    assert!(refusal(&graph_on(4, |graph, x| graph.softmax(x)).unwrap(), 2).contains("no attention"));

    let mut reordered = attention_graph(Attention::new(2, 2, 64), None).unwrap();
    let columns = reordered.columns(reordered.result().unwrap(), (0..128).rev().collect()).unwrap();
    project(&mut reordered, columns, WeightType::F16, 8).unwrap();
    assert!(refusal(&reordered, 2).contains("act-order"));
}

#[test]
fn parts_of_a_deferred_weight_read_only_the_rows_that_they_need() {
    let plain = random_weight(WeightType::Q8_0, 8, 128, 0).unwrap();
    let (source, size) = (plain.clone(), plain.row_bytes());
    let bytes = Bytes::deferred(8 * size, size, Vec::new(), move |first, out| {
        let rows = first..first + out.len() / size;
        assert!(!rows.contains(&3));
        source.rows(rows).map(|rows| out.copy_from_slice(&rows))
    });
    let deferred = Arc::new(Weight::new("deferred", WeightType::Q8_0, 8, 128, bytes).unwrap());
    let row = |index: usize| plain.rows(index..index + 1).unwrap().into_owned();

    let rows = slices::rows(&deferred, &[1..3, 2..3, 5..8]).unwrap();
    assert_eq!(rows.rows(1..5).unwrap()[..], [2, 2, 5, 6].map(row).concat());
    let columns = slices::columns(&deferred, &[0..32, 64..128]).unwrap();
    assert_eq!(columns.rows(4..6).unwrap()[..], [4, 5].map(|at| [&row(at)[..34], &row(at)[68..]].concat()).concat());
}
