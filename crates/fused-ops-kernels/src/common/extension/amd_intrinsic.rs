//! A call to one of LLVM's matrix intrinsics for AMD.

use cubecl::{intrinsic, prelude::*};

/// `left × right + addend`, by the intrinsic `name`. Only CubeCL's LLVM compiler accepts it.
#[cube]
pub fn call<T: CubePrimitive, N: Size>(
    #[comptime] name: &str,
    left: T,
    right: T,
    addend: Vector<f32, N>,
) -> Vector<f32, N> {
    intrinsic!(|scope| {
        let (left, right) = (left.read_value(scope), right.read_value(scope));
        let addend = addend.read_value(scope);
        let op = op::MatrixOp::new(scope.ctx_mut(), left, right, addend, name.to_owned());
        scope.register_with_result(&op).into()
    })
}

mod op {
    use cubecl::ir::{CanMaterialize, NoMemoryEffect, NoSideEffects, prelude::*};
    use pliron::builtin::attributes::StringAttr;

    #[cube_op(name = "fused_ops.matrix")]
    #[result_ty(same_as = addend)]
    #[op_traits(CanMaterialize, NoMemoryEffect, NoSideEffects)]
    pub struct MatrixOp {
        pub left: Value,
        pub right: Value,
        pub addend: Value,
        pub intrinsic: StringAttr,
    }
}

#[cfg(feature = "rocm")]
mod lowering {
    use super::op::MatrixOp;
    use cubecl_llvm::shared::{plane::call_intrinsic, to_llvm::prelude::*};

    #[op_interface_impl]
    impl ToLLVMDialect for MatrixOp {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            let name = String::from(self.intrinsic(ctx).clone());
            let mut arguments = vec![self.left(ctx), self.right(ctx), self.addend(ctx)];
            if name.contains(".mfma.") {
                // Its three broadcast controls, all off.
                arguments.extend([insert_i32_const(ctx, rewriter, 0); 3]);
            }
            let kind = cube_type_to_llvm(ctx, self.get_result(ctx).get_type(ctx));
            let result = call_intrinsic(ctx, rewriter, &name, kind, arguments);
            rewriter.replace_operation_with_values(ctx, self.get_operation(), vec![result]);
            Ok(())
        }
    }
}
