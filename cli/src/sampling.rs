//! The arguments that say how tokens are chosen.

use castiron::Settings;
use serde::Deserialize;

#[derive(clap::Args, Deserialize)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// The temperature; 0 is greedy
    #[arg(long, alias = "temperature", value_name = "T", allow_negative_numbers = true)]
    #[serde(alias = "temperature")]
    temp: Option<f32>,
    /// Keep so many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens until their probabilities add up to this
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Drop tokens less likely than this share of the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Divide the logits of tokens in the prompt or the reply by this; 1 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logits of tokens in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract this for each time that a token is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Find so many of the likeliest tokens beside each that is chosen
    #[arg(long, value_name = "N")]
    top_logprobs: Option<usize>,
}

impl SamplingArgs {
    /// `settings` with what was given in its place.
    pub fn over(&self, settings: Settings) -> Settings {
        Settings {
            temperature: self.temp.or(settings.temperature),
            top_k: self.top_k.or(settings.top_k),
            top_p: self.top_p.or(settings.top_p),
            min_p: self.min_p.or(settings.min_p),
            repetition_penalty: self.repetition_penalty.or(settings.repetition_penalty),
            presence_penalty: self.presence_penalty.or(settings.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(settings.frequency_penalty),
            top_logprobs: self.top_logprobs.unwrap_or(settings.top_logprobs),
            ..settings
        }
    }
}
