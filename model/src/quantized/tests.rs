//! The matrices of `fixtures/quantized`, against what their own libraries make of them.

use std::{collections::BTreeMap, fs, path::Path, sync::LazyLock};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Result, folder::Folder, tensor::Tensor};

#[derive(Deserialize)]
struct Case {
    config: Value,
    shape: Vec<usize>,
    r#type: String,
    /// Of each row with `2 + sin(column)`.
    products: Vec<f64>,
}

static CASES: LazyLock<BTreeMap<String, Case>> =
    LazyLock::new(|| serde_json::from_slice(&fixture("expected.json")).unwrap());

fn fixture(file: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/quantized").join(file)).unwrap()
}

/// A folder that holds one matrix, `x`, and may be edited before it is written.
#[derive(Clone)]
struct Draft {
    files: BTreeMap<&'static str, Value>,
    parts: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

impl Draft {
    fn of(case: &str) -> Self {
        let file = fixture("matrices.safetensors");
        let parts = SafeTensors::deserialize(&file).unwrap().tensors().into_iter().filter_map(|(name, view)| {
            let ending = name.strip_prefix(case).filter(|ending| ending.starts_with(['.', '_']))?;
            Some((format!("x{ending}"), (view.dtype(), view.shape().into(), view.data().into())))
        });
        Self {
            files: [("config.json", json!({"quantization_config": CASES[case].config}))].into(),
            parts: parts.collect(),
        }
    }

    fn set(mut self, path: &str, value: Value) -> Self {
        let config = &mut self.files.get_mut("config.json").unwrap()["quantization_config"];
        *path.split('.').fold(config, |section, key| &mut section[key]) = value;
        self
    }

