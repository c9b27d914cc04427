//! Templates that would never end, fill the memory or overflow the stack.

use castiron_model::{ChatOptions, ChatTemplate, MAX_TEXT_BYTES, Message, Result};

const STEPS: &str = "does not end within";
const DEPTH: &str = "nested past the limit";

fn render(source: &str) -> Result<String> {
    ChatTemplate::new(source, [])?.render(&[Message::user("a")], &ChatOptions::default())
}

#[track_caller]
fn assert_refused(source: &str, cause: &str) {
    let message = render(source).map(|text| text.len()).expect_err(source).to_string();
    assert!(message.contains(cause), "{source:.200}: {message}");
}

/// Spends most of the fuel at once, so that a test need not wait for it to run out.
fn on_little_fuel(source: &str) -> String {
    format!("{{% set spent = ' ' * 60000000 %}}{{% set more = ' ' * 60000000 %}}{source}")
}

fn repeated(step: &str) -> String {
    format!("{{% set ns = namespace(x='ab') %}}{{% for turn in range(100000) %}}{step}{{% endfor %}}")
}

#[test]
fn loops_and_growth_end() {
    for step in [
        "{% for other in range(100000) %}{% endfor %}",
        "{% set ns.x = ns.x ~ ns.x %}",
        "{% set ns.x = [ns.x, ns.x] %}",
        "{% set ns.x = {'a': ns.x, 'b': ns.x} %}",
        "{{ 'ab' * 100000 }}",
        "{% set same = spent == more %}",
        "{% set letter = spent[59999999] %}",
    ] {
        assert_refused(&on_little_fuel(&repeated(step)), STEPS);
    }
    assert_refused("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion limit");
}

#[test]
fn what_a_value_shares_is_paid_for_each_time_that_it_is_read() {
    let vast = "{% set wide = ['a' * 640] * 1000 %}{% set x = [wide] * 1000 %}";
    assert_eq!(render(&format!("{vast}{{{{ x | length }}}}")).unwrap(), "1000");
    for expression in [
        "x",
        "x | tojson",
        "x ~ ''",
        "x == x[:]",
        "x < x",
        "1 < 2 in x",
        "{x: 1}",
        "{}[x]",
        "x | upper",
        "x is lower",
        "''.join(x)",
        "''.join(*[x])",
        "raise_exception(x)",
        "dict(a=x)",
        "wide | map('replace', 'b', wide) | length",
    ] {
        assert_refused(&on_little_fuel(&format!("{vast}{{{{ {expression} }}}}")), STEPS);
    }
}

#[test]
fn no_single_call_takes_all_the_memory_or_time() {
    for expression in [
        "'{:>9999999999}'.format(1)",
        "('{0}' * 10000).format('a' * 1000000)",
        "(',' * 1000000).split(',')",
        "('\n' * 1000000).splitlines()",
        "('a' * 1000000).strip('b' * 1000000 + 'a')",
        "('a' * 1000000) | trim('b' * 1000000 + 'a')",
        "strftime_now('%255Y' * 100000)",
    ] {
        assert_refused(&on_little_fuel(&format!("{{{{ {expression} }}}}")), STEPS);
    }
    assert_refused("{{ range(100000) | tojson(separators=(',' * 1000000, ':')) }}", "past the limit");
}

#[test]
fn values_do_not_nest_without_end() {
    assert_refused(&repeated("{% set ns.x = [ns.x] %}"), DEPTH);
    assert_refused(&repeated("{% set link = namespace() %}{% set link.x = ns.x %}{% set ns.x = link %}"), DEPTH);
    assert_refused(&"{% set x = [[[[x]]]] %}".repeat(40), DEPTH);
    assert_eq!(render("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns.x }}").unwrap(), "{}");
    for view in ["x[:]", "x | reverse", "x | chain([])", "x * 1"] {
        let views = format!("{{% set x = {view} %}}").repeat(10_000);
        assert_eq!(render(&format!("{{% set x = [7] %}}{views}{{{{ x | first }}}}")).unwrap(), "7");
    }
}

#[test]
fn the_longest_chains_compile_and_longer_ones_are_refused() {
    let chains = |length: usize| {
        let branches = format!("{{% if x %}}{}{{% endif %}}", "{% elif x %}".repeat(length / 2));
        let [signs, sum] = ["- ", "1 and "].map(|link| link.repeat(length));
        [branches, format!("{{{{ {signs} 1 }}}}"), format!("{{{{ {sum} 1 }}}}")]
    };
    chains(2040).iter().for_each(|source| drop(render(source).unwrap()));
    assert_eq!(render(&format!("{{{{ [{}] | length }}}}", "'a', 1, ".repeat(5000))).unwrap(), "10000");
    chains(2100).iter().for_each(|source| assert_refused(source, "past the limit"));
    for arguments in ["*['map'] * 100000".into(), "'map', ".repeat(17)] {
        assert_refused(&format!("{{{{ ['a'] | map({arguments}) }}}}"), "a limit of 16 arguments");
    }
    assert_refused(&"a".repeat((1 << 20) + 1), "past the limit of 1048576 bytes");
}

#[test]
fn a_prompt_may_be_as_long_as_the_limit() {
    let template = ChatTemplate::new("{{ messages[0].content | trim + '.' * 100 }}", []).unwrap();
    let length =
        |bytes| template.render(&[Message::user("a".repeat(bytes))], &ChatOptions::default()).map(|text| text.len());
    assert_eq!(length(MAX_TEXT_BYTES - 100).unwrap(), MAX_TEXT_BYTES);
    assert!(length(MAX_TEXT_BYTES - 99).unwrap_err().to_string().contains("the limit is 16777216"));
}
