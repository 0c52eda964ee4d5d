#!/usr/bin/env python3
"""Times `generate` on a folder of a real model's size, with random weights. It needs a GPU."""

import argparse
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

BLOCK = 128
SAMPLING = ["--temperature", "0.8", "--top-k", "50", "--top-p", "0.95"]


def write_llama(folder: Path) -> None:
    """Llama 3 8B in bf16, which takes 16 GB."""
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        intermediate_size=14_336,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    write_tokenizer(folder, config.vocab_size)


def write_qwen_moe(folder: Path) -> None:
    """Qwen3-30B-A3B in FP8, which takes 31 GB. It has a tensor for each projection of each expert."""
    vocab, hidden, inner, experts, layers, head = 151_936, 2048, 768, 128, 48, 128
    transformers.Qwen3MoeConfig(
        vocab_size=vocab,
        hidden_size=hidden,
        moe_intermediate_size=inner,
        num_experts=experts,
        num_experts_per_tok=8,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=head,
        norm_topk_prob=True,
        dtype="bfloat16",
        quantization_config={"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
    ).save_pretrained(folder)
    files: dict[str, str] = {}

    def save(file: str, tensors: dict[str, Any]) -> None:
        save_file(tensors, folder / file)
        files.update(dict.fromkeys(tensors, file))

    def floats(rows: int, deviation: float) -> Any:
        return (torch.randn(rows, hidden, device="cuda") * deviation).bfloat16().cpu()

    def gain(width: int) -> Any:
        return torch.ones(width, dtype=torch.bfloat16)

    def projections(modules: list[str], outputs: int, inputs: int) -> dict[str, Any]:
        codes = torch.randn(len(modules), outputs, inputs, device="cuda") * 64
        tensors = {}
        for module, own in zip(modules, codes.to(torch.float8_e4m3fn), strict=True):
            scales = torch.full((outputs // BLOCK, inputs // BLOCK), 0.02 / 64)
            tensors[f"{module}_proj.weight"] = own.cpu()
            tensors[f"{module}_proj.weight_scale_inv"] = scales
        return tensors

    # A large embedding keeps tokens apart through the layers, so that they spread over all the experts.
    ends = {"model.embed_tokens.weight": floats(vocab, 8), "lm_head.weight": floats(vocab, 0.02)}
    save("ends.safetensors", ends | {"model.norm.weight": gain(hidden)})
    for layer in range(layers):
        tensors = {"mlp.gate.weight": floats(experts, 0.02)}
        for name in ("input", "post_attention"):
            tensors[f"{name}_layernorm.weight"] = gain(hidden)
        tensors |= {f"self_attn.{name}_norm.weight": gain(head) for name in "qk"}
        tensors |= projections(["self_attn.q"], 32 * head, hidden)
        tensors |= projections(["self_attn.k", "self_attn.v"], 4 * head, hidden)
        tensors |= projections(["self_attn.o"], hidden, 32 * head)
        for name in ("gate", "up", "down"):
            modules = [f"mlp.experts.{expert}.{name}" for expert in range(experts)]
            tensors |= projections(modules, *[(inner, hidden), (hidden, inner)][name == "down"])
        named = {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}
        save(f"layer-{layer}.safetensors", named)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    write_tokenizer(folder, vocab)


def write_tokenizer(folder: Path, vocab: int) -> None:
    words = {f"w{token}": token for token in range(vocab)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def prompt(first: int, tokens: int) -> list[str]:
    return ["--prompt", " ".join(f"w{(first + token) * 7}" for token in range(tokens))]


def llama_runs() -> dict[str, list[str]]:
    return {
        " ".join([start, "start", *flags]): [*prompt(0, 1024), "--max-tokens", "64", *flags]
        for flags in ([], ["--fp8"])
        for start in ("first", "second")
    }


def qwen_moe_runs() -> dict[str, list[str]]:
    """The prompts fit one chunk, so every step after the first only decodes."""
    return {
        f"batch {batch}": [word for row in range(batch) for word in prompt(32 * row, 32)]
        + ["--max-tokens", "256"]
        for batch in (64, 16, 1)
    }


MODELS: dict[str, tuple[Callable[[Path], None], Callable[[], dict[str, list[str]]]]] = {
    "llama": (write_llama, llama_runs),
    "qwen-moe": (write_qwen_moe, qwen_moe_runs),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model is, or is to be written")
    parser.add_argument("program", type=Path, nargs="?", help="the built examples/generate")
    parser.add_argument("--model", choices=MODELS, default="llama")
    arguments = parser.parse_args()
    write, runs = MODELS[arguments.model]
    if not (arguments.folder / "tokenizer.json").exists():
        write(arguments.folder)
    if arguments.program is None:
        return
    command = [str(arguments.program), "--model", str(arguments.folder), *SAMPLING]
    for name, flags in runs().items():
        print("==", name, flush=True)
        subprocess.run(command + flags, stdout=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main()
