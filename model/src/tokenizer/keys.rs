//! How a GGUF file holds a vocabulary.

pub(super) const MODEL: &str = "tokenizer.ggml.model";
pub(super) const PRE: &str = "tokenizer.ggml.pre";
pub(super) const TYPES: &str = "tokenizer.ggml.token_type";
pub(super) const SCORES: &str = "tokenizer.ggml.scores";
pub(super) const MERGES: &str = "tokenizer.ggml.merges";
pub(super) const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub(super) const NFC: &str = "tokenizer.ggml.normalizer.nfc";
pub(super) const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
pub(super) const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";

// What `tokenizer.json` can say and llama.cpp has no key for. They are written only where they change the result.
pub(super) const END_IDS: &str = "tokenizer.ggml.eos_token_ids";
pub(super) const WHOLE_WORDS: &str = "tokenizer.castiron.ignore_merges";
pub(super) const LEFT_STRIPPING_IDS: &str = "tokenizer.castiron.lstrip_ids";
pub(super) const RIGHT_STRIPPING_IDS: &str = "tokenizer.castiron.rstrip_ids";

// The values of `MODEL`.
pub(super) const BYTE_LEVEL: &str = "gpt2";
pub(super) const SENTENCEPIECE: &str = "llama";
/// SentencePiece's spelling, with merges in place of scores.
pub(super) const GEMMA4: &str = "gemma4";

// The values in `TYPES`.
pub(super) const NORMAL: i32 = 1;
pub(super) const UNKNOWN: i32 = 2;
pub(super) const CONTROL: i32 = 3;
pub(super) const USER_DEFINED: i32 = 4;
pub(super) const UNUSED: i32 = 5;
pub(super) const BYTE: i32 = 6;
