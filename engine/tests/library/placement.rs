//! A graph that is spread over several backends gives the logits of the whole.

use std::{fs, path::Path, sync::Arc};

use castiron::{
    Options,
    graph::{
        Backend, Error, Graph, Input, Limits, Part, Readback, Span, StateSlots, Step,
        placement::{Allowance, place},
    },
};
use castiron_cpu::CpuBackend;

fn cpu() -> Arc<dyn Backend> {
    Arc::new(CpuBackend::new(&castiron_cpu::Options { threads: Some(1), ..Default::default() }).unwrap())
}

fn families() -> impl Iterator<Item = (String, Graph)> {
    fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/families")).unwrap().map(|family| {
        let folder = family.unwrap().path();
        (folder.display().to_string(), castiron::load_graph(folder.join("hf"), &Options::default(), |_| ()).unwrap())
    })
}

fn limits() -> Limits {
    Limits { sequences: 2, pages: 2, window_pages: 2, states: 2, ..Limits::for_rows(64) }
}

/// Of a part of a prompt that has no outputs, of its rest beside another prompt, and of a token of each.
fn logits(graph: &Graph) -> Vec<f32> {
    let span = |sequence: u32, positions: std::ops::Range<u32>, outputs| Span {
        state: StateSlots { read: sequence, write: sequence },
        ..Span::new(
            Input::Tokens(positions.clone().map(|position| 7 + 3 * position + sequence).collect()),
            positions.start as usize,
            vec![sequence],
            outputs,
        )
    };
    let steps =
        [vec![span(0, 0..9, 0)], vec![span(0, 9..14, 2), span(1, 0..3, 1)], vec![span(1, 3..4, 1), span(0, 14..15, 1)]];
    let mut plan = cpu().compile(graph, &limits(), &|_, _| ()).unwrap();
    steps.into_iter().flat_map(|spans| plan.run(&Step { spans, readback: Readback::Values }).unwrap().values).collect()
}

fn parts(graph: &Graph) -> Vec<Part> {
    graph.guests().iter().map(|guest| guest.part).collect()
}

fn allowance(graph: &Graph, percent: u64) -> Allowance {
    Allowance { backend: cpu(), bytes: cpu().needs(graph, &limits()).unwrap() * percent / 100 }
}

#[test]
fn what_overflows_leaves_in_order_and_changes_no_logit() {
    let mut seen = Vec::new();
    for (name, graph) in families() {
        let expected = logits(&graph);
        assert!(place(&graph, &limits(), &allowance(&graph, 100), &[], Some(&cpu())).unwrap().guests().is_empty());
        for percent in [90, 60, 30, 5] {
            let device = allowance(&graph, percent);
            assert!(matches!(place(&graph, &limits(), &device, &[], None), Err(Error::OutOfMemory { .. })));
            // Layers that share a cache or an embedding cannot leave, nor can the last.
            let placed = match place(&graph, &limits(), &device, &[], Some(&cpu())) {
                Err(Error::OutOfMemory { .. }) if percent <= 30 => continue,
                placed => placed.unwrap(),
            };
            assert!(device.backend.needs(&placed, &limits()).unwrap() <= device.bytes, "{name} in {percent}%");
            assert!(parts(&placed).into_iter().filter(|part| ![Part::Output, Part::Layers].contains(part)).is_sorted());
            assert_eq!(logits(&placed), expected, "{name} in {percent}%: {:?}", placed.guests());
            seen.extend(parts(&placed));
        }
    }
    for part in [Part::Embedding, Part::Experts, Part::FeedForward, Part::Projection, Part::Output, Part::Layers] {
        assert!(seen.contains(&part), "{part:?}");
    }
}

#[test]
fn layers_spread_over_devices_that_may_overflow_too() {
    let (mut spread, mut nested) = (0, 0);
    for (name, graph) in families() {
        for percent in [100, 28] {
            let [first, others @ ..] = [(); 3].map(|()| allowance(&graph, percent));
            let Ok(placed) = place(&graph, &limits(), &first, &others, Some(&cpu())) else { continue };
            assert_eq!(logits(&placed), logits(&graph), "{name} in {percent}%: {:?}", placed.guests());
            spread += usize::from(percent == 100 && parts(&placed).contains(&Part::Layers));
            nested += placed.guests().iter().filter(|guest| !guest.outputs[0].1.guests().is_empty()).count();
        }
    }
    assert!(spread + 1 >= families().count() && nested > 0, "{spread} were spread, and {nested} overflowed");
}
