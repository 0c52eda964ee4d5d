use super::{
    ATTEND, AttentionInputs, AttentionOps, AttentionPart, RaggedInputs,
    backend::{output_shape, tokens_and_heads},
    merge::MERGE,
    ragged::{RAGGED, RaggedProblem},
    tune::{AttentionProblem, PrefillProblem},
};
use crate::{
    ops::{
        kv_cache::{KvStores, kernel_stores},
        quantize::Fp8Rows,
    },
    support::{
        arguments::MaybeFloat,
        check::as_matrix,
        view::{View, packed, packed_rows, per_row},
    },
};
use burn::{
    backend::{TensorMetadata, cubecl::dtype_to_storage_type},
    tensor::DType,
};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{
    attention::{Attention, Context, Part, merge_parts},
    common::TensorView,
    kv_cache::Store,
};

impl AttentionOps for CubeBackend {
    fn attend(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
    ) -> (KvStores<Self>, CubeTensor) {
        let output = launch(&stores, inputs, None, None, None);
        (stores, output)
    }

    fn attend_fp8(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
    ) -> (KvStores<Self>, Fp8Rows<Self>) {
        let shape = output_shape(&inputs.queries.shape(), inputs.is_packed, &stores.config);
        let quantized = Fp8Rows::unwritten(&stores.keys, shape, stores.config.dtype);
        launch(&stores, inputs, None, None, Some(&quantized));
        (stores, quantized)
    }

    fn attend_with(
        stores: KvStores<Self>,
        inputs: AttentionInputs<Self>,
        sinks: MaybeFloat<Self>,
    ) -> (KvStores<Self>, CubeTensor, CubeTensor) {
        let shape = output_shape(&inputs.queries.shape(), inputs.is_packed, &stores.config);
        let logs = tokens_and_heads(&shape, inputs.is_packed, &stores.config);
        let logs = packed(&inputs.queries, logs, DType::F32);
        let output = launch(&stores, inputs, sinks.get(), Some(&logs), None);
        (stores, output, logs)
    }

    fn ragged_attention(inputs: RaggedInputs<Self>) -> (CubeTensor, CubeTensor) {
        let RaggedInputs { queries, keys, values, starts, options } = inputs;
        let ([tokens, heads, head_size], [_, kv_heads, value_size]) =
            (queries.shape().dims(), values.shape().dims());
        let (client, dtype) = (queries.client.clone(), queries.dtype);
        let output = View::heads(packed(&queries, [tokens, heads, value_size], dtype));
        let logs = packed(&queries, [tokens, heads], DType::F32);
        let store = |heads: CubeTensor| Store {
            handle: packed_rows(heads, head_size).handle,
            rows: tokens,
            width: kv_heads * head_size,
            fp8_scale: None,
        };
        // The table and the lengths are not read, so the starts stand in for them.
        let (sequences, starts) = (starts.shape()[0] - 1, per_row(starts));
        let words = dtype_to_storage_type(DType::I32);
        let attention = Attention {
            queries: &View::heads(queries).arg,
            output: &output.arg,
            log_sum_exp: Some(&logs.handle),
            stores: [keys, values].map(store),
            is_latent: false,
            context: Context::Queries,
            page_size: 1,
            table: &TensorView::new(starts.handle.clone(), words, [sequences, 1, 1], [0, 0]),
            lengths: starts.clone(),
            starts: Some(starts),
            sinks: None,
            scale: options.scale_for(head_size),
            window: options.window,
            soft_cap: options.soft_cap,
        };
        let problem =
            RaggedProblem { heads: [heads, kv_heads], sizes: [head_size, value_size], dtype };
        let plan = RAGGED.accept(options.plan.for_launch(&problem, tokens, &client));
        RAGGED.accept(attention.launch_ragged(&client, plan));
        (output.tensor, logs)
    }

    fn merge_attention(
        first: AttentionPart<Self>,
        second: AttentionPart<Self>,
    ) -> (CubeTensor, CubeTensor) {
        let [tokens, heads] = as_matrix(&first.log_sum_exp.shape());
        let is_packed = as_matrix(&first.output.shape())[0] == tokens;
        let like = |tensor: &CubeTensor| packed(tensor, tensor.shape(), tensor.dtype);
        let merged =
            AttentionPart { output: like(&first.output), log_sum_exp: like(&first.log_sum_exp) };
        let views = [first, second, merged]
            .map(|part| (by_heads(part.output, is_packed, heads), View::matrix(part.log_sum_exp)));
        let [first, second, merged] = views
            .each_ref()
            .map(|(output, logs)| Part { output: &output.arg, log_sum_exp: &logs.arg });
        MERGE.accept(merge_parts(&views[0].0.tensor.client, [first, second], merged));
        let [.., (output, logs)] = views;
        (output.tensor, logs.tensor)
    }
}

fn by_heads(tensor: CubeTensor, is_packed: bool, heads: usize) -> View {
    if is_packed { View::split(tensor, heads) } else { View::heads(tensor) }
}

/// With `quantized` the result goes there, and the tensor that it returns may be incomplete.
fn launch(
    stores: &KvStores<CubeBackend>,
    inputs: AttentionInputs<CubeBackend>,
    sinks: Option<CubeTensor>,
    log_sum_exp: Option<&CubeTensor>,
    quantized: Option<&Fp8Rows<CubeBackend>>,
) -> CubeTensor {
    let AttentionInputs { queries, table, lengths, starts, is_packed, options } = inputs;
    let (cache, client) = (stores.config, &stores.keys.client);
    let shape = output_shape(&queries.shape(), is_packed, &cache);
    let [tokens, heads] = tokens_and_heads(&shape, is_packed, &cache);
    let output = by_heads(packed(&queries, shape, cache.dtype), is_packed, heads);
    let attention = Attention {
        queries: &by_heads(queries, is_packed, heads + 2 * cache.kv_heads).arg.select(0, heads),
        output: &output.arg,
        log_sum_exp: log_sum_exp.map(|logs| &logs.handle),
        stores: kernel_stores(stores),
        is_latent: cache.latent_size.is_some(),
        context: if options.prefix_only { Context::Prefix } else { Context::Cached },
        page_size: cache.page_size,
        table: &View::matrix(table).arg,
        lengths: per_row(lengths),
        starts: starts.get().map(per_row),
        sinks: sinks.map(per_row),
        scale: options.scale_for(cache.head_size),
        window: options.window,
        soft_cap: options.soft_cap,
    };
    let (problem, plan) = (AttentionProblem { heads, cache, is_packed, options }, options.plan);
    let mut is_quantized = false;
    if attention.starts.is_some() {
        let plan = ATTEND.accept(plan.for_launch(&PrefillProblem(problem), tokens, client));
        ATTEND.accept(attention.launch_ragged(client, plan));
    } else {
        let plan = ATTEND.accept(plan.for_launch(&problem, tokens, client));
        match quantized {
            Some(rows) => {
                is_quantized = ATTEND.accept(attention.launch_into(client, plan, &rows.blocks()))
            }
            None => ATTEND.accept(attention.launch(client, plan)),
        }
    }
    if let Some(rows) = quantized.filter(|_| !is_quantized) {
        rows.write(output.tensor.clone(), false);
    }
    output.tensor
}
