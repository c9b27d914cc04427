//! The `castiron` command: arguments and printing.

mod batch;
mod bench;
mod chat;
mod check;
mod generation;
mod inspect;
mod loading;
mod machine;
mod output;
mod perplexity;
mod prompt;
mod quantize;
mod run;
mod sampling;
mod terminal;
mod tokenize;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, error::ErrorKind};
use clap_complete::Shell;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const EXAMPLES: &str = "\
Examples:
  castiron chat HuggingFaceTB/SmolLM2-360M-Instruct
  castiron run model.gguf \"Why season a skillet?\"
  castiron inspect model.gguf -c 32768
  castiron bench model.gguf --prompt 512,4096 --generate 128
  castiron perplexity model.gguf wiki.test.raw --chunks 16";

const COMPLETIONS: &str = "\
Examples:
  castiron completions bash > ~/.local/share/bash-completion/completions/castiron
  castiron completions fish > ~/.config/fish/completions/castiron.fish
  source <(castiron completions zsh)";

/// Fast inference for quantized language models.
#[derive(Parser)]
#[command(name = "castiron", version, after_help = EXAMPLES)]
enum Command {
    /// Generate text from a prompt
    Run(Box<run::Args>),
    /// Talk with a model
    Chat(Box<chat::Args>),
    /// Print the token ids of a text or a conversation
    Tokenize(tokenize::Args),
    /// Show a model's architecture, its types and the memory that it needs, without loading it
    Inspect(inspect::Args),
    /// Write a model as a quantized GGUF file
    Quantize(quantize::Args),
    /// Time a model, or one op alone
    Bench(Box<bench::Args>),
    /// Measure a model's perplexity on a text, by llama.cpp's method
    Perplexity(perplexity::Args),
    /// List this machine's devices
    Devices,
    /// Check a device's results against exact arithmetic
    Check(check::Args),
    /// Compile GPU kernels ahead of time, with no GPU present
    Compile(machine::CompileArgs),
    /// Install NVIDIA's kernel compiler, if there is a driver that lacks one
    Setup(machine::SetupArgs),
    /// Print a script that lets a shell complete these commands
    #[command(after_help = COMPLETIONS)]
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let result = match Command::try_parse() {
        Ok(Command::Run(args)) => run::main(*args),
        Ok(Command::Chat(args)) => chat::main(*args),
        Ok(Command::Tokenize(args)) => tokenize::main(args),
        Ok(Command::Inspect(args)) => inspect::main(args),
        Ok(Command::Quantize(args)) => quantize::main(args),
        Ok(Command::Bench(args)) => bench::main(*args),
        Ok(Command::Perplexity(args)) => perplexity::main(args),
        Ok(Command::Devices) => machine::devices(),
        Ok(Command::Check(args)) => check::main(args),
        Ok(Command::Compile(args)) => machine::compile(args),
        Ok(Command::Setup(args)) => machine::setup(args),
        Ok(Command::Completions { shell }) => completions(shell),
        // A bad value's first line says it all.
        Err(error) if error.kind() == ErrorKind::ValueValidation => {
            terminal::note(error.to_string().lines().next().unwrap_or_default());
            return ExitCode::from(2);
        }
        Err(error) => error.exit(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::fail(error);
            ExitCode::FAILURE
        }
    }
}

fn completions(shell: Shell) -> Result {
    // It panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "castiron", &mut script);
    terminal::print(String::from_utf8(script)?);
    Ok(())
}
