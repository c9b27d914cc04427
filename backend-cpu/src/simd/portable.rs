//! Plain Rust on arrays, for any processor.

use std::array::from_fn;

use super::{NoTiles, Simd};

const LANES: usize = 4;
/// Whether a multiplication and an addition are one instruction.
const FUSED: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

#[derive(Clone, Copy)]
pub struct Portable;

/// One value of `SIZE` bytes for each lane.
#[inline(always)]
fn read<const SIZE: usize, T>(bytes: &[u8], value: impl Fn([u8; SIZE]) -> T) -> [T; LANES] {
    let lanes = bytes[..SIZE * LANES].as_chunks().0;
    from_fn(|lane| value(lanes[lane]))
}

/// Implements methods of [`Simd`] that work on each lane alone.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty { |$lane:pat_param| $value:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $value)
        }
    )*};
}

type Floats = [f32; LANES];
type Words = [i32; LANES];
type Halves = [u16; 2 * LANES];

impl Simd for Portable {
    const LANES: usize = LANES;
    const REGISTERS: usize = 16;
    const SIGNED_BYTES: bool = true;

    type Floats = Floats;
    type Words = Words;
    type Tiles = NoTiles;

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! {
        fn splat(value: f32) -> Floats { |_| value }
        fn load(values: &[f32]) -> Floats { |lane| values[..LANES][lane] }
        fn mul(a: Floats, b: Floats) -> Floats { |lane| a[lane] * b[lane] }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats {
            |lane| if FUSED { a[lane].mul_add(b[lane], c[lane]) } else { a[lane] * b[lane] + c[lane] }
        }
        fn add(a: Floats, b: Floats) -> Floats { |lane| a[lane] + b[lane] }
        fn div(a: Floats, b: Floats) -> Floats { |lane| a[lane] / b[lane] }
        fn if_less(a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
            |lane| if a[lane] < b[lane] { then[lane] } else { otherwise[lane] }
        }
        fn bits(vector: Floats) -> Words { |lane| vector[lane].to_bits() as i32 }

        fn splat_word(word: i32) -> Words { |_| word }
        fn max_words(a: Words, b: Words) -> Words { |lane| a[lane].max(b[lane]) }
        fn and(a: Words, b: Words) -> Words { |lane| a[lane] & b[lane] }
        fn xor(a: Words, b: Words) -> Words { |lane| a[lane] ^ b[lane] }
        fn add_words(a: Words, b: Words) -> Words { |lane| a[lane].wrapping_add(b[lane]) }
        fn shift_left(words: Words, bits: usize) -> Words { |lane| words[lane] << bits }
        fn shift_right(words: Words, bits: usize) -> Words { |lane| (words[lane] as u32 >> bits) as i32 }
        fn convert(words: Words) -> Floats { |lane| words[lane] as f32 }
        fn reinterpret(words: Words) -> Floats { |lane| f32::from_bits(words[lane] as u32) }
        fn repeat_byte(words: Words, byte: usize) -> Words {
            |lane| i32::from_le_bytes([words[lane].to_le_bytes()[byte]; 4])
        }
        fn look_up(table: [i8; 16], indices: Words) -> Words {
            |lane| i32::from_le_bytes(indices[lane].to_le_bytes().map(|index| table[usize::from(index & 15)] as u8))
        }
    }

    #[inline(always)]
    fn total(self, [a, b, c, d]: Floats) -> f32 {
        (a + c) + (b + d)
    }

    #[inline(always)]
    fn top(self, [a, b, c, d]: Floats) -> f32 {
        a.max(c).max(b.max(d))
    }

    #[inline(always)]
    fn total_words(self, words: Words) -> i32 {
        words.into_iter().fold(0, i32::wrapping_add)
    }

    #[inline(always)]
    fn top_word(self, [a, b, c, d]: Words) -> i32 {
        a.max(c).max(b.max(d))
    }

