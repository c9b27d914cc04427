//! What a rendering may cost. Templates come from strangers' files, so they cannot be trusted to end.
//!
//! minijinja takes a unit of fuel for each instruction and for each 64 bytes that it makes. But values share their
//! parts, so a few units build a list that is too vast to compare, or too deep to drop. The guards here therefore
//! take fuel for all that an operand holds, before anything looks inside it.

use minijinja::{
    Environment, Error, State, Value, filters,
    value::{StringInput, Tuple, ValueKind},
};
use minijinja_contrib::pycompat;

use super::jinja::failure;

/// As deep as `serde_json` reads.
const MAX_DEPTH: usize = 128;
const BYTES_PER_FUEL: usize = 64;
/// For text that is only searched or compared.
const BYTES_READ_PER_FUEL: usize = 1024;

/// The fuel for a conversation of so many messages and tools, whose texts have so many bytes.
pub(super) fn fuel(messages: usize, tools: usize, bytes: usize) -> u64 {
    (2_000_000 + 20_000 * messages as u64 + 100_000 * tools as u64 + 8 * bytes as u64).min(20_000_000)
}

/// A filter that takes an instruction's operands as a list, and gives them back in reverse, to be unpacked.
#[derive(Clone, Copy)]
pub(super) enum Guard {
    /// Pays for all of each.
    Read,
    /// The first is only indexed.
    Index,
    /// The others are read for each item of the first.
    Repeat,
    /// The first goes into a namespace, the only thing that outlives a turn of a loop. It goes as a plain copy, so
    /// nothing can come to hold itself, or grow deeper unseen.
    Keep,
}

impl Guard {
    /// No template can spell these as filters.
    pub fn name(self) -> &'static str {
        ["#read", "#index", "#repeat", "#keep"][self as usize]
    }

    fn apply(self, state: &State, operands: &Value) -> Result<Value, Error> {
        let mut operands = Vec::from_iter(operands.try_iter()?);
        let mut repeats = 0;
        for (index, operand) in operands.iter_mut().enumerate() {
            pay(state, operand.as_str().map_or(0, str::len) / BYTES_READ_PER_FUEL)?;
            *operand = listed(state, operand)?;
            match (self, index) {
                (Self::Index, 0) | (Self::Keep, 1) => {}
                (Self::Repeat, 0) => repeats = weigh(state, operand, 0)?.max(operand.len().unwrap_or(0)),
                (Self::Repeat, _) => pay(state, repeats.saturating_mul(weigh(state, operand, 0)? - 1))?,
                (Self::Keep, _) => *operand = pay_for_contents(state, operand).and_then(|()| copied(operand))?,
                _ => pay_for_contents(state, operand)?,
            }
        }
        operands.reverse();
        Ok(operands.into())
    }
}

pub(super) fn install(environment: &mut Environment) {
    for guard in [Guard::Read, Guard::Index, Guard::Repeat, Guard::Keep] {
        environment.add_filter(guard.name(), move |state: &State, operands: &Value| guard.apply(state, operands));
    }
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        pay_for_method(state, value.as_str().unwrap_or_default(), method, arguments)?;
        pycompat::unknown_method_callback(state, value, method, arguments)
    });
    environment.add_filter("trim", |state: &State, value: &Value, letters: Option<&str>| {
        let text = StringInput::new(state, value)?;
        pay_for_trimming(state, text.as_str(), letters)?;
        Ok(filters::trim(text, letters.map(Into::into)))
    });
    // Jinja2 has no such filters, and these make their lists before they pay.
    ["split", "lines"].into_iter().for_each(|name| environment.remove_filter(name));
}

pub(super) fn pay_for_contents(state: &State, value: &Value) -> Result<(), Error> {
    if value.as_object().is_some() { weigh(state, value, 0).map(drop) } else { Ok(()) }
}

pub(super) fn pay_for_bytes(state: &State, bytes: usize) -> Result<(), Error> {
    pay(state, bytes / BYTES_PER_FUEL)
}

fn pay(state: &State, fuel: usize) -> Result<(), Error> {
    state.consume_fuel(fuel as u64)
}

/// Pays for a value and all that it holds, and gives the cost.
fn weigh(state: &State, value: &Value, depth: usize) -> Result<usize, Error> {
    if depth > MAX_DEPTH {
        return Err(failure(format!("a value is nested past the limit of {MAX_DEPTH} levels")));
    }
    let own = 1 + value.as_str().map_or(0, str::len) / BYTES_PER_FUEL;
    pay(state, own)?;
    let Some(object) = value.as_object() else { return Ok(own) };
    let add = |sum, item: Value| Ok(sum + weigh(state, &item, depth + 1)?);
    match value.kind() {
        ValueKind::Map => object.try_iter_pairs().into_iter().flatten().flat_map(<[Value; 2]>::from).try_fold(own, add),
        _ => object.try_iter().into_iter().flatten().try_fold(own, add),
    }
}

/// A list in place of a view such as a slice, since views of views hide their depth.
fn listed(state: &State, value: &Value) -> Result<Value, Error> {
    let is_list = value.is_tuple() || value.downcast_object_ref::<Vec<Value>>().is_some();
    if is_list || !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
        return Ok(value.clone());
    }
    value.try_iter()?.map(|item| pay(state, 1).map(|()| item)).collect()
}

fn copied(value: &Value) -> Result<Value, Error> {
    let items = || value.try_iter()?.map(|item| copied(&item)).collect::<Result<Vec<_>, _>>();
    match value.kind() {
        ValueKind::Seq if value.is_tuple() => Ok(Tuple::from(items()?).into()),
        ValueKind::Seq | ValueKind::Iterable => Ok(items()?.into()),
        ValueKind::Map => {
            let pairs = value.try_iter()?.map(|key| Ok((copied(&key)?, copied(&value.get_item(&key)?)?)));
            Ok(Value::from_pairs(pairs.collect::<Result<Vec<_>, Error>>()?))
        }
        _ if value.as_object().is_some() => Err(failure("a namespace can hold only data")),
        _ => Ok(value.clone()),
    }
}

/// Python's methods on strings pay only for what they have made, which for these is too late.
fn pay_for_method(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<(), Error> {
    let first = arguments.first().and_then(Value::as_str);
    match (method, first) {
        ("split", Some(separator)) => pay(state, text.matches(separator).count()),
        ("split", None) => pay(state, text.matches(char::is_whitespace).count()),
        ("splitlines", _) => pay(state, text.matches('\n').count()),
        ("strip" | "lstrip" | "rstrip", letters) => pay_for_trimming(state, text, letters),
        ("format", _) => {
            // A width or a precision stands between a colon and the brace that closes its field.
            let specifications = text.split(':').skip(1).filter_map(|rest| Some(rest.rsplit_once('}')?.0));
            let numbers = specifications.flat_map(|text| text.split(|letter: char| !letter.is_ascii_digit()));
            numbers.filter_map(|digits| digits.parse().ok()).try_for_each(|width| pay_for_bytes(state, width))?;
            let each_field = weigh(state, &arguments.iter().cloned().collect(), 0)?;
            pay(state, each_field.saturating_mul(text.matches('{').count()))
        }
        _ => Ok(()),
    }
}

fn pay_for_trimming(state: &State, text: &str, letters: Option<&str>) -> Result<(), Error> {
    pay(state, text.len().saturating_mul(letters.map_or(0, str::len)) / BYTES_READ_PER_FUEL)
}
