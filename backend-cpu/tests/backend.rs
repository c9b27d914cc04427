//! What the backend promises beyond the conformance table.

use std::sync::{Arc, Mutex};

use castiron_cpu::{CpuBackend, InstructionSet, Options};
use castiron_graph::{
    Backend, CacheType, Error, Graph, Input, Limits, Pairing, Step, WeightType,
    conformance::{
        Transformer, Trial, attention_graph, attention_rows, attention_shape, matmul_graph, random_rows, random_weight,
        row_error, span,
    },
    reference::Reference,
};

/// Without AMX, which rounds long spans in another way.
fn backend(threads: usize) -> CpuBackend {
    CpuBackend::new(&Options { threads: Some(threads), instruction_set: Some(InstructionSet::Avx512) }).unwrap()
}

fn run(backend: &dyn Backend, graph: &Graph, steps: &[Step]) -> Vec<f32> {
    let mut plan = backend.compile(graph, &Limits::for_rows(128), &|_, _| ()).unwrap();
    steps.iter().flat_map(|step| plan.run(step).unwrap().values).collect()
}

#[test]
fn bits_depend_on_neither_threads_nor_chunks() {
    let graph = Transformer { common: WeightType::Q4_K, finer: WeightType::F16 }.graph().unwrap();
    let chunks = |rows: usize| -> Vec<Step> {
        let tokens = |start: usize| Input::Tokens((start as u32..(start + rows) as u32).collect());
        let step = |start| Step { spans: vec![span(tokens(start), start, &[1, 0], 0)], ..Step::default() };
        (0..100).step_by(rows).map(step).collect()
    };
    let whole = run(&backend(1), &graph, &chunks(100));
    assert!(whole == run(&backend(7), &graph, &chunks(25)) && whole == run(&backend(2), &graph, &chunks(1)));
}

#[test]
fn outliers_do_not_round_their_neighbours_away() {
    let graph = matmul_graph(&random_weight(WeightType::Q4_0, 200, 1024, 0).unwrap()).unwrap();
    let mut row = random_rows(1, 1024, 1);
    // One int8 run would turn the other 31 values into zeros, for an error of 1e-2.
    row[77] = 500.0;
    let steps = [Step::from_rows(row, 1024)];
    let error = row_error(&run(&backend(1), &graph, &steps), &run(&Reference, &graph, &steps));
    assert!(error < 1e-3, "{error}");
}

#[test]
fn checkpoints_for_16_bit_activations_get_two_runs_of_int8() {
    let graph = matmul_graph(&random_weight(WeightType::U4_G128, 200, 1024, 0).unwrap()).unwrap();
    let steps = [Step::from_rows(random_rows(70, 1024, 1), 1024)];
    let error = row_error(&run(&backend(2), &graph, &steps), &run(&Reference, &graph, &steps));
    assert!(error < 1e-4, "{error}");
}

#[test]
fn heads_of_any_even_size_work() {
    for cache_type in CacheType::ALL {
        let graph = attention_graph(attention_shape(4, 2, 42), Some(Pairing::Halves)).unwrap();
        let step = Step { spans: vec![attention_rows(70, 0, &[1, 0], 0)], ..Step::default() };
        let outcome = Trial::new(graph, cache_type, vec![step]).unwrap().run(&backend(2));
        assert!(outcome.passed(), "{cache_type}: {outcome}");
    }
}

#[test]
fn a_tied_matrix_loads_once_and_the_original_is_let_go() {
    let (weight, mut graph) = (random_weight(WeightType::Q8_0, 64, 64, 0).unwrap(), Graph::new());
    let x = graph.input(64).unwrap();
    graph.matmul(x, &weight).and_then(|x| graph.matmul(x, &weight)).unwrap();
    let reports = Mutex::new(Vec::new());
    let report = |loaded, total| reports.lock().unwrap().push((loaded, total));
    let _plan = backend(1).compile(&graph, &Limits::for_rows(1), &report).unwrap();
    drop(graph);
    assert_eq!(*reports.lock().unwrap(), [(64 * 68, 64 * 68)]);
    assert_eq!(Arc::strong_count(&weight), 1);
}

#[test]
fn impossible_requests_are_errors() {
    assert!(CpuBackend::new(&Options { threads: Some(0), ..Options::default() }).is_err());
    let compile = |graph: &Graph, rows| backend(1).compile(graph, &Limits::for_rows(rows), &|_, _| ()).err();
    let mut graph = Graph::new();
    assert!(matches!(compile(&graph, 1), Some(Error::Shape(_))));
    graph.input(usize::MAX / 8).unwrap();
    assert!(matches!(compile(&graph, 0), Some(Error::Shape(_))));
    assert!(matches!(compile(&graph, 9), Some(Error::OutOfMemory { .. })));
}

#[test]
fn the_machine_is_described() {
    let (backend, graph) = (backend(3), attention_graph(attention_shape(4, 2, 64), None).unwrap());
    let memory = backend.memory().unwrap();
    assert!(backend.name().contains("3 threads") && 0 < memory.free && memory.free <= memory.total);
    assert_eq!(CacheType::ALL.map(|cache_type| backend.footprint(&graph, cache_type).page), [32_768, 32_768, 17_408]);
}
