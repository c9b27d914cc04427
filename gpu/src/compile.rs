//! Compiles kernels once, and keeps them on disk under a hash of everything that went into them.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use castiron_graph::{CacheType, Error, Graph, Result};
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::{Driver, Function, Handle, Kernel, KernelSet, Kernels, Program, Sources};

/// Turns kernel text into what a [`Driver`] loads.
pub trait Compiler: Send + Sync {
    /// The target and options. The compiler's version is left out, so that cached kernels need no compiler.
    fn options(&self) -> Vec<String>;

    /// Compiles a kernel that includes some of the sources.
    fn compile(&self, kernel: &Kernel, sources: &Sources) -> Result<Vec<u8>>;
}

/// A kernel on the device.
pub type Loaded = Arc<Handle<Function>>;

/// A compiler behind a folder of its results.
pub struct KernelCache {
    compiler: Box<dyn Compiler>,
    sources: Sources,
    folder: Option<PathBuf>,
    common_hash: Xxh3,
    loaded: Mutex<HashMap<Kernel, Arc<OnceLock<Result<Loaded>>>>>,
}

impl KernelCache {
    /// With no folder, kernels are compiled in each process.
    pub fn new(compiler: Box<dyn Compiler>, sources: Sources, folder: Option<PathBuf>) -> Self {
        let mut common_hash = Xxh3::new();
        let options = compiler.options();
        for text in sources.files().iter().flat_map(|(name, text)| [name, text]).chain(&options) {
            common_hash.update(text.as_bytes());
            common_hash.update(&[0]);
        }
        Self { compiler, sources, folder, common_hash, loaded: Mutex::default() }
    }

    /// Makes sure that the folder holds all that the graphs and the ceilings need. Gives the number of kernels.
    pub fn store_for(&self, graphs: &[(Graph, CacheType)], kernels: &dyn Kernels) -> Result<usize> {
        let mut set = KernelSet::default();
        for (graph, cache_type) in graphs {
            for kernel in Program::kernels_of(graph, *cache_type, kernels)? {
                set.add(kernel);
            }
        }
        set.add(kernels.matrix_rate().kernel);
        self.store(set.kernels()).map(|()| set.kernels().len())
    }

    /// Makes sure that the folder holds the kernels.
    pub fn store(&self, kernels: &[Kernel]) -> Result<()> {
        kernels.par_iter().with_max_len(1).filter(|kernel| self.read(kernel).is_none()).try_for_each(|kernel| {
            let binary = self.compiler.compile(kernel, &self.sources)?;
            self.write(kernel, &binary).map_err(|error| Error::Device(format!("cannot store a kernel: {error}")))
        })
    }

    /// Loads the kernels in parallel. All calls must name one device.
    pub fn load(&self, driver: &dyn Driver, kernels: &[Kernel]) -> Result<Vec<Loaded>> {
        let load = |kernel: &Kernel| {
            let entry =
                self.loaded.lock().unwrap_or_else(PoisonError::into_inner).entry(kernel.clone()).or_default().clone();
            entry.get_or_init(|| self.load_anew(driver, kernel).map(Arc::new)).clone()
        };
        kernels.par_iter().with_max_len(1).map(load).collect()
    }

    fn load_anew(&self, driver: &dyn Driver, kernel: &Kernel) -> Result<Handle<Function>> {
        // A driver refuses what a newer compiler cached.
        if let Some(function) = self.read(kernel).and_then(|binary| driver.load(&binary, kernel.name()).ok()) {
            return Ok(function);
        }
        let binary = self.compiler.compile(kernel, &self.sources)?;
        if let Err(error) = self.write(kernel, &binary) {
            tracing::warn!("cannot cache the kernel {}: {error}", kernel.name());
        }
        driver.load(&binary, kernel.name())
    }

    fn path(&self, folder: &Path, kernel: &Kernel) -> PathBuf {
        let mut hash = self.common_hash.clone();
        hash.update(kernel.text().as_bytes());
        folder.join(format!("{}-{:032x}.bin", kernel.name(), hash.digest128()))
    }

    /// A file ends in a checksum, since a driver trusts the sizes within a binary.
    fn read(&self, kernel: &Kernel) -> Option<Vec<u8>> {
        let file = fs::read(self.path(self.folder.as_ref()?, kernel)).ok()?;
        let (binary, checksum) = file.split_last_chunk()?;
        (xxh3_64(binary).to_le_bytes() == *checksum).then(|| binary.to_vec())
    }

    fn write(&self, kernel: &Kernel, binary: &[u8]) -> io::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        fs::create_dir_all(folder)?;
        // Made as an ordinary file, so that other users can read a folder that is shipped.
        let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        file.write_all(binary)?;
        file.write_all(&xxh3_64(binary).to_le_bytes())?;
        file.persist(self.path(folder, kernel))?;
        Ok(())
    }
}
