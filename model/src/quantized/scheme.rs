//! What a folder's `quantization_config` says that its tensors do not.
//!
//! Layers may differ in bits and groups, by rules that each library writes in its own way. The tensors' shapes show
//! the outcome, so those rules are not read.

use serde_json::{Map, Value, json};

use crate::{Result, folder::Folder, settings::Settings};

const CONFIG: &str = "quantization_config";

/// The library whose names and packing the tensors have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Gptq {
        /// The first checkpoint format stores each zero point less one.
        lowered_zeros: bool,
        symmetric: bool,
        /// Whether a matrix needs its `g_idx`.
        act_order: bool,
    },
    Awq,
    CompressedTensors {
        /// Whether every matrix has zero points.
        asymmetric: bool,
    },
    /// transformers' FP8 and MXFP4, and NVIDIA's ModelOpt, whose tensors say all.
    Floats,
}

pub(super) struct Scheme {
    pub method: Method,
    /// The rows and columns under one scale, wherever the settings give them. Shapes alone would be misread where the
    /// last group is short.
    pub groups: Vec<[usize; 2]>,
}

impl Scheme {
    /// `None` if the model is not quantized.
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        let text = folder.config.section("text_config")?;
        let sections = [(&folder.config, CONFIG), (&text, CONFIG), (&folder.config, "compression_config")];
        let Some((parent, key)) = sections.into_iter().find(|(parent, key)| parent.has(key)) else {
            return Self::read_own_file(folder);
        };
        let config = parent.section(key)?;
        if !config.has("quant_method") && config.has("quant_algo") {
            return model_opt(&config).map(Some);
        }
        Ok(Some(match config.required::<String>("quant_method")?.to_lowercase().as_str() {
            "gptq" => gptq(&config, &folder.settings("quantize_config.json")?)?,
            "awq" => awq(&config)?,
            "compressed-tensors" => compressed_tensors(&config)?,
            "fp8" | "fbgemm_fp8" => fp8(&config)?,
            "mxfp4" => Self { method: Method::Floats, groups: Vec::new() },
            "modelopt" if config.has("quantization") => model_opt(&config.section("quantization")?)?,
            "modelopt" => model_opt(&config)?,
            _ => return Err(config.unsupported("quant_method")),
        }))
    }

    /// Early versions of ModelOpt and AutoGPTQ left `config.json` as it was.
    fn read_own_file(folder: &Folder) -> Result<Option<Self>> {
        let nvidia = folder.settings("hf_quant_config.json")?;
        if nvidia.has("quantization") {
            return model_opt(&nvidia.section("quantization")?).map(Some);
        }
        let own = folder.settings("quantize_config.json")?;
        own.allow_only("quant_method", &[json!("gptq")])?;
        own.has("bits").then(|| gptq(&own, &own)).transpose()
    }
}

fn gptq(config: &Settings, own_file: &Settings) -> Result<Scheme> {
    let mut lowered_zeros = true;
    for settings in [own_file, config] {
        settings.allow_only("bits", &[4, 8])?;
        settings.allow_only("is_marlin_format", &[false])?;
        settings.allow_only("pack_dtype", &[json!("int32")])?;
        settings.forbid("adapter")?;
        for key in ["format", "checkpoint_format"] {
            settings.allow_only(key, &[json!("gptq"), json!("gptq_v2")])?;
            lowered_zeros = settings.optional::<String>(key)?.map_or(lowered_zeros, |format| format == "gptq");
        }
    }
    let symmetric = config.optional("sym")? == Some(true) && !config.has("dynamic");
    let act_order = config.optional("desc_act")? == Some(true) && !config.has("dynamic");
    Ok(Scheme {
        method: Method::Gptq { lowered_zeros, symmetric, act_order },
        groups: row_group(config)?.into_iter().collect(),
    })
}

fn awq(config: &Settings) -> Result<Scheme> {
    config.allow_only("bits", &[4])?;
    config.allow_only("zero_point", &[true])?;
    config.allow_only("backend", &[json!("autoawq"), json!("auto")])?;
    for key in ["version", "format", "checkpoint_format"] {
        config.allow_only(key, &[json!("gemm"), json!("GEMM")])?;
    }
    Ok(Scheme { method: Method::Awq, groups: row_group(config)?.into_iter().collect() })
}

fn compressed_tensors(config: &Settings) -> Result<Scheme> {
    let formats = [
        "dense",
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mixed-precision",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
    ]
    .map(String::from);
    config.allow_only("format", &formats)?;
    config.allow_only("transform_config", &[json!({})])?;
    config.section("sparsity_config")?.allow_only("format", &[json!("dense")])?;

    let (mut groups, mut asymmetric) = (Vec::new(), true);
    let kinds_of_layer = config.section("config_groups")?;
    for name in config.optional::<Map<String, Value>>("config_groups")?.unwrap_or_default().keys() {
        let layers = kinds_of_layer.section(name)?;
        let weights = layers.section("weights")?;
        layers.allow_only("format", &formats)?;
        weights.allow_only("num_bits", &[4, 8])?;
        weights.allow_only("type", &[json!("int"), json!("float")])?;
        weights.allow_only("strategy", &["tensor", "channel", "group", "block", "tensor_group"].map(String::from))?;
        asymmetric &= weights.optional("symmetric")? == Some(false);
        groups.extend(row_group(&weights)?);
        groups.extend(weights.optional::<[usize; 2]>("block_structure")?);
    }
    Ok(Scheme { method: Method::CompressedTensors { asymmetric }, groups })
}

fn fp8(config: &Settings) -> Result<Scheme> {
    config.allow_only("fmt", &[json!("e4m3")])?;
    let groups = config.optional::<[usize; 2]>("weight_block_size")?.into_iter().collect();
    Ok(Scheme { method: Method::Floats, groups })
}

fn model_opt(config: &Settings) -> Result<Scheme> {
    let algorithms = ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"];
    config.allow_only("quant_algo", &algorithms.map(String::from))?;
    Ok(Scheme { method: Method::Floats, groups: Vec::new() })
}

/// A size of -1 stands for a whole row.
fn row_group(settings: &Settings) -> Result<Option<[usize; 2]>> {
    Ok(settings.optional::<i64>("group_size")?.and_then(|size| Some([1, size.try_into().ok()?])))
}
