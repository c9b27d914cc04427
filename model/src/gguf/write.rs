//! A writer of GGUF files, version 3.

use std::{
    io::{self, Seek, SeekFrom, Write},
    path::Path,
    sync::{Mutex, PoisonError},
};

use atomic_write_file::AtomicWriteFile;
use castiron_graph::{Bytes, Progress, WeightType};
use rayon::prelude::*;

use super::{DEFAULT_ALIGNMENT, Field, field::Element};
use crate::{Error, Result};

/// What one task makes and writes. Its source stays in the second-level cache.
const PIECE_BYTES: usize = 64 << 10;

/// A tensor to write.
pub(crate) struct Outgoing {
    pub name: String,
    pub weight_type: WeightType,
    /// The outermost dimension first.
    pub shape: Vec<usize>,
    /// Its bytes, one part after another.
    pub parts: Vec<Bytes>,
}

impl Outgoing {
    fn room(&self) -> u64 {
        self.parts.iter().map(Bytes::len).sum::<usize>().next_multiple_of(DEFAULT_ALIGNMENT) as u64
    }
}

/// Writes a new file on the current rayon pool, and gives its size. The file gets its name only once it is whole.
pub(crate) fn write(
    path: &Path,
    metadata: &[(String, Field)],
    tensors: Vec<Outgoing>,
    progress: Progress,
) -> Result<u64> {
    let failure = |cause| Error::Io { path: path.into(), cause };
    refuse_if_taken(path).map_err(failure)?;
    let header = header(path, metadata, &tensors)?;
    let total = header.len() as u64 + tensors.iter().map(Outgoing::room).sum::<u64>();
    let mut file = AtomicWriteFile::open(path).map_err(failure)?;
    file.write_all(&header).and_then(|()| file.set_len(total)).map_err(failure)?;

    let (file, mut done) = (Mutex::new(file), header.len() as u64);
    for tensor in tensors {
        let (mut pieces, mut start) = (Vec::new(), done);
        let most = PIECE_BYTES.next_multiple_of(tensor.weight_type.block_bytes());
        for part in &tensor.parts {
            let ranges = (0..part.len()).step_by(most).map(|first| first..part.len().min(first + most));
            pieces.extend(ranges.map(|range| (start + range.start as u64, part, range)));
            start += part.len() as u64;
        }
        pieces.into_par_iter().try_for_each(|(position, part, range)| {
            let bytes = part.read(range)?;
            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(position)).and_then(|_| file.write_all(&bytes)).map_err(failure)
        })?;
        tensor.parts.iter().for_each(Bytes::release);
        done += tensor.room();
        progress(done, total);
    }
    let file = file.into_inner().unwrap_or_else(PoisonError::into_inner);
    // Minutes may have passed.
    file.sync_all().and_then(|()| refuse_if_taken(path)).and_then(|()| file.commit()).map_err(failure)?;
    Ok(total)
}

fn refuse_if_taken(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(_) => {
            Err(io::Error::new(io::ErrorKind::AlreadyExists, "it exists already; remove it, or choose another name"))
        }
        Err(_) => Ok(()),
    }
}

/// All that comes before the tensors' data.
fn header(path: &Path, metadata: &[(String, Field)], tensors: &[Outgoing]) -> Result<Vec<u8>> {
    let mut out = b"GGUF".to_vec();
    3u32.write(&mut out);
    [tensors.len(), metadata.len()].iter().for_each(|&count| (count as u64).write(&mut out));
    for (key, Field(value)) in metadata {
        key.write(&mut out);
        out.extend(value);
    }
    let mut offset = 0u64;
    for tensor @ Outgoing { name, weight_type, shape, .. } in tensors {
        name.write(&mut out);
        (shape.len() as u32).write(&mut out);
        shape.iter().rev().for_each(|&size| (size as u64).write(&mut out));
        let id = weight_type.ggml_id().ok_or_else(|| Error::unsupported(path, format!("{weight_type} in GGUF")))?;
        id.write(&mut out);
        offset.write(&mut out);
        offset += tensor.room();
    }
    out.resize(out.len().next_multiple_of(DEFAULT_ALIGNMENT), 0);
    Ok(out)
}
