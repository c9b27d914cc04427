//! Mixes of types, and the GGUF files that are written with them.

use std::{collections::BTreeMap, fs, path::Path, sync::Mutex};

use castiron_graph::{Graph, WeightType, WeightType::*};
use castiron_model::{LoadOptions, ModelFile, Result, mix_named};
use castiron_quant::Columns;
use rayon::ThreadPoolBuilder;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{assert_continues, copy_folder, edited_folder, expected, fixture, graph_of};

fn write(model: impl AsRef<Path>, out: &Path, mix: WeightType) -> Result<u64> {
    ModelFile::open(model)?.write_gguf(out, "tiny", mix, &|_, _| ())
}

/// A Llama of eight layers with four heads to a value head.
fn llama_of_width(width: usize) -> TempDir {
    let folder = edited_folder("llama", "config.json", |config| {
        let sizes =
            json!({"hidden_size": width, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 4});
        config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    });
    let layer = [
        ("input_layernorm", vec![width]),
        ("post_attention_layernorm", vec![width]),
        ("self_attn.q_proj", vec![256, width]),
        ("self_attn.k_proj", vec![64, width]),
        ("self_attn.v_proj", vec![64, width]),
        ("self_attn.o_proj", vec![width, 256]),
        ("mlp.gate_proj", vec![256, width]),
        ("mlp.up_proj", vec![256, width]),
        ("mlp.down_proj", vec![width, 256]),
    ];
    let layers = (0..8).flat_map(|index| layer.clone().map(|(name, shape)| (format!("layers.{index}.{name}"), shape)));
    let weights = BF16.random_blocks(320 * width, 0);
    let tensors =
        layers.chain([("embed_tokens".into(), vec![320, width]), ("norm".into(), vec![width])]).map(|(name, shape)| {
            let bytes = &weights[..2 * shape.iter().product::<usize>()];
            (format!("model.{name}.weight"), TensorView::new(Dtype::BF16, shape, bytes).unwrap())
        });
    fs::write(folder.path().join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    folder
}

fn quantized(model: impl AsRef<Path>, mix: WeightType) -> Graph {
    ModelFile::open(model).unwrap().graph(&LoadOptions { quantize: Some(mix) }).unwrap()
}

/// Each matrix's type, and its rows in sorted order, since GGUF reorders some.
fn matrices(graph: &Graph) -> Vec<(WeightType, Vec<&[u8]>)> {
    let weights = graph.nodes().iter().flat_map(|node| node.op.weights());
    let sorted = weights.map(|weight| {
        let mut rows: Vec<_> = weight.bytes().chunks(weight.row_bytes()).collect();
        rows.sort();
        (weight.weight_type(), rows)
    });
    sorted.collect()
}

#[test]
fn each_mix_favours_some_matrices_and_falls_back_for_short_rows() {
    // The tied embedding counts twice.
    for (name, width, counts) in [
        ("q8_0", 256, &[(Q8_0, 58)][..]),
        ("Q6_K", 256, &[(Q6_K, 58)]),
        ("Q5_K_M", 256, &[(Q5_K, 48), (Q6_K, 10)]),
        ("Q4_K_M", 256, &[(Q4_K, 48), (Q6_K, 10)]),
        ("Q4_0", 256, &[(Q4_0, 56), (Q6_K, 2)]),
        ("IQ4_XS", 256, &[(IQ4_XS, 47), (Q5_K, 9), (Q6_K, 2)]),
        ("Q4_K", 96, &[(Q5_0, 36), (Q8_0, 6), (Q4_K, 12), (Q6_K, 4)]),
        ("IQ4_XS", 96, &[(IQ4_NL, 32), (Q5_1, 8), (Q8_0, 2), (IQ4_XS, 15), (Q5_K, 1)]),
        ("Q4_0", 40, &[(BF16, 42), (Q4_0, 16)]),
    ] {
        let (graph, mut found) = (quantized(llama_of_width(width), mix_named(name).unwrap()), BTreeMap::new());
        for weight in graph.nodes().iter().flat_map(|node| node.op.weights()) {
            *found.entry(weight.weight_type()).or_insert(0) += 1;
        }
        assert_eq!(found, counts.iter().copied().collect(), "{name}, {width} wide");
    }
}

#[test]
fn a_file_holds_what_quantizing_at_load_gives() {
    let (wide, folder) = (llama_of_width(256), TempDir::new().unwrap());
    let families = ["gemma3", "gemma4-e", "gemma4-moe", "gpt-oss", "mixtral", "phi3", "qwen2", "qwen3-moe"];
    let models = families
        .iter()
        .flat_map(|family| ["hf", "model.gguf"].map(|file| fixture(&format!("families/{family}/{file}"))));
    for (index, model) in models.chain([fixture("families/qwen3.5/model.gguf"), wide.path().into()]).enumerate() {
        let out = folder.path().join(format!("{index}.gguf"));
        write(&model, &out, Q4_K).unwrap();
        // Routers are F32 in a file.
        let in_blocks = |(each, _): &(WeightType, _)| !each.is_float();
        let (loaded, written) = (quantized(&model, Q4_K), graph_of(&out));
        let [loaded, written] = [&loaded, &written].map(|graph| matrices(graph).into_iter().filter(in_blocks));
        assert!(loaded.eq(written), "{}", model.display());
    }
}

#[test]
fn the_number_of_threads_does_not_change_a_file() {
    let (model, folder) = (llama_of_width(512), TempDir::new().unwrap());
    let [alone, together] = [1, 7].map(|threads| {
        let (pool, out) = (ThreadPoolBuilder::new().num_threads(threads), folder.path().join(threads.to_string()));
        pool.build().unwrap().install(|| write(model.path(), &out, Q8_0)).unwrap();
        fs::read(out).unwrap()
    });
    assert!(alone == together);
}

#[test]
fn matrices_are_encoded_by_the_importance_of_their_columns() {
    let model = llama_of_width(96);
    let graphs = [graph_of(&model), quantized(&model, Q4_0)];
    let [floats, blocks] = graphs.each_ref().map(|graph| graph.nodes().iter().flat_map(|node| node.op.weights()));
    for (floats, blocks) in floats.zip(blocks) {
        let (mut values, mut columns) = (vec![0.0; floats.bytes().len() / 2], Columns::new(floats.row_bytes() / 2));
        BF16.decode(floats.bytes(), &mut values);
        columns.add(&values);
        let importance: Vec<_> = columns.importance().into_iter().cycle().take(values.len()).collect();
        let mut expected = vec![0; blocks.bytes().len()];
        blocks.weight_type().encode_by_importance(&values, &importance, &mut expected).unwrap();
        assert!(expected == blocks.bytes()[..], "{}", blocks.name());
    }
}

#[test]
fn a_file_is_the_same_model_with_the_same_tokenizer() {
    for (name, source) in [("llama", "hf"), ("llama-spm", "hf"), ("llama-spm", "model.gguf")] {
        let (folder, expected) = (TempDir::new().unwrap(), expected(name));
        let (out, reports) = (folder.path().join("out.gguf"), Mutex::new(Vec::new()));
        let report = |done, total| {
            assert!(!out.exists(), "a kill now would leave a file that looks whole");
            reports.lock().unwrap().push((done, total));
        };
        let size =
            ModelFile::open(fixture(name).join(source)).unwrap().write_gguf(&out, "tiny", Q8_0, &report).unwrap();
        let reports = reports.into_inner().unwrap();
        assert!(reports.is_sorted() && reports.last() == Some(&(size, size)) && out.metadata().unwrap().len() == size);

        assert_continues(&graph_of(&out), &expected.raw, 1e-3);
        let model = ModelFile::open(&out).unwrap();
        let (tokenizer, template) = (model.tokenizer().unwrap(), model.chat_template().unwrap().unwrap());
        let tokens = template.encode(&tokenizer, &expected.conversation.messages, &Default::default()).unwrap();
        assert_eq!(tokens, expected.conversation.tokens);
    }
}

#[test]
fn a_failure_leaves_nothing_behind() {
    let broken = copy_folder("llama");
    let mut weights = fs::read(broken.path().join("model.safetensors")).unwrap();
    let middle = weights.len() / 4 * 2;
    weights[middle..][..2].fill(0xff);
    fs::write(broken.path().join("model.safetensors"), weights).unwrap();

    let folder = TempDir::new().unwrap();
    for (model, out, mix, cause) in [
        (broken.path().into(), "out.gguf", Q4_K, "is NaN"),
        (fixture("llama/model.gguf"), "out.gguf", Q4_0, "is quantized already"),
        (fixture("llama/hf"), "out.gguf", Q2_K, "cannot quantize to Q2_K"),
        (fixture("llama/hf"), "absent/out.gguf", Q4_0, "out.gguf: "),
    ] {
        let message = write(model, &folder.path().join(out), mix).unwrap_err().to_string();
        assert!(message.contains(cause), "wanted {cause:?} in {message:?}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn no_file_is_replaced() {
    let folder = TempDir::new().unwrap();
    let (input, late) = (folder.path().join("in.gguf"), folder.path().join("late.gguf"));
    fs::copy(fixture("llama-spm/model.gguf"), &input).unwrap();
    assert!(write(&input, &input, Q8_0).unwrap_err().to_string().contains("in.gguf: it exists already"));
    assert!(fs::read(&input).unwrap() == fs::read(fixture("llama-spm/model.gguf")).unwrap());

    let meanwhile = |_, _| fs::write(&late, "another's").unwrap();
    assert!(ModelFile::open(&input).unwrap().write_gguf(&late, "tiny", Q8_0, &meanwhile).is_err());
    assert_eq!(
        (fs::read_to_string(&late).unwrap(), folder.path().read_dir().unwrap().count()),
        ("another's".into(), 2)
    );
}
