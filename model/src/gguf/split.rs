//! Models that are split over files named `NAME-00001-of-00003.gguf` and so on. The first has the metadata.

use std::path::PathBuf;

use super::Gguf;
use crate::{Error, Result, tensor::Tensors};

impl Gguf {
    /// The file that has the model's metadata, whichever of its files this is.
    pub(super) fn first_file(self) -> Result<Self> {
        if self.place()?.0 == 0 { Ok(self) } else { self.sibling(0) }
    }

    /// The tensors of all the model's files.
    pub fn tensors(&self) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        self.read_tensors(&mut tensors)?;
        for index in 1..self.place()?.1 {
            self.sibling(index)?.read_tensors(&mut tensors)?;
        }
        match self.metadata.optional::<usize>("split.tensors.count")? {
            Some(count) if count != tensors.len() => {
                let problem = format!("{count}, but the model's files hold {} tensors", tensors.len());
                Err(self.metadata.invalid("split.tensors.count", problem))
            }
            _ => Ok(tensors),
        }
    }

    /// This file's index from zero, and the number of files.
    fn place(&self) -> Result<(u16, u16)> {
        let number = |key| self.metadata.optional(key).map(Option::unwrap_or_default);
        Ok((number("split.no")?, number("split.count")?))
    }

    fn sibling(&self, index: u16) -> Result<Self> {
        let (path, count) = (self.sibling_path(index)?, self.place()?.1);
        let sibling = Self::open_file(&path)?;
        if sibling.place()? != (index, count) {
            let problem = format!("it is not file {} of {count}, as its name says; download it again", index + 1);
            return Err(Error::malformed(&path, problem));
        }
        Ok(sibling)
    }

    fn sibling_path(&self, index: u16) -> Result<PathBuf> {
        let (path, (own, count)) = (self.metadata.path(), self.place()?);
        let ending = |index: u16| format!("-{:05}-of-{count:05}.gguf", u32::from(index) + 1);
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(own))).ok_or_else(|| {
            Error::malformed(path, format!("it is one of {count} files, so its name must end in {}", ending(own)))
        })?;
        Ok(path.with_file_name(format!("{stem}{}", ending(index))))
    }
}
