//! A Hugging Face folder with edits in one JSON file, or in the header of a safetensors file.

use std::{fs, os::unix::fs::symlink, path::PathBuf, sync::LazyLock};

use arbitrary::Arbitrary;
use serde_json::{Value, json};

use crate::{
    samples::{self, pick},
    values::Edit,
};

const MOST_TENSOR_BYTES: usize = 1 << 20;

/// The files of each folder.
static SAMPLES: LazyLock<Vec<Vec<PathBuf>>> =
    LazyLock::new(|| samples::named("config.json").iter().map(|path| samples::files(path.parent().unwrap())).collect());

#[derive(Arbitrary, Debug)]
pub struct Case {
    sample: u8,
    file: u8,
    /// Whether the tensors get the offsets that their edited shapes need.
    lays_out: bool,
    edits: Vec<Edit>,
}

impl Case {
    pub fn run(&self) {
        let (files, folder) = (pick(&SAMPLES, self.sample), tempfile::tempdir().unwrap());
        let copy = |path: &PathBuf| folder.path().join(path.file_name().unwrap());
        let edited = pick(files, self.file);
        let bytes = match edited.extension().and_then(|ending| ending.to_str()) {
            Some("json") => self.edit(&fs::read(edited).unwrap()).to_string().into(),
            Some("safetensors") => self.edit_header(&fs::read(edited).unwrap()),
            _ => return,
        };
        fs::write(copy(edited), bytes).unwrap();
        files.iter().filter(|&path| path != edited).for_each(|path| symlink(path, copy(path)).unwrap());
        match edited.file_name().unwrap().to_string_lossy().contains("token") {
            true => crate::read_vocabulary(folder.path()),
            false => crate::read_weights(folder.path()),
        };
    }

    fn edit(&self, text: &[u8]) -> Value {
        let mut document = serde_json::from_slice(text).unwrap();
        self.edits.iter().for_each(|edit| edit.apply(&mut document));
        document
    }

    fn edit_header(&self, file: &[u8]) -> Vec<u8> {
        let (length, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(usize::from_le_bytes(*length));
        let (mut header, mut data) = (self.edit(header), data.to_vec());
        if let (true, Some(tensors)) = (self.lays_out, header.as_object_mut()) {
            let old = std::mem::take(&mut data);
            for (size, tensor) in tensors.values_mut().filter_map(|tensor| Some((size(tensor)?, tensor))) {
                let (from, start) = (tensor["data_offsets"][0].as_u64().unwrap_or(0) as usize, data.len());
                data.extend_from_slice(old.get(from..from.saturating_add(size)).unwrap_or_default());
                data.resize(start + size, 0);
                tensor["data_offsets"] = json!([start, data.len()]);
            }
        }
        let header = header.to_string();
        [&header.len().to_le_bytes(), header.as_bytes(), &data].concat()
    }
}

fn size(tensor: &Value) -> Option<usize> {
    let bits = tensor["dtype"].as_str()?.split('_').next()?.trim_start_matches(char::is_alphabetic);
    let mut shape = tensor["shape"].as_array()?.iter();
    let size = shape.try_fold(bits.parse::<usize>().ok()? / 8, |size, next| size.checked_mul(next.as_u64()? as usize));
    size.filter(|&size| size <= MOST_TENSOR_BYTES)
}
