//! What a model takes and gives back, on a GPU if there is one. These tests count the whole process's memory, so they
//! are a program of their own, and take turns.

mod soak;
#[path = "../support/mod.rs"]
mod support;
mod usage;

use std::sync::{Mutex, MutexGuard, PoisonError};

use castiron::{Device, Finish, Model, Options, Settings};
use support::*;
use usage::Usage;

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn memory_is_taken_at_load_and_freed_on_drop() {
    let (_turn, path) = (take_turn(), fixture("families/qwen3.5/model.gguf"));
    let options = Options { device: best_device(), context: Some(2048), ..Options::default() };
    let (device, load) = (Device::open(&options).unwrap(), || Model::load(&path, &options).unwrap());
    let run = |model: &Model, prompt: usize, count| {
        let mut tokens =
            model.generate(&vec![1; prompt], &Settings { ignore_end: true, ..Settings::greedy(count) }).unwrap();
        tokens.by_ref().for_each(|choice| assert!(choice.is_ok()));
        tokens.finish()
    };

    let model = load();
    run(&model, 600, 2);
    let loaded = Usage::now(&device);
    assert_eq!(run(&model, 2000, usize::MAX), Some(Finish::Context));
    Usage::now(&device).assert_flat_since(loaded, 0);
    drop(model);

    let before = Usage::now(&device);
    for _ in 0..100 {
        let model = load();
        run(&model, 3, 2);
        let _unread = model.generate(&[1], &Settings::default()).unwrap();
    }
    let after = Usage::now(&device);
    println!("{device}: {before:?} before 100 loads, and {after:?} after");
    after.assert_flat_since(before, 0);
}
