use super::Case;
use crate::{
    layers::{assert_rows, noise, rounded},
    support::*,
};
use burn::tensor::{DType, Device, Tensor};
use burn_fused_ops::{nn::RopeConfig, *};
use fused_ops_reference::{Expected, fp8, rotate};

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "attention::latent::every_plan_matches_the_reference",
        every_plan_matches_the_reference,
    );
    suite.for_each_dtype(
        "attention::latent::one_launch_rotates_and_caches",
        one_launch_rotates_and_caches,
    );
    tests!(suite, Needs::Nothing; the_score_has_both_parts_and_the_value_one, wrong_calls_are_named);
    tests!(suite, Needs::Dtype(DType::F16); any_sizes_match_the_reference, unused_memory_has_no_effect);
    tests!(suite, Needs::Large(DType::BF16); deepseeks_heads_match_the_reference);
}

fn config(page_size: usize, sizes: [usize; 2], dtype: DType) -> KvCacheConfig {
    KvCacheConfig::latent([1, page_size], sizes, dtype)
}

fn options() -> AttentionOptions {
    AttentionOptions::default().with_scale(0.02)
}

/// The heads end within a tile. On tensor cores, plans differ only in how they split.
fn every_plan_matches_the_reference(device: &Device, dtype: DType) {
    let plain = config(16, [512, 64], dtype);
    for config in [plain, plain.with_fp8(0.03, 0.03)] {
        let mut case = Case::new(config, 18, &[1, 0, 150, 37], device);
        case.check(options(), &case.plans()[..3.min(case.plans().len())]);
    }
    let mut case = Case::new(plain, 3, &[70, 3, 5], device).with_queries(&[4, 3, 0]);
    case.sinks = Some(vec![0.5, -INF, 3.0]);
    case.check_every_plan(options().with_window(50));
    case.check_every_plan(options().with_prefix_only(true));
}

fn deepseeks_heads_match_the_reference(device: &Device) {
    for heads in [16, 128] {
        let mut case =
            Case::new(config(64, [512, 64], DType::BF16), heads, &[4096, 700, 65], device);
        case.check_every_plan(options());
    }
}

fn any_sizes_match_the_reference(device: &Device) {
    for (sizes, heads) in [([21, 6], 3), ([32, 32], 5), ([512, 32], 2)] {
        let plain = config(5, sizes, DType::F16);
        for config in [plain, plain.with_fp8(0.03, 0.03)] {
            Case::new(config, heads, &[40, 3], device).check(options(), &[Plan::default()]);
            Case::new(config, heads, &[40, 3], device)
                .with_queries(&[20, 2])
                .check_every_plan(options());
        }
    }
}

fn unused_memory_has_no_effect(device: &Device) {
    let mut case = Case::new(config(16, [512, 64], DType::F16), 2, &[21, 70], device);
    case.table[1][2] = i32::MAX;
    let seen = [case.seen(0, None), case.seen(1, None)].concat();
    case.edit(|[keys, _]| {
        keys.iter_mut()
            .enumerate()
            .filter(|(slot, _)| !seen.contains(slot))
            .for_each(|(_, key)| key.fill(NAN));
    });
    case.check(options(), &[Plan::default()]);
}

fn the_score_has_both_parts_and_the_value_one(device: &Device) {
    let key = |latent: usize, rotary: f32| {
        let mut key = vec![0.0; 576];
        (key[latent], key[512]) = (1.0, rotary);
        key
    };
    for dtype in [DType::F32, DType::F16] {
        let mut case = Case::new(config(2, [512, 64], dtype), 1, &[2], device);
        case.edit(|[keys, _]| keys[2..].clone_from_slice(&[key(0, 0.0), key(1, 2.0)]));
        let query = tensor(&[key(0, 1.0)], dtype, device).unsqueeze::<3>();
        let got = read(case.cache.attend(query, &case.pages(), options().with_scale(1.0))).concat();
        let want = [vec![0.268_941, 0.731_059], vec![0.0; 510]].concat();
        let bound = if dtype == DType::F32 { 1e-6 } else { 1e-3 };
        assert!(
            got.len() == 512 && got.iter().zip(want).all(|(got, want)| (got - want).abs() < bound),
            "{:?}",
            &got[..2]
        );
    }
}

