//! How one request generates.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
};

use castiron_graph::{Sampling, Shaping};

use crate::{Error, Grammar, Result, SamplingDefaults};

/// For a model that recommends none.
const DEFAULT_TEMPERATURE: f32 = 0.7;
/// Below this a temperature is zero in effect, and dividing by it might overflow.
const LEAST_TEMPERATURE: f32 = 1e-6;

/// How one request generates. Write `Settings { seed, ..Settings::default() }`, as more fields will come.
///
/// A sampling setting that is `None` takes [the model's own](crate::Model::sampling_defaults), and failing that is off.
/// They apply in the order of the fields, from `logit_bias` to `min_p`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The most tokens to generate. By default, until the model stops or the context is full.
    pub max_tokens: Option<usize>,
    /// The answer ends before the first of these that it contains: up to 64, of up to 1,024 bytes each. Thinking and
    /// tool calls are not searched.
    pub stop: Vec<String>,
    /// The form that the answer must have. It rules tokens out before any other setting applies.
    pub grammar: Option<Grammar>,
    /// What is added to the logits of up to 4,096 tokens. Negative infinity bans one, as is done to those that the
    /// model suppresses.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Divides the positive logits of tokens in the prompt or the reply, and multiplies the negative ones. One is off.
    pub repetition_penalty: Option<f32>,
    /// Is subtracted from the logits of tokens in the reply.
    pub presence_penalty: Option<f32>,
    /// Is subtracted for each time that a token is in the reply.
    pub frequency_penalty: Option<f32>,
    /// Divides the logits. Zero always takes the likeliest token. It is 0.7 for a model that has none of its own.
    pub temperature: Option<f32>,
    /// Keeps so many of the likeliest tokens. Zero is off.
    pub top_k: Option<usize>,
    /// Keeps the likeliest tokens, until their probabilities add up to this. One is off.
    pub top_p: Option<f32>,
    /// Drops tokens that are less likely than this share of the likeliest. Zero is off.
    pub min_p: Option<f32>,
    /// The same seed gives the same tokens. By default each request draws its own.
    pub seed: Option<u64>,
    /// How many of the likeliest tokens to report beside each one that is chosen, up to 20.
    pub top_logprobs: usize,
    /// Goes on past the tokens that end a text or a turn.
    pub ignore_end: bool,
    /// Takes the prompt's start from the cache if an earlier request left it there, and leaves its own. That can change
    /// the last bits of the logits. On by default.
    pub reuse_prefix: bool,
    /// When the reply repeats earlier text, guesses how it goes on and checks several tokens in a step. That never
    /// changes the result. On by default.
    pub speculate: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_tokens: None,
            stop: Vec::new(),
            grammar: None,
            logit_bias: BTreeMap::new(),
            repetition_penalty: None,
            presence_penalty: None,
            frequency_penalty: None,
            temperature: None,
            top_k: None,
            top_p: None,
            min_p: None,
            seed: None,
            top_logprobs: 0,
            ignore_end: false,
            reuse_prefix: true,
            speculate: true,
        }
    }
}

impl Settings {
    /// The likeliest token each time, with no penalties, up to `max_tokens` of them.
    pub fn greedy(max_tokens: usize) -> Self {
        Self {
            max_tokens: Some(max_tokens),
            repetition_penalty: Some(1.0),
            presence_penalty: Some(0.0),
            frequency_penalty: Some(0.0),
            temperature: Some(0.0),
            ..Self::default()
        }
    }

    /// How a model with these defaults and so many logits chooses the tokens after `prompt`.
    pub(crate) fn resolve(&self, own: &SamplingDefaults, width: usize, prompt: &[u32]) -> Result<(Sampling, Shaping)> {
        let temperature = self.temperature.or(own.temperature).unwrap_or(DEFAULT_TEMPERATURE);
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::Option(format!("the temperature is {temperature}; use zero or more")));
        }
        if let Some(&token) = self.logit_bias.keys().find(|&&token| token as usize >= width) {
            return Err(Error::UnknownToken { token, vocabulary: width });
        }
        let (off, finite) = (Shaping::default(), |bias: f32| if bias < -1e9 { -1e9 } else { bias });
        let suppressed = own.suppressed.iter().filter(|&&token| (token as usize) < width);
        let mut biases: BTreeMap<_, _> = suppressed.map(|&token| (token, f32::NEG_INFINITY)).collect();
        biases.extend(&self.logit_bias);
        let mut shaping = Shaping {
            biases: biases.into_iter().map(|(token, bias)| (token, finite(bias))).collect(),
            repetition: self.repetition_penalty.or(own.repetition_penalty).unwrap_or(off.repetition),
            presence: self.presence_penalty.or(own.presence_penalty).unwrap_or(off.presence),
            frequency: self.frequency_penalty.or(own.frequency_penalty).unwrap_or(off.frequency),
            top_k: self.top_k.or(own.top_k).unwrap_or(off.top_k),
            top_p: self.top_p.or(own.top_p).unwrap_or(off.top_p),
            min_p: self.min_p.or(own.min_p).unwrap_or(off.min_p),
            likeliest: self.top_logprobs,
            ..Shaping::default()
        };
        shaping.problem(width).map_or(Ok(()), |problem| Err(Error::Option(problem)))?;
        if shaping.repetition != off.repetition {
            shaping.seen = prompt.iter().map(|&token| (token, 0)).collect();
            shaping.seen.sort_unstable();
            shaping.seen.dedup();
        }
        if temperature < LEAST_TEMPERATURE || shaping.top_k == 1 {
            return Ok((
                Sampling::default(),
                Shaping { top_k: off.top_k, top_p: off.top_p, min_p: off.min_p, ..shaping },
            ));
        }
        Ok((Sampling { temperature, seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(())) }, shaping))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_the_callers_or_else_the_models_or_else_off() {
        let mut own = SamplingDefaults::default();
        let (sampling, shaping) = Settings::default().resolve(&own, 9, &[1]).unwrap();
        assert_eq!((sampling.temperature, shaping), (0.7, Shaping::default()));

        (own.temperature, own.top_k, own.top_p, own.repetition_penalty) = (Some(0.6), Some(20), Some(0.9), Some(1.1));
        let (sampling, shaping) =
            Settings { top_k: Some(0), ..Settings::default() }.resolve(&own, 9, &[5, 1, 5]).unwrap();
        assert_eq!((sampling.temperature, shaping.top_k, shaping.top_p), (0.6, 0, 0.9));
        assert_eq!((shaping.repetition, shaping.seen), (1.1, vec![(1, 0), (5, 0)]));
        assert_eq!(Settings::greedy(1).resolve(&own, 9, &[1]).unwrap(), Default::default());

        own.suppressed = vec![2, 3, 9];
        let settings = Settings { logit_bias: [(3, 1.0)].into(), ..Settings::greedy(1) };
        assert_eq!(settings.resolve(&own, 9, &[1]).unwrap().1.biases, [(2, -1e9), (3, 1.0)]);
    }
}
