//! A user's first program, as the README has it. `scripts/check-package.sh` builds it outside the checkout.

use burn::tensor::Device;
use burn_fused_models::{Generator, Message, Model, ModelFiles, Tokenizer, ops::enable_kernel_cache};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    enable_kernel_cache(None)?;
    let files = ModelFiles::open(std::env::args().nth(1).ok_or("name a model's folder")?)?;
    let tokenizer = Tokenizer::load(&files)?;
    let mut generator = Generator::new(Model::load(&files, &Device::flex())?)?;
    let prompt = tokenizer.chat(&[Message::user("What is the capital of France?")])?;
    println!("{}", tokenizer.decode(&generator.generate(&prompt, 16)?)?);
    Ok(())
}
