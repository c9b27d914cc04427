//! minijinja, set up as transformers sets up Jinja2.

use std::collections::HashSet;

use jiff::{Timestamp, fmt::strtime};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, syntax::SyntaxConfig};
use minijinja_contrib::pycompat;

use super::python;

/// Instructions that one rendering may run. Templates come from model files, so they cannot be trusted to end.
pub(super) const FUEL: u64 = 20_000_000;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    // minijinja lets none stand for an empty list. Templates use this test to find out whether there are tools.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("string", python::string);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python::string(value)?)?));
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| strtime::format(format, Timestamp::now()).map_err(failure));
    Ok(environment)
}

/// Compiles a template, and gives the variables that it may read.
pub(super) fn add_template(
    environment: &mut Environment<'static>,
    name: &'static str,
    source: &str,
) -> Result<HashSet<String>, Error> {
    // Jinja2 reads every kind of line end as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(name, without_generation_tags(&source))?;
    let mut inputs = environment.get_template(name)?.undeclared_variables(false);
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
