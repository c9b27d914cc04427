//! Work that is repeated on a thread of its own.

use std::{
    ops::ControlFlow,
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::{Error, Result};

/// Dropping it ends the thread, and waits for that.
pub(super) struct Periodic {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Periodic {
    /// Does the work after every pause, until it breaks off.
    pub fn start(name: &str, pause: Duration, work: impl Fn() -> ControlFlow<()> + Send + 'static) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let repeat =
            move || while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) && work().is_continue() {};
        let thread = thread::Builder::new().name(name.into()).spawn(repeat);
        Ok(Self { stop, thread: Some(thread.map_err(|cause| Error::Io { action: "start a thread".into(), cause })?) })
    }
}

impl Drop for Periodic {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
