//! Thread block clusters under CubeCL's LLVM compiler, which ignores a kernel's `cluster_dim`.

use cubecl::{intrinsic, prelude::*};

/// Every kernel with a `cluster_dim` must call this once, with the same number.
#[cube]
pub fn require_cluster(#[comptime] cubes: usize) {
    intrinsic!(|scope| scope.register(&op::ClusterOp::new(scope.ctx_mut(), cubes.to_string())))
}

mod op {
    use cubecl::ir::{CanMaterialize, NoMemoryEffect, prelude::*};
    use pliron::builtin::attributes::StringAttr;

    #[cube_op(name = "fused_ops.cluster")]
    #[result_ty(none)]
    #[op_traits(CanMaterialize, NoMemoryEffect)]
    pub struct ClusterOp {
        pub fused_ops_cubes: StringAttr,
    }
}

#[cfg(feature = "cuda")]
mod lowering {
    use super::op::ClusterOp;
    use cubecl_cpp::{shared::OpToCPP, target::Cuda};
    use cubecl_llvm::shared::to_llvm::prelude::*;
    use pliron_llvm::llvm_attrs::LlvmAttrValue;

    /// This is the interface of the last pass, by which the kernel has become a function of LLVM's.
    #[op_interface_impl]
    impl pliron_llvm::ToLLVMDialect for ClusterOp {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            let parent = self.get_operation().deref(ctx).get_parent_op(ctx);
            let kernel = parent.and_then(|parent| Operation::get_op::<llvm::FuncOp>(parent, ctx));
            let kernel = kernel.expect("a function is converted before its body");
            let cubes = String::from(self.fused_ops_cubes(ctx).clone());
            if cubes != "1" {
                let mut attributes =
                    kernel.get_attr_llvm_func_attrs(ctx).map(|own| own.clone()).unwrap_or_default();
                attributes.set("nvvm.cluster_dim", LlvmAttrValue::Str(format!("{cubes},1,1")));
                kernel.set_attr_llvm_func_attrs(ctx, attributes);
            }
            rewriter.erase_operation(ctx, self.get_operation());
            Ok(())
        }
    }

    #[op_interface_impl]
    impl OpToCPP<Cuda> for ClusterOp {
        fn to_cpp(&self, _: &Context) -> String {
            String::new()
        }
    }
}
