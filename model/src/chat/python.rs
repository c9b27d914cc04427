//! Values as Python writes them: by `json.dumps`, which is the `tojson` filter in transformers, and by `str`.

use minijinja::{
    Error, Value,
    value::{Kwargs, ValueKind},
};

use super::jinja::failure;
use crate::{MAX_TEXT_BYTES, tokenizer::MARKER};

const MAX_INDENT: usize = 64;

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
    style.spell(value)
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
        .spell(value)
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
    /// The value's depth and size have been [paid for](super::budget).
    fn spell(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(value, 0, &mut text)?;
        Ok(text)
    }

    fn write(&self, value: &Value, depth: usize, text: &mut String) -> Result<(), Error> {
        let (open, close) = match value.kind() {
            ValueKind::Map => ('{', '}'),
            ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
            _ => return self.scalar(value).map(|scalar| text.push_str(&scalar)),
        };
        let (is_map, mut items) = (value.kind() == ValueKind::Map, Vec::from_iter(value.try_iter()?));
        if is_map && self.sort_keys {
            items.sort();
        }
        text.push(open);
        for (index, item) in items.iter().enumerate() {
            text.push_str(if index > 0 { &self.item_separator } else { "" });
            self.start_line(depth + 1, text);
            if is_map {
                text.push_str(&self.scalar(&if self.literals { item.clone() } else { item.to_string().into() })?);
                text.push_str(&self.key_separator);
            }
            self.write(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1, text)?;
            if text.len() > MAX_TEXT_BYTES {
                return Err(failure(format!("a value's text is past the limit of {MAX_TEXT_BYTES} bytes")));
            }
        }
        if !items.is_empty() {
            self.start_line(depth, text);
        }
        text.push(close);
        Ok(())
    }

    fn start_line(&self, depth: usize, text: &mut String) {
        if let Some(indent) = self.indent {
            text.push('\n');
            text.push_str(&" ".repeat(indent * depth));
        }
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
