//! The HIP runtime as a [`Driver`].
//!
//! A recording is a list of launches that the host repeats, which means the same under every ROCm; what a HIP graph
//! captures has changed from release to release. The next step is queued while one runs, which hides the host's time.

use std::{
    collections::HashMap,
    ffi::{CString, c_int, c_uint},
    mem::MaybeUninit,
    ptr, slice,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use castiron_gpu::{
    DeviceInfo, DeviceMemory, Driver, Event, Function, Handle, HostMemory, Launch, Recording, Stream, args::Address,
};
use castiron_graph::{Memory, Result};

use crate::runtime::{Api, Raw, call, get};

/// `hipHostMallocMapped | hipHostMallocCoherent`: kernels read steps from it, and write their choices to it.
const MAPPED_AND_COHERENT: c_uint = 0x4000_0002;
const STREAM_NON_BLOCKING: c_uint = 1;
/// `hipMemcpyDefault`, which tells each side's kind from its address.
const COPY_ANY_KIND: c_int = 4;

/// One GPU of a runtime, which every handle keeps alive.
struct Device {
    api: Api,
    index: c_int,
}

impl Device {
    /// Makes it the calling thread's.
    fn enter(&self) -> Result<&Api> {
        call!(self.api, hipSetDevice(self.index)).map(|()| &self.api)
    }
}

/// A launch that owns its argument's bytes, padding included.
struct OwnedLaunch {
    kernel: Raw,
    blocks: [c_uint; 2],
    threads: c_uint,
    shared_bytes: c_uint,
    args: Box<[MaybeUninit<u8>]>,
}

impl OwnedLaunch {
    fn new(kernel: Raw, launch: &Launch) -> Self {
        // SAFETY: any value's bytes may be read as `MaybeUninit`.
        let args = unsafe { slice::from_raw_parts(ptr::from_ref(&*launch.args).cast(), size_of_val(&*launch.args)) };
        Self {
            kernel,
            blocks: launch.blocks.map(|count| count as c_uint),
            threads: launch.threads as c_uint,
            shared_bytes: launch.shared_bytes as c_uint,
            args: args.into(),
        }
    }

    fn queue(&self, api: &Api, stream: Raw) -> Result<()> {
        let Self { kernel, blocks: [x, y], threads, shared_bytes, .. } = *self;
        let mut arguments = [self.args.as_ptr().cast_mut().cast()];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        call!(api, hipModuleLaunchKernel(kernel, x, y, 1, threads, 1, 1, shared_bytes, stream, arguments, extra))
    }
}

pub(crate) struct HipDriver {
    device: Arc<Device>,
    info: DeviceInfo,
    /// The launches so far of each stream that is being recorded.
    recording: Mutex<HashMap<Raw, Vec<OwnedLaunch>>>,
}

impl HipDriver {
    pub(crate) fn new(api: Api, index: usize, info: DeviceInfo) -> Self {
        Self { device: Arc::new(Device { api, index: index as c_int }), info, recording: Mutex::default() }
    }

    fn handle<Kind>(&self, raw: Raw, release: fn(&Api, Raw) -> Result<()>) -> Handle<Kind> {
        let device = self.device.clone();
        // After a fault every call fails, and the fault itself has been reported.
        Handle::new(raw, move || drop(device.enter().and_then(|api| release(api, raw))))
    }

    fn recording(&self) -> MutexGuard<'_, HashMap<Raw, Vec<OwnedLaunch>>> {
        self.recording.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Driver for HipDriver {
    fn name(&self) -> String {
        self.info.name.clone()
    }

    fn multiprocessors(&self) -> usize {
        self.info.multiprocessors
    }

    fn memory(&self) -> Result<Memory> {
        let (api, mut total) = (self.device.enter()?, 0);
        let free = get!(api, hipMemGetInfo(&raw mut total))?;
        Ok(Memory { free: free as u64, total: total as u64 })
    }

    fn allocate(&self, bytes: usize) -> Result<Handle<DeviceMemory>> {
        let api = self.device.enter()?;
        Ok(self.handle(get!(api, hipMalloc(bytes))?, |api, raw| call!(api, hipFree(raw))))
    }

    fn allocate_host(&self, bytes: usize) -> Result<Handle<HostMemory>> {
        let api = self.device.enter()?;
        Ok(self.handle(get!(api, hipHostMalloc(bytes, MAPPED_AND_COHERENT))?, |api, raw| call!(api, hipHostFree(raw))))
    }

    unsafe fn pin(&self, start: Address<u8>, bytes: usize) -> Result<Handle<HostMemory>> {
        let api = self.device.enter()?;
        call!(api, hipHostRegister(start.raw(), bytes, 0))?;
        Ok(self.handle(start.raw(), |api, raw| call!(api, hipHostUnregister(raw))))
    }

    fn load(&self, binary: &[u8], name: &str) -> Result<Handle<Function>> {
        // Older runtimes keep a pointer into the binary for as long as the module lives.
        let (api, binary) = (self.device.enter()?, binary.to_vec());
        let raw = get!(api, hipModuleLoadData(binary.as_ptr()))?;
        let module = self.handle::<Function>(raw, |api, raw| call!(api, hipModuleUnload(raw)));
        let name = CString::new(name).unwrap_or_default();
        let function = get!(api, hipModuleGetFunction(raw, name.as_ptr()))?;
        Ok(Handle::new(function, move || drop((module, binary))))
    }

    fn stream(&self) -> Result<Handle<Stream>> {
        let api = self.device.enter()?;
        let raw = get!(api, hipStreamCreateWithFlags(STREAM_NON_BLOCKING))?;
        Ok(self.handle(raw, |api, raw| call!(api, hipStreamSynchronize(raw)).and(call!(api, hipStreamDestroy(raw)))))
    }

    fn event(&self) -> Result<Handle<Event>> {
        let api = self.device.enter()?;
        Ok(self.handle(get!(api, hipEventCreate())?, |api, raw| call!(api, hipEventDestroy(raw))))
    }

    unsafe fn copy(&self, stream: &Handle<Stream>, to: Address<u8>, from: Address<u8>, bytes: usize) -> Result<()> {
        let api = self.device.enter()?;
        if bytes == 0 {
            return Ok(());
        }
        call!(api, hipMemcpyAsync(to.raw(), from.raw(), bytes, COPY_ANY_KIND, stream.raw()))
    }

    fn fill(&self, stream: &Handle<Stream>, memory: &Handle<DeviceMemory>, bytes: usize, value: u8) -> Result<()> {
        let api = self.device.enter()?;
        call!(api, hipMemsetAsync(memory.raw(), value.into(), bytes, stream.raw()))
    }

    unsafe fn launch(
        &self,
        stream: &Handle<Stream>,
        kernel: &Handle<Function>,
        launch: &Launch,
        _: bool,
    ) -> Result<()> {
        let launch = OwnedLaunch::new(kernel.raw(), launch);
        if let Some(launches) = self.recording().get_mut(&stream.raw()) {
            launches.push(launch);
            return Ok(());
        }
        launch.queue(self.device.enter()?, stream.raw())
    }

    fn records_library_calls(&self) -> bool {
        false
    }

    fn record(&self, stream: &Handle<Stream>, queue: &mut dyn FnMut() -> Result<()>) -> Result<Handle<Recording>> {
        self.recording().insert(stream.raw(), Vec::new());
        let queued = queue();
        let launches = Arc::new(self.recording().remove(&stream.raw()).unwrap_or_default());
        queued.map(|()| Handle::new(Address::of_host(Arc::as_ptr(&launches)).raw(), move || drop(launches)))
    }

    unsafe fn replay(&self, stream: &Handle<Stream>, recording: &Handle<Recording>) -> Result<()> {
        let api = self.device.enter()?;
        // SAFETY: `record` made the handle, which points to the launches and owns them.
        let launches = unsafe { &*recording.at::<Vec<OwnedLaunch>>(0).on_host() };
        launches.iter().try_for_each(|launch| launch.queue(api, stream.raw()))
    }

    fn mark(&self, stream: &Handle<Stream>, event: &Handle<Event>) -> Result<()> {
        let api = self.device.enter()?;
        call!(api, hipEventRecord(event.raw(), stream.raw()))
    }

    fn await_event(&self, stream: &Handle<Stream>, event: &Handle<Event>) -> Result<()> {
        let api = self.device.enter()?;
        call!(api, hipStreamWaitEvent(stream.raw(), event.raw(), 0))
    }

    fn wait(&self, event: &Handle<Event>) -> Result<()> {
        let api = self.device.enter()?;
        call!(api, hipEventSynchronize(event.raw()))
    }

    fn elapsed(&self, start: &Handle<Event>, end: &Handle<Event>) -> Result<Duration> {
        let api = self.device.enter()?;
        let milliseconds: f32 = get!(api, hipEventElapsedTime(start.raw(), end.raw()))?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}
