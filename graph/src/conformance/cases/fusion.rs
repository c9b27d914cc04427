//! Graphs that the fusion pass turns into each kind of matmul stage, and into sums with a norm.

use super::{ROW_COUNTS, Table, changed_rows, matmul::same_bits, plain_rows, scale};
use crate::{
    Graph, Result, Value,
    WeightType::{self, BF16, F16, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0},
    conformance::graphs::{add_bias, feed_forward, graph_on, normalize, project},
};

pub(super) fn add(table: &mut Table) {
    table.case("fusion/norm", || {
        let graph = graph_on(768, |graph, x| normalize(graph, x).and_then(|x| project(graph, x, Q4_K, 163)))?;
        changed_rows(graph, &ROW_COUNTS, |index, row| scale(row, [1.0, 1e-3, 1e6][index % 3]))
    });
    for (name, bias, residual) in [("bias", true, false), ("residual", false, true), ("bias_residual", true, true)] {
        table.case(format!("fusion/{name}"), move || {
            let graph = graph_on(288, |graph, x| {
                let product = project(graph, x, Q8_0, 288)?;
                let product = if bias { add_bias(graph, product, 0.0)? } else { product };
                if residual { graph.add(x, product) } else { Ok(product) }
            })?;
            plain_rows(graph, &ROW_COUNTS)
        });
    }
    table.case("fusion/merged/Q4_K+Q4_K+Q6_K", || {
        plain_rows(graph_on(512, |graph, x| merged(graph, x, &[Q4_K, Q4_K, Q6_K]))?, &ROW_COUNTS)
    });
    table.case("fusion/merged/Q5_0+F16+Q8_0+Q5_0", || {
        plain_rows(graph_on(576, |graph, x| merged(graph, x, &[Q5_0, F16, Q8_0, Q5_0]))?, &ROW_COUNTS)
    });
    for (types, width, hidden) in
        [([Q4_K, Q4_K, Q6_K], 512, 768), ([Q5_0, Q8_0, Q4_0], 576, 352), ([Q8_0, BF16, F16], 96, 75)]
    {
        let (name, graph) = (types.map(WeightType::name).join("+"), move || block(types, width, hidden));
        table.case(format!("fusion/gate/{name}"), move || {
            // The residual must not drown the products.
            changed_rows(graph()?, &ROW_COUNTS, |_, row| scale(row, 0.1))
        });
        table.case(format!("fusion/gate/{name}/same_bits"), move || same_bits(graph()?));
    }
    for (terms, width) in [(1, 101), (2, 2814)] {
        let graph = move || graph_on(width, |graph, x| norm_sum(graph, x, terms));
        table.case(format!("fusion/norm_sum/{terms}"), move || {
            changed_rows(graph()?, &[1, 11], |index, row| scale(row, [1.0, 1e-3, 30.0][index % 3]))
        });
        table.case(format!("fusion/norm_sum/{terms}/same_bits"), move || same_bits(graph()?));
    }
}

/// The end of a Gemma block: of one term, or of two and with a factor.
fn norm_sum(graph: &mut Graph, x: Value, terms: usize) -> Result<Value> {
    let mut branch = add_bias(graph, x, 0.0)?;
    if terms == 2 {
        let other = graph.mul(x, x)?;
        let (first, second) = (normalize(graph, branch)?, normalize(graph, other)?);
        branch = graph.add(first, second)?;
    }
    let sum = normalize(graph, branch).and_then(|normed| graph.add(x, normed))?;
    if terms == 2 { graph.scale(sum, 0.7) } else { Ok(sum) }
}

/// A norm, then matrices of unlike heights, the last with a bias. Further matmuls bring them to one width to be added.
fn merged(graph: &mut Graph, x: Value, types: &[WeightType]) -> Result<Value> {
    let normed = normalize(graph, x)?;
    let mut sum = project(graph, normed, types[0], 200)?;
    for (index, &weight_type) in types.iter().enumerate().skip(1) {
        let product = project(graph, normed, weight_type, [72, 96][index % 2])?;
        let product = if index + 1 == types.len() { add_bias(graph, product, 0.0)? } else { product };
        let widened = project(graph, product, F16, 200)?;
        sum = graph.add(sum, widened)?;
    }
    Ok(sum)
}

/// A transformer's feed-forward block, with its norm and residual.
fn block(types: [WeightType; 3], width: usize, hidden: usize) -> Result<Graph> {
    graph_on(width, |graph, x| {
        let normed = normalize(graph, x)?;
        let fed = feed_forward(graph, normed, types, hidden)?;
        graph.add(fed, x)
    })
}
