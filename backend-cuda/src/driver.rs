//! The CUDA driver as a [`Driver`].

use std::{ffi::CStr, ffi::CString, ptr, sync::Arc, time::Duration};

use castiron_gpu::{
    DeviceMemory, Driver, Event, Function, Handle, HostMemory, Launch, Recording, Stream, args::Address,
};
use castiron_graph::{Error, Memory, Result};
use cudarc::driver::sys::{self, CUfunction_attribute::*};

/// Calls the driver. Every pointer given must be valid for the call.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the driver was found first, and callers pass only their own locals and handles that they hold.
        $crate::driver::checked(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

/// Calls a function of the driver whose first argument receives its result.
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        call!($function(&raw mut result $(, $argument)*)).map(|()| result)
    }};
}

pub(crate) use {call, get};

pub(crate) fn checked(function: &str, code: sys::CUresult) -> Result<()> {
    if code == sys::CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = c"unknown error".as_ptr();
    // SAFETY: the driver points `text` at a static string, or sets it to null.
    let text = unsafe {
        sys::cuGetErrorString(code, &raw mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Error::Device(format!("the NVIDIA driver failed in {function}: {}", text.to_string_lossy())))
}

/// A device's primary context, which every handle keeps alive.
struct Context {
    device: sys::CUdevice,
    raw: usize,
}

impl Context {
    /// Makes it the calling thread's.
    fn enter(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.raw as _))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

pub(crate) struct CudaDriver {
    context: Arc<Context>,
    name: String,
    multiprocessors: usize,
    most_shared_bytes: i32,
    starts_early: bool,
}

impl CudaDriver {
    pub(crate) fn open(index: usize, info: crate::Device, starts_early: bool) -> Result<Self> {
        use sys::CUdevice_attribute::*;
        let device = get!(cuDeviceGet(index as i32))?;
        let raw: sys::CUcontext = get!(cuDevicePrimaryCtxRetain(device))?;
        Ok(Self {
            context: Arc::new(Context { device, raw: raw as usize }),
            name: info.name,
            multiprocessors: info.multiprocessors,
            most_shared_bytes: get!(cuDeviceGetAttribute(
                CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                device
            ))?,
            starts_early,
        })
    }

    fn handle<Kind>(&self, raw: u64, release: impl FnOnce(u64) -> Result<()> + Send + Sync + 'static) -> Handle<Kind> {
        let context = self.context.clone();
        // After a fault every call fails, and the fault itself has been reported.
        Handle::new(raw, move || drop(context.enter().and_then(|()| release(raw))))
    }
}

impl Driver for CudaDriver {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    fn memory(&self) -> Result<Memory> {
        self.context.enter()?;
        let mut total = 0;
        let free = get!(cuMemGetInfo_v2(&raw mut total))?;
        Ok(Memory { free: free as u64, total: total as u64 })
    }

    fn allocate(&self, bytes: usize) -> Result<Handle<DeviceMemory>> {
        self.context.enter()?;
        Ok(self.handle(get!(cuMemAlloc_v2(bytes))?, |raw| call!(cuMemFree_v2(raw))))
    }

    fn allocate_host(&self, bytes: usize) -> Result<Handle<HostMemory>> {
        self.context.enter()?;
        let raw: *mut _ = get!(cuMemHostAlloc(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        Ok(self.handle(raw as u64, |raw| call!(cuMemFreeHost(raw as _))))
    }

    unsafe fn pin(&self, start: Address<u8>, bytes: usize) -> Result<Handle<HostMemory>> {
        self.context.enter()?;
        call!(cuMemHostRegister_v2(start.raw() as _, bytes, 0))?;
        Ok(self.handle(start.raw(), |raw| call!(cuMemHostUnregister(raw as _))))
    }

    fn load(&self, binary: &[u8], name: &str) -> Result<Handle<Function>> {
        self.context.enter()?;
        let raw: sys::CUmodule = get!(cuModuleLoadData(binary.as_ptr().cast()))?;
        let module = self.handle::<Function>(raw as u64, |raw| call!(cuModuleUnload(raw as _)));
        let name = CString::new(name).unwrap_or_default();
        let function: sys::CUfunction = get!(cuModuleGetFunction(raw, name.as_ptr()))?;
        let dynamic = self.most_shared_bytes - get!(cuFuncGetAttribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
        call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))?;
        // Kernels that divide an SM's memory differently could not share it.
        call!(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100))?;
        Ok(Handle::new(function as u64, move || drop(module)))
    }

    fn stream(&self) -> Result<Handle<Stream>> {
        self.context.enter()?;
        let raw: sys::CUstream = get!(cuStreamCreate(sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(self.handle(raw as u64, |raw| call!(cuStreamSynchronize(raw as _)).and(call!(cuStreamDestroy_v2(raw as _)))))
    }

    fn event(&self) -> Result<Handle<Event>> {
        self.context.enter()?;
        let raw: sys::CUevent = get!(cuEventCreate(0))?;
        Ok(self.handle(raw as u64, |raw| call!(cuEventDestroy_v2(raw as _))))
    }

    unsafe fn copy(&self, stream: &Handle<Stream>, to: Address<u8>, from: Address<u8>, bytes: usize) -> Result<()> {
        self.context.enter()?;
        if bytes == 0 { Ok(()) } else { call!(cuMemcpyAsync(to.raw(), from.raw(), bytes, stream.raw() as _)) }
    }

    fn fill(&self, stream: &Handle<Stream>, memory: &Handle<DeviceMemory>, bytes: usize, value: u8) -> Result<()> {
        self.context.enter()?;
        call!(cuMemsetD8Async(memory.raw(), value, bytes, stream.raw() as _))
    }

    unsafe fn launch(
        &self,
        stream: &Handle<Stream>,
        kernel: &Handle<Function>,
        launch: &Launch,
        early: bool,
    ) -> Result<()> {
        self.context.enter()?;
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks[0] as u32,
            gridDimY: launch.blocks[1] as u32,
            gridDimZ: 1,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: stream.raw() as _,
            attrs: &raw mut attribute,
            numAttrs: (early && self.starts_early).into(),
        };
        let mut arguments = [ptr::from_ref(&*launch.args).cast_mut().cast()];
        call!(cuLaunchKernelEx(&raw const config, kernel.raw() as _, arguments.as_mut_ptr(), ptr::null_mut()))
    }

    fn records_library_calls(&self) -> bool {
        true
    }

    fn record(&self, stream: &Handle<Stream>, queue: &mut dyn FnMut() -> Result<()>) -> Result<Handle<Recording>> {
        self.context.enter()?;
        let (stream, mut graph) = (stream.raw() as sys::CUstream, ptr::null_mut());
        call!(cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let queued = queue();
        let ended = call!(cuStreamEndCapture(stream, &raw mut graph));
        let _graph = self.handle::<Recording>(graph as u64, |raw| call!(cuGraphDestroy(raw as _)));
        queued.and(ended)?;
        let raw: sys::CUgraphExec = get!(cuGraphInstantiateWithFlags(graph, 0))?;
        let recording = self.handle(raw as u64, |raw| call!(cuGraphExecDestroy(raw as _)));
        call!(cuGraphUpload(raw, stream))?;
        Ok(recording)
    }

    unsafe fn replay(&self, stream: &Handle<Stream>, recording: &Handle<Recording>) -> Result<()> {
        self.context.enter()?;
        call!(cuGraphLaunch(recording.raw() as _, stream.raw() as _))
    }

    fn mark(&self, stream: &Handle<Stream>, event: &Handle<Event>) -> Result<()> {
        self.context.enter()?;
        call!(cuEventRecord(event.raw() as _, stream.raw() as _))
    }

    fn await_event(&self, stream: &Handle<Stream>, event: &Handle<Event>) -> Result<()> {
        self.context.enter()?;
        call!(cuStreamWaitEvent(stream.raw() as _, event.raw() as _, 0))
    }

    fn wait(&self, event: &Handle<Event>) -> Result<()> {
        self.context.enter()?;
        call!(cuEventSynchronize(event.raw() as _))
    }

    fn elapsed(&self, start: &Handle<Event>, end: &Handle<Event>) -> Result<Duration> {
        self.context.enter()?;
        let milliseconds: f32 = get!(cuEventElapsedTime(start.raw() as _, end.raw() as _))?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}
