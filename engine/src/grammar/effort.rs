//! Counts what a JSON schema would cost llguidance, in the places where it has no limit of its own.
//!
//! To apply two schemas to one value it copies parts of each into the other, so two kilobytes can ask for all the memory
//! there is. The same merging is done here on outlines that share their parts, and each copy is only counted.

use std::{
    collections::{BTreeMap, HashMap, hash_map::Entry},
    mem, ptr,
    rc::Rc,
};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

/// In parts of a schema, of which each takes llguidance some hundreds of bytes or a microsecond.
const MAX_EFFORT: usize = 500_000;
/// llguidance refuses to merge more deeply.
const MAX_DEPTH: usize = 128;

/// Keywords that limit a value by themselves, whatever other schemas apply to it.
const OWN_KEYWORDS: &str = "type properties additionalProperties patternProperties required minProperties maxProperties \
    items prefixItems additionalItems minItems maxItems minLength maxLength pattern format minimum maximum \
    exclusiveMinimum exclusiveMaximum multipleOf";

type Result<T> = std::result::Result<T, String>;

#[derive(Clone)]
enum Outline<'a> {
    Anything,
    /// A constant with no parts, or no value at all.
    Leaf,
    /// With its target, unless that goes by an anchor or an id.
    Reference(&'a str, Option<&'a Value>),
    /// Each has its size, as the count of all its parts.
    Either(usize, Rc<[Self]>),
    /// A value with these properties or items, and a rule for any others.
    Whole(usize, Rc<(BTreeMap<String, Self>, Self)>),
}

struct Meter<'a> {
    root: &'a Value,
    /// One that is still being outlined is a leaf.
    referenced: HashMap<*const Value, Outline<'a>>,
    /// Whether `referenced` has every definition.
    has_searched: bool,
    effort: usize,
}

/// Says why a grammar's schemas are too much work. What else is wrong with them is for llguidance to say.
pub(super) fn check(schemas: &[Value]) -> Result<()> {
    let add = |effort, root| {
        let mut meter = Meter { root, referenced: HashMap::new(), has_searched: false, effort };
        meter.outline(root).map(|_| meter.effort)
    };
    schemas.iter().try_fold(0, add).map(drop)
}

impl<'a> Outline<'a> {
    fn either(options: Vec<Self>) -> Self {
        Self::Either(1 + options.iter().map(Self::size).sum::<usize>(), options.into())
    }

    fn whole(named: BTreeMap<String, Self>, others: Self) -> Self {
        let parts = named.iter().map(|(name, part)| name.len() / 100 + part.size());
        Self::Whole(1 + others.size() + parts.sum::<usize>(), Rc::new((named, others)))
    }

    fn constant(value: &Value) -> Self {
        let parts = members(Some(value)).map(|(name, part)| (name, Self::constant(part)));
        if value.is_object() || value.is_array() { Self::whole(parts.collect(), Self::Leaf) } else { Self::Leaf }
    }

    fn size(&self) -> usize {
        if let Self::Either(size, _) | Self::Whole(size, _) = self { *size } else { 1 }
    }
}

impl<'a> Meter<'a> {
    fn spend(&mut self, effort: usize) -> Result<()> {
        self.effort = self.effort.saturating_add(effort);
        match self.effort {
            ..=MAX_EFFORT => Ok(()),
            _ => Err(format!("merging and comparing its parts takes over {MAX_EFFORT} steps, which is the limit")),
        }
    }

