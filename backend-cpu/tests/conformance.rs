//! The conformance table, on each instruction set that this processor has.

use castiron_cpu::{CpuBackend, InstructionSet, Options};
use castiron_graph::conformance::{self, Case};

fn assert_passes(cases: &[Case], instruction_set: InstructionSet, threads: usize) {
    let backend = CpuBackend::new(&Options { threads: Some(threads), instruction_set: Some(instruction_set) }).unwrap();
    assert!(backend.instruction_set() <= instruction_set);
    if backend.instruction_set() != instruction_set {
        return eprintln!("skipped: this processor lacks {instruction_set}");
    }
    let outcomes = cases.iter().map(|case| (case.name(), case.run(&backend)));
    let failures: Vec<_> =
        outcomes.filter(|(_, outcome)| !outcome.passed()).map(|(name, outcome)| format!("{name}: {outcome}")).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn portable() {
    assert_passes(&conformance::cases(), InstructionSet::Portable, 1);
}

#[test]
fn avx2() {
    assert_passes(&conformance::cases(), InstructionSet::Avx2, 2);
}

#[test]
fn avx512() {
    assert_passes(&conformance::cases(), InstructionSet::Avx512, 5);
}

#[test]
fn amx() {
    assert_passes(&conformance::cases(), InstructionSet::Amx, 3);
}

#[test]
fn neon() {
    assert_passes(&conformance::cases(), InstructionSet::Neon, 2);
}

#[test]
#[ignore = "needs 2 GB of memory"]
fn indices_beyond_32_bits() {
    let best = CpuBackend::new(&Options::default()).unwrap();
    assert_passes(&conformance::large_cases(), best.instruction_set(), best.threads());
}
