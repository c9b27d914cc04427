//! The `castiron` command: arguments and printing.

mod bench;
mod check;
mod inspect;
mod loading;
mod machine;
mod perplexity;
mod prompt;
mod quantize;
mod run;
mod sampling;
mod terminal;
mod tokenize;

use std::process::ExitCode;

use clap::{Parser, error::ErrorKind};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Fast inference for quantized language models.
#[derive(Parser)]
#[command(name = "castiron", version)]
enum Command {
    /// Generate text from a prompt
    Run(run::Args),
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
}

fn main() -> ExitCode {
    let result = match Command::try_parse() {
        Ok(Command::Run(args)) => run::main(args),
        Ok(Command::Tokenize(args)) => tokenize::main(args),
        Ok(Command::Inspect(args)) => inspect::main(args),
        Ok(Command::Quantize(args)) => quantize::main(args),
        Ok(Command::Bench(args)) => bench::main(*args),
        Ok(Command::Perplexity(args)) => perplexity::main(args),
        Ok(Command::Devices) => machine::devices(),
        Ok(Command::Check(args)) => check::main(args),
        Ok(Command::Compile(args)) => machine::compile(args),
        Ok(Command::Setup(args)) => machine::setup(args),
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
            terminal::note(format_args!("error: {}", terminal::printable(error)));
            ExitCode::FAILURE
        }
    }
}
