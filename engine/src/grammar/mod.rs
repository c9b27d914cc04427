//! Structured output: llguidance turns a grammar into a mask for each token.

mod vocabulary;

use std::{borrow::Cow, thread};

use castiron_model::{Expected, ReplyReader};
use llguidance::{Matcher, api::TopLevelGrammar};
use serde_json::{Value, json};
pub(crate) use vocabulary::Compiler;

use crate::{Constraint, ConstraintError, Error, Result};

/// The most bytes of source.
const MAX_SIZE: usize = 256 << 10;

/// llguidance follows rules, references and brackets by recursion, with no limit on the depth. So it gets a stack on which
/// all of them could nest, even in a build that is not optimised. Pages that it never reaches cost nothing.
const MAX_PARTS: usize = 10_000;
const STACK_PER_PART: usize = 32 << 10;
/// It recurses through an object's properties too, in smaller frames.
const STACK_PER_BYTE: usize = 1 << 10;
const LEAST_STACK: usize = 8 << 20;

/// A message may quote a whole expression.
const MAX_MESSAGE: usize = 300;

/// Between JSON's tokens: enough to indent, but a model that is lost cannot write blanks forever.
const JSON_SPACE: &str = r" |\n[ \t]{0,40}";

/// The form that an answer must have. The model may think first, and calls no tools.
///
/// A reply that ends with [`Finish::Stop`](crate::Finish::Stop) and met no stop string matches it. The model does not
/// see the grammar, so the prompt should say what is wanted.
///
/// ```
/// use castiron::{Grammar, Settings};
///
/// let settings = Settings { grammar: Some(Grammar::Regex("yes|no".into())), ..Settings::default() };
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grammar {
    /// JSON that this schema accepts, with properties in the schema's order. A keyword that cannot be enforced is an
    /// error.
    JsonSchema(Value),
    /// Text that this expression matches as a whole, in the syntax of the `regex` crate.
    Regex(String),
    /// Text that derives from the rule `start`, in llguidance's dialect of Lark.
    Lark(String),
}

impl Grammar {
    /// The constraint on a reply that `reader` reads. A grammar that is faulty or too large is refused here.
    pub(crate) fn compile(&self, compiler: &Compiler, reader: ReplyReader) -> Result<Box<dyn Constraint>> {
        let stack = self.stack_needed()?;
        let compile = || {
            let mut matcher = Matcher::new(compiler.factory.create_parser(self.source()));
            // Or else one that matches nothing would fail only after the thinking.
            matcher.compute_mask_or_eos().map_err(|error| Error::Grammar(one_line(error)))?;
            Ok::<_, Error>(matcher)
        };
        let matcher = thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(stack);
            let started = thread.spawn_scoped(scope, compile);
            let thread = started.map_err(|cause| Error::Io { action: "start a thread".into(), cause })?;
            thread.join().map_err(|_| Error::Stopped)?
        })?;
        let reader = reader.for_grammar(&compiler.tokenizer)?;
        Ok(Box::new(Follower { compiler: compiler.clone(), matcher, reader }))
    }

    fn stack_needed(&self) -> Result<usize> {
        let (source, starts_a_part): (Cow<str>, &[char]) = match self {
            Self::JsonSchema(schema) => (schema.to_string().into(), &['{']),
            // Its parser has a limit of its own.
            Self::Regex(source) => (source.into(), &[]),
            Self::Lark(source) => (source.into(), &[':', '(', '[', '{', '~']),
        };
        let (size, parts) = (source.len(), source.matches(starts_a_part).count());
        if size > MAX_SIZE {
            Err(Error::Grammar(format!("it has {size} bytes, and the limit is {MAX_SIZE}")))
        } else if parts > MAX_PARTS {
            Err(Error::Grammar(format!("it has {parts} rules, groups or objects, and the limit is {MAX_PARTS}")))
        } else {
            Ok(LEAST_STACK + parts * STACK_PER_PART + size * STACK_PER_BYTE)
        }
    }

    fn source(&self) -> TopLevelGrammar {
        match self {
            Self::JsonSchema(schema) => {
                let mut schema = if schema == true { json!({}) } else { schema.clone() };
                if let Some(keywords) = schema.as_object_mut() {
                    keywords.entry("x-guidance").or_insert(json!({"whitespace_pattern": JSON_SPACE}));
                }
                TopLevelGrammar::from_json_schema(schema)
            }
            Self::Regex(source) => TopLevelGrammar::from_regex(source),
            Self::Lark(source) => TopLevelGrammar::from_lark(source.clone()),
        }
    }
}

