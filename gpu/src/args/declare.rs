//! Declares a struct once, for Rust and for the kernels.

use std::marker::PhantomData;

/// A type with the same layout on the host and the device.
pub trait DeviceType {
    /// Its name in a kernel.
    fn name() -> String;

    /// The declaration of a field of this type.
    fn field(name: &str) -> String {
        format!("{} {name}", Self::name())
    }
}

macro_rules! scalars {
    ($($type:ty => $name:literal),*) => {
        $(impl DeviceType for $type {
            fn name() -> String {
                $name.into()
            }
        })*
    };
}

scalars!(u8 => "u8", i32 => "i32", u32 => "u32", u64 => "u64", f32 => "f32", Pair => "f32x2");

/// Two neighbouring f32. The host only points to them.
pub enum Pair {}

impl<T: DeviceType, const COUNT: usize> DeviceType for [T; COUNT] {
    fn name() -> String {
        T::name()
    }

    fn field(name: &str) -> String {
        format!("{}[{COUNT}]", T::field(name))
    }
}

/// A pointer as the device sees it. The default is null.
#[repr(transparent)]
pub struct Address<T>(u64, PhantomData<fn() -> T>);

impl<T> Address<T> {
    /// From the driver's own value.
    pub fn new(raw: u64) -> Self {
        Self(raw, PhantomData)
    }

    /// A place in the host's memory, for the driver to copy from or to.
    pub fn of_host(pointer: *const T) -> Self {
        Self::new(pointer.expose_provenance() as u64)
    }

    /// The host's pointer to a place in its own memory.
    pub fn on_host(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }

    /// The driver's own value.
    pub fn raw(self) -> u64 {
        self.0
    }

    /// The place `bytes` further on, as any type.
    pub fn offset<U>(self, bytes: usize) -> Address<U> {
        Address::new(self.0 + bytes as u64)
    }
}

impl<T> Clone for Address<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Address<T> {}

impl<T> Default for Address<T> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<T: DeviceType> DeviceType for Address<T> {
    fn name() -> String {
        format!("{}*", T::name())
    }
}

/// Defines `repr(C)` structs, and a function `declarations` that gives them as C++.
#[macro_export]
macro_rules! device_structs {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy, Default)]
            #[allow(missing_docs)]
            pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }

            impl $crate::args::DeviceType for $name {
                fn name() -> String {
                    stringify!($name).into()
                }
            }
        )*

        /// These structs as C++.
        pub fn declarations() -> String {
            let mut text = String::new();
            $(
                let fields = [$(<$type as $crate::args::DeviceType>::field(stringify!($field))),*].join("; ");
                let (name, bytes, alignment) = (stringify!($name), size_of::<$name>(), align_of::<$name>());
                text += &format!("struct alignas({alignment}) {name} {{ {fields}; }};\n");
                text += &format!("static_assert(sizeof({name}) == {bytes});\n");
            )*
            text
        }
    };
}