    fn outline(&mut self, schema: &'a Value) -> Result<Outline<'a>> {
        self.spend(1)?;
        let Some(keywords) = schema.as_object() else {
            return Ok(if schema == false { Outline::Leaf } else { Outline::Anything });
        };
        let has_own = OWN_KEYWORDS.split(' ').any(|keyword| keywords.contains_key(keyword));
        let mut parts = Vec::from_iter(has_own.then(|| self.own(keywords)).transpose()?);
        for (keyword, value) in keywords {
            let list = || value.as_array().into_iter().flatten();
            let mut outlines = || list().map(|schema| self.outline(schema)).collect::<Result<Vec<_>>>();
            match (keyword.as_str(), value) {
                ("allOf", _) => parts.extend(outlines()?),
                ("anyOf" | "oneOf", _) => parts.push(Outline::either(outlines()?)),
                ("enum", _) => parts.push(Outline::either(list().map(Outline::constant).collect())),
                ("const", _) => parts.push(Outline::constant(value)),
                ("$ref", Value::String(reference)) => parts.push(self.refer(reference)?),
                _ => {}
            }
        }
        parts.iter().try_fold(Outline::Anything, |all, part| self.merge(&all, part, 0))
    }

    fn own(&mut self, keywords: &'a Map<String, Value>) -> Result<Outline<'a>> {
        let listed = |keyword| members(keywords.get(keyword));
        let (properties, patterns) = (listed("properties").count(), listed("patternProperties").count());
        // Each of these is set against all the others. With a bound on their number, so is each optional property.
        let is_bounded = keywords.contains_key("minProperties") || keywords.contains_key("maxProperties");
        let optional = if is_bounded { properties.saturating_sub(listed("required").count()) } else { 0 };
        self.spend(properties.pow(2) / 200 + 10 * (patterns.pow(2) + optional * properties) + patterns * properties)?;

        let (tuple, rule) = (keywords.get("items").filter(|items| items.is_array()), |keyword| keywords.get(keyword));
        let named = listed("properties").chain(listed("prefixItems")).chain(members(tuple));
        let named = named.map(|(name, schema)| Ok((name, self.outline(schema)?))).collect::<Result<_>>()?;
        let others = ["additionalProperties", "items", "additionalItems"].into_iter().filter_map(rule);
        let others = others.chain(listed("patternProperties").map(|(_, schema)| schema));
        let others = others.map(|schema| self.outline(schema)).collect::<Result<Vec<_>>>()?;
        Ok(Outline::whole(named, if others.is_empty() { Outline::Anything } else { Outline::either(others) }))
    }

    fn refer(&mut self, reference: &'a str) -> Result<Outline<'a>> {
        let pointer = reference.split_once('#').map(|(_, pointer)| percent_decode_str(pointer).decode_utf8_lossy());
        let target = pointer.and_then(|pointer| self.root.pointer(&pointer));
        if let Some(target) = target {
            self.define(target)?;
        } else if !mem::replace(&mut self.has_searched, true) {
            self.define_all_in(self.root)?;
        }
        Ok(Outline::Reference(reference, target))
    }

    fn define(&mut self, target: &'a Value) -> Result<()> {
        if let Entry::Vacant(entry) = self.referenced.entry(target) {
            entry.insert(Outline::Leaf);
            let outline = self.outline(target)?;
            self.referenced.insert(target, outline);
        }
        Ok(())
    }

    /// Counts all that a reference by an anchor or an id may lead to.
    fn define_all_in(&mut self, value: &'a Value) -> Result<()> {
        let is_named = ["$anchor", "$id", "id"].iter().any(|name| value[name].is_string());
        let definitions =
            members(value.get("$defs")).chain(members(value.get("definitions"))).map(|(_, schema)| schema);
        definitions.chain(is_named.then_some(value)).try_for_each(|schema| self.define(schema))?;
        members(Some(value)).try_for_each(|(_, part)| self.define_all_in(part))
    }

    /// What is left of two schemas that both apply.
    fn merge(&mut self, a: &Outline<'a>, b: &Outline<'a>, depth: usize) -> Result<Outline<'a>> {
        self.spend(1)?;
        Ok(match (a, b) {
            _ if depth > MAX_DEPTH => Outline::Leaf,
            (Outline::Anything, other) | (other, Outline::Anything) => other.clone(),
            (Outline::Reference(name, target), other) | (other, Outline::Reference(name, target)) => {
                let unknown = || format!("`{name}` is merged with other keywords, so it must be `#` and a path in it");
                let target = self.referenced[&ptr::from_ref(target.ok_or_else(unknown)?)].clone();
                self.merge_copy(other, &target, depth)?
            }
            (Outline::Either(_, options), other) | (other, Outline::Either(_, options)) => {
                let merged = options.iter().map(|option| self.merge_copy(option, other, depth));
                Outline::either(merged.collect::<Result<_>>()?)
            }
            (Outline::Whole(_, a), Outline::Whole(_, b)) => {
                let mut named = BTreeMap::new();
                for (name, ours) in &a.0 {
                    named.insert(name.clone(), self.merge_copy(ours, b.0.get(name).unwrap_or(&b.1), depth)?);
                }
                for (name, theirs) in b.0.iter().filter(|(name, _)| !a.0.contains_key(*name)) {
                    named.insert(name.clone(), self.merge_copy(theirs, &a.1, depth)?);
                }
                Outline::whole(named, self.merge(&a.1, &b.1, depth + 1)?)
            }
            _ => Outline::Leaf,
        })
    }

    fn merge_copy(&mut self, part: &Outline<'a>, copied: &Outline<'a>, depth: usize) -> Result<Outline<'a>> {
        self.spend(copied.size())?;
        self.merge(part, copied, depth + 1)
    }
}

/// An object's members by their names, or an array's by their places.
fn members(value: Option<&Value>) -> impl Iterator<Item = (String, &Value)> {
    let named = value.and_then(Value::as_object).into_iter().flatten().map(|(name, part)| (name.clone(), part));
    let placed = value.and_then(Value::as_array).into_iter().flatten().enumerate();
    named.chain(placed.map(|(place, part)| (place.to_string(), part)))
}