    #[inline(always)]
    fn store_i8(self, words: Words, bytes: &mut [u8]) {
        bytes[..LANES].copy_from_slice(&words.map(|word| word as u8));
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Floats {
        self.convert_f16(self.load_u16(bytes))
    }

    #[inline(always)]
    fn convert_f16_pairs(self, words: Words) -> [Floats; 2] {
        let (even, odd) = (self.convert_f16(self.mask(words, 0xffff)), self.convert_f16(self.shift_right(words, 16)));
        [[even[0], odd[0], even[1], odd[1]], [even[2], odd[2], even[3], odd[3]]]
    }

    #[inline(always)]
    fn convert_f16(self, words: Words) -> Floats {
        // Free of branches, unlike `half`'s own: moved into an f32's fields, a finite f16 is 2^112 too small.
        words.map(|bits| {
            let (sign, magnitude) = ((bits as u32 & 0x8000) << 16, (bits as u32 & 0x7fff) << 13);
            let not_finite = if magnitude >= 0x7c00 << 13 { 0xff << 23 } else { 0 };
            f32::from_bits(sign | not_finite | magnitude) * f32::from_bits((127 + 112) << 23)
        })
    }

    #[inline(always)]
    fn store(self, vector: Floats, values: &mut [f32]) {
        values[..LANES].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn store_f16(self, vector: Floats, bytes: &mut [u8]) {
        bytes[..2 * LANES].copy_from_slice(vector.map(|value| half::f16::from_f32(value).to_le_bytes()).as_flattened());
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Words {
        read(bytes, i32::from_le_bytes)
    }

    #[inline(always)]
    fn load_u16(self, bytes: &[u8]) -> Words {
        read(bytes, |bytes| u16::from_le_bytes(bytes).into())
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> Words {
        read(bytes, |bytes| i8::from_le_bytes(bytes).into())
    }

    #[inline(always)]
    fn load_i8_pairs(self, bytes: &[u8]) -> Words {
        self.load_u16(bytes).map(|pair| (pair << 24 >> 24 & 0xffff) | (pair << 16 >> 24 << 16))
    }

    #[inline(always)]
    fn store_words(self, words: Words, bytes: &mut [u8]) {
        bytes[..4 * LANES].copy_from_slice(bytemuck::bytes_of(&words));
    }

    #[inline(always)]
    fn mul_halves(self, words: Words, factor: u16) -> Words {
        bytemuck::cast(bytemuck::cast::<_, Halves>(words).map(|half| half.wrapping_mul(factor)))
    }

    #[inline(always)]
    fn mul_halves_high(self, words: Words, factor: u16) -> Words {
        bytemuck::cast(
            bytemuck::cast::<_, Halves>(words).map(|half| ((u32::from(half) * u32::from(factor)) >> 16) as u16),
        )
    }

    #[inline(always)]
    fn dot(self, _bits: u32, start: Words, codes: &[Words], activations: &[i32]) -> Words {
        // Even and odd bytes are multiplied in 16-bit lanes, which every vector unit has. Two products fit in one.
        let mut sums = start;
        for (&codes, &activations) in codes.iter().zip(activations) {
            let [codes, activations]: [[i16; 2 * LANES]; 2] = bytemuck::cast([codes, [activations; LANES]]);
            let pairs: [i16; 2 * LANES] = from_fn(|at| {
                let even = (codes[at] << 8 >> 8).wrapping_mul(activations[at] << 8 >> 8);
                even.wrapping_add((codes[at] >> 8).wrapping_mul(activations[at] >> 8))
            });
            let pairs: Words = bytemuck::cast(pairs);
            sums = from_fn(|lane| sums[lane].wrapping_add(pairs[lane] << 16 >> 16).wrapping_add(pairs[lane] >> 16));
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_loads_exactly() {
        for bits in 0..=u16::MAX {
            let found = Portable.load_f16(&bits.to_le_bytes().repeat(LANES))[0];
            let expected = half::f16::from_bits(bits).to_f32();
            assert!(found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()), "{bits:#x}");
        }
    }
}
