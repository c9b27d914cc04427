//! Gemma 4's calls: `call:NAME{key:value,..}`, with bare keys, and strings unescaped between a quote token.

use serde_json::{Map, Value};

use super::calls::{self, Call};

const QUOTE: &str = "<|\"|>";

/// As deep as `serde_json` goes.
const MAX_DEPTH: usize = 128;

pub(super) fn call(text: &str, _: &[Value]) -> Option<Vec<Call>> {
    let text = text.trim().strip_prefix("call:")?;
    let (name, arguments) = text.split_at(text.find('{')?);
    let mut rest = Rest(arguments);
    let Value::Object(arguments) = rest.value(0)? else { return None };
    rest.0.is_empty().then(|| vec![(name.trim().into(), arguments)])
}

/// The text that is still to be read.
struct Rest<'a>(&'a str);

impl<'a> Rest<'a> {
    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            None
        } else if self.take(QUOTE) {
            self.string().map(Value::from)
        } else if self.take("[") {
            self.list("]", |rest| rest.value(depth + 1)).map(Value::Array)
        } else if self.take("{") {
            let fields = self.list("}", |rest| Some((rest.key()?.into(), rest.value(depth + 1)?)))?;
            Some(Map::from_iter(fields).into())
        } else {
            calls::literal(self.until(&[',', ']', '}'])?)
        }
    }

    fn key(&mut self) -> Option<&'a str> {
        let key = if self.take(QUOTE) { self.string()? } else { self.until(&[':'])? };
        self.take(":").then_some(key)
    }

    fn string(&mut self) -> Option<&'a str> {
        let text;
        (text, self.0) = self.0.split_once(QUOTE)?;
        Some(text)
    }

    fn list<T>(&mut self, close: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(close) {
            if !items.is_empty() && !self.take(",") {
                return None;
            }
            items.push(item(self)?);
        }
        Some(items)
    }

    fn until(&mut self, ends: &[char]) -> Option<&'a str> {
        let word;
        (word, self.0) = self.0.split_at(self.0.find(ends)?);
        Some(word.trim())
    }

    fn take(&mut self, mark: &str) -> bool {
        self.0.trim_start().strip_prefix(mark).map(|rest| self.0 = rest).is_some()
    }
}
