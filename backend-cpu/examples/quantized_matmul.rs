//! Multiplies by a quantized matrix with the graph alone: no model, tokenizer or engine.
//!
//! Run it with `cargo run -p castiron-cpu --example quantized_matmul`. Any other [`Backend`] takes the same graph.

use std::{error::Error, sync::Arc};

use castiron_cpu::{CpuBackend, Options};
use castiron_graph::{Backend, Bytes, Graph, Limits, Step, Weight, WeightType};

const OUTPUTS: usize = 4;
const INPUTS: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    // Each row of the matrix gives one output. A GGUF file's blocks could be used as they are.
    let matrix: Vec<f32> = (0..OUTPUTS * INPUTS).map(|index| (index as f32 * 0.1).sin()).collect();
    let weight_type = WeightType::Q8_0;
    let mut blocks = vec![0; OUTPUTS * weight_type.row_bytes(INPUTS).ok_or("rows must be whole blocks")?];
    weight_type.encode(&matrix, &mut blocks)?;
    let weight = Arc::new(Weight::new("example", weight_type, OUTPUTS, INPUTS, Bytes::new(blocks))?);

    let mut graph = Graph::new();
    let x = graph.input(INPUTS)?;
    graph.matmul(x, &weight)?;

    // One plan serves any number of rows up to its limit.
    let backend = CpuBackend::new(&Options::default())?;
    let mut plan = backend.compile(&graph, &Limits::for_rows(8), &|_loaded, _total| ())?;

    let rows: Vec<f32> = (0..2 * INPUTS).map(|index| (index as f32 * 0.1 + 1.0).sin()).collect();
    let products = plan.run(&Step::from_rows(rows.clone(), INPUTS))?.values;

    println!("on {}", backend.name());
    for (row, products) in rows.chunks(INPUTS).zip(products.chunks(OUTPUTS)) {
        let dot = |weights: &[f32]| weights.iter().zip(row).map(|(weight, x)| weight * x).sum::<f32>();
        println!("{weight_type} {products:8.3?}");
        println!("f32  {:8.3?}", matrix.chunks(INPUTS).map(dot).collect::<Vec<_>>());
    }
    Ok(())
}