/// The third token has no slot, and the fourth is past the table.
fn one_launch_rotates_and_caches(device: &Device, dtype: DType) {
    let (positions, slots) = ([3, 0, 7, 8], [5, 2, -1, 6]);
    for (sizes @ [latent, rotary], interleaved, scale) in
        [([512, 64], true, None), ([512, 64], false, Some(0.5)), ([5, 6], true, Some(0.5))]
    {
        let mut config = KvCacheConfig::latent([2, 4], sizes, dtype);
        config.fp8_scales = scale.map(|scale| [scale; 2]);
        let mut cache = KvCache::new(config, device).unwrap();
        let rope = RopeConfig::new(rotary, 8).with_interleaved(interleaved).init(device).unwrap();
        // Views of wider projections, as a model has them.
        let (heads, both) = (
            noise([4, 3, 8 + rotary], dtype, 1, device),
            noise([4, 1, latent + rotary], dtype, 2, device),
        );
        let parts = [
            heads.narrow(2, 8, rotary),
            both.clone().narrow(2, latent, rotary),
            both.narrow(2, 0, latent),
        ];
        let [queries, keys, latents] = parts.clone().map(read);
        let got = rope.forward_latent_cached(
            parts,
            i32s(&positions, device),
            &mut cache,
            i32s(&slots, device),
        );

        let table = read(rope.table());
        let rotated = |rows: &[Vec<f32>], heads: usize| {
            let angles = |row: usize| table.get(positions[row / heads] as usize).map(Vec::as_slice);
            let exact = |row: &[f32]| Vec::from_iter(row.iter().copied().map(Expected::exactly));
            Vec::from_iter(
                rows.iter()
                    .enumerate()
                    .map(|(row, head)| rotate(&exact(head), angles(row), interleaved)),
            )
        };
        assert_rows(got.0, rotated(&queries, 3), "queries");
        assert_rows(got.1.clone(), rotated(&keys, 1), "keys");

        let (mut want, keys) = (vec![vec![0.0; latent + rotary]; 8], read(got.1));
        for token in 0..2 {
            let through = |&value: &f32| {
                scale.map_or(value, |scale| {
                    fp8::decode(fp8::encode((value / scale).into())) as f32 * scale
                })
            };
            want[slots[token] as usize] =
                rounded(latents[token].iter().chain(&keys[token]).map(through).collect(), dtype);
        }
        let (held, values) = cache.gather(i32s(&Vec::from_iter(0..8), device));
        assert_eq!(read(values), Vec::from_iter(want.iter().map(|row| row[..latent].to_vec())));
        assert_eq!(read(held), want);
    }
}

fn wrong_calls_are_named(device: &Device) {
    let config = config(4, [8, 2], DType::F32);
    assert_error(KvCache::new(config.with_fp8(1.0, 2.0), device), "wanted the key scale, 1");
    assert_error(
        KvCache::new(KvCacheConfig::latent([1, 4], [8, 0], DType::F32), device),
        "latent_size",
    );
    let (mut cache, slot) = (KvCache::new(config, device).unwrap(), || i32s(&[0], device));
    let (head, pages) =
        (|width| Tensor::<3>::zeros([1, 1, width], device), Pages::new(slot().unsqueeze(), slot()));
    assert_panics("invalid scale", || cache.attend(head(10), &pages, Default::default()));
    assert_panics("a latent one", || cache.write(head(10), head(10), slot()));
    let rope = RopeConfig::new(2, 1).init(device).unwrap();
    assert_panics("a latent one", || {
        rope.forward_cached([10; 3].map(head), slot(), &mut cache, slot())
    });
    assert_panics("latents of [1, 1, 8]", || {
        rope.forward_latent_cached([2, 2, 7].map(head), slot(), &mut cache, slot())
    });
    let mut plain = KvCache::new(KvCacheConfig::new([1, 4], [1, 10], DType::F32), device).unwrap();
    assert_panics("a latent cache", || {
        rope.forward_latent_cached([2, 2, 8].map(head), slot(), &mut plain, slot())
    });
}
