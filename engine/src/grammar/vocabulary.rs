//! A model's vocabulary, as llguidance wants it.

use std::sync::{Arc, Mutex};

use llguidance::{
    Matcher, ParserFactory,
    api::ParserLimits,
    toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};

use crate::Tokenizer;

/// llguidance's trie can hold no longer token.
const MAX_TOKEN_BYTES: usize = 1024;

/// The work that llguidance may do, in compiling and then for each token. The docs give these figures.
const LIMITS: ParserLimits = ParserLimits {
    initial_lexer_fuel: 1_000_000,
    max_grammar_size: 500_000,
    max_lexer_states: 250_000,
    step_lexer_fuel: 200_000,
    step_max_items: 50_000,
    // An object takes four for each optional property.
    max_items_in_row: 10_000,
    precompute_large_lexemes: true,
    verbose_errors: false,
};

/// What all of a model's grammars share. It takes some tenths of a second to build, so that waits for the first.
#[derive(Clone)]
pub(crate) struct Compiler {
    pub factory: Arc<ParserFactory>,
    pub tokenizer: Arc<Tokenizer>,
    /// Requests often come with the same grammar as the last.
    pub latest: Arc<Mutex<Option<(String, Matcher)>>>,
}

struct Tokens {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
    is_canonical: bool,
}

impl Compiler {
    /// For a model with `width` logits.
    pub fn new(tokenizer: &Arc<Tokenizer>, width: usize) -> Result<Self, String> {
        let ends = Vec::from_iter(tokenizer.end_tokens().iter().copied().filter(|&token| (token as usize) < width));
        let &end = ends.first().ok_or("the model has no token that ends a text")?;
        let spell = |token| match tokenizer.control_name(token) {
            Some(name) => [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat(),
            None if ends.contains(&token) => Vec::new(),
            None => tokenizer.token_bytes(token).into(),
        };
        let words =
            (0..width as u32).map(spell).map(|word| if word.len() > MAX_TOKEN_BYTES { Vec::new() } else { word });
        let trie = TokTrie::from(&TokRxInfo::new(width as u32, end), &Vec::from_iter(words)).with_eos_tokens(&ends);
        let mut tokens = Tokens { trie, tokenizer: tokenizer.clone(), is_canonical: false };
        // SentencePiece starts every text with a space, so it cannot say how a part of one is tokenized.
        tokens.is_canonical = tokens.exactly("a").is_some();
        let mut factory = ParserFactory::new_simple(&(Arc::new(tokens) as TokEnv)).map_err(super::one_line)?;
        *factory.quiet().limits_mut() = LIMITS;
        Ok(Self { factory: Arc::new(factory), tokenizer: tokenizer.clone(), latest: Arc::default() })
    }

    pub fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }
}

impl Tokens {
    /// The tokenizer's own ids for a text, unless it would change the text.
    fn exactly(&self, text: &str) -> Option<Vec<u32>> {
        let tokens = self.tokenizer.encode(text).ok()?;
        tokens.iter().flat_map(|&token| self.trie.token(token)).eq(text.as_bytes()).then_some(tokens)
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let encode = |text: &str| self.exactly(text).unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()));
        self.trie.tokenize_with_greedy_fallback(bytes, encode)
    }

    fn tokenize_is_canonical(&self) -> bool {
        self.is_canonical
    }
}
