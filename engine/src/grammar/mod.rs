//! Structured output: llguidance turns a grammar into a mask for each token.

mod effort;
mod vocabulary;

use std::{
    borrow::Cow,
    slice,
    sync::{
        PoisonError,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use castiron_model::{Expected, ReplyReader};
use llguidance::{Matcher, api::TopLevelGrammar};
use serde_json::{Value, json};
pub(crate) use vocabulary::Compiler;

use crate::{Constraint, ConstraintError, Error, Result};

/// The most bytes of source.
const MAX_SIZE: usize = 256 << 10;

/// The limits on size and effort keep a grammar far below this, in all the ways to be costly that are known.
const MAX_COMPILE_TIME: Duration = Duration::from_secs(30);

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
        let (stack, grammar, shared) = (self.stack_needed()?, self.clone(), compiler.clone());
        let matcher = compile_within(MAX_COMPILE_TIME, stack, move || grammar.matcher(&shared))?;
        let reader = reader.for_grammar(&compiler.tokenizer)?;
        Ok(Box::new(Follower { compiler: compiler.clone(), matcher, reader }))
    }

    /// A deep clone shares no state, and so none of its limits, with other requests.
    fn matcher(self, compiler: &Compiler) -> Result<Matcher, String> {
        let latest = || compiler.latest.lock().unwrap_or_else(PoisonError::into_inner);
        // As text, since a schema's equality ignores the order of its properties.
        let source = serde_json::to_string(&self.source()).map_err(one_line)?;
        if let Some((_, matcher)) = latest().as_ref().filter(|(other, _)| *other == source) {
            return Ok(matcher.deep_clone());
        }
        self.check_effort()?;
        let mut matcher = Matcher::new(compiler.factory.create_parser(self.source()));
        // Or else one that matches nothing would fail only after the thinking.
        matcher.compute_mask_or_eos().map_err(one_line)?;
        *latest() = Some((source, matcher.deep_clone()));
        Ok(matcher)
    }

    fn check_effort(&self) -> Result<(), String> {
        match self {
            Self::JsonSchema(schema) => effort::check(slice::from_ref(schema)),
            Self::Regex(_) => Ok(()),
            Self::Lark(source) => {
                let starts = source.match_indices("%json").map(|(at, word)| &source[at + word.len()..]);
                let schemas =
                    starts.filter_map(|text| serde_json::Deserializer::from_str(text).into_iter().next()?.ok());
                effort::check(&Vec::from_iter(schemas))
            }
        }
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

/// llguidance cannot be stopped while it compiles, so a thread that takes too long is left to end by itself.
fn compile_within(
    time: Duration,
    stack: usize,
    compile: impl FnOnce() -> Result<Matcher, String> + Send + 'static,
) -> Result<Matcher> {
    let (thread, (sender, result)) = (thread::Builder::new().name("castiron-grammar".into()), mpsc::channel());
    thread.stack_size(stack).spawn(move || _ = sender.send(compile())).map_err(Error::no_thread)?;
    match result.recv_timeout(time) {
        Ok(compiled) => compiled.map_err(Error::Grammar),
        Err(RecvTimeoutError::Timeout) => {
            Err(Error::Grammar(format!("compiling it takes over {time:?}, which is the limit")))
        }
        Err(RecvTimeoutError::Disconnected) => Err(Error::Stopped),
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
    } else if first.contains("grammar.symbols.len() < u16::MAX") {
        return "it expands to over 65,000 symbols, which is the limit".into();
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
    fn a_caller_does_not_wait_past_the_limit_of_time() {
        let (_held, never) = mpsc::channel::<String>();
        let refusal =
            compile_within(Duration::ZERO, LEAST_STACK, move || Err(never.recv().unwrap_or_default())).err().unwrap();
        assert!(refusal.to_string().contains("takes over 0ns"), "{refusal}");
    }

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
