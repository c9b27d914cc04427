//! A template compiled to minijinja's instructions, with a guard before each one that looks inside its operands.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
};

use minijinja::{
    AutoEscape, Environment, Error, Value,
    machinery::{self, CodeGenerator, Instruction, Instructions, Token},
    syntax::SyntaxConfig,
};

use super::{budget::Guard, jinja::failure};

// The compiler recurses once for each operator of a chain, and for each `elif`.
const MAX_TOKENS_IN_A_TAG: usize = 2048;
const MAX_ELIFS: usize = 1024;

/// Filters and tests whose work does not depend on what a list or a map holds.
const SHALLOW_FILTERS: [&str; 6] = ["length", "count", "default", "d", "first", "last"];
const SHALLOW_TESTS: [&str; 7] = ["defined", "undefined", "none", "string", "mapping", "iterable", "sequence"];
/// Filters that apply their arguments to each item.
const REPEATING_FILTERS: [&str; 5] = ["map", "select", "reject", "selectattr", "rejectattr"];
/// Each argument of `map` may name `map` again, which then calls itself.
const MAX_REPEATED_ARGUMENTS: u16 = 16;

self_cell::self_cell! {
    pub(super) struct Program {
        owner: String,
        #[covariant]
        dependent: Instructions,
    }
}

impl Program {
    pub fn compile(name: &'static str, source: String, syntax: SyntaxConfig) -> Result<Self, Error> {
        check_chains(&source, syntax.clone())?;
        Self::try_new(source, |source| {
            let mut generator = CodeGenerator::new(name, source);
            generator.compile_stmt(&machinery::parse(source, name, syntax)?);
            let (plain, _) = generator.finish();
            (0..).map_while(|index| plain.get(index)).try_for_each(check_arguments)?;
            Ok(guarded(&plain))
        })
    }

    pub fn source(&self) -> &str {
        self.borrow_owner()
    }

    pub fn run(&self, environment: &Environment, context: Value) -> Result<String, Error> {
        let (mut text, blocks) = (String::new(), BTreeMap::new());
        let mut output = machinery::make_string_output(&mut text);
        machinery::eval(environment, self.borrow_dependent(), context, &blocks, &mut output, AutoEscape::None)?;
        drop(output);
        Ok(text)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(&self.source()).finish()
    }
}

fn check_chains(source: &str, syntax: SyntaxConfig) -> Result<(), Error> {
    let (mut in_tag, mut elifs) = (0, 0);
    // The parser says what is wrong with a token, and where.
    for (token, _) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        match token {
            Token::VariableStart | Token::BlockStart => in_tag = 0,
            // A table of constants is flat, however long.
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Float(_) | Token::Comma | Token::Colon => {}
            _ => in_tag += 1,
        }
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        if in_tag > MAX_TOKENS_IN_A_TAG {
            return Err(failure(format!("a tag is past the limit of {MAX_TOKENS_IN_A_TAG} names and operators")));
        } else if elifs > MAX_ELIFS {
            return Err(failure(format!("it is past the limit of {MAX_ELIFS} elif tags")));
        }
    }
    Ok(())
}

fn check_arguments(instruction: &Instruction) -> Result<(), Error> {
    match *instruction {
        // The count includes the filter's input.
        Instruction::ApplyFilter(name, count, _)
            if REPEATING_FILTERS.contains(&name) && count.is_none_or(|count| count - 1 > MAX_REPEATED_ARGUMENTS) =>
        {
            Err(failure(format!("`{name}` has a limit of {MAX_REPEATED_ARGUMENTS} arguments, each written out")))
        }
        _ => Ok(()),
    }
}

fn guarded<'a>(plain: &Instructions<'a>) -> Instructions<'a> {
    let mut original = Vec::from_iter((0..).map_while(|index| plain.get(index).cloned()));
    let targets: HashSet<u32> = original.iter_mut().filter_map(|instruction| target(instruction).copied()).collect();
    let (mut guarded, mut moved_to, mut next) = (Instructions::new(plain.name(), plain.source()), Vec::new(), 0);
    for (index, instruction) in (0u32..).zip(original) {
        let before = index.checked_sub(1).filter(|_| !targets.contains(&index)).and_then(|before| plain.get(before));
        let constant = if let Some(Instruction::LoadConst(value)) = before { Some(value) } else { None };
        let checks = guard(&instruction, constant).into_iter().flat_map(|(guard, operands)| {
            let uncached = !0;
            let call = Instruction::ApplyFilter(guard.name(), Some(1), uncached);
            [Instruction::BuildList(Some(operands)), call, Instruction::UnpackList(operands)]
        });
        moved_to.push(next);
        for instruction in checks.chain([instruction]) {
            next = 1 + guarded.add_with_line(instruction, plain.get_line(index).unwrap_or(0) as u16);
        }
    }
    for index in 0..next {
        if let Some(target) = guarded.get_mut(index).and_then(target) {
            *target = moved_to.get(*target as usize).copied().unwrap_or(next);
        }
    }
    guarded
}

fn target<'a>(instruction: &'a mut Instruction) -> Option<&'a mut u32> {
    use Instruction::*;
    match instruction {
        Iterate(to) | Jump(to) | JumpIfFalse(to) | JumpIfFalseOrPop(to) | JumpIfTrueOrPop(to) => Some(to),
        BuildMacro(_, body, _) => Some(body),
        _ => None,
    }
}

/// The guard that an instruction needs, and for how many values of the stack. `constant` is the last, if it is known.
fn guard(instruction: &Instruction, constant: Option<&Value>) -> Option<(Guard, usize)> {
    use Instruction::*;
    let guard = match *instruction {
        // Most of what templates do. A short constant bounds the work.
        Eq | Ne | GetItem if constant.and_then(Value::as_str).is_some_and(|text| text.len() < 64) => return None,
        PerformTest(name, Some(1), _) if SHALLOW_TESTS.contains(&name) => return None,
        ApplyFilter(name, ..) if SHALLOW_FILTERS.contains(&name) => return None,

        SetAttr(_) => (Guard::Keep, 2),
        GetItem => (Guard::Index, 2),
        Slice => (Guard::Index, 4),
        ApplyFilter(name, Some(count), _) if REPEATING_FILTERS.contains(&name) => (Guard::Repeat, count.into()),
        Eq | Ne | Lt | Lte | Gt | Gte | In | CompareAndPreserve(_) | Add | Mul | StringConcat => (Guard::Read, 2),
        BuildMap(pairs) | BuildKwargs(pairs) => (Guard::Read, 2 * pairs),
        BuildList(count) | BuildTuple(count) => (Guard::Read, count?),
        // These come before a call whose number of arguments is not known.
        UnpackLists(count) | MergeKwargs(count) => (Guard::Read, count),
        ApplyFilter(_, count, _) | PerformTest(_, count, _) => (Guard::Read, count?.into()),
        CallFunction(_, count) | CallMethod(_, count) | CallObject(count) => (Guard::Read, count?.into()),
        _ => return None,
    };
    Some(guard).filter(|&(_, operands)| operands > 0)
}
