//! How a model's makers recommend sampling from it.

use std::ops::RangeInclusive;

use crate::{Result, folder::Folder, gguf::Field, settings::Settings, source::Source};

const GGUF_SECTION: &str = "general.sampling";
const GGUF_SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
const TOP_K: &str = "top_k";

/// A model's own sampling settings, from `generation_config.json` or GGUF's `general.sampling` keys. `None` is a
/// setting that it leaves open.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingDefaults {
    /// Divides the logits. Zero always takes the likeliest token.
    pub temperature: Option<f32>,
    /// Keeps so many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the likeliest tokens, until their probabilities add up to this.
    pub top_p: Option<f32>,
    /// Drops tokens that are less likely than this share of the likeliest.
    pub min_p: Option<f32>,
    /// Divides the positive logits of tokens that have occurred, and multiplies the negative ones.
    pub repetition_penalty: Option<f32>,
    /// Is subtracted from the logits of tokens that have been generated.
    pub presence_penalty: Option<f32>,
    /// Is subtracted from a token's logit for each time that it has been generated.
    pub frequency_penalty: Option<f32>,
    /// Tokens that are never to be chosen, such as those that stand for images.
    pub suppressed: Vec<u32>,
}

/// A setting that is a real number.
struct Real<'a> {
    value: &'a mut Option<f32>,
    folder_key: &'static str,
    gguf_key: &'static str,
    range: RangeInclusive<f32>,
}

impl SamplingDefaults {
    pub(crate) fn read(source: &Source) -> Result<Self> {
        match source {
            Source::Gguf(file) => Ok(Self {
                suppressed: file.ids(GGUF_SUPPRESSED)?,
                ..Self::parse(&file.metadata.section(GGUF_SECTION)?, |real| real.gguf_key)?
            }),
            Source::Folder(folder) => Self::of_folder(folder),
        }
    }

    pub(crate) fn of_folder(folder: &Folder) -> Result<Self> {
        let settings = folder.settings("generation_config.json")?;
        let defaults = Self::parse(&settings, |real| real.folder_key)?;
        // transformers saves no setting that has its default value.
        let temperature = match settings.optional("do_sample")? {
            Some(false) => Some(0.0),
            Some(true) => defaults.temperature.or(Some(1.0)),
            None => defaults.temperature,
        };
        Ok(Self { temperature, suppressed: settings.optional("suppress_tokens")?.unwrap_or_default(), ..defaults })
    }

    pub(crate) fn export(mut self) -> Vec<(String, Field)> {
        let ids = Vec::from_iter(self.suppressed.iter().filter_map(|&id| i32::try_from(id).ok()));
        let suppressed = (!ids.is_empty()).then(|| (GGUF_SUPPRESSED.into(), ids.into()));
        let top_k = self.top_k.and_then(|count| i32::try_from(count).ok()).map(|count| (TOP_K, count.into()));
        let reals = self.reals().into_iter().filter_map(|real| Some((real.gguf_key, (*real.value)?.into())));
        top_k
            .into_iter()
            .chain(reals)
            .map(|(key, field)| (format!("{GGUF_SECTION}.{key}"), field))
            .chain(suppressed)
            .collect()
    }

    fn parse(settings: &Settings, key_of: fn(&Real) -> &'static str) -> Result<Self> {
        // Zero and -1 both turn it off.
        let top_k = settings.optional::<i64>(TOP_K)?.filter(|&count| count > 0).map(|count| count as usize);
        let mut defaults = Self { top_k, ..Self::default() };
        for real in defaults.reals() {
            let key = key_of(&real);
            *real.value = settings.optional(key)?;
            if let Some(value) = real.value.filter(|value| !real.range.contains(value)) {
                return Err(settings.invalid(key, format!("{value} is out of range")));
            }
        }
        Ok(defaults)
    }

    fn reals(&mut self) -> [Real<'_>; 6] {
        let real = |value, folder_key, gguf_key, range| Real { value, folder_key, gguf_key, range };
        [
            real(&mut self.temperature, "temperature", "temp", 0.0..=f32::MAX),
            real(&mut self.top_p, "top_p", "top_p", 0.0..=1.0),
            real(&mut self.min_p, "min_p", "min_p", 0.0..=1.0),
            real(&mut self.repetition_penalty, "repetition_penalty", "penalty_repeat", f32::MIN_POSITIVE..=f32::MAX),
            real(&mut self.presence_penalty, "presence_penalty", "penalty_present", f32::MIN..=f32::MAX),
            real(&mut self.frequency_penalty, "frequency_penalty", "penalty_freq", f32::MIN..=f32::MAX),
        ]
    }
}
