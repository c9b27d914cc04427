//! Model files, architectures, tokenizers and chat templates.
