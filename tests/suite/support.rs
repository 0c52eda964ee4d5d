//! The harness, and the helpers that tests share.

use burn::backend::{Cube, DispatchDevice, Flex};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_fused_ops::{Error, Plan};
use fused_ops_kernels::common::Hardware;
use fused_ops_reference::{bounds, inputs::Logits};
use fused_ops_workspace::{
    device::{Backend, Chosen},
    tensors::format_of,
};
use libtest_mimic::{Arguments, Completion, Trial};
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
};

pub use fused_ops_workspace::device::is_gpu;

pub const INF: f32 = f32::INFINITY;
pub const NAN: f32 = f32::NAN;
pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const MODEL_VOCABS: [usize; 5] = [32_000, 50_257, 128_256, 151_936, 262_144];

/// The running test's first panic, on any thread. When a kernel fails to link, CubeCL survives its own
/// panic and leaves the output unwritten, and reused memory may hold the right answer already.
static PANIC: Mutex<Option<String>> = Mutex::new(None);

/// What a test needs of the device.
#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    Dtype(DType),
    Kernels,
    /// Burn's own, as a whole model does.
    Matmul,
    Gpu,
    /// A model's sizes in this dtype, so a GPU.
    Large(DType),
    /// Those that take fragments in registers, even if they are emulated.
    TensorCores,
    /// CUDA or ROCm, even if it is emulated.
    Graphs,
    /// A GPU that captures graphs and addresses past 2^32.
    ServerGpu,
}

pub struct Suite {
    chosen: Chosen,
    trials: Vec<Trial>,
}

/// Registers test functions under their own names.
macro_rules! tests {
    ($suite:expr, $needs:expr; $($test:ident),* $(,)?) => {$(
        let module = module_path!().trim_start_matches("suite::");
        $suite.add(format!("{module}::{}", stringify!($test)), $needs, $test);
    )*};
}
pub(crate) use tests;

impl Suite {
    pub fn new(chosen: Chosen) -> Self {
        Self { chosen, trials: Vec::new() }
    }

    pub fn add(&mut self, name: String, needs: Needs, test: impl FnOnce(&Device) + Send + 'static) {
        let chosen = self.chosen.clone();
        let Chosen { backend, device } = &chosen;
        let lacks = match needs {
            Needs::Dtype(dtype) | Needs::Large(dtype) if !device.supports_dtype(dtype) => {
                Some(format!("the device has no {dtype:?}"))
            }
            Needs::Kernels if *backend == Backend::Flex => Some("Flex runs no kernels".into()),
            Needs::Matmul if *backend == Backend::Cpu => {
                Some("Burn's matmul takes up to seconds a call on this runtime".into())
            }
            Needs::Gpu | Needs::Large(_) | Needs::ServerGpu if !chosen.is_gpu() => {
                Some("too large without a GPU".into())
            }
            Needs::TensorCores
                if hardware(device).is_none_or(|own| own.tensor_cores.mma.is_none()) =>
            {
                Some("needs tensor cores".into())
            }
            Needs::Graphs | Needs::ServerGpu
                if !matches!(backend, Backend::Cuda | Backend::Rocm) =>
            {
                Some("needs CUDA or ROCm".into())
            }
            _ => None,
        };
        self.trials.push(Trial::ignorable_test(name, move || {
            if let Some(reason) = lacks {
                return Ok(Completion::ignored_with(reason));
            }
            PANIC.lock()?.take();
            test(&chosen.device);
            chosen.device.sync()?;
            PANIC.lock()?.take().map_or(Ok(Completion::Completed), |panic| Err(panic.into()))
        }));
    }

    pub fn for_each_dtype(&mut self, name: &str, test: fn(&Device, DType)) {
        self.for_each_dtype_with(name, Needs::Dtype, test);
    }

    pub fn for_each_dtype_with(
        &mut self,
        name: &str,
        needs: fn(DType) -> Needs,
        test: fn(&Device, DType),
    ) {
        for dtype in DTYPES {
            self.add(format!("{name}::{dtype:?}"), needs(dtype), move |device| test(device, dtype));
        }
    }

    pub fn run(self) -> std::process::ExitCode {
        let mut arguments = Arguments::from_args();
        // Some tests watch the device's memory, which all threads share.
        arguments.test_threads = Some(1);
        eprintln!("device: {}", self.chosen);
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.lock().unwrap().get_or_insert_with(|| panic.to_string());
            print(panic);
        }));
        libtest_mimic::run(&arguments, self.trials).exit_code()
    }
}

pub fn tensor<R: AsRef<[f32]>>(rows: &[R], dtype: DType, device: &Device) -> Tensor<2> {
    let values: Vec<f32> = rows.iter().flat_map(|row| row.as_ref().iter().copied()).collect();
    let data = TensorData::new(values, [rows.len(), rows[0].as_ref().len()]);
    Tensor::from_data(data.convert_dtype(dtype), (device, dtype))
}

pub fn f32s<R: AsRef<[f32]>>(rows: &[R], device: &Device) -> Tensor<2> {
    tensor(rows, DType::F32, device)
}

pub fn i32s(values: &[i32], device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(TensorData::new(values.to_vec(), [values.len()]), (device, DType::I32))
}

