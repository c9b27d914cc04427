//! Adds up the progress of files that download at the same time.

use std::{collections::HashMap, sync::Mutex};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};

use crate::{Progress, Stage, source::Report};

pub(super) struct Tally {
    report: Report,
    bytes: Mutex<Bytes>,
}

#[derive(Default)]
struct Bytes {
    total: u64,
    by_file: HashMap<String, u64>,
    /// Xet storage counts its files together, and may count them one by one as well.
    by_xet: u64,
}

impl Tally {
    pub fn new(report: &Report) -> Self {
        Self { report: report.clone(), bytes: Mutex::default() }
    }
}

impl ProgressHandler for Tally {
    fn on_progress(&self, event: &ProgressEvent) {
        let (ProgressEvent::Download(event), Ok(mut bytes)) = (event, self.bytes.lock()) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => bytes.total = bytes.total.max(*total_bytes),
            DownloadEvent::Progress { files } => {
                bytes.by_file.extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bytes.by_xet = *bytes_completed,
            DownloadEvent::Complete => {}
        }
        let done = bytes.by_xet.max(bytes.by_file.values().sum()).min(bytes.total);
        (self.report)(Progress { stage: Stage::Download, done, total: bytes.total });
    }
}
