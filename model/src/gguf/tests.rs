//! Properties of the writer and the reader, on seeded random files.

use std::{collections::BTreeMap, fs, path::PathBuf};

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use serde_json::json;
use tempfile::TempDir;

use super::*;

#[derive(Clone, Debug)]
struct Contents {
    /// Each field with the value that it stands for.
    metadata: BTreeMap<String, (Field, Value)>,
    tensors: BTreeMap<String, Stored>,
}

#[derive(Clone, Debug)]
struct Stored {
    weight_type: WeightType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
    /// The block at which the writer is given a second part.
    seam: Index,
}

fn one_or_many<T>(element: impl Strategy<Value = T> + Clone) -> impl Strategy<Value = (Field, Value)>
where
    T: Clone + std::fmt::Debug + serde::Serialize,
    Field: From<T> + From<Vec<T>>,
{
    prop_oneof![
        element.clone().prop_map(|one| (one.clone().into(), json!(one))),
        vec(element, 0..5).prop_map(|many| (many.clone().into(), json!(many))),
    ]
}

fn field() -> impl Strategy<Value = (Field, Value)> {
    prop_oneof![
        one_or_many(any::<u8>()),
        one_or_many(any::<u32>()),
        one_or_many(any::<i32>()),
        one_or_many(any::<u64>()),
        one_or_many(-1e30f32..1e30),
        one_or_many(any::<bool>()),
        one_or_many(vec(any::<char>(), 0..9).prop_map(String::from_iter)),
    ]
}

fn tensor() -> impl Strategy<Value = Stored> {
    let types = Vec::from_iter(WeightType::ALL.into_iter().filter(|weight_type| weight_type.ggml_id().is_some()));
    (select(types), 1..4usize, vec(1..4usize, 0..4), any::<u8>(), any::<Index>()).prop_map(
        |(weight_type, blocks, mut shape, first, seam)| {
            let size = shape.iter().product::<usize>() * blocks * weight_type.block_bytes();
            shape.push((1..).find(|&row| weight_type.row_bytes(row).is_some()).unwrap() * blocks);
            Stored { weight_type, shape, bytes: (0..251).cycle().skip(first.into()).take(size).collect(), seam }
        },
    )
}

fn contents() -> impl Strategy<Value = Contents> {
    let name = || vec(any::<char>(), 0..9).prop_map(String::from_iter);
    (btree_map(name(), field(), 0..8), btree_map(name(), tensor(), 0..5))
        .prop_map(|(metadata, tensors)| Contents { metadata, tensors })
}

impl Contents {
    fn fields(&self) -> Vec<(String, Field)> {
        self.metadata.iter().map(|(key, (field, _))| (key.clone(), field.clone())).collect()
    }

    fn write(&self) -> (TempDir, PathBuf) {
        let outgoing = |(name, Stored { weight_type, shape, bytes, seam }): (&String, &Stored)| {
            let block = weight_type.block_bytes();
            let parts = <[&[u8]; 2]>::from(bytes.split_at(seam.index(bytes.len() / block) * block));
            let parts = parts.map(|part| Bytes::new(part.to_vec())).into();
            Outgoing { name: name.clone(), weight_type: *weight_type, shape: shape.clone(), parts }
        };
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("random.gguf");
        let size = write(&path, &self.fields(), self.tensors.iter().map(outgoing).collect(), &|_, _| {});
        assert_eq!(size.unwrap(), fs::metadata(&path).unwrap().len());
        (folder, path)
    }

    #[track_caller]
    fn assert_read_from(&self, file: &Gguf, tensors: &Tensors) {
        assert_eq!(file.fields(), self.fields());
        for (key, (_, value)) in &self.metadata {
            let read = if value.is_array() {
                file.numbers::<Value>(key).map(Value::from)
            } else {
                file.metadata.required(key)
            };
            assert_eq!(read.unwrap(), *value);
        }
        let found = tensors.iter().map(|(name, tensor)| (name, tensor.weight_type, &tensor.shape, &tensor.bytes[..]));
        let wanted =
            self.tensors.iter().map(|(name, tensor)| (name, tensor.weight_type, &tensor.shape, &tensor.bytes[..]));
        assert_eq!(Vec::from_iter(found), Vec::from_iter(wanted));
    }
}

fn read(path: &Path) -> Result<(Gguf, Tensors)> {
    Gguf::open(path).and_then(|file| file.tensors().map(|tensors| (file, tensors)))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_is_read_back(contents in contents()) {
        let (_folder, path) = contents.write();
        let (file, tensors) = read(&path).unwrap();
        contents.assert_read_from(&file, &tensors);
        assert!(tensors.values().all(|tensor| tensor.bytes.as_ptr().addr().is_multiple_of(DEFAULT_ALIGNMENT)));
    }

    #[test]
    fn a_cut_file_is_refused_unless_it_lost_only_padding(contents in contents(), cut: Index) {
        let (_folder, path) = contents.write();
        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[..4 + cut.index(whole.len() - 4)]).unwrap();
        match read(&path) {
            Ok((file, tensors)) => contents.assert_read_from(&file, &tensors),
            Err(error) => assert!(error.to_string().contains("download it again"), "{error}"),
        }
    }

    #[test]
    fn damage_gives_one_line_or_tensors_that_suit_their_shapes(contents in contents(), damage in vec(any::<(Index, u8)>(), 1..4)) {
        let (_folder, path) = contents.write();
        let mut bytes = fs::read(&path).unwrap();
        let header = bytes.len() - contents.tensors.values().map(|tensor| tensor.bytes.len()).sum::<usize>();
        damage.into_iter().for_each(|(at, byte)| bytes[at.index(header)] = byte);
        fs::write(&path, &bytes).unwrap();
        match read(&path) {
            Ok((_, tensors)) => {
                for Tensor { weight_type, shape, bytes, .. } in tensors.values() {
                    assert_eq!(weight_type.row_bytes(shape.iter().product()), Some(bytes.len()));
                }
            }
            Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
        }
    }
}