pub fn read<const D: usize>(tensor: Tensor<D>) -> Vec<Vec<f32>> {
    let width = tensor.dims()[D - 1];
    tensor.try_into_vec_as::<f32>().unwrap().chunks(width).map(<[f32]>::to_vec).collect()
}

pub fn read_ints<const D: usize>(tensor: Tensor<D, Int>) -> Vec<i32> {
    tensor.try_into_vec_as().unwrap()
}

pub fn bits(rows: &[Vec<f32>]) -> Vec<u32> {
    rows.iter().flatten().map(|value| value.to_bits()).collect()
}

/// Equal, or NaN on both sides.
pub fn same(got: &[f32], want: &[f32]) -> bool {
    let is_same = |(got, want): (&f32, &f32)| got == want || got.is_nan() && want.is_nan();
    got.len() == want.len() && got.iter().zip(want).all(is_same)
}

/// The ids above -inf.
pub fn kept(row: &[f32]) -> Vec<u32> {
    (0..row.len() as u32).filter(|&token| row[token as usize] > -INF).collect()
}

/// `count` rows that cycle through every shape, with values that `dtype` holds exactly.
pub fn assorted_rows(count: usize, vocab: usize, dtype: DType, seed: u64) -> Vec<Vec<f32>> {
    let row = |(index, shape): (u64, &Logits)| {
        let data = TensorData::new(shape.row(vocab, seed * 1000 + index), [vocab]);
        data.convert_dtype(dtype).iter().collect()
    };
    (0..).zip(Logits::ALL.iter().cycle()).take(count).map(row).collect()
}

/// The share of [`MODEL_VOCABS`] that large batches take in `dtype`.
pub fn vocabs_in(dtype: DType) -> impl Iterator<Item = usize> {
    let pairs = MODEL_VOCABS.into_iter().zip(DTYPES.into_iter().cycle());
    pairs.filter(move |pair| pair.1 == dtype).map(|pair| pair.0)
}

/// Names the memory that `tensor` is in.
pub fn storage<const D: usize>(tensor: &Tensor<D>) -> String {
    let tensor = tensor.clone().without_autodiff();
    if let Ok(flex) = tensor.clone().try_into_primitive::<Flex>() {
        return format!("{:p}", flex.bytes());
    }
    format!("{:?}", handle(tensor).memory.descriptor().id)
}

/// The buffer of a tensor on a device that runs kernels.
pub fn handle<const D: usize>(tensor: Tensor<D>) -> cubecl::server::Handle {
    cube_tensor(tensor).handle
}

/// Absent on Flex.
pub fn has_adjacent_columns(matrix: Tensor<2>) -> Option<bool> {
    client(&matrix.device()).map(|_| cube_tensor(matrix).meta.strides()[1] == 1)
}

fn cube_tensor<const D: usize>(tensor: Tensor<D>) -> burn_cubecl::tensor::CubeTensor {
    let tensor = tensor.try_into_primitive::<Cube>().unwrap();
    #[cfg(feature = "fusion")]
    let tensor = tensor.client.clone().resolve_tensor_float::<burn_cubecl::CubeBackend>(tensor);
    tensor
}

/// Absent on Flex.
pub fn client(device: &Device) -> Option<cubecl::client::Client> {
    let DispatchDevice::Cube(cube) = device.as_dispatch() else { return None };
    Some(cube.client())
}

/// The properties of a device that runs kernels.
pub fn hardware(device: &Device) -> Option<Hardware> {
    client(device).as_ref().map(Hardware::of)
}

/// A cube that is not whole planes, or the CPU runtime's smallest.
pub fn odd_plan(device: &Device) -> Plan {
    Plan::with_cube_dim(
        if hardware(device).is_some_and(|hardware| hardware.cube_shape(35).is_ok()) {
            35
        } else {
            1
        },
    )
}

/// `count` items that repeat `items`.
pub fn cycled<T: Clone>(items: &[T], count: usize) -> Vec<T> {
    items.iter().cycle().take(count).cloned().collect()
}

#[track_caller]
pub fn assert_probabilities(got: &[f32], want: &[f64], dtype: DType, context: &str) {
    assert_eq!(got.len(), want.len(), "{context}");
    for (token, (&got, &want)) in got.iter().zip(want).enumerate() {
        let error = (f64::from(got) - want).abs();
        assert!(
            error <= bounds::probability(want, format_of(dtype)),
            "{context}: token {token} has {got:e}, not {want:e}"
        );
    }
}

#[track_caller]
pub fn assert_logprob(got: f32, want: f64, context: &str) {
    let close = (f64::from(got) - want).abs() <= bounds::logprob(want);
    let right = if want.is_finite() { close } else { got <= f32::MIN };
    assert!(right, "{context}: logprob {got}, not {want}");
}

#[track_caller]
pub fn assert_error<T>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.err().unwrap_or_else(|| panic!("no error, for {words:?}")).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

/// For a test that has made another thread panic on purpose.
pub fn forget_panic() {
    assert!(PANIC.lock().unwrap().take().is_some(), "nothing panicked");
}

#[track_caller]
pub fn assert_panics<T>(words: &str, call: impl FnOnce() -> T) {
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = catch_unwind(AssertUnwindSafe(call));
    std::panic::set_hook(hook);
    let message = outcome.err().expect("a panic").downcast::<String>().expect("a message");
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
