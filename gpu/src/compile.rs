//! Compiles kernels once, and keeps them on disk under a hash of everything that went into them.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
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
    loaded: Mutex<HashMap<Kernel, Arc<Mutex<Option<Loaded>>>>>,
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
            let entry = lock(&self.loaded).entry(kernel.clone()).or_default().clone();
            // A failure is not kept, as the device may have more memory next time.
            match &mut *lock(&entry) {
                Some(loaded) => Ok(Arc::clone(loaded)),
                absent => {
                    let function = self.load_anew(kernel, |binary| driver.load(binary, kernel.name()))?;
                    Ok(Arc::clone(absent.insert(Arc::new(function))))
                }
            }
        };
        kernels.par_iter().with_max_len(1).map(load).collect()
    }

    fn load_anew<T>(&self, kernel: &Kernel, load: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
        // A driver refuses what a newer compiler cached.
        if let Some(function) = self.read(kernel).and_then(|binary| load(&binary).ok()) {
            return Ok(function);
        }
        let binary = self.compiler.compile(kernel, &self.sources)?;
        if let Err(error) = self.write(kernel, &binary) {
            tracing::warn!("cannot cache the kernel {}: {error}", kernel.name());
        }
        load(&binary)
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicBool, Ordering::Relaxed},
        thread,
    };

    use super::*;

    /// Its binary is the kernel's text, many times over.
    struct Echo(Arc<AtomicBool>);

    impl Compiler for Echo {
        fn options(&self) -> Vec<String> {
            Vec::new()
        }

        fn compile(&self, kernel: &Kernel, _: &Sources) -> Result<Vec<u8>> {
            self.0.store(true, Relaxed);
            Ok(kernel.text().repeat(2000).into())
        }
    }

    /// Loads a kernel as a new process would, and says whether it had to be compiled.
    fn compiles(folder: &Path, driver_refuses_cached: bool) -> bool {
        let (has_compiled, kernel) = (Arc::new(AtomicBool::new(false)), Kernel::new("copy"));
        let sources = Sources::new(&include_dir::Dir::new("", &[]), "");
        let cache = KernelCache::new(Box::new(Echo(has_compiled.clone())), sources, Some(folder.into()));
        let load = |binary: &[u8]| match driver_refuses_cached && !has_compiled.load(Relaxed) {
            true => Err(Error::Device("too new".into())),
            false => Ok(binary == kernel.text().repeat(2000).as_bytes()),
        };
        assert!(cache.load_anew(&kernel, load).unwrap());
        has_compiled.load(Relaxed)
    }

    fn only_file(folder: &Path) -> PathBuf {
        let [file] = Vec::from_iter(fs::read_dir(folder).unwrap()).try_into().unwrap();
        file.unwrap().path()
    }

    #[test]
    fn a_damaged_or_refused_binary_is_compiled_once_more() {
        let folder = tempfile::tempdir().unwrap();
        let twice = |is_refused| [compiles(folder.path(), is_refused), compiles(folder.path(), false)];
        assert_eq!([twice(false), twice(true)], [[true, false]; 2]);
        let file = only_file(folder.path());
        let whole = fs::read(&file).unwrap();
        let changed = [&whole[..100], &[!whole[100]], &whole[101..]].concat();
        for damaged in [&[][..], &whole[..whole.len() / 2], &vec![0; whole.len()], &changed] {
            fs::write(&file, damaged).unwrap();
            assert_eq!(twice(false), [true, false]);
        }
    }

    /// Permissions would not stop root, so something else is in the way of the file, and then of its folder.
    #[test]
    fn a_folder_that_cannot_be_written_costs_a_compile_each_time() {
        let (folder, no_folder) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        compiles(folder.path(), false);
        let file = only_file(folder.path());
        fs::remove_file(&file).and_then(|()| fs::create_dir(&file)).unwrap();
        for path in [folder.path(), no_folder.path()].repeat(2) {
            assert!(compiles(path, false));
        }
        assert_eq!(only_file(folder.path()), file);
    }

    #[test]
    fn those_who_share_a_folder_never_see_a_part_of_a_binary() {
        let folder = tempfile::tempdir().unwrap();
        compiles(folder.path(), false);
        thread::scope(|scope| {
            for rewrites in [true, false].repeat(3) {
                let folder = folder.path();
                scope.spawn(move || (0..20).for_each(|_| assert_eq!(compiles(folder, rewrites), rewrites)));
            }
        });
        only_file(folder.path());
    }
}
