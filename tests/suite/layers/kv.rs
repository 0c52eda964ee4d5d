//! The KV cache and the FP8 casts.

use super::*;
use burn_fused_ops::{Downcast, Error, Fp8Buffer, KvCache, KvCacheConfig, downcast_fp8};
use fused_ops_reference::fp8;
use rand::{RngExt, SeedableRng, rngs::StdRng};

pub fn register(suite: &mut Suite) {
    suite.for_each_dtype(
        "layers::kv::a_cache_gives_back_what_was_written",
        a_cache_gives_back_what_was_written,
    );
    suite.for_each_dtype("layers::kv::downcast_places_each_token", downcast_places_each_token);
    tests!(suite, Needs::Nothing;
        every_code_and_rounding_boundary_is_cast_right,
        ties_are_found_under_any_scale,
        known_casts,
        zero_and_70001_tokens_work,
        a_cache_moves_between_threads,
        bad_settings_are_refused,
    );
}

pub fn through_fp8(value: f32, scale: f32) -> f32 {
    fp8::decode(fp8::encode((value / scale).into())) as f32 * scale
}

fn a_cache_gives_back_what_was_written(device: &Device, dtype: DType) {
    for (head_size, scales) in
        [(64, None), (5, None), (80, Some([0.013, 2.0])), (6, Some([1.0, 0.1]))]
    {
        let mut config = KvCacheConfig::new([3, 4], [3, head_size], dtype);
        config.fp8_scales = scales;
        let mut cache = KvCache::new(config, device).unwrap();
        let written = [1, 2].map(|seed| noise([5, 3, head_size], dtype, seed, device));
        // The first write is overwritten in slot 11, as a freed page would be.
        cache.write(written[1].clone(), written[0].clone(), i32s(&[-1, -1, 11, -1, -1], device));
        cache.write(written[0].clone(), written[1].clone(), i32s(&[11, -1, 0, 12, 6], device));

        let gathered = <[_; 2]>::from(cache.gather(i32s(&[0, 11, 6, 6, 5, -1, 12], device)));
        for (index, (got, written)) in gathered.into_iter().zip(written).enumerate() {
            let stored =
                |value: f32| scales.map_or(value, |scales| through_fp8(value, scales[index]));
            let tokens: Vec<Vec<f32>> = read(written)
                .chunks(3)
                .map(|heads| heads.concat().into_iter().map(stored).collect())
                .collect();
            let want =
                [&tokens[2][..], &tokens[0], &tokens[4], &tokens[4], &vec![0.0; 9 * head_size]]
                    .concat();
            assert_eq!((got.dims(), got.dtype()), ([7, 3, head_size], dtype));
            assert!(read(got).concat() == rounded(want, dtype), "{config:?}");
        }
    }
}

fn downcast_places_each_token(device: &Device, dtype: DType) {
    for head_size in [128, 7] {
        let (width, scales) = (2 * head_size, [0.02, 1.5]);
        let mut buffers = [(); 2].map(|()| Fp8Buffer::zeros([9, width], device).unwrap());
        let written = [3, 4].map(|seed| noise([6, 2, head_size], dtype, seed, device));
        let options = Downcast::new(scales[0], scales[1]).unwrap().with_mult(3).with_offset(2);
        // The last would wrap round to a row if it were computed in 32 bits.
        downcast_fp8(
            written.clone(),
            buffers.each_mut(),
            i32s(&[2, -1, 0, 3, i32::MAX, 1_431_655_766], device),
            options,
        );
        for ((buffer, written), scale) in buffers.iter_mut().zip(written).zip(scales) {
            let codes: Vec<u8> = read(written)
                .concat()
                .into_iter()
                .map(|value| fp8::encode((value / scale).into()))
                .collect();
            let mut want = vec![0; 9 * width];
            for (token, row) in [(0, 8), (2, 2)] {
                want[row * width..][..width].copy_from_slice(&codes[token * width..][..width]);
            }
            assert_eq!(buffer.to_bytes().unwrap(), want);
        }
    }
}

fn cast(values: &[f32], device: &Device) -> Vec<u8> {
    scaled_cast(values, 1.0, device)
}

/// The bytes of `values`, with either NaN as 0x7F.
fn scaled_cast(values: &[f32], scale: f32, device: &Device) -> Vec<u8> {
    let heads = shaped(values.to_vec(), [1, 1, values.len()], DType::F32, device);
    let mut buffers = [(); 2].map(|()| Fp8Buffer::zeros([1, values.len()], device).unwrap());
    downcast_fp8(
        [heads.clone(), heads],
        buffers.each_mut(),
        i32s(&[0], device),
        Downcast::new(1.0, scale).unwrap(),
    );
    buffers[1].to_bytes().unwrap().into_iter().map(fp8::with_one_nan).collect()
}

