//! Inline PTX, under both of CubeCL's compilers for CUDA. Its own `gpu_asm!` needs NVRTC, and cannot
//! update a register in place, as `wgmma` does.

use cubecl::{
    frontend::{HasValue, SequenceExpand},
    ir::{
        AddressSpace, CanMaterialize,
        dialect::vector::CompositeExtractOp,
        interfaces::{
            TypedExt,
            side_effects::{MemoryEffect, MemoryEffectsOp},
        },
        prelude::*,
    },
    prelude::{CubePrimitive, CubeType, NativeExpand, Scope, Sequence},
};
use pliron::{
    builtin::attributes::{StringAttr, UnitAttr},
    opts::dce::SideEffects,
};

/// Starts a [`Ptx`] from its text and its inputs, within `intrinsic!`. The text names an input as
/// `$name`, and the result as `$out`.
macro_rules! ptx {
    ($scope:expr, $text:expr $(, $input:ident)* $(,)?) => {
        $crate::common::extension::ptx::Ptx::new($scope, $text)
            $(.input(stringify!($input), &$input))*
    };
}
pub(crate) use ptx;

/// What fills registers. More than one read as a vector, in braces.
pub trait Operand {
    fn registers(&self, scope: &Scope) -> Vec<Value>;
}

impl<T: CubeType> Operand for NativeExpand<T> {
    fn registers(&self, scope: &Scope) -> Vec<Value> {
        let value = self.expand.read_value(scope);
        let element = |index: usize| {
            scope.register_with_result(&CompositeExtractOp::new(scope.ctx_mut(), value, index))
        };
        match value.vector_size(scope.ctx()) {
            1 => vec![value],
            size => (0..size).map(element).collect(),
        }
    }
}

impl<T: CubePrimitive> Operand for SequenceExpand<T> {
    fn registers(&self, scope: &Scope) -> Vec<Value> {
        self.iter_cloned().flat_map(|item| item.registers(scope)).collect()
    }
}

/// A statement that is being built. It is a scope of its own, for registers and labels. Operands are
/// u32, u64 or f32.
#[must_use]
pub struct Ptx<'a> {
    scope: &'a Scope,
    text: String,
    inputs: Vec<(&'static str, Vec<Value>)>,
    is_pure: bool,
    writes: bool,
}

impl<'a> Ptx<'a> {
    pub fn new(scope: &'a Scope, text: impl Into<String>) -> Self {
        Self { scope, text: text.into(), inputs: Vec::new(), is_pure: false, writes: false }
    }

    pub fn input(mut self, name: &'static str, operand: &impl Operand) -> Self {
        self.inputs.push((name, operand.registers(self.scope)));
        self
    }

    /// Tells CubeCL that the kernel reads the buffer, since it cannot see PTX do so.
    pub fn pointer(mut self, name: &'static str, pointer: &impl HasValue) -> Self {
        self.inputs.push((name, vec![pointer.value(self.scope)]));
        self
    }

    /// Tells it that the kernel writes that buffer too.
    pub fn writing(self) -> Self {
        Self { writes: true, ..self }
    }

    /// It depends on its inputs alone, so it may be moved, shared or dropped. Any other statement
    /// keeps its place among the accesses to memory.
    pub fn pure(self) -> Self {
        Self { is_pure: true, ..self }
    }

    /// With no result.
    pub fn emit(self) {
        self.register(Vec::new(), Vec::new());
    }

    /// With a scalar result.
    pub fn returning<T: CubePrimitive>(self) -> NativeExpand<T> {
        let kind = T::__expand_as_type(self.scope);
        self.register(vec![kind], Vec::new())[0].into()
    }

    /// With `count` scalar results.
    pub fn returning_many<T: CubePrimitive>(self, count: usize) -> SequenceExpand<T> {
        let (scope, kind) = (self.scope, T::__expand_as_type(self.scope));
        sequence(scope, self.register(vec![kind; count], Vec::new()))
    }

    /// With results whose registers start out as `before`.
    pub fn updating<T: CubePrimitive>(self, before: &SequenceExpand<T>) -> SequenceExpand<T> {
        let (scope, kind) = (self.scope, T::__expand_as_type(self.scope));
        sequence(scope, self.register(vec![kind; before.len()], before.registers(scope)))
    }

