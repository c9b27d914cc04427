//! The examples that end each command's help.

pub const ALL: &str = r#"Examples:
  castiron chat HuggingFaceTB/SmolLM2-360M-Instruct
  castiron run model.gguf "Why season a skillet?"
  castiron run --help"#;

pub const RUN: &str = r#"Examples:
  castiron run model.gguf "Why season a skillet?" --temp 0 -n 200
  castiron run model.gguf --raw --stop . < story.txt
  castiron run model.gguf "Does tin rust?" --regex "Yes|No"
  castiron run model.gguf "Describe bronze in JSON." --json-schema alloy.json
  castiron run model.gguf --batch questions.jsonl -n 200 > answers.jsonl"#;

pub const CHAT: &str = r#"Examples:
  castiron chat model.gguf --system "Answer in French." --thinking off
  castiron chat model.gguf --messages saved.json --history ~/.castiron_history"#;

pub const TOKENIZE: &str = r#"Examples:
  castiron tokenize model.gguf "Why season a skillet?"
  castiron tokenize model.gguf --messages chat.json --text"#;

pub const INSPECT: &str = "Example:
  castiron inspect model.gguf -c 32768 --cache-type q8_0";

pub const QUANTIZE: &str = "Example:
  castiron quantize HuggingFaceTB/SmolLM2-360M-Instruct model.gguf --type Q4_K_M";

pub const BENCH: &str = "Examples:
  castiron bench model.gguf --prompt 512,4096 --generate 128 --depth 0,8192
  castiron bench matmul --type Q4_K,Q6_K --shape 28672x4096 --rows 1,8,512";

pub const PERPLEXITY: &str = "Example:
  castiron perplexity model.gguf wiki.test.raw --chunks 16 --reference";

pub const CHECK: &str = "Example:
  castiron check --device cuda --filter matmul/Q4_K,attention";

pub const COMPILE: &str = "Example:
  castiron compile model.gguf --target sm_89,sm_90a --out kernels";

pub const COMPLETIONS: &str = "Examples:
  castiron completions bash > ~/.local/share/bash-completion/completions/castiron
  castiron completions fish > ~/.config/fish/completions/castiron.fish
  source <(castiron completions zsh)";