fn every_code_and_rounding_boundary_is_cast_right(device: &Device) {
    let codes: Vec<f32> = (0..=255).map(|code| fp8::decode(code) as f32).collect();
    let midpoints = fp8::midpoints().chain([464.0, 480.0, f32::MAX.next_down()]);
    let boundaries = midpoints
        .flat_map(|middle| [middle.next_down(), middle, middle.next_up()])
        .chain([INF, 1e-30]);
    let mut values: Vec<f32> =
        boundaries.flat_map(|value| [value, -value]).chain(codes.clone()).collect();
    // Once by whole words, and once by single bytes.
    for len in [values.len().next_multiple_of(8), values.len().next_multiple_of(8) + 1] {
        values.resize(len, 0.0);
        assert_eq!(
            cast(&values, device),
            values.iter().map(|&value| fp8::encode(value.into())).collect::<Vec<_>>()
        );
    }

    let mut cache =
        KvCache::new(KvCacheConfig::new([1, 1], [1, 256], DType::F32).with_fp8(1.0, 1.0), device)
            .unwrap();
    let heads = shaped(codes.clone(), [1, 1, 256], DType::F32, device);
    cache.write(heads.clone(), heads, i32s(&[0], device));
    for (got, want) in read(cache.gather(i32s(&[0], device)).0).concat().into_iter().zip(codes) {
        assert!(
            got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()),
            "{got} is not {want}"
        );
    }
}

fn ties_are_found_under_any_scale(device: &Device) {
    let rng = &mut StdRng::seed_from_u64(1);
    let random = (0..20).map(|_| 2f32.powf(rng.random_range(-50.0..50.0)));
    for scale in [3.0, 0.1, 1f32.next_down(), 1e-18, 1e18].into_iter().chain(random) {
        let midpoints = fp8::midpoints().map(|middle| middle * scale);
        let near =
            midpoints.flat_map(|middle| [middle.next_down(), middle, middle.next_up(), -middle]);
        let values: Vec<f32> = near.chain([448.0 * scale, 470.0 * scale, f32::MAX, -INF]).collect();
        let want: Vec<u8> =
            values.iter().map(|value| fp8::encode((value / scale).into())).collect();
        assert_eq!(scaled_cast(&values, scale, device), want, "scale {scale:e}");
    }
}

fn known_casts(device: &Device) {
    let tiny = 2f32.powi(-10);
    let values = [17.0, 19.0, 17.0 + tiny, tiny, 3.0 * tiny, 465.0, -INF, NAN];
    assert_eq!(cast(&values, device), [0x58, 0x5A, 0x59, 0x00, 0x02, 0x7E, 0xFE, 0x7F]);
    assert_eq!(cast(&[-1e-5, 1.0, 300.0, 448.0], device), [0x80, 0x38, 0x79, 0x7E]);
}

fn zero_and_70001_tokens_work(device: &Device) {
    let mut cache =
        KvCache::new(KvCacheConfig::new([70_001, 1], [1, 8], DType::F32), device).unwrap();
    let empty = Tensor::<3>::empty([0, 1, 8], (device, DType::F32));
    cache.write(empty.clone(), empty, i32s(&[], device));
    assert_eq!(cache.gather(i32s(&[], device)).1.dims(), [0, 1, 8]);

    let (heads, slots) = (
        noise([70_001, 1, 8], DType::F32, 1, device),
        i32s(&(0..70_001).rev().collect::<Vec<_>>(), device),
    );
    cache.write(heads.clone(), heads.clone(), slots.clone());
    assert!(read(cache.gather(slots).1) == read(heads));
}

fn a_cache_moves_between_threads(device: &Device) {
    let mut cache = KvCache::new(KvCacheConfig::new([1, 4], [1, 1], DType::F32), device).unwrap();
    let mut write = |slot: i32| {
        let heads = shaped(vec![slot as f32 + 1.0], [1, 1, 1], DType::F32, device);
        cache.write(heads.clone(), heads, i32s(&[slot], device));
    };
    for slot in [0, 2] {
        std::thread::scope(|scope| drop(scope.spawn(|| write(slot))));
        write(slot + 1);
    }
    assert_eq!(read(cache.gather(i32s(&[0, 1, 2, 3], device)).0).concat(), [1.0, 2.0, 3.0, 4.0]);
}

fn bad_settings_are_refused(device: &Device) {
    let names = |error: Option<Error>, setting: &str| {
        assert!(
            matches!(error, Some(Error::InvalidSetting { name, .. }) if name == setting),
            "{setting}"
        );
    };
    let cache = |config| KvCache::new(config, device).err();
    names(cache(KvCacheConfig::new([0, 1], [1, 1], DType::F32)), "pages");
    names(cache(KvCacheConfig::new([1 << 30, 1 << 30], [1, 1], DType::F32)), "page_size");
    names(cache(KvCacheConfig::new([1, 1], [1, 1], DType::I32)), "dtype");
    names(cache(KvCacheConfig::new([1, 1], [1, 1], DType::F32).with_fp8(1.0, 0.0)), "value_scale");
    names(Downcast::new(NAN, 1.0).err(), "key_scale");
    names(Fp8Buffer::zeros([1, 0], device).err(), "width");

    let (heads, mut buffers) = (
        noise([1, 2, 4], DType::F32, 1, device),
        [8, 7].map(|width| Fp8Buffer::zeros([3, width], device).unwrap()),
    );
    assert_panics("downcast_fp8: wanted buffers of [3, 8], found [3, 7]", || {
        downcast_fp8(
            [heads.clone(), heads],
            buffers.each_mut(),
            i32s(&[0], device),
            Downcast::new(1.0, 1.0).unwrap(),
        );
    });
}
