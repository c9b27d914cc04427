//! [`Shaping`] on the host. Nothing here sorts the vocabulary.

use super::largest;
use crate::Shaping;

impl Shaping {
    /// The logits after the mask, the biases and the penalties. `fresh` tokens count as generated once more.
    pub(crate) fn adjust(&self, logits: &[f32], fresh: &[u32]) -> Vec<f32> {
        let mut logits = logits.to_vec();
        for (run, &word) in logits.chunks_mut(32).zip(self.mask.iter().flatten()) {
            for (bit, logit) in run.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        self.biases.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        let mut counts = Self { seen: self.seen.clone(), ..Self::default() };
        fresh.iter().for_each(|&token| counts.count(token));
        for (token, times) in counts.seen {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = if *logit < 0.0 { *logit * self.repetition } else { *logit / self.repetition };
            if times > 0 {
                *logit -= self.presence + self.frequency * times as f32;
            }
        }
        logits
    }

    /// The least of the adjusted logits that is kept.
    pub(crate) fn floor(&self, logits: &[f32], temperature: f32) -> f32 {
        if temperature == 0.0 {
            return f32::NEG_INFINITY;
        }
        let (peak, mut floor) = (largest(logits), f32::NEG_INFINITY);
        if (1..logits.len()).contains(&self.top_k) {
            floor = best(logits, self.top_k).iter().map(|&(_, logit)| logit).fold(peak, f32::min);
        }
        if self.top_p < 1.0 {
            // All that lies lower has under a millionth of the probability, and is spared its exponential.
            let slight = peak - temperature * (logits.len() as f32 * 1e6).ln();
            let kept = logits.iter().filter(|&&logit| logit >= floor.max(slight));
            let weighed = kept.map(|&logit| (logit, ((logit - peak) / temperature).exp()));
            floor = nucleus_floor(weighed.collect(), self.top_p).unwrap_or(floor);
        }
        floor.max(peak + temperature * self.min_p.ln())
    }
}

/// The `count` largest logits with their tokens, in no order. The lower id wins a tie.
pub(super) fn best(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let (mut kept, mut bar) = (Vec::new(), f32::NEG_INFINITY);
    let prune = |kept: &mut Vec<(u32, f32)>| {
        let first_out = kept.select_nth_unstable_by(count, |a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))).1.1;
        kept.truncate(count);
        first_out
    };
    for (token, &logit) in (0..).zip(logits) {
        if logit > bar || kept.len() < count {
            kept.push((token, logit));
            if kept.len() > 2 * count + 64 {
                bar = prune(&mut kept);
            }
        }
    }
    if kept.len() > count {
        prune(&mut kept);
    }
    kept
}

/// The logit at which the weights, from the largest down, reach this share of their sum.
fn nucleus_floor(mut weighed: Vec<(f32, f32)>, share: f32) -> Option<f32> {
    let sum = |part: &[(f32, f32)]| part.iter().map(|&(_, weight)| f64::from(weight)).sum::<f64>();
    let total = sum(&weighed);
    let mut wanted = f64::from(share) * total;
    // Tokens below this cannot make up the share that is left out, even all together.
    let slight = ((total - wanted) / (2 * weighed.len()) as f64) as f32;
    weighed.retain(|&(_, weight)| weight >= slight);
    let mut rest = &mut weighed[..];
    while rest.len() > 1 {
        let half = rest.len() / 2;
        rest.select_nth_unstable_by(half, |a, b| b.0.total_cmp(&a.0));
        let (upper, lower) = rest.split_at_mut(half);
        let weight = sum(upper);
        (rest, wanted) = if weight >= wanted { (upper, wanted) } else { (lower, wanted - weight) };
    }
    rest.first().map(|&(logit, _)| logit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::random_rows;

    #[test]
    fn the_mask_comes_first_then_biases_then_penalties() {
        let shaping = Shaping {
            mask: Some(vec![0b111110]),
            biases: vec![(0, 50.0), (1, 2.0), (2, -3.0)],
            seen: vec![(1, 0), (2, 2), (3, 1)],
            repetition: 2.0,
            presence: 0.5,
            frequency: 0.25,
            ..Shaping::default()
        };
        assert_eq!(shaping.adjust(&[2.0; 6], &[3, 4, 3]), [f32::NEG_INFINITY, 2.0, -3.0, -0.25, 0.25, 2.0]);
    }

    #[test]
    fn the_floor_is_what_sorting_finds() {
        let logits: Vec<f32> = random_rows(1, 3000, 1).iter().map(|x| x * 4.0).collect();
        let mut sorted = logits.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        for temperature in [0.3, 1.0, 5.0] {
            for (top_k, top_p, min_p) in
                [(1, 1.0, 0.0), (40, 0.9, 0.0), (0, 0.95, 0.0), (0, 0.0, 0.0), (900, 0.99, 0.2)]
            {
                let kept = &sorted[..if top_k == 0 { sorted.len() } else { top_k }];
                let weight = |logit: &f32| f64::from((logit - sorted[0]) / temperature).exp();
                let mut left = f64::from(top_p) * kept.iter().map(weight).sum::<f64>();
                let nucleus = kept.iter().enumerate().take_while(|&(rank, logit)| {
                    let is_needed = rank == 0 || left > 0.0;
                    left -= weight(logit);
                    is_needed && weight(logit) >= min_p.into()
                });
                let floor = Shaping { top_k, top_p, min_p, ..Shaping::default() }.floor(&logits, temperature);
                assert_eq!(logits.iter().filter(|&&logit| logit >= floor).count(), nucleus.count());
            }
        }
    }
}
