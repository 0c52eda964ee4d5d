use super::kernel::apply_mask;
use crate::{
    PerRow, Refusal, Rows,
    listing::launch_or_list,
    selection::{
        SelectionPlan,
        pipeline::{Pipeline, Task},
    },
};
use cubecl::prelude::*;

/// Writes the masked `logits` to `output`, or over `logits` without one. `top_k` holds i32 and
/// `top_p` f32.
pub fn launch(
    client: &Client,
    plan: SelectionPlan,
    logits: &Rows,
    output: Option<&Rows>,
    top_k: Option<&PerRow>,
    top_p: Option<&PerRow>,
) -> Result<(), Refusal> {
    let result = output.unwrap_or(logits);
    assert_eq!(result.dtype, logits.dtype, "the mask keeps its dtype");
    let task = Task { top_k, top_p, output, truncates: true, describes: true, ..Task::default() };
    let pipeline = Pipeline::new(client, plan, logits, task)?;
    pipeline.run(None);
    let (grid, cube_dim) = pipeline.pass(pipeline.dense_chunks);
    // SAFETY: see `Pipeline::batch`. The pipeline's vector fits the output too.
    unsafe {
        launch_or_list!(apply_mask(
            client,
            grid,
            cube_dim,
            pipeline.addresses,
            pipeline.vector,
            pipeline.pass_batch(),
            logits.result_buffer(output),
            result.stride / pipeline.vector,
            logits.dtype,
        ));
    }
    Ok(())
}
