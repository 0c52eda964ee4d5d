use super::{ATTEND, ops::*};
use crate::ops::views::{HeadView, Matrix, packed, per_row, stores};
use burn_cubecl::{CubeBackend, tensor::CubeTensor};
use fused_ops_kernels::{Hardware, attention::Attention};

impl AttentionOps for CubeBackend {
    fn attend(
        key_store: CubeTensor,
        value_store: CubeTensor,
        queries: CubeTensor,
        table: CubeTensor,
        lengths: CubeTensor,
        settings: Settings,
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        let (Settings { cache, heads, options, .. }, client) = (&settings, &key_store.client);
        let view = |tensor: CubeTensor, heads: usize| match settings.is_packed {
            true => HeadView::split(tensor, heads),
            false => HeadView::new(tensor),
        };
        let output = view(packed(&queries, settings.shape.clone(), cache.dtype), *heads);
        let attention = Attention {
            queries: &view(queries, heads + 2 * cache.kv_heads).heads.select(0, *heads),
            output: &output.heads,
            stores: stores([&key_store, &value_store], settings.layout),
            page_size: cache.page_size,
            table: &Matrix::new(table).rows(),
            lengths: per_row(lengths),
            scale: settings.scale(),
            window: options.window,
            soft_cap: options.soft_cap,
        };
        let plan = ATTEND.accept(options.plan.attention(&Hardware::of(client)));
        ATTEND.accept(attention.launch(client, plan));
        (key_store, value_store, output.tensor)
    }
}
