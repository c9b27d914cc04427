//! The functions of `nccl.h` and `rccl.h`, loaded by path.

use std::{
    ffi::{CStr, c_char, c_int},
    path::{Path, PathBuf},
};

use castiron_graph::{Error, Result};
use libloading::Library;

use crate::rtc;

/// A pointer or handle. Every platform of NCCL has pointers of 64 bits.
pub(super) type Raw = u64;

pub(super) const UINT8: c_int = 1;
pub(super) const FLOAT32: c_int = 7;
pub(super) const SUM: c_int = 0;
pub(super) const IN_PROGRESS: c_int = 7;

/// What the ranks of a job find each other by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// A library that is loaded for good, as its threads would not survive being unloaded.
#[derive(Clone, Copy)]
pub struct Nccl {
    pub(super) name: &'static str,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Raw, c_int, UniqueId, c_int) -> c_int,
    pub(super) destroy: unsafe extern "C" fn(Raw) -> c_int,
    pub(super) abort: unsafe extern "C" fn(Raw) -> c_int,
    pub(super) async_error: unsafe extern "C" fn(Raw, *mut c_int) -> c_int,
    pub(super) all_reduce: unsafe extern "C" fn(Raw, Raw, usize, c_int, c_int, Raw, Raw) -> c_int,
    pub(super) all_gather: unsafe extern "C" fn(Raw, Raw, usize, c_int, Raw, Raw) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    /// From version 2.13 on.
    last_error: Option<unsafe extern "C" fn(Raw) -> *const c_char>,
}

impl Nccl {
    /// The first of the paths that loads. `name` is `NCCL` or `RCCL`, and `advice` says how to get it.
    pub fn first_of(paths: &[PathBuf], name: &'static str, advice: &str) -> Result<Self> {
        rtc::first_usable(paths, |path| Self::open(path, name)).map_err(|problem| {
            Error::Ranks(format!("found no usable {name}, which joins the ranks{problem}; {advice}"))
        })
    }

    fn open(path: &Path, name: &'static str) -> Result<Self, String> {
        // SAFETY: the user named this library, or it has NCCL's name in a place where that is installed. The types are
        // those of its header.
        unsafe {
            let library = &*Box::leak(Box::new(rtc::open_library(path)?));
            Ok(Self {
                name,
                unique_id: function(library, "ncclGetUniqueId")?,
                init_rank: function(library, "ncclCommInitRank")?,
                destroy: function(library, "ncclCommDestroy")?,
                abort: function(library, "ncclCommAbort")?,
                async_error: function(library, "ncclCommGetAsyncError")?,
                all_reduce: function(library, "ncclAllReduce")?,
                all_gather: function(library, "ncclAllGather")?,
                error_string: function(library, "ncclGetErrorString")?,
                last_error: function(library, "ncclGetLastError").ok(),
            })
        }
    }

    /// A new id, for which the library starts listening.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: it writes an id.
        self.checked("ncclGetUniqueId", unsafe { (self.unique_id)(&raw mut id) }).map(|()| id)
    }

    /// For the calling thread's GPU. Returns when every rank has called it.
    pub(super) fn communicator(&self, id: UniqueId, rank: usize, size: usize) -> Result<Raw> {
        let mut raw = 0;
        // SAFETY: it writes a handle.
        let status = unsafe { (self.init_rank)(&raw mut raw, size as c_int, id, rank as c_int) };
        self.checked("ncclCommInitRank", status).map(|()| raw)
    }

    pub(super) fn checked(&self, place: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give a static string, for any status, and the second ignores its communicator.
        let texts = unsafe {
            let texts = [Some((self.error_string)(status)), self.last_error.map(|last_error| last_error(0))];
            texts.into_iter().flatten().map(|text| CStr::from_ptr(text).to_string_lossy()).collect::<Vec<_>>()
        };
        let words: Vec<_> = texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty()).collect();
        Err(Error::Ranks(format!("{} failed in {place}: {}", self.name, words.join(": ").replace('\n', " "))))
    }
}

/// # Safety
/// `F` must be the function's type.
unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| format!("it has no {name}"))
}
