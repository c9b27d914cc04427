//! Token choice on the host, as [`Sampling`] and [`Shaping`] specify it.

mod shaping;

use std::borrow::Cow;

use crate::{Choice, Row, Sampling, Shaping};

/// The increment of SplitMix64.
const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// Above the noise of the smallest `u`, which is `24 ln 2`.
const NOISE_BOUND: f32 = 16.7;

/// The SplitMix64 finalizer.
fn mix(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Number `index` of the SplitMix64 stream that starts at `seed`.
pub(crate) fn draw(seed: u64, index: usize) -> u64 {
    mix(seed.wrapping_add((index as u64).wrapping_add(1).wrapping_mul(GOLDEN_GAMMA)))
}

impl Row<'_> {
    /// The token that this output row's logits give.
    pub fn token(&self, logits: &[f32]) -> u32 {
        let (sampling, logits) = (self.span.sampling, self.adjusted(logits));
        let floor = self.span.shaping.as_ref().map(|shaping| shaping.floor(&logits, sampling.temperature));
        sampling.token_from(&logits, floor.unwrap_or(f32::NEG_INFINITY), self.position)
    }

    /// Its logits after any mask, biases and penalties.
    pub(crate) fn adjusted<'a>(&self, logits: &'a [f32]) -> Cow<'a, [f32]> {
        let adjusts = |shaping: &&Shaping| shaping.mask.is_some() || !shaping.biases.is_empty() || shaping.penalizes();
        let Some(shaping) = self.span.shaping.as_deref().filter(adjusts) else { return logits.into() };
        let tokens = self.span.input.tokens();
        let fresh =
            tokens.get((tokens.len() + 1).saturating_sub(self.span.outputs)..=self.position - self.span.position);
        shaping.adjust(logits, fresh.unwrap_or_default()).into()
    }

    /// What it reports beside a choice from these logits.
    pub fn likeliest(&self, logits: &[f32], choice: Choice) -> Vec<Choice> {
        let count = self.span.shaping.as_ref().map_or(0, |shaping| shaping.likeliest);
        let mut best = if count == 0 { Vec::new() } else { shaping::best(logits, count) };
        best.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        let logprob = |logit: f32| choice.logprob + (logit - logits[choice.token as usize]);
        best.into_iter().map(|(token, logit)| Choice { token, logprob: logprob(logit) }).collect()
    }
}

impl Sampling {
    /// The token for the row at `position`, among the logits from `floor` up and the largest. A NaN never wins.
    pub(crate) fn token_from(&self, logits: &[f32], floor: f32, position: usize) -> u32 {
        let top = largest(logits);
        let greedy = logits.iter().position(|&logit| logit == top).unwrap_or(0);
        if self.temperature == 0.0 || logits.is_empty() {
            return greedy as u32;
        }
        let (mut best, mut best_score) = (greedy, self.score(top, position, greedy));
        for (token, &logit) in logits.iter().enumerate() {
            // Most of a vocabulary cannot win under any noise, and is spared the logarithms.
            if logit >= floor && logit / self.temperature + NOISE_BOUND >= best_score {
                let score = self.score(logit, position, token);
                if score > best_score || (score == best_score && token < best) {
                    (best, best_score) = (token, score);
                }
            }
        }
        best as u32
    }

    /// The quantity whose largest is chosen.
    pub fn score(&self, logit: f32, position: usize, token: usize) -> f32 {
        if self.temperature == 0.0 {
            return logit;
        }
        let uniform = ((draw(draw(self.seed, position), token) >> 41) as f32 + 0.5) / (1 << 23) as f32;
        logit / self.temperature - (-(-uniform).ln_1p()).ln()
    }
}

impl Choice {
    /// A token with its log-probability under `logits`, which is NaN unless all are finite and the token is among them.
    pub fn new(logits: &[f32], token: u32) -> Self {
        let top = largest(logits);
        let total: f64 = logits.iter().map(|&logit| f64::from((logit - top).exp())).sum();
        let logit = logits.get(token as usize).filter(|_| logits.iter().all(|logit| logit.is_finite()));
        Self { token, logprob: logit.map_or(f32::NAN, |logit| (f64::from(logit - top) - total.ln()) as f32) }
    }
}

fn largest(logits: &[f32]) -> f32 {
    // Independent lanes, so that the loop vectorises.
    let (runs, rest) = logits.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for run in runs {
        lanes.iter_mut().zip(run).for_each(|(top, &logit)| *top = if logit > *top { logit } else { *top });
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Sampling {
        fn token(&self, logits: &[f32], position: usize) -> u32 {
            self.token_from(logits, f32::NEG_INFINITY, position)
        }

        fn choose(&self, logits: &[f32], position: usize) -> Choice {
            Choice::new(logits, self.token(logits, position))
        }
    }

    #[test]
    fn the_stream_is_splitmix64() {
        assert_eq!([draw(0, 0), draw(0, 1)], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn greedy_takes_the_lowest_of_the_largest() {
        let choice = Sampling::default().choose(&[-100.0, 3.0, 3.0], 0);
        assert_eq!(choice.token, 1);
        assert!((choice.logprob - 0.5f32.ln()).abs() < 1e-6);
    }

    #[test]
    fn choices_follow_the_softmax() {
        let (sampling, logits) = (Sampling { temperature: 2.0, seed: 7 }, [0.1f32, 0.6, 0.3].map(|p| 2.0 * p.ln()));
        let mut counts = [0i32; 3];
        (0..20_000).for_each(|position| counts[sampling.token(&logits, position) as usize] += 1);
        assert!(
            counts.iter().zip([2_000, 12_000, 6_000]).all(|(count, mean)| (count - mean).abs() < 250),
            "{counts:?}"
        );
    }

    #[test]
    fn skipping_hopeless_tokens_changes_no_choice() {
        let logits: Vec<f32> = (0..500).map(|token| (draw(1, token) % 4000) as f32 / 100.0).collect();
        let sampling = Sampling { temperature: 0.9, seed: u64::MAX };
        for position in 0..100 {
            let score = |token: &usize| sampling.score(logits[*token], position, *token);
            let best = (0..logits.len()).max_by(|a, b| score(a).total_cmp(&score(b)));
            assert_eq!(Some(sampling.token(&logits, position) as usize), best);
        }
    }

    #[test]
    fn a_logit_that_is_not_finite_gives_nan_and_a_token_in_range() {
        for temperature in [0.0, 1.0] {
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                for logits in [[1.0, bad], [bad, bad]] {
                    let choice = Sampling { temperature, seed: 0 }.choose(&logits, 0);
                    assert!(choice.token < 2 && choice.logprob.is_nan());
                }
            }
        }
    }
}
