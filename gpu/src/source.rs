//! Kernel text: the embedded files, and the constants that specialise them.

use std::{borrow::Cow, collections::HashMap, fmt::Display, fmt::Write};

use castiron_graph::PAGE_POSITIONS;
use include_dir::{Dir, include_dir};

use crate::{args, format};

static SHARED_FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

/// The files that kernels may include, as names and texts.
#[derive(Clone, Debug)]
pub struct Sources(Vec<(String, String)>);

impl Sources {
    /// The shared files and a backend's own. `declarations` joins the shared structs in `args.cuh`.
    pub fn new(own_files: &Dir, declarations: &str) -> Self {
        fn collect(folder: &Dir, files: &mut Vec<(String, String)>) {
            for file in folder.files() {
                files.push((file.path().to_string_lossy().into(), String::from_utf8_lossy(file.contents()).into()));
            }
            folder.dirs().for_each(|folder| collect(folder, files));
        }
        let shared = args::all_declarations();
        let args = format!(
            "#pragma once\n#include \"scalars.cuh\"\nconstexpr int PAGE_POSITIONS = {PAGE_POSITIONS};\n{shared}{declarations}"
        );
        let mut files = vec![("args.cuh".into(), args), ("codebooks.cuh".into(), format::codebooks())];
        collect(&SHARED_FILES, &mut files);
        collect(own_files, &mut files);
        files.sort();
        Self(files)
    }

    /// Each name and text.
    pub fn files(&self) -> &[(String, String)] {
        &self.0
    }
}

/// A kernel file with its constants. All of its text is ours: nothing from a model file but numbers reaches it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    body: Cow<'static, str>,
    name: String,
    preamble: String,
}

impl Kernel {
    /// The kernel in `{file}.cu`.
    pub fn new(file: &'static str) -> Self {
        Self::from_text(file, format!("#include \"{file}.cu\"\n"))
    }

    /// A kernel that is in none of the files, but may include them.
    pub fn from_text(name: &str, body: impl Into<Cow<'static, str>>) -> Self {
        Self { body: body.into(), name: name.into(), preamble: String::new() }
    }

    /// Adds a word to the name that profilers show.
    pub fn label(mut self, word: impl Display) -> Self {
        let _ = write!(self.name, "_{word}");
        self
    }

    /// Adds a line of source before the file.
    pub fn line(mut self, line: impl Display) -> Self {
        let _ = writeln!(self.preamble, "{line}");
        self
    }

    /// Adds an integer constant.
    pub fn constant(self, name: &str, value: usize) -> Self {
        self.line(format_args!("constexpr int {name} = {value};"))
    }

    /// The entry point.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text to compile.
    pub fn text(&self) -> String {
        format!("#define KERNEL_NAME {}\n{}{}", self.name, self.preamble, self.body)
    }
}

/// A kernel's place in a [`KernelSet`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelId(pub(crate) usize);

/// The distinct kernels of a program.
#[derive(Debug, Default)]
pub struct KernelSet {
    kernels: Vec<Kernel>,
    ids: HashMap<Kernel, KernelId>,
}

impl KernelSet {
    /// Adds the kernel unless it is there.
    pub fn add(&mut self, kernel: Kernel) -> KernelId {
        *self.ids.entry(kernel).or_insert_with_key(|kernel| {
            self.kernels.push(kernel.clone());
            KernelId(self.kernels.len() - 1)
        })
    }

    /// All of them, in the order of their ids.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }
}