    fn register(self, results: Vec<TypeHandle>, updated: Vec<Value>) -> Vec<Value> {
        let mut names = vec![("out", 0..results.len())];
        for (name, registers) in &self.inputs {
            let first = names[names.len() - 1].1.end;
            names.push((name, first..first + registers.len()));
        }
        let text = format!("{{ {} }}", numbered(&self.text, &names));
        let is_update = !updated.is_empty();
        let inputs: Vec<Value> =
            self.inputs.into_iter().flat_map(|(_, registers)| registers).collect();

        let ctx = self.scope.ctx_mut();
        let kinds = results.iter().copied().chain(inputs.iter().map(|input| input.get_type(ctx)));
        let classes: String = kinds.map(|kind| register_class(kind, ctx)).collect();
        let operands = [inputs, updated].concat();
        let op = Operation::new(ctx, PtxOp::get_concrete_op_info(), results, operands, vec![], 0);
        let op = PtxOp { op };
        op.set_attr_fused_ops_ptx_text(ctx, text.into());
        op.set_attr_fused_ops_ptx_classes(ctx, classes.into());
        if self.is_pure {
            op.set_attr_fused_ops_ptx_pure(ctx, UnitAttr::new());
        }
        if self.writes {
            op.set_attr_fused_ops_ptx_writes(ctx, UnitAttr::new());
        }
        if is_update {
            op.set_attr_fused_ops_ptx_updates(ctx, UnitAttr::new());
        }
        self.scope.register(&op);
        op.get_operation().deref(self.scope.ctx()).results().collect()
    }
}

/// The constraint letter of a register.
fn register_class(kind: TypeHandle, ctx: &Context) -> char {
    match kind {
        _ if kind.is_float32(ctx) => 'f',
        _ if kind.is_int_of_width(ctx, 32) => 'r',
        _ if kind.is_int_of_width(ctx, 64) || kind.is_ptr(ctx) => 'l',
        _ => panic!("an operand of PTX is u32, u64, f32 or a pointer"),
    }
}

fn sequence<T: CubePrimitive>(scope: &Scope, values: Vec<Value>) -> SequenceExpand<T> {
    let mut sequence = Sequence::<T>::__expand_new(scope);
    values.into_iter().for_each(|value| sequence.__expand_push_method(scope, value.into()));
    sequence
}

/// Replaces each `$name` with its registers' numbers, as `$0` or `{$1, $2}`.
fn numbered(text: &str, names: &[(&str, std::ops::Range<usize>)]) -> String {
    let mut pieces = text.split('$');
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |text, piece| {
        let end = piece.find(|letter: char| !letter.is_alphanumeric() && letter != '_');
        let (name, rest) = piece.split_at(end.unwrap_or(piece.len()));
        let (_, numbers) =
            names.iter().find(|(known, _)| *known == name).expect("PTX names only its operands");
        let registers: Vec<String> = numbers.clone().map(|number| format!("${number}")).collect();
        match &registers[..] {
            [register] => format!("{text}{register}{rest}"),
            _ => format!("{text}{{{}}}{rest}", registers.join(", ")),
        }
    })
}

/// Its text numbers the results, and then the inputs. If it updates its results, their earlier values
/// are its last operands.
#[pliron_op(
    name = "fused_ops.ptx",
    format,
    attributes = (
        fused_ops_ptx_text: StringAttr,
        fused_ops_ptx_classes: StringAttr,
        fused_ops_ptx_pure: UnitAttr,
        fused_ops_ptx_writes: UnitAttr,
        fused_ops_ptx_updates: UnitAttr,
    ),
    verifier = "succ"
)]
#[op_traits(CanMaterialize)]
pub struct PtxOp;

#[op_interface_impl]
impl SideEffects for PtxOp {
    fn has_side_effects(&self, ctx: &Context) -> bool {
        self.get_attr_fused_ops_ptx_pure(ctx).is_none()
    }
}

#[op_interface_impl]
impl MemoryEffectsOp for PtxOp {
    fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
        let operands = self.get_operation().operands(ctx).into_iter();
        let access = match self.get_attr_fused_ops_ptx_writes(ctx) {
            Some(_) => MemoryEffect::Write,
            None => MemoryEffect::Read,
        };
        let mut effects: Vec<MemoryEffect> =
            operands.filter(|operand| operand.is_ptr(ctx)).map(access).collect();
        if self.has_side_effects(ctx) {
            effects.push(MemoryEffect::ReadAllInSpace(AddressSpace::Shared));
            effects.push(MemoryEffect::WriteAllInSpace(AddressSpace::Shared));
        }
        effects
    }
}

#[cfg(test)]
mod tests {
    use super::numbered;

    #[test]
    fn a_name_is_not_taken_for_a_longer_one() {
        let names = [("out", 0..2), ("a", 2..3), ("a_end", 3..4)];
        assert_eq!(numbered("op $out, [$a_end], $a;", &names), "op {$0, $1}, [$3], $2;");
    }
}
