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
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub(super) const DIGIT: &str = r"\p{N}";

const FALCON: &[&str] = &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"];
const DEEPSEEK_SCRIPTS: &str = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+";
const DEEPSEEK_CODER: &[&str] = &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_SCRIPTS, DIGIT];
/// Most of the letters that have case.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[A-Za-z\x{b5}\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{1ba}\x{1bc}-\x{1bf}\x{1c4}-\x{293}\x{295}-\x{2af}",
    r"\x{370}-\x{373}\x{376}\x{377}\x{37b}-\x{37d}\x{37f}\x{386}\x{388}-\x{38a}\x{38c}\x{38e}-\x{3a1}",
    r"\x{3a3}-\x{3f5}\x{3f7}-\x{481}\x{48a}-\x{52f}\x{531}-\x{556}\x{10a0}-\x{10c5}\x{13a0}-\x{13f5}",
    r"\x{13f8}-\x{13fd}\x{1c90}-\x{1cba}\x{1cbd}-\x{1cbf}\x{1d00}-\x{1d2b}\x{1d6b}-\x{1d77}\x{1d79}-\x{1d9a}",
    r"\x{1e00}-\x{1f15}\x{1f18}-\x{1f1d}\x{1f20}-\x{1f45}\x{1f48}-\x{1f4d}\x{1f50}-\x{1f57}\x{1f59}\x{1f5b}\x{1f5d}",
    r"\x{1f5f}-\x{1f7d}\x{1f80}-\x{1fb4}\x{1fb6}-\x{1fbc}\x{1fbe}\x{1fc2}-\x{1fc4}\x{1fc6}-\x{1fcc}\x{1fd0}-\x{1fd3}",
    r"\x{1fd6}-\x{1fdb}\x{1fe0}-\x{1fec}\x{1ff2}-\x{1ff4}\x{1ff6}-\x{1ffc}\x{2102}\x{2107}\x{210a}-\x{2113}\x{2115}",
    r"\x{2119}-\x{211d}\x{2124}\x{2126}\x{2128}\x{212a}-\x{212d}\x{212f}-\x{2134}\x{2139}\x{213c}-\x{213f}",
    r"\x{2145}-\x{2149}\x{214e}\x{2183}\x{2184}\x{2c00}-\x{2c7b}\x{2c7e}-\x{2ce4}\x{2ceb}-\x{2cee}\x{2cf2}\x{2cf3}",
    r"\x{a640}-\x{a66d}\x{a680}-\x{a69b}\x{a722}-\x{a76f}\x{a771}-\x{a787}\x{a78b}-\x{a78e}\x{ab70}-\x{abbf}",
    r"\x{fb00}-\x{fb06}\x{fb13}-\x{fb17}\x{ff21}-\x{ff3a}\x{ff41}-\x{ff5a}\x{10400}-\x{1044f}\x{104b0}-\x{104d3}",
    r"\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}\x{118a0}-\x{118df}\x{1e900}-\x{1e943}]+",
);
const DEEPSEEK_LLM: &[&str] = &[
    r"[\r\n]",
    DEEPSEEK_LETTERS,
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+$",
    DEEPSEEK_SCRIPTS,
    r"\p{N}+",
];

/// What a value of `tokenizer.ggml.pre` stands for.
#[derive(Clone, Copy)]
pub(super) struct Family {
    /// The first is the one that is written.
    pub names: &'static [&'static str],
    /// Each in turn cuts its matches out of the pieces so far.
    pub patterns: &'static [&'static str],
    /// Whether text is composed to Unicode's NFC first.
    pub composes: bool,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
    /// Whether sequences start with BOS, for files that do not say.
    pub adds_bos: bool,
}

const FAMILIES: &[Family] = &[
    Family::plain(&["gpt-2", "phi-2", "mpt", "olmo"], &[GPT2]),
    Family::plain(&["smollm", "starcoder", "refact", "command-r"], &[DIGIT, GPT2]),
    Family {
        whole_words: true,
        adds_bos: true,
        ..Family::plain(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[LLAMA3])
    },
    Family::plain(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    Family { composes: true, ..Family::plain(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]) },
    Family::plain(&["qwen35"], &[QWEN35]),
    Family { whole_words: true, adds_bos: true, ..Family::plain(&["tekken", "pixtral"], &[TEKKEN]) },
    Family { whole_words: true, ..Family::plain(&["gpt-4o"], &[O200K]) },
    Family::plain(&["falcon"], FALCON),
    Family::plain(&["deepseek-coder"], DEEPSEEK_CODER),
    Family::plain(&["deepseek-llm"], DEEPSEEK_LLM),
];

impl Family {
    const fn plain(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self { names, patterns, composes: false, whole_words: false, adds_bos: false }
    }

    pub fn named(name: &str) -> Option<Self> {
        FAMILIES.iter().copied().find(|family| family.names.contains(&name))
    }

    /// The family that splits text so, and if there are several, the one that treats whole words alike.
    pub fn with_patterns(patterns: &[&str], whole_words: bool) -> Option<Self> {
        let candidates = FAMILIES.iter().copied().filter(|family| family.patterns == patterns);
        candidates.min_by_key(|family| family.whole_words != whole_words)
    }

    pub fn pre_tokenizer(&self) -> tokenizers::Result<PreTokenizer> {
        let steps = self.patterns.iter().map(|pattern| isolating(pattern));
        Ok(PreTokenizer::Sequence(Sequence::new(steps.collect::<Result<_, _>>()?)))
    }
}

/// Makes each match a word.
pub(super) fn isolating(pattern: &str) -> tokenizers::Result<PreTokenizer> {
    if pattern == DIGIT {
        return Ok(PreTokenizer::Digits(Digits::new(true)));
    }
    let pattern = SplitPattern::Regex(RegexPattern::new(pattern.into(), RegexSyntax::FancyRegex));
    Split::new(pattern, SplitDelimiterBehavior::Isolated, false).map(PreTokenizer::Split)
}
