use super::{
    Format, GemmPlan, Groups,
    cooperative::cooperative_gemm,
    decode::decode_gemm,
    epilogue::{BiasArgs, EpilogueLaunch, OutputArgs, VECTOR_SIZE},
    hopper::hopper_gemm,
    operand::{Operand, OperandLaunch},
    plain::plain_gemm,
    plan::Kernel,
    tiles::tiles_gemm,
    tiling::Tiling,
};
use crate::{
    activation::Activation,
    common::{
        Hardware, Refusal, TensorView,
        blocks::{BLOCK, Blocks, CHUNK, Layout},
        dry_run::launch_or_collect,
        grid::row_grid,
        variant::Variant,
        view::whole_buffer,
    },
    quantize::target::Target,
};
use cubecl::{ir::FloatKind, prelude::*, server::Handle};

/// The activations, with a row for each token, and the weights, with a row for each output.
#[derive(Clone, Copy)]
pub enum Operands<'a> {
    /// FP8, whose bias is in f32.
    Scaled([&'a Blocks; 2]),
    /// Matrices in the output's dtype, as the bias is. Each is [`is_aligned`](Self::is_aligned).
    Plain([&'a TensorView; 2]),
}

/// Where the results go.
#[derive(Clone, Copy)]
pub enum Destination<'a> {
    /// A row of [`Gemm::pitch`] values for each token, or for each row of the groups.
    Floats(&'a Handle),
    /// Activations for the next FP8 GEMM. It needs a gate, and a plan that [`quantizes`](GemmPlan::quantizes).
    Quantized(&'a Blocks),
}

/// The buffers of a GEMM.
pub struct Gemm<'a> {
    /// What is multiplied.
    pub operands: Operands<'a>,
    /// A value for each output.
    pub bias: Option<&'a Handle>,
    /// With one, the second half of the weights, or of each group's, multiplies the activation of the first.
    /// It takes no bias, and in FP8 needs groups or a quantised output.
    pub gate: Option<Activation>,
    /// Makes it a grouped GEMM, which takes the plan in a [`GroupedPlan`](super::GroupedPlan).
    pub groups: Option<Groups<'a>>,
    /// The results.
    pub output: Destination<'a>,
    /// Of the output, or that it is rounded to on its way to FP8.
    pub dtype: ElemType,
}

impl Operands<'_> {
    /// The bytes that a plain row must be a multiple of.
    pub const ALIGNMENT: usize = CHUNK;

    /// Whether each row is a whole number of those, starts at a multiple, and is clear of the next.
    pub fn is_aligned(matrix: &TensorView) -> bool {
        let values = Self::ALIGNMENT / matrix.dtype.size();
        matrix.width().is_multiple_of(values)
            && matrix.fits_vector(values)
            && (matrix.rows() == 1 || matrix.row_stride() >= matrix.width())
    }

    fn format(self) -> Format {
        match self {
            Self::Scaled(_) => Format::Fp8,
            Self::Plain([matrix, _]) => Format::of(matrix.dtype),
        }
    }

    /// The rows of each, the blocks of a row, and the most elements in a buffer.
    fn extent(self) -> ([usize; 2], usize, usize) {
        match self {
            Self::Scaled(both) => {
                let [left, right] = both.map(|blocks| blocks.layout);
                assert_eq!(left.blocks, right.blocks, "the operands of a GEMM do not agree");
                ([left.rows, right.rows], left.blocks, left.codes().max(right.codes()))
            }
            Self::Plain(both @ [left, right]) => {
                right.assert_like(left.dtype, [right.rows(), 1, left.width()]);
                assert!(both.into_iter().all(Self::is_aligned), "an operand is not aligned");
                let blocks = (left.width() * left.dtype.size()).div_ceil(BLOCK);
                (both.map(TensorView::rows), blocks, left.elements().max(right.elements()))
            }
        }
    }

    fn arg(self, side: usize) -> OperandLaunch {
        match self {
            Self::Scaled(both) => Operand::scaled(both[side]),
            Self::Plain(both) => Operand::plain(both[side]),
        }
    }
}

impl Gemm<'_> {
    /// The length of a row of `outputs`, with the padding that lets it be written in vectors.
    pub fn pitch(outputs: usize) -> usize {
        outputs.next_multiple_of(VECTOR_SIZE)
    }

    /// Runs it, in one launch.
    ///
    /// # Panics
    /// If the buffers do not agree. Unchecked launches rely on this.
    pub fn launch(&self, client: &Client, plan: GemmPlan) -> Result<(), Refusal> {
        let (hardware, format) = (Hardware::of(client), self.operands.format());
        let ((rows, blocks, reach), groups) = (self.operands.extent(), self.groups.as_ref());
        let (plan, is_gated) = (plan.shortened(rows[0]), self.gate.is_some());
        let dense = [rows[0], rows[1] / (1 + usize::from(is_gated))];
        let shape @ [tokens, outputs] = groups.map_or(dense, |own| [own.rows, own.outputs]);
        let pitch = Self::pitch(outputs);
        let holds = |buffer: &Handle, bytes: usize| bytes as u64 <= buffer.size_in_used();
        let (fits, quantizes) = match self.output {
            Destination::Floats(buffer) => {
                (holds(buffer, tokens * pitch * self.dtype.size()), false)
            }
            Destination::Quantized(blocks) => (
                is_gated && plan.quantizes(outputs) && blocks.layout == Layout::activations(shape),
                true,
            ),
        };
        assert!(
            fits && self.bias.is_none_or(|bias| holds(bias, outputs * self.bias_size()))
                && (format.is_scaled() || format == Format::of(self.dtype))
                && (!is_gated || self.bias.is_none())
                && (!is_gated || !format.is_scaled() || groups.is_some() || quantizes)
                && !matches!(plan.0, Kernel::Hopper(own) if own.gathers != groups.is_some()),
            "the buffers of a GEMM do not agree"
        );

        let addresses = hardware.addresses(reach.max(tokens * pitch))?;
        let (tiling, count) = Tiling::arg(
            rows,
            groups,
            is_gated,
            plan.span(),
            blocks.div_ceil(plan.k_splits()),
            hardware.processors as usize,
        );
        macro_rules! launch {
            ($kernel:ident, $grid:expr, $($settings:expr),*) => {
                // SAFETY: `Blocks` and `TensorView` vouch for their buffers, and the assertions for the
                // rest. Operands clamp their rows, copies stop at the edge, and the epilogue tests each
                // store.
                unsafe {
                    launch_or_collect!($kernel(
                        client,
                        $grid,
                        CubeDim::new_1d(plan.units() as u32),
                        addresses,
                        self.operands.arg(0),
                        self.operands.arg(1),
                        self.epilogue(shape, plan),
                        tiling,
                        $($settings,)*
                    ))
                }
            };
        }
        let (grid, dtype) = (row_grid(count, 1), self.dtype);
        match plan.0 {
            Kernel::Hopper(mut settings) => {
                let cubes = settings.launched_cubes();
                let resident =
                    if settings.splits { count } else { hardware.processors as usize / cubes };
                let persistent = count.min(resident).max(1) * cubes;
                if dtype.size() != 2 || !(pitch * dtype.size()).is_multiple_of(CHUNK) {
                    settings.staged = 0;
                }
                (settings.is_gated, settings.quantizes) = (is_gated, quantizes);
                settings.staged = settings.staged.min(settings.stored());
                let maps = match settings.map_bytes() {
                    0 => self.unread(),
                    bytes => client.empty(persistent * bytes),
                };
                let (grid, maps) = (CubeCount::new_1d(persistent as u32), whole_buffer(&maps, 4));
                launch!(hopper_gemm, grid, maps, settings, dtype)
            }
            Kernel::Decode(settings) => launch!(decode_gemm, grid, settings, dtype),
            Kernel::Tiles(settings) => launch!(tiles_gemm, grid, settings, dtype),
            Kernel::Cooperative(settings) => {
                let staged =
                    if format.is_scaled() { ElemType::Float(FloatKind::F16) } else { dtype };
                launch!(cooperative_gemm, grid, settings, [dtype, staged])
            }
            Kernel::Plain(settings) => launch!(plain_gemm, grid, settings, dtype),
        }
        Ok(())
    }

    fn bias_size(&self) -> usize {
        if self.operands.format().is_scaled() { size_of::<f32>() } else { self.dtype.size() }
    }

    /// For an argument that a kernel has no use for. Any buffer that is not written will do.
    fn unread(&self) -> Handle {
        match self.operands {
            Operands::Scaled([_, weights]) => weights.scales.clone(),
            Operands::Plain([_, weights]) => weights.handle.clone(),
        }
    }

    fn epilogue<O: Float>(&self, shape: [usize; 2], plan: GemmPlan) -> EpilogueLaunch<O> {
        let [tokens, outputs] = shape;
        let values = whole_buffer(self.bias.unwrap_or(&self.unread()), self.bias_size());
        let is_scaled = self.operands.format().is_scaled();
        let bias = if is_scaled { BiasArgs::Singles(values) } else { BiasArgs::LikeOutput(values) };
        let biases = if self.bias.is_some() { outputs } else { 0 };
        let (buffer, pitch) =
            (|handle| whole_buffer(handle, self.dtype.size()), Self::pitch(outputs));
        // Hopper's kernel gates its whole tile before it stores.
        let is_gated = self.gate.is_some() && !matches!(plan.0, Kernel::Hopper(_));
        let (output, vectors) = match self.output {
            Destination::Floats(handle) if is_gated => {
                (OutputArgs::Gated(buffer(handle)), pitch / 2)
            }
            Destination::Floats(handle) => (OutputArgs::Whole(buffer(handle)), pitch / VECTOR_SIZE),
            Destination::Quantized(blocks) => {
                (OutputArgs::Quantized(Target::arg(blocks, outputs, 32).0), 0)
            }
        };
        let variant = Variant::of([is_scaled]);
        EpilogueLaunch::new(output, bias, biases, tokens, vectors, self.gate, variant)
    }
}
