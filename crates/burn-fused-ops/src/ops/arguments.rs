//! The arguments of the extension's methods that are not plain tensors. Only this crate can name
//! them, which keeps the layout of a cache private.

#![allow(missing_docs, reason = "not exported")]

use crate::NormOptions;
use burn::{
    backend::{
        Backend, Dispatch, DispatchTensor, ExtensionType,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::{Device, Int, Tensor},
};

/// An extension's method cannot take an `Option` of a tensor.
macro_rules! maybe {
    ($name:ident, $primitive:ident $(, $kind:ty)?) => {
        #[derive(ExtensionType)]
        #[extension_type(fusion: cfg(feature = "fusion"))]
        pub enum $name<B: Backend> {
            None,
            Some($primitive<B>),
        }

        impl<B: Backend> $name<B> {
            pub(crate) fn new(tensor: Option<$primitive<B>>) -> Self {
                tensor.map_or(Self::None, Self::Some)
            }

            pub(crate) fn get(self) -> Option<$primitive<B>> {
                if let Self::Some(tensor) = self { Some(tensor) } else { None }
            }
        }

        impl $name<Dispatch> {
            pub(crate) fn of<const D: usize>(tensor: Option<Tensor<D $(, $kind)?>>) -> Self {
                Self::new(tensor.map(Tensor::into_dispatch))
            }
        }
    };
}

maybe!(MaybeFloat, FloatTensor);
maybe!(MaybeInt, IntTensor, Int);

/// What RoPE writes, and so returns.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct Rotated<B: Backend> {
    /// Or the whole packed projection.
    pub queries: FloatTensor<B>,
    #[extension_type]
    pub keys: MaybeFloat<B>,
    #[extension_type]
    pub key_store: MaybeInt<B>,
    #[extension_type]
    pub value_store: MaybeInt<B>,
}

/// What RoPE only reads.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "fusion"))]
pub struct RopeSources<B: Backend> {
    pub table: FloatTensor<B>,
    pub positions: IntTensor<B>,
    #[extension_type]
    pub query_weight: MaybeFloat<B>,
    #[extension_type]
    pub key_weight: MaybeFloat<B>,
    #[extension_type]
    pub values: MaybeFloat<B>,
    #[extension_type]
    pub slots: MaybeInt<B>,
}

#[derive(Debug, Clone, Copy)]
pub struct RopeSettings {
    pub interleaved: bool,
    /// The query heads and the key heads of a packed projection.
    pub packed_heads: Option<[usize; 2]>,
    pub norm: Option<NormOptions>,
    pub stores: Option<StoreLayout>,
}

/// A store is packed rows, in i32 words.
#[derive(Debug, Clone, Copy)]
pub struct StoreLayout {
    pub rows: usize,
    pub width: usize,
    /// The keys' and the values'. Without them, a store holds the dtype that is written to it.
    pub fp8_scales: Option<[f32; 2]>,
}

/// A token's row in a store is `id × mult + offset`.
#[derive(Debug, Clone, Copy)]
pub struct Placement {
    pub mult: usize,
    pub offset: usize,
}

impl Placement {
    pub const DIRECT: Self = Self { mult: 1, offset: 0 };
}

/// An argument of an op that has no gradient.
pub fn bare<const D: usize>(tensor: Tensor<D>) -> DispatchTensor {
    tensor.without_autodiff().into_dispatch()
}

/// The result of such an op, with autodiff if the caller's `device` has it.
pub fn returned<const D: usize>(result: DispatchTensor, device: &Device) -> Tensor<D> {
    let result = Tensor::from_dispatch(result);
    if device.is_autodiff() { result.autodiff() } else { result }
}
