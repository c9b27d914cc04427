//! Values as Python writes them: by `json.dumps`, which is the `tojson` filter in transformers, and by `str`.

use minijinja::{
    Error, Value,
    value::{Kwargs, ValueKind},
};

use super::jinja::failure;
use crate::tokenizer::MARKER;

const MAX_INDENT: usize = 64;
const MAX_DEPTH: usize = 128;

struct Style {
    /// Whether scalars are Python's literals, and not JSON's.
    literals: bool,
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style = Style {
        literals: false,
        indent,
        item_separator,
        key_separator,
        sort_keys: flag("sort_keys")?,
        ensure_ascii: flag("ensure_ascii")?,
    };
    options.assert_all_used()?;
    style.write(value, 0)
}

pub(super) fn string(value: &Value) -> Result<String, Error> {
    let is_spelled_out = match value.kind() {
        ValueKind::Number | ValueKind::Map => true,
        ValueKind::Seq => !value.is_tuple(),
        _ => false,
    };
    if !is_spelled_out {
        return Ok(value.to_string());
    }
    let (item_separator, key_separator) = (", ".into(), ": ".into());
    Style { literals: true, indent: None, item_separator, key_separator, sort_keys: false, ensure_ascii: false }
        .write(value, 0)
}

/// Rust chooses an exponent where Python does, but gives it neither a plus sign nor two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(failure("the value is nested too deeply for JSON"));
        }
        match value.kind() {
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.write(&value.get_item(key)?, depth + 1)?;
                    let key = if self.literals { key.clone() } else { key.to_string().into() };
                    Ok(format!("{}{}{item}", self.scalar(&key)?, self.key_separator))
                };
                Ok(format!("{{{}}}", self.join(keys.iter().map(entry), depth)?))
            }
            ValueKind::Seq | ValueKind::Iterable => {
                Ok(format!("[{}]", self.join(value.try_iter()?.map(|item| self.write(&item, depth + 1)), depth)?))
            }
            _ => self.scalar(value),
        }
    }

    fn join(&self, items: impl Iterator<Item = Result<String, Error>>, depth: usize) -> Result<String, Error> {
        let items = items.collect::<Result<Vec<_>, _>>()?;
        let new_line = |depth| match self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let separator = self.item_separator.clone() + &new_line(depth + 1);
        Ok(new_line(depth + 1) + &items.join(&separator) + &new_line(depth))
    }

    fn scalar(&self, value: &Value) -> Result<String, Error> {
        if value.is_number() && !value.is_integer() {
            return f64::try_from(value.clone()).map(float);
        }
        if self.literals {
            return Ok(format!("{value:?}"));
        }
        let text = serde_json::to_string(value).map_err(failure)?;
        if !self.ensure_ascii {
            return Ok(text);
        }
        let escape = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        // The shield's markers must stay as they are, for the tokenizer to delete them.
        let pieces: Vec<String> = text.split(MARKER).map(|piece| piece.encode_utf16().map(escape).collect()).collect();
        Ok(pieces.join(MARKER))
    }
}
