//! The crate through its public API, on the models in `fixtures/` and on edited copies of them.

mod chat;
mod families;
mod folder_errors;
mod gguf_errors;
mod graphs;
mod limits;
mod outside_data;
mod quantizing;
mod real_configurations;
mod replies;
mod support;
mod template_limits;
mod tokenizers;