    fn write(mut self, part: &str, bytes: &[u8]) -> Self {
        self.parts.get_mut(part).unwrap().2[..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn read(&self) -> Result<(Tensor, Vec<f32>)> {
        let folder = TempDir::new().unwrap();
        self.files.iter().for_each(|(name, json)| fs::write(folder.path().join(name), json.to_string()).unwrap());
        let views =
            self.parts.iter().map(|(name, part)| (name, TensorView::new(part.0, part.1.clone(), &part.2).unwrap()));
        fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
        let mut tensors = Folder::open(folder.path())?.tensors()?;
        let tensor = tensors.remove("x.weight").filter(|_| tensors.is_empty());
        let tensor = tensor.ok_or_else(|| crate::Error::Options("parts are left over".into()))?;
        Ok((tensor.clone(), tensor.decode()?))
    }

    #[track_caller]
    fn assert_is(&self, name: &str) {
        let (case, (tensor, weights)) = (&CASES[name], self.read().unwrap_or_else(|error| panic!("{name}: {error}")));
        assert_eq!((&tensor.shape, tensor.weight_type.name()), (&case.shape, &*case.r#type), "{name}");
        for (index, (row, expected)) in weights.chunks(*case.shape.last().unwrap()).zip(&case.products).enumerate() {
            let terms =
                row.iter().zip(0..).map(|(&weight, column)| f64::from(weight) * (2.0 + f64::from(column).sin()));
            let (found, length) = (terms.clone().sum::<f64>(), terms.map(|term| term * term).sum::<f64>().sqrt());
            assert!((found - expected).abs() < 1e-6 * length, "{name}, row {index}: {found} for {expected}");
        }
    }

    #[track_caller]
    fn assert_rejected(&self, cause: &str) {
        let message = self.read().err().expect(cause).to_string();
        assert!(message.contains(cause), "wanted {cause:?} in {message:?}");
    }
}

#[test]
fn every_matrix_is_its_own_librarys() {
    CASES.keys().for_each(|name| Draft::of(name).assert_is(name));
}

#[test]
fn any_rows_may_be_converted_alone() {
    for name in CASES.keys() {
        let bytes = Draft::of(name).read().unwrap().0.bytes;
        let part = bytes.len() / 7..bytes.len() * 6 / 7;
        assert_eq!(bytes.read(part.clone()).unwrap(), &bytes[part], "{name}");
    }
}

#[test]
fn only_act_order_reorders_columns() {
    for (name, case) in &*CASES {
        let columns = Draft::of(name).read().unwrap().0.columns;
        assert_eq!(columns.is_some(), case.config["desc_act"] == true, "{name}");
    }
}

#[test]
fn settings_are_found_wherever_libraries_put_them() {
    for (name, file, contents) in [
        ("awq", "config.json", json!({"text_config": {"quantization_config": CASES["awq"].config}})),
        ("w4a16", "config.json", json!({"compression_config": CASES["w4a16"].config})),
        ("gptq-v2", "quantize_config.json", json!({"bits": 4, "group_size": 64, "format": "gptq_v2"})),
        ("modelopt", "hf_quant_config.json", json!({"quantization": {"quant_algo": "NVFP4"}})),
    ] {
        let files = [("config.json", json!({})), (file, contents)].into();
        Draft { files, ..Draft::of(name) }.assert_is(name);
    }
}

#[test]
fn a_layer_may_differ_from_the_models_bits_and_groups() {
    Draft::of("gptq").set("bits", json!(8)).set("group_size", json!(32)).assert_is("gptq");
}

#[test]
fn compressed_tensors_may_have_act_order() {
    let (mut draft, plain) = (Draft::of("w4a16"), Draft::of("w4a16").read().unwrap().1);
    let groups = (0..256).flat_map(|column| i32::to_le_bytes(1 - column / 128)).collect();
    draft.parts.insert("x.weight_g_idx".into(), (Dtype::I32, vec![256], groups));
    draft.parts.get_mut("x.weight_scale").unwrap().2.chunks_mut(4).for_each(|scales| scales.rotate_left(2));
    assert_eq!(draft.read().unwrap().1, plain);
}

#[test]
fn a_scheme_that_is_not_implemented_is_named() {
    for (name, path, value) in [
        ("awq", "quant_method", json!("bitsandbytes")),
        ("awq", "version", json!("gemv")),
        ("awq", "zero_point", json!(false)),
        ("gptq", "bits", json!(3)),
        ("gptq", "checkpoint_format", json!("marlin")),
        ("w4a16", "format", json!("marlin-24")),
        ("w4a16", "transform_config", json!({"config_groups": {"u": {"type": "hadamard"}}})),
        ("w4a16", "sparsity_config.format", json!("sparse-24-bitmask")),
        ("w4a16", "config_groups.group_0.weights.num_bits", json!(2)),
        ("fp8", "fmt", json!("e5m2")),
        ("modelopt", "quant_algo", json!("W4A8_AWQ")),
    ] {
        let cause = format!("quantization_config.{path} = {value} is not supported");
        Draft::of(name).set(path, value).assert_rejected(&cause);
    }
}

#[test]
fn contents_that_contradict_the_settings_are_errors() {
    Draft::of("gptq").write("x.g_idx", &7i32.to_le_bytes()).assert_rejected("g_idx does not make groups of 128");
    Draft::of("gptq-short").set("checkpoint_format", json!("gptq_v2")).assert_rejected("a zero point of 7");
    Draft::of("w4a16-32").write("x.weight_scale", &[0x80, 0x42]).assert_rejected("Q4_0 cannot hold the scale");
    Draft::of("nvfp4").write("x.weight_scale", &[0x7f]).assert_rejected("the scale 0x7f");
}

#[test]
fn a_missing_part_is_never_overlooked() {
    for name in CASES.keys() {
        let whole = Draft::of(name);
        for part in whole.parts.keys().filter(|part| !part.ends_with("input_scale")) {
            let mut draft = whole.clone();
            draft.parts.remove(part);
            let harmless = part == "x.g_idx" && CASES[name].config["desc_act"] == false;
            assert_eq!(draft.read().is_ok(), harmless, "{name} without {part}");
        }
    }
}

#[test]
fn a_part_of_any_other_shape_causes_no_panic() {
    for name in CASES.keys() {
        let whole = Draft::of(name);
        for (part, (dtype, shape, bytes)) in &whole.parts {
            let (len, last) = (shape.iter().product::<usize>(), shape.last().copied().unwrap_or(1));
            for shape in [vec![], vec![0, 0], vec![len], vec![last, len / last], vec![1, last], vec![len / last, 1]] {
                let mut draft = whole.clone();
                let bytes = bytes[..bytes.len() / len * shape.iter().product::<usize>()].into();
                draft.parts.insert(part.clone(), (*dtype, shape, bytes));
                if let Ok((tensor, weights)) = draft.read() {
                    assert_eq!(Some(tensor.bytes.len()), tensor.weight_type.row_bytes(weights.len()), "{name}, {part}");
                }
            }
        }
    }
}
