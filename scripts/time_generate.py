#!/usr/bin/env python3
"""Times `generate` on a folder of Llama 3 8B's size, which transformers writes with random weights."""

import argparse
import subprocess
from pathlib import Path

VOCAB, PROMPT_TOKENS, ANSWER_TOKENS = 128_256, 1024, 64


def write_model(folder: Path) -> None:
    """It needs a GPU, and 16 GB of disk."""
    import tokenizers
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        intermediate_size=14_336,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    words = {f"w{token}": token for token in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model is, or is to be written")
    parser.add_argument("program", type=Path, nargs="?", help="the built examples/generate")
    arguments = parser.parse_args()
    if not (arguments.folder / "tokenizer.json").exists():
        write_model(arguments.folder)
    if arguments.program is None:
        return
    command = [str(arguments.program), "--model", str(arguments.folder)]
    command += ["--prompt", " ".join(f"w{token * 7}" for token in range(PROMPT_TOKENS))]
    command += ["--max-tokens", str(ANSWER_TOKENS)]
    command += ["--temperature", "0.8", "--top-k", "50", "--top-p", "0.95"]
    for flags in ([], ["--fp8"]):
        for start in ("first", "second"):
            print(f"== {start} start", *flags, flush=True)
            subprocess.run(command + flags, stdout=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main()
