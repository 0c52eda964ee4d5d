//! A user's first program. `scripts/check-package.sh` builds it outside the checkout.

use burn::tensor::{Device, Tensor};
use burn_fused_ops::{Request, Sampler, SamplerConfig, rms_norm};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for device in [Device::flex(), Device::wgpu(burn::tensor::DeviceKind::DefaultDevice)] {
        let input = Tensor::<2>::from_floats([[-2.0, 2.0, -2.0, 2.0]], &device);
        let logits = rms_norm(input, Tensor::from_floats([1.0, 3.0, 1.0, 40.0], &device), 0.0);
        assert_eq!(logits.clone().round().try_into_vec_as::<f32>()?, [-1.0, 3.0, -1.0, 40.0]);

        let mut sampler = Sampler::new(SamplerConfig::new(4, 1), &device)?;
        sampler.set_request(0, &Request::default().with_temperature(0.8).with_top_p(0.9))?;
        assert_eq!(sampler.sample(logits).tokens.into_scalar::<i32>(), 3);
        println!("ran on {device:?}");
    }
    Ok(())
}
