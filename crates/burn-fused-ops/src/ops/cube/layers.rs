//! The layer ops' tensors, as their kernels take them.

use crate::{
    Activation, NormOptions,
    mla::joined_shape,
    norm::NORM,
    ops::{
        MaybeFloat, MaybeInt, Placement, RopeSettings, RopeSources, Rotated, StoreLayout,
        views::{self, HeadView, packed, per_row, weight_view},
    },
    rope::ROPE,
};
use burn::backend::TensorMetadata;
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{
    Hardware, Refusal, activation, concat,
    norm::{Norm, Residual},
    rope::{HeadNorms, Rope, Stream},
    store::Slots,
};

/// Returns the norm, and the new residual.
pub fn rms_norm(
    input: CubeTensor,
    residual: Option<CubeTensor>,
    weight: CubeTensor,
    output: Option<CubeTensor>,
    options: NormOptions,
) -> (CubeTensor, Option<CubeTensor>) {
    let client = input.client.clone();
    let plan = NORM
        .accept(options.plan.norm(&Hardware::of(&client), crate::check::as_matrix(&input.shape())));
    let input = HeadView::new(input);
    let output = output.and_then(HeadView::writable).unwrap_or_else(|| input.successor());
    let residual = residual.map(HeadView::new).map(|before| (before.successor(), before));
    let norm = Norm {
        input: &input.heads,
        output: &output.heads,
        residual: residual
            .as_ref()
            .map(|(after, before)| Residual { input: &before.heads, output: &after.heads }),
        weight: &weight_view(weight),
        rms: options.rms(),
    };
    NORM.accept(norm.launch(&client, plan));
    (output.tensor, residual.map(|(after, _)| after.tensor))
}

pub fn activate(
    input: CubeTensor,
    output: Option<CubeTensor>,
    activation: Activation,
) -> CubeTensor {
    let (input, gated) = (HeadView::new(input), activation.is_gated());
    let output = output.and_then(HeadView::writable).unwrap_or_else(|| match gated {
        true => HeadView::new(packed(
            &input.tensor,
            activation.output_shape(&input.tensor.shape()),
            input.tensor.dtype,
        )),
        false => input.successor(),
    });
    let function = match activation {
        Activation::SiluAndMul => activation::Activation::Silu,
        Activation::GeluAndMul => activation::Activation::Gelu,
        Activation::GeluTanhAndMul => activation::Activation::GeluTanh,
        Activation::GeluQuick => activation::Activation::GeluQuick,
    };
    activation.op().accept(activation::launch(
        &input.tensor.client,
        function,
        gated,
        &input.heads,
        &output.heads,
    ));
    output.tensor
}

pub fn concat_heads(left: CubeTensor, right: CubeTensor) -> Result<CubeTensor, Refusal> {
    let shape = joined_shape(&left.shape(), &right.shape());
    let (heads, dtype) = (shape[shape.num_dims() - 2], left.dtype);
    let [output, left, right] = [packed(&left, shape, dtype), left, right].map(HeadView::new);
    concat::launch(
        &output.tensor.client,
        &left.heads,
        &right.heads.broadcast(heads),
        &output.heads,
    )?;
    Ok(output.tensor)
}

pub fn rope(
    rotated: Rotated<CubeBackend>,
    sources: RopeSources<CubeBackend>,
    settings: RopeSettings,
) -> Rotated<CubeBackend> {
    let Rotated { queries, keys, key_store, value_store } = rotated;
    let (client, stores) =
        (queries.client.clone(), key_store.get().zip(value_store.get()).map(<[_; 2]>::from));
    let (queries, keys, streams) = match settings.packed_heads {
        Some(heads) => packed_streams(queries, heads, stores.is_some()),
        None => separate_streams(queries, keys.get(), sources.values.get()),
    };
    let weights = sources.query_weight.get().zip(sources.key_weight.get());
    let cache = stores.as_ref().zip(settings.stores).zip(sources.slots.get());
    let launch = Rope {
        queries: streams.0,
        keys: streams.1,
        values: streams.2,
        table: HeadView::new(sources.table).heads,
        interleaved: settings.interleaved,
        positions: per_row(sources.positions),
        norms: weights.zip(settings.norm).map(|(weights, norm)| HeadNorms {
            weights: <[_; 2]>::from(weights).map(weight_view),
            rms: norm.rms(),
        }),
        cache: cache.map(|((stores, layout), ids)| {
            slots(stores.each_ref(), ids, layout, Placement::DIRECT)
        }),
    };
    ROPE.accept(launch.launch(&client));
    let [key_store, value_store] =
        stores.map_or([None, None], |stores| stores.map(Some)).map(MaybeInt::new);
    Rotated { queries, keys: MaybeFloat::new(keys), key_store, value_store }
}

/// The tensors that RoPE returns, and its queries, keys and values.
type Streams = (CubeTensor, Option<CubeTensor>, (Stream, Option<Stream>, Option<Stream>));

fn separate_streams(
    queries: CubeTensor,
    keys: Option<CubeTensor>,
    values: Option<CubeTensor>,
) -> Streams {
    let stream = |tensor: CubeTensor| {
        let input = HeadView::new(tensor);
        let output = input.successor();
        (output.tensor, Stream { input: input.heads, output: Some(output.heads) })
    };
    let ((queries, query_stream), (keys, key_stream)) = (stream(queries), keys.map(stream).unzip());
    let values = values.map(|values| Stream { input: HeadView::new(values).heads, output: None });
    (queries, keys, (query_stream, key_stream, values))
}

fn packed_streams(qkv: CubeTensor, [query_heads, kv_heads]: [usize; 2], caches: bool) -> Streams {
    let input = HeadView::split(qkv, query_heads + 2 * kv_heads);
    let (output, moves) = (input.successor(), !input.is_owned);
    let stream = |first: usize, count: usize, writes: bool| Stream {
        input: input.heads.select(first, count),
        output: writes.then(|| output.heads.select(first, count)),
    };
    let values = (moves || caches).then(|| stream(query_heads + kv_heads, kv_heads, moves));
    let streams = (stream(0, query_heads, true), Some(stream(query_heads, kv_heads, true)), values);
    (output.tensor, None, streams)
}

pub fn slots(
    stores: [&CubeTensor; 2],
    ids: CubeTensor,
    layout: StoreLayout,
    placement: Placement,
) -> Slots {
    let Placement { mult, offset } = placement;
    Slots { stores: views::stores(stores, layout), ids: per_row(ids), mult, offset }
}