/// Keeps one reply to its grammar.
struct Follower {
    compiler: Compiler,
    matcher: Matcher,
    /// A twin of the reply's own, which knows whether the answer has begun.
    reader: ReplyReader,
}

impl Constraint for Follower {
    fn allow(&mut self, last: Option<u32>, mask: &mut [u32]) -> Result<(), ConstraintError> {
        if let Some(token) = last {
            if matches!(self.reader.expected(), Expected::Answer { or } if !or.contains(&token)) {
                self.matcher.consume_token(token).map_err(one_line)?;
            }
            self.reader.push(&self.compiler.tokenizer, token);
        }
        let (mut allowed, also) = match self.reader.expected() {
            Expected::Thinking => (self.compiler.trie().eos_token_set().negated(), Vec::new()),
            Expected::Frame(tokens) => (self.compiler.trie().alloc_token_set(), tokens),
            Expected::Answer { or } => (self.matcher.compute_mask_or_eos().map_err(one_line)?, or),
        };
        let width = self.compiler.trie().vocab_size();
        also.into_iter().filter(|&token| (token as usize) < width).for_each(|token| allowed.allow_token(token));
        mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, allowed)| *word = *allowed);
        Ok(())
    }
}

/// llguidance's messages go on to quote the source and to dump its state. Those on a regex give the reason last.
fn one_line(error: impl ToString) -> String {
    let message = error.to_string();
    let first = message.lines().next().unwrap_or_default();
    if first == "NoExtensionBias" {
        return "no token can continue it".into();
    }
    let reason = message.lines().skip(1).find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
    first.chars().take(MAX_MESSAGE).chain(reason.chars()).collect()
}

#[cfg(test)]
mod tests {
    use std::{env, path::PathBuf, sync::Arc};

    use super::*;
    use crate::Tokenizer;

    #[test]
    #[ignore = "needs llama.cpp's source folder in CASTIRON_LLAMA_CPP"]
    fn real_vocabularies_may_write_json_in_their_own_tokens() {
        let folder = PathBuf::from(env::var_os("CASTIRON_LLAMA_CPP").unwrap());
        let schema = json!({"type": "object", "properties": {"melting_point": {"type": "string"}}, "required": ["melting_point"]});
        for name in ["gemma-4", "llama-bpe", "qwen35"] {
            let tokenizer = Arc::new(Tokenizer::open(folder.join(format!("models/ggml-vocab-{name}.gguf"))).unwrap());
            let compiler = Compiler::new(&tokenizer, 1 << 18).unwrap();
            let mut constraint =
                Grammar::JsonSchema(schema.clone()).compile(&compiler, ReplyReader::default()).unwrap();
            let (end, mut last) = (tokenizer.end_tokens()[0], None);
            for token in tokenizer.encode("{\n  \"melting_point\": \"232 °C 🔥\"\n}").unwrap().into_iter().chain([end])
            {
                let mut mask = vec![0; 1 << 13];
                constraint.allow(last.replace(token), &mut mask).unwrap();
                let allows = |token: u32| mask[token as usize / 32] >> (token % 32) & 1 == 1;
                assert!(allows(token) && allows(end) == (token == end), "{name}: {token}");
            }
        }
    }
}
