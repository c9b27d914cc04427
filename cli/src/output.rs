//! A reply as the command shows it: as it comes, or as one JSON object.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use castiron::{Choice, Event, Events, Finish, Model, Reply};
use serde_json::{Value, json};

use crate::{Result, terminal};

/// A prompt that may keep the user waiting.
const LONG_PROMPT: usize = 512;

/// Prints the answer and any calls on standard output, and the thinking, dimmed, on standard error.
pub fn stream(events: &mut Events) -> Result {
    let tokens = events.prompt_tokens().len();
    let mut waiting = (tokens >= LONG_PROMPT).then(|| terminal::spinner(format!("reading {tokens} tokens")));
    let mut printer = Printer::default();
    let result = events.try_for_each(|event| {
        drop(waiting.take());
        printer.print(event?);
        Ok(())
    });
    // Also after a failure, so that what follows on a terminal starts a line of its own.
    printer.end_line();
    result
}

#[derive(Default)]
struct Printer {
    is_thinking: bool,
    line_is_open: bool,
}

impl Printer {
    fn print(&mut self, event: Event) {
        let is_thinking = matches!(event, Event::Thinking(_));
        if is_thinking != self.is_thinking {
            self.end_line();
            if self.is_thinking {
                terminal::note("");
            }
            self.is_thinking = is_thinking;
        }
        match event {
            Event::Text(text) | Event::Thinking(text) => self.write(&text),
            Event::ToolCall(call) => {
                self.end_line();
                self.write(&format!("{}\n", Value::from(&call)));
            }
            _ => {}
        }
    }

    fn end_line(&mut self) {
        if self.line_is_open {
            self.write("\n");
        }
    }

    fn write(&mut self, text: &str) {
        self.line_is_open = !text.ends_with('\n');
        if self.is_thinking {
            terminal::dimmed(terminal::printable_lines(text));
        } else if io::stdout().is_terminal() {
            terminal::print(terminal::printable_lines(text));
        } else {
            terminal::print(text);
        }
    }
}

/// Tokens a second, of the prompt's new part and of generation. The first token comes with the prompt.
fn speeds(reply: &Reply) -> (Option<f64>, Option<f64>) {
    let speed = |tokens: usize, time: Duration| (!time.is_zero()).then(|| tokens as f64 / time.as_secs_f64());
    let (timings, later_tokens) = (reply.timings(), reply.choices().len().saturating_sub(1));
    (
        speed(reply.prompt_tokens().len() - reply.reused_tokens(), timings.prompt),
        speed(later_tokens, timings.generation),
    )
}

/// The counts and speeds of a reply that has ended, in a line.
pub fn counts(reply: &Reply) -> String {
    let (prompt_speed, speed) = speeds(reply);
    let rate = |speed: Option<f64>| speed.map_or(String::new(), |speed| format!(" at {speed:.1}/s"));
    let reused = if reply.reused_tokens() > 0 { format!(" ({} reused)", reply.reused_tokens()) } else { String::new() };
    let end = match reply.finish() {
        Some(Finish::Context) => "; the context is full",
        Some(Finish::Length) => "; the limit of -n is reached",
        Some(Finish::Cancelled) => "; stopped",
        _ => "",
    };
    let (prompt, generated) = (reply.prompt_tokens().len(), reply.choices().len());
    format!("{prompt} prompt tokens{reused}{}, {generated} generated{}{end}", rate(prompt_speed), rate(speed))
}

/// Reads the whole reply, and gives what `--json` prints.
pub fn summary(model: &Model, reply: &mut Reply, load_time: Duration) -> Result<Value> {
    let text = reply.text()?;
    let (tokens, logprobs): (Vec<_>, Vec<_>) = reply.choices().iter().map(|c| (c.token, c.logprob)).unzip();
    let (prompt_speed, speed) = speeds(reply);
    let mut summary = json!({
        "text": text,
        "thinking": reply.thinking(),
        "tool_calls": Value::from_iter(reply.tool_calls()),
        "prompt_tokens": reply.prompt_tokens(),
        "tokens": tokens,
        "logprobs": logprobs,
        "finish_reason": reply.finish().map(|finish| finish.to_string()),
        "reused_tokens": reply.reused_tokens(),
        "guessed_tokens": reply.guessed_tokens(),
        "device": model.device().id().to_string(),
        "device_name": model.device().backend().name(),
        "timings": {
            "load_seconds": load_time.as_secs_f64(),
            "prompt_seconds": reply.timings().prompt.as_secs_f64(),
            "generate_seconds": reply.timings().generation.as_secs_f64(),
            "prompt_tokens_per_second": prompt_speed,
            "generate_tokens_per_second": speed,
        },
    });
    if reply.top_logprobs().iter().any(|likeliest| !likeliest.is_empty()) {
        let entry = |choice: &Choice| json!({"token": choice.token, "logprob": choice.logprob});
        summary["top_logprobs"] =
            reply.top_logprobs().iter().map(|list| Value::from_iter(list.iter().map(entry))).collect();
    }
    Ok(summary)
}
