//! What comes between a row of logits and the choice of its token.

/// The most [`Shaping::biases`].
pub const MOST_BIASES: usize = 4096;
/// The largest [`Shaping::likeliest`].
pub const MOST_LIKELIEST: usize = 20;

/// Changes the logits and leaves tokens out, in the order of its fields. [`Sampling`](crate::Sampling) then chooses among
/// the rest. The default changes nothing.
///
/// Tokens whose logits are equal are kept or left out together. A backend may also take logits as equal that differ
/// by less than 10⁻⁵ of the temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Shaping {
    /// Allows token `t` if bit `t % 32` of word `t / 32` is set. It has a bit for every logit, and allows some token.
    pub mask: Option<Vec<u32>>,
    /// What is added to these tokens' logits, in the order of their ids.
    pub biases: Vec<(u32, f32)>,
    /// The tokens that are penalized, in the order of their ids, each with the times that it was generated.
    ///
    /// An [`Input::Chosen`](crate::Input::Chosen) counts as generated once more. So does the token of each output row
    /// after a span's first, from that row on.
    pub seen: Vec<(u32, u32)>,
    /// Divides the logit of a token that was seen, or multiplies it if it is negative.
    pub repetition: f32,
    /// Subtracted from the logit of a token that was generated.
    pub presence: f32,
    /// Subtracted for each time that it was.
    pub frequency: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest of those that have this share of their probability, at the temperature.
    pub top_p: f32,
    /// Keeps those that have this share of the likeliest one's probability, at the temperature.
    pub min_p: f32,
    /// How many of the [likeliest tokens](crate::StepOutput::likeliest) to report.
    pub likeliest: usize,
}

impl Default for Shaping {
    fn default() -> Self {
        Self {
            mask: None,
            biases: Vec::new(),
            seen: Vec::new(),
            repetition: 1.0,
            presence: 0.0,
            frequency: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            likeliest: 0,
        }
    }
}

impl Shaping {
    /// Whether it matters which tokens were seen.
    pub fn penalizes(&self) -> bool {
        self.repetition != 1.0 || self.presence != 0.0 || self.frequency != 0.0
    }

    /// Notes that a token was generated.
    pub fn count(&mut self, token: u32) {
        match self.seen.binary_search_by_key(&token, |&(seen, _)| seen) {
            Ok(index) => self.seen[index].1 = self.seen[index].1.saturating_add(1),
            Err(index) => self.seen.insert(index, (token, 1)),
        }
    }

    /// What is wrong with it for rows of this width, if anything.
    pub fn problem(&self, width: usize) -> Option<String> {
        let ranges = [
            ("the repetition penalty", self.repetition, 0.01..=100.0),
            ("the presence penalty", self.presence, -100.0..=100.0),
            ("the frequency penalty", self.frequency, -100.0..=100.0),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("the number of logit biases", self.biases.len() as f32, 0.0..=MOST_BIASES as f32),
            ("the number of top log-probabilities", self.likeliest as f32, 0.0..=MOST_LIKELIEST as f32),
        ];
        let biases = self.biases.iter().map(|&(_, bias)| ("a logit bias", bias, -1e9..=1e9));
        if let Some((name, value, range)) = ranges.into_iter().chain(biases).find(|(_, x, range)| !range.contains(x)) {
            return Some(format!("{name} is {value}; use {} to {}", range.start(), range.end()));
        }
        if !is_ordered_within(&self.biases, width) || !is_ordered_within(&self.seen, width) {
            return Some(format!("tokens with a bias or a penalty must be in order, distinct and below {width}"));
        }
        let mask = self.mask.as_ref()?;
        if mask.len() != width.div_ceil(32) {
            return Some(format!("the mask has {} words, but {width} tokens need {}", mask.len(), width.div_ceil(32)));
        }
        let first = mask.iter().position(|&word| word != 0).map(|at| at * 32 + mask[at].trailing_zeros() as usize);
        first.is_none_or(|token| token >= width).then(|| "the mask allows no token".into())
    }
}

fn is_ordered_within<T>(list: &[(u32, T)], width: usize) -> bool {
    list.is_sorted_by(|a, b| a.0 < b.0) && list.last().is_none_or(|last| (last.0 as usize) < width)
}
