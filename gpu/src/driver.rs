//! The little that a plan needs of a GPU's driver.

use std::{any::Any, marker::PhantomData, time::Duration};

use castiron_graph::{Error, Memory, Result};

use crate::{KernelId, args::Address};

/// A GPU that a driver sees.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// Such as `sm_90a` or `gfx1100`.
    pub architecture: String,
    /// Bytes installed.
    pub memory: u64,
    /// Its SMs or compute units.
    pub multiprocessors: usize,
    /// Why it cannot be used, and what to do.
    pub problem: Option<String>,
}

impl DeviceInfo {
    /// The one at `index` among a `kind` such as `cuda`, if it can be used.
    pub fn usable(all: Vec<Self>, kind: &str, index: usize) -> Result<Self> {
        match all.into_iter().nth(index) {
            None => Err(Error::Device(format!("there is no GPU {kind}:{index}"))),
            Some(Self { name, problem: Some(problem), .. }) => Err(Error::Device(format!("{name}: {problem}"))),
            Some(device) => Ok(device),
        }
    }
}

/// Something that a driver owns, released when this is dropped.
pub struct Handle<Kind> {
    raw: u64,
    release: Option<Box<dyn FnOnce() + Send + Sync>>,
    kind: PhantomData<Kind>,
}

/// Memory on the device.
pub enum DeviceMemory {}
/// Pinned host memory, which the device sees at the same address.
pub enum HostMemory {}
/// A loaded kernel.
pub enum Function {}
/// A queue of work, run in order.
pub enum Stream {}
/// A point in a stream.
pub enum Event {}
/// Launches that are replayed as one.
pub enum Recording {}

impl<Kind> Handle<Kind> {
    /// Wraps the driver's own pointer or handle.
    pub fn new(raw: u64, release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { raw, release: Some(Box::new(release)), kind: PhantomData }
    }

    /// The driver's own pointer or handle.
    pub fn raw(&self) -> u64 {
        self.raw
    }

    /// The place `offset` bytes into memory.
    pub fn at<T>(&self, offset: usize) -> Address<T> {
        Address::new(self.raw + offset as u64)
    }
}

impl<Kind> Drop for Handle<Kind> {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            release();
        }
    }
}

/// One run of a kernel.
pub struct Launch {
    /// The kernel.
    pub kernel: KernelId,
    /// The grid.
    pub blocks: [usize; 2],
    /// Threads in a block.
    pub threads: usize,
    /// Dynamic shared memory for each block.
    pub shared_bytes: usize,
    /// Whether it may start before the launch ahead of it has ended.
    pub may_overlap: bool,
    /// Its one argument, a struct of [`args`](crate::args).
    pub args: Box<dyn Any>,
}

impl Launch {
    /// A launch with no dynamic shared memory.
    pub fn new(kernel: KernelId, blocks: [usize; 2], threads: usize, args: impl Any) -> Self {
        Self { kernel, blocks, threads, shared_bytes: 0, may_overlap: true, args: Box::new(args) }
    }
}

/// One GPU. Any thread may call it.
pub trait Driver: Send + Sync {
    /// The hardware's name.
    fn name(&self) -> String;

    /// The number of SMs or compute units.
    fn multiprocessors(&self) -> usize;

    /// Its memory.
    fn memory(&self) -> Result<Memory>;

    /// Memory with any contents.
    fn allocate(&self, bytes: usize) -> Result<Handle<DeviceMemory>>;

    /// Pinned memory with any contents.
    fn allocate_host(&self, bytes: usize) -> Result<Handle<HostMemory>>;

    /// Pins memory that the host has, so that copies from it run at the bus's speed.
    ///
    /// # Safety
    /// The memory must outlive the handle.
    unsafe fn pin(&self, start: Address<u8>, bytes: usize) -> Result<Handle<HostMemory>>;

    /// Loads the kernel `name` from a compiler's output.
    fn load(&self, binary: &[u8], name: &str) -> Result<Handle<Function>>;

    /// A stream that waits for no other. Dropping it waits for its work.
    fn stream(&self) -> Result<Handle<Stream>>;

    /// A new event, which counts as reached.
    fn event(&self) -> Result<Handle<Event>>;

    /// Queues a copy between any two kinds of memory. Unpinned host memory is done with when this returns.
    ///
    /// # Safety
    /// Both ranges must be valid until the stream has passed this point.
    unsafe fn copy(&self, stream: &Handle<Stream>, to: Address<u8>, from: Address<u8>, bytes: usize) -> Result<()>;

    /// Queues the filling of the start of some memory.
    fn fill(&self, stream: &Handle<Stream>, memory: &Handle<DeviceMemory>, bytes: usize, value: u8) -> Result<()>;

    /// Queues a kernel. If `early`, it may start before the kernel ahead of it ends: see `await_previous_launch`.
    ///
    /// # Safety
    /// The arguments must be the kernel's, and all that it reaches through them valid until it has run.
    unsafe fn launch(
        &self,
        stream: &Handle<Stream>,
        kernel: &Handle<Function>,
        launch: &Launch,
        early: bool,
    ) -> Result<()>;

    /// Whether a recording also holds what other libraries queue on the stream.
    fn records_library_calls(&self) -> bool;

    /// Records what `queue` launches on the stream, without running it.
    fn record(&self, stream: &Handle<Stream>, queue: &mut dyn FnMut() -> Result<()>) -> Result<Handle<Recording>>;

    /// Queues recorded launches.
    ///
    /// # Safety
    /// As for each [`Driver::launch`].
    unsafe fn replay(&self, stream: &Handle<Stream>, recording: &Handle<Recording>) -> Result<()>;

    /// Moves an event to the end of a stream.
    fn mark(&self, stream: &Handle<Stream>, event: &Handle<Event>) -> Result<()>;

    /// Holds back a stream's later work until the point that an event now marks.
    fn await_event(&self, stream: &Handle<Stream>, event: &Handle<Event>) -> Result<()>;

    /// Waits until an event is reached.
    fn wait(&self, event: &Handle<Event>) -> Result<()>;

    /// The time between two events that have been reached.
    fn elapsed(&self, start: &Handle<Event>, end: &Handle<Event>) -> Result<Duration>;
}

impl dyn Driver {
    /// Waits for all of a stream's work.
    pub fn finish(&self, stream: &Handle<Stream>) -> Result<()> {
        let event = self.event()?;
        self.mark(stream, &event)?;
        self.wait(&event)
    }

    /// New memory with a copy of the values.
    pub(crate) fn holding<T: Copy>(&self, values: &[T]) -> Result<Handle<DeviceMemory>> {
        let (memory, stream) = (self.allocate(size_of_val(values).max(1))?, self.stream()?);
        // SAFETY: both hold that many bytes, and outlive the stream's work.
        unsafe { self.copy(&stream, memory.at(0), Address::of_host(values.as_ptr().cast()), size_of_val(values)) }?;
        self.finish(&stream).map(|()| memory)
    }

    /// The device's time for what `queue` adds to the stream, when it has just done the same.
    pub fn time(&self, stream: &Handle<Stream>, mut queue: impl FnMut() -> Result<()>) -> Result<Duration> {
        let (start, end) = (self.event()?, self.event()?);
        queue()?;
        self.mark(stream, &start)?;
        queue()?;
        self.mark(stream, &end)?;
        self.wait(&end)?;
        self.elapsed(&start, &end)
    }
}
