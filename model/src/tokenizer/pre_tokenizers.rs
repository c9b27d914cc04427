//! The byte-level tokenizers that GGUF files know only by name.
//!
//! Patterns are spelled as in the models' own `tokenizer.json`, which lets `tokenizers` recognize them and use its
//! linear-time scanners in place of a regex engine.

use tokenizers::{
    RegexPattern, RegexSyntax, SplitDelimiterBehavior,
    pipeline::PreTokenizer,
    pre_tokenizers::{Digits, Sequence, Split, SplitPattern},
};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// What a value of `tokenizer.ggml.pre` stands for.
#[derive(Default)]
pub(super) struct Family {
    /// Whether each digit is split off before the pattern applies.
    single_digits: bool,
    /// What counts as a word.
    pattern: &'static str,
    /// Whether text is composed to Unicode's NFC first.
    pub composes: bool,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
    /// Whether sequences start with BOS, for files that do not say.
    pub adds_bos: bool,
}

impl Family {
    pub fn named(name: &str) -> Option<Self> {
        let plain = |pattern| Self { pattern, ..Self::default() };
        Some(match name {
            "gpt-2" => plain(GPT2),
            "smollm" | "starcoder" | "refact" => Self { single_digits: true, ..plain(GPT2) },
            "llama-bpe" | "llama3" | "llama-v3" => Self { whole_words: true, adds_bos: true, ..plain(LLAMA3) },
            "smaug-bpe" => plain(LLAMA3),
            "qwen2" => Self { composes: true, ..plain(QWEN2) },
            "tekken" => Self { whole_words: true, adds_bos: true, ..plain(TEKKEN) },
            _ => return None,
        })
    }

    pub fn pre_tokenizer(&self) -> tokenizers::Result<PreTokenizer> {
        let digits = self.single_digits.then(|| PreTokenizer::Digits(Digits::new(true)));
        let pattern = SplitPattern::Regex(RegexPattern::new(self.pattern.into(), RegexSyntax::FancyRegex));
        let words = PreTokenizer::Split(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?);
        Ok(PreTokenizer::Sequence(Sequence::new(digits.into_iter().chain([words]).collect())))
    }
}
