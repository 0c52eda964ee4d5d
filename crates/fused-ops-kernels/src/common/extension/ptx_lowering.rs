//! [`PtxOp`] as LLVM's inline assembly, and as C++'s for NVRTC.

use super::ptx::PtxOp;
use cubecl_cpp::{
    shared::{CppValue, OpToCPP, ty::TypeExtCPP},
    target::Cuda,
};
use cubecl_llvm::shared::to_llvm::prelude::*;
use pliron::opts::dce::SideEffects;
use pliron_llvm::{
    llvm_attrs::{LlvmAttrValue, LlvmAttributesAttr},
    types::{StructLayout, StructType},
};

struct Parts {
    text: String,
    /// Of the results, and then of the inputs.
    classes: Vec<char>,
    results: Vec<Value>,
    inputs: Vec<Value>,
    /// What the results start out as, if anything.
    updated: Vec<Value>,
}

impl Parts {
    fn of(op: &PtxOp, ctx: &Context) -> Self {
        let text = op.get_attr_fused_ops_ptx_text(ctx).expect("it is made with one").clone();
        let (results, mut inputs) =
            (op.get_operation().results(ctx), op.get_operation().operands(ctx));
        let updates = op.get_attr_fused_ops_ptx_updates(ctx).is_some();
        let updated = inputs.split_off(inputs.len() - if updates { results.len() } else { 0 });
        let classes = op.get_attr_fused_ops_ptx_classes(ctx).expect("and with these");
        Self {
            text: text.into(),
            classes: classes.as_str().chars().collect(),
            results,
            inputs,
            updated,
        }
    }
}

#[op_interface_impl]
impl ToLLVMDialect for PtxOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let Parts { text, classes, results, inputs, updated } = Parts::of(self, ctx);
        let has_effects = self.has_side_effects(ctx);
        let (written, read) = classes.split_at(results.len());
        let constraints: Vec<String> = written
            .iter()
            .map(|class| format!("={class}"))
            .chain(read.iter().map(char::to_string))
            .chain((0..updated.len()).map(|result| result.to_string()))
            .chain(has_effects.then(|| "~{memory}".to_owned()))
            .collect();
        let kinds: Vec<TypeHandle> =
            results.iter().map(|result| cube_type_to_llvm(ctx, result.get_type(ctx))).collect();
        let kind = match kinds[..] {
            [] => VoidType::get(ctx).into(),
            [kind] => kind,
            _ => StructType::get_unnamed(ctx, (kinds, StructLayout::Unpacked)).into(),
        };

        let operands = [inputs, updated].concat();
        let call =
            llvm::InlineAsmOp::new(ctx, kind, operands, &text, &constraints.join(","), has_effects);
        let mut attributes = LlvmAttributesAttr::new();
        attributes.set("nounwind", LlvmAttrValue::Unit);
        if has_effects || text.contains(".sync") {
            attributes.set("convergent", LlvmAttrValue::Unit);
        }
        if !has_effects {
            // `memory(none)`.
            attributes.set("memory", LlvmAttrValue::Int(0));
            attributes.set("willreturn", LlvmAttrValue::Unit);
        }
        call.set_attr_llvm_inline_asm_attrs(ctx, attributes);
        let result = insert(ctx, rewriter, &call);

        let mut values = Vec::new();
        for index in 0..results.len() as u32 {
            values.push(match results.len() {
                1 => result,
                _ => {
                    let field = llvm::ExtractValueOp::new(ctx, result, vec![index])?;
                    insert(ctx, rewriter, &field)
                }
            });
        }
        rewriter.replace_operation_with_values(ctx, self.get_operation(), values);
        Ok(())
    }
}

#[op_interface_impl]
impl OpToCPP<Cuda> for PtxOp {
    fn to_cpp(&self, ctx: &Context) -> String {
        let Parts { text, classes, results, inputs, updated } = Parts::of(self, ctx);
        let declarations = results.iter().enumerate().map(|(index, result)| {
            let start = updated.get(index).map(|before| format!(" = {}", before.name(ctx)));
            let kind = result.get_type(ctx).to_cpp(ctx);
            format!("{kind} {}{};\n", result.name(ctx), start.unwrap_or_default())
        });
        let list = |values: &[Value], classes: &[char], prefix: &str| {
            let operand =
                |(value, class): (&Value, _)| format!("\"{prefix}{class}\"({})", value.name(ctx));
            values.iter().zip(classes).map(operand).collect::<Vec<String>>().join(", ")
        };
        let (written, read) = classes.split_at(results.len());
        let outputs = list(&results, written, if updated.is_empty() { "=" } else { "+" });
        let inputs = list(&inputs, read, "");
        let (volatile, clobber) =
            if self.has_side_effects(ctx) { ("volatile", r#": "memory""#) } else { ("", "") };
        let text = text.replace('%', "%%").replace('$', "%");
        let statement = format!("asm {volatile}({text:?} : {outputs} : {inputs} {clobber});\n");
        declarations.chain([statement]).collect()
    }
}
