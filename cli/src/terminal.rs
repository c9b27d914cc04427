//! What the command prints. Results go to standard output, and everything else to standard error.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    process,
    time::Duration,
};

use castiron_bench::Row;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

pub fn input_is_typed() -> bool {
    io::stdin().is_terminal()
}

/// Whether a terminal would act on it, or reorder the line.
fn acts(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text from a file, with all that [`acts`] spelled as an escape.
pub fn printable(text: impl Display) -> String {
    let spell = |letter: char| if acts(letter) { letter.escape_default().to_string() } else { letter.to_string() };
    text.to_string().chars().map(spell).collect()
}

/// The same for a model's words, which keep their line ends and tabs.
pub fn printable_lines(text: &str) -> String {
    let spell = |letter| if matches!(letter, '\n' | '\t') { letter.to_string() } else { printable(letter) };
    text.chars().map(spell).collect()
}

/// Prints exactly these bytes, except to a terminal, which gets [`printable`] lines.
pub fn verbatim(text: &str) {
    if io::stdout().is_terminal() { text.split('\n').map(printable).for_each(line) } else { print(text) }
}

/// Writes at once. Ends the program if that fails, and quietly if the reader has left.
pub fn print(text: impl Display) {
    let mut out = io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => process::exit(0),
        Err(error) => {
            fail(format_args!("standard output: {error}"));
            process::exit(1)
        }
    }
}

pub fn line(text: impl Display) {
    print(format_args!("{text}\n"));
}

/// Prints compact JSON as a line, with escapes also for what [`acts`] and JSON itself lets stand.
pub fn json(value: impl Display) {
    let mut text = String::new();
    for letter in value.to_string().chars() {
        if acts(letter) { text += &format!("\\u{:04x}", u32::from(letter)) } else { text.push(letter) }
    }
    line(text);
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn fail(error: impl Display) {
    note(format_args!("error: {}", printable(error)));
}

/// Writes to standard error, faintly if that is a terminal and `NO_COLOR` is not set. It ends no line.
pub fn dimmed(text: impl Display) {
    let _ = write!(io::stderr(), "{}", console::style(text).for_stderr().dim());
}

/// Prints measurements as they come: a table, or one JSON object a line.
pub fn rows<R: Row>(json: bool) -> impl FnMut(R) {
    let mut heading = Some(R::HEADING);
    move |row| {
        if json {
            return self::json(serde_json::json!(row));
        }
        heading.take().into_iter().for_each(line);
        line(row);
    }
}

/// A progress bar, drawn only on a terminal and cleared when it is dropped. `counts` is an indicatif template.
pub fn bar(counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}"));
    ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}

/// As a [`bar`], for work whose progress is not known.
pub fn spinner(doing: String) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(doing).with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

pub fn advance(bar: &ProgressBar, doing: &'static str, done: u64, total: u64) {
    bar.update(|state| {
        state.set_len(total);
        state.set_pos(done);
    });
    bar.set_message(doing);
}
