//! minijinja, set up as transformers sets up Jinja2.

use std::{collections::HashSet, thread};

use jiff::{Timestamp, fmt::strtime};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, syntax::SyntaxConfig};

use super::{budget, program::Program, python};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Room for the longest chains that [`Program`] takes, whatever stack the caller has.
const COMPILER_STACK_BYTES: usize = 32 << 20;
/// The most that one byte of a format of `strftime` can become.
const STRFTIME_GROWTH: usize = 64;

fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    budget::install(&mut environment);
    // minijinja lets none stand for an empty list. Templates use this test to find out whether there are tools.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("string", python::string);
    environment.set_formatter(|out, state, value| {
        budget::pay_for_contents(state, value)?;
        Ok(out.write_str(&python::string(value)?)?)
    });
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", |state: &State, format: &str| {
        budget::pay_for_bytes(state, format.len() * STRFTIME_GROWTH)?;
        strtime::format(format, Timestamp::now()).map_err(failure)
    });
    Ok(environment)
}

/// Compiles a template, and gives the variables that it may read.
pub(super) fn compile(
    environment: &Environment,
    name: &'static str,
    source: &str,
) -> Result<(Program, HashSet<String>), Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(failure(format!("it is past the limit of {MAX_SOURCE_BYTES} bytes")));
    }
    // Jinja2 reads every kind of line end as a line feed.
    let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
    let compile = || {
        let program = Program::compile(name, source, syntax()?)?;
        let inputs = inputs(environment, program.source())?;
        Ok((program, inputs))
    };
    thread::scope(|scope| {
        let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
        compiler.map_err(failure)?.join().map_err(|_| failure("it does not compile"))?
    })
}

fn inputs(environment: &Environment, source: &str) -> Result<HashSet<String>, Error> {
    let mut inputs = environment.template_from_str(source)?.undeclared_variables(false);
    // minijinja overlooks a variable that is given a default: `set name = name | default(..)`.
    let words: Vec<&str> = source
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
        .collect();
    inputs.extend(words.windows(2).filter(|pair| pair[0] == "set").map(|pair| pair[1].to_string()));
    Ok(inputs)
}

pub(super) fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// `{% generation %}` marks the assistant's words for training, and otherwise is a scope like `{% with %}`.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |rest: &str| {
        let tag = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => rest.replacen("generation", "with", 1),
            _ => rest.into(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
