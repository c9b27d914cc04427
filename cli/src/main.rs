//! The `castiron` command: arguments and printing.

mod batch;
mod bench;
mod chat;
mod check;
mod generation;
mod help;
mod inspect;
mod loading;
mod machine;
mod output;
mod perplexity;
mod prompt;
mod quantize;
mod ranks;
mod run;
mod sampling;
mod terminal;
mod text_file;
mod tokenize;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, error::ErrorKind};
use clap_complete::Shell;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Fast inference for quantized language models.
#[derive(Parser)]
#[command(name = "castiron", version, after_help = help::ALL)]
enum Command {
    /// Generate text from a prompt
    #[command(after_help = help::RUN)]
    Run(Box<run::Args>),
    /// Talk with a model
    #[command(after_help = format!("{}\n\nIn the chat:\n{}", help::CHAT, chat::HELP))]
    Chat(Box<chat::Args>),
    /// Print the token ids of a text or a conversation
    #[command(after_help = help::TOKENIZE)]
    Tokenize(tokenize::Args),
    /// Show a model's architecture, its types and the memory that it needs, without loading it
    #[command(after_help = help::INSPECT)]
    Inspect(inspect::Args),
    /// Write a model as a quantized GGUF file
    #[command(after_help = help::QUANTIZE)]
    Quantize(quantize::Args),
    /// Time a model, or one op alone
    #[command(after_help = help::BENCH)]
    Bench(Box<bench::Args>),
    /// Measure a model's perplexity on a text, by llama.cpp's method
    #[command(after_help = help::PERPLEXITY)]
    Perplexity(perplexity::Args),
    /// List this machine's devices
    Devices,
    /// Check a device's results against exact arithmetic
    #[command(after_help = help::CHECK)]
    Check(check::Args),
    /// Compile GPU kernels ahead of time, with no GPU present
    #[command(after_help = help::COMPILE)]
    Compile(machine::CompileArgs),
    /// Install NVIDIA's kernel compiler, if there is a driver that lacks one
    Setup(machine::SetupArgs),
    /// Print a script that lets a shell complete these commands
    #[command(after_help = help::COMPLETIONS)]
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let matches = match Command::command().try_get_matches() {
        Ok(matches) => matches,
        // A bad value's first line says it all.
        Err(error) if error.kind() == ErrorKind::ValueValidation => {
            terminal::note(error.to_string().lines().next().unwrap_or_default());
            return ExitCode::from(2);
        }
        Err(error) => error.exit(),
    };
    // SAFETY: no thread has been started yet.
    match unsafe { ranks::lead_or_follow(&matches, || dispatch(Command::from_arg_matches(&matches)?)) } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::fail(error);
            ExitCode::FAILURE
        }
    }
}

fn dispatch(command: Command) -> Result {
    match command {
        Command::Run(args) => run::main(*args),
        Command::Chat(args) => chat::main(*args),
        Command::Tokenize(args) => tokenize::main(args),
        Command::Inspect(args) => inspect::main(args),
        Command::Quantize(args) => quantize::main(args),
        Command::Bench(args) => bench::main(*args),
        Command::Perplexity(args) => perplexity::main(args),
        Command::Devices => machine::devices(),
        Command::Check(args) => check::main(args),
        Command::Compile(args) => machine::compile(args),
        Command::Setup(args) => machine::setup(args),
        Command::Completions { shell } => completions(shell),
    }
}

fn completions(shell: Shell) -> Result {
    // It panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "castiron", &mut script);
    terminal::print(String::from_utf8(script)?);
    Ok(())
}
