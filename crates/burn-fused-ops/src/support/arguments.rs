//! From tensors to the arguments of a backend trait, and back.

#![allow(missing_docs, reason = "the types that `ExtensionType` derives have none")]

use burn::{
    backend::{
        Backend, Dispatch, DispatchTensor, ExtensionType,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::{DType, Device, Int, Tensor},
};

macro_rules! maybe {
    ($name:ident, $primitive:ident $(, $kind:ty)?) => {
        /// An optional tensor, since a backend trait's method cannot take an `Option` of one.
        #[derive(ExtensionType, Debug, Clone)]
        #[extension_type(fusion: cfg(feature = "fusion"))]
        pub enum $name<B: Backend> {
            /// No tensor.
            None,
            /// A tensor.
            Some($primitive<B>),
        }

        impl<B: Backend> $name<B> {
            /// From an `Option`.
            pub fn new(tensor: Option<$primitive<B>>) -> Self {
                tensor.map_or(Self::None, Self::Some)
            }

            /// As an `Option`.
            pub fn get(self) -> Option<$primitive<B>> {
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

/// An argument of an op that has no gradient.
pub fn bare<const D: usize>(tensor: Tensor<D>) -> DispatchTensor {
    tensor.without_autodiff().into_dispatch()
}

/// The result of such an op, with autodiff if the caller's `device` has it.
pub fn returned<const D: usize>(result: DispatchTensor, device: &Device) -> Tensor<D> {
    let result = Tensor::from_dispatch(result);
    if device.is_autodiff() { result.autodiff() } else { result }
}

/// Saturates, so that a huge k or slot stays huge.
pub(crate) fn to_i32<const D: usize>(values: Tensor<D, Int>) -> Tensor<D, Int> {
    match values.dtype() {
        DType::I32 => values,
        DType::I64 => values.clamp(i32::MIN, i32::MAX).cast(DType::I32),
        DType::U32 | DType::U64 => values.clamp_max(i32::MAX).cast(DType::I32),
        _ => values.cast(DType::I32),
    }
}
