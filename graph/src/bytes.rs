//! The bytes of weights: in memory, in a mapped file, or made when they are read.

use std::{
    borrow::Cow,
    fmt,
    fs::File,
    io,
    ops::{Deref, Range},
    sync::{Arc, OnceLock},
};

use memmap2::Mmap;

use crate::{Error, Result};

/// A view into shared bytes, such as a mapped file.
#[derive(Clone)]
pub struct Bytes {
    owner: Owner,
    range: Range<usize>,
}

#[derive(Clone)]
enum Owner {
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
    File(Arc<Mmap>),
    Deferred(Arc<Deferred<Writer>>),
}

type Writer = dyn Fn(usize, &mut [u8]) -> Result<()> + Send + Sync;

struct Deferred<W: ?Sized> {
    len: usize,
    unit: usize,
    sources: Vec<Bytes>,
    /// All of it, once it has been dereferenced.
    kept: OnceLock<Vec<u8>>,
    write: W,
}

impl Bytes {
    /// All of `owner`.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let range = 0..owner.as_ref().len();
        Self { owner: Owner::Memory(Arc::new(owner)), range }
    }

    /// All of a file, mapped, so that its weights can be [released](Self::release) once they are copied.
    ///
    /// # Safety
    /// The file must not change while any view of it lives.
    pub unsafe fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the caller's promise is the one that `Mmap` needs.
        let mapping = unsafe { Mmap::map(file) }?;
        Ok(Self { range: 0..mapping.len(), owner: Owner::File(Arc::new(mapping)) })
    }

    /// Bytes that are made from `sources` each time they are [read](Self::read), and so take no memory.
    ///
    /// `len` is a multiple of `unit`. `write` fills whole units, from the one with the given index on. It should stay on
    /// its thread, since readers call it from many.
    pub fn deferred(
        len: usize,
        unit: usize,
        sources: Vec<Bytes>,
        write: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let deferred = Deferred { len, unit: unit.max(1), sources, kept: OnceLock::new(), write };
        Self { owner: Owner::Deferred(Arc::new(deferred)), range: 0..len }
    }

    /// The number of bytes, for which none is read.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this view, or `None` if `range` reaches past its end.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        Some(Self { range: self.within_owner(range)?, owner: self.owner.clone() })
    }

    /// Some of the bytes. Unlike indexing, this makes only that part of deferred ones, and keeps nothing.
    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let outside = || Error::Shape(format!("{range:?} is not within {self:?}"));
        let Range { start, end } = self.within_owner(range.clone()).ok_or_else(outside)?;
        let Owner::Deferred(deferred) = &self.owner else { return Ok(Cow::Borrowed(&self[range])) };
        let (first, skipped) = (start / deferred.unit, start % deferred.unit);
        let mut made = vec![0; (skipped + end - start).next_multiple_of(deferred.unit)];
        (deferred.write)(first, &mut made)?;
        made.truncate(skipped + end - start);
        made.drain(..skipped);
        Ok(Cow::Owned(made))
    }

    /// Stops the pages of mapped files behind these bytes counting as this process's memory, until they are read again.
    pub fn release(&self) {
        match &self.owner {
            #[cfg(unix)]
            Owner::File(mapping) => {
                let (advice, start, len) = (memmap2::UncheckedAdvice::DontNeed, self.range.start, self.range.len());
                // SAFETY: the mapping is read-only and its file does not change, so the pages come back as they were.
                // A failure only leaves them resident.
                _ = unsafe { mapping.unchecked_advise_range(advice, start, len) };
            }
            Owner::Deferred(deferred) => deferred.sources.iter().for_each(Self::release),
            _ => {}
        }
    }

    fn within_owner(&self, Range { start, end }: Range<usize>) -> Option<Range<usize>> {
        (start <= end && end <= self.len()).then(|| self.range.start + start..self.range.start + end)
    }
}

/// Deferred bytes are all made, and kept. If that fails they are all ones, which makes most scales NaN.
impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all = match &self.owner {
            Owner::Memory(bytes) => (**bytes).as_ref(),
            Owner::File(mapping) => &mapping[..],
            Owner::Deferred(deferred) => deferred.kept.get_or_init(|| {
                let mut all = vec![0; deferred.len];
                (deferred.write)(0, &mut all).unwrap_or_else(|_| all.fill(u8::MAX));
                all
            }),
        };
        &all[self.range.clone()]
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twelve bytes that count up in units of three, of which the last unit cannot be made.
    fn counting() -> Bytes {
        Bytes::deferred(12, 3, Vec::new(), |first, out| {
            assert!(out.len().is_multiple_of(3));
            out.iter_mut().zip(3 * first as u8..).for_each(|(byte, count)| *byte = count);
            if out.contains(&9) { Err(Error::Weights("no nines".into())) } else { Ok(()) }
        })
    }

    #[test]
    fn only_the_units_that_are_read_are_made() {
        let view = counting().slice(1..11).unwrap();
        for (start, end) in (0..=8).flat_map(|start| (start..=8).map(move |end| (start, end))) {
            assert!(view.read(start..end).unwrap().iter().copied().eq(start as u8 + 1..end as u8 + 1));
        }
        assert_eq!(view.read(7..9).unwrap_err().to_string(), "no nines");
        assert!(view.len() == 10 && view.read(0..11).is_err() && view.slice(0..11).is_none());
    }

    #[test]
    fn deferred_bytes_may_be_indexed() {
        let sevens = Bytes::deferred(4, 2, Vec::new(), |_, out| {
            out.fill(7);
            Ok(())
        });
        assert_eq!((&sevens[1..], &counting()[..2]), (&[7; 3][..], &[u8::MAX; 2][..]));
    }
}
