#!/usr/bin/env python3
"""Writes tests/data/models: a tiny random checkpoint of each architecture, and what transformers makes of it."""

import argparse
import copy
import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "tests/data/models"
PROMPT_TOKENS, ANSWER_TOKENS = 21, 24
# No size is a multiple of a tile.
SIZES: dict[str, Any] = {
    "vocab_size": 67,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GEMMA: dict[str, Any] = SIZES | {
    "hidden_size": 20,
    "intermediate_size": 22,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 7,
}
LLAMA_3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}


@dataclass
class Tiny:
    name: str
    model_type: str
    keys: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1MB"
    # Keeps `keys` as the config, as a file from an older transformers has them.
    is_terse: bool = False


MODELS = [
    Tiny("llama2", "llama", SIZES | {"num_key_value_heads": 6}, torch.float16, "20KB"),
    Tiny(
        "llama3",
        "llama",
        SIZES
        | {"head_dim": 32, "attention_bias": True, "mlp_bias": True, "rope_theta": 500.0}
        | {"rope_scaling": {"rope_type": "llama3"} | LLAMA_3},
    ),
    Tiny("mistral", "mistral", SIZES | {"head_dim": 10, "sliding_window": 5}),
    Tiny(
        "qwen2",
        "qwen2",
        SIZES
        | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
        | {"head_dim": 12, "tie_word_embeddings": True, "rope_scaling": YARN},
        is_terse=True,
    ),
    Tiny("qwen3", "qwen3", SIZES | {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 32}),
    Tiny(
        "gemma3",
        "gemma3_text",
        GEMMA
        | {"head_dim": 128, "query_pre_attn_scalar": 168, "final_logit_softcapping": 6.0}
        | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0},
    ),
    Tiny(
        "gemma3-vision",
        "gemma3",
        {
            "text_config": GEMMA
            | {"num_hidden_layers": 7, "head_dim": 10, "query_pre_attn_scalar": 6}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": VISION,
            "mm_tokens_per_image": 1,
        },
        is_terse=True,
    ),
]


def write_checkpoint(tiny: Tiny, folder: Path) -> None:
    """The weights keep the size of their input, so that every setting moves the logits."""
    config = transformers.AutoConfig.for_model(tiny.model_type, **copy.deepcopy(tiny.keys))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            is_gain = "norm" in name and "gemma" not in tiny.name
            weight.normal_(float(is_gain), 0.3)
        else:
            weight.normal_(0.0, (1.0 if "embed" in name else 1.5) * weight.shape[1] ** -0.5)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(tiny.dtype).save_pretrained(folder, max_shard_size=tiny.shard_size)
    if tiny.is_terse:
        keys = {"model_type": tiny.model_type} | tiny.keys
        (folder / "config.json").write_text(json.dumps(keys, indent=2) + "\n")


def expectations(folder: Path) -> dict[str, torch.Tensor] | None:
    """None if a greedy choice is close, or the answer is dull."""

    def load(dtype: torch.dtype) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    exact, prompt = load(torch.float64), torch.randint(SIZES["vocab_size"], (1, PROMPT_TOKENS))
    mask = torch.ones_like(prompt)
    tokens = exact.generate(prompt, attention_mask=mask, max_new_tokens=ANSWER_TOKENS)
    logits = exact(tokens).logits[0]
    best = logits[PROMPT_TOKENS - 1 : -1].topk(2).values
    if (best[:, 0] - best[:, 1]).min() < 0.02 or len(tokens[0, PROMPT_TOKENS:].unique()) < 8:
        return None
    narrow = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
    errors = {
        f"error_{name}": (load(dtype)(tokens).logits[0] - logits).abs().max().float().reshape(1)
        for name, dtype in narrow.items()
    }
    answer = tokens[0, PROMPT_TOKENS:]
    return {"prompt": prompt[0].float(), "answer": answer.float(), "logits": logits.float()} | errors


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    for tiny in MODELS:
        for seed in itertools.count():
            torch.manual_seed(seed)
            write_checkpoint(tiny, FOLDER / tiny.name)
            if expected := expectations(FOLDER / tiny.name):
                save_file(expected, FOLDER / tiny.name / "expected.safetensors")
                print(f"{tiny.name}: seed {seed}, by transformers {transformers.__version__}")
                break


if __name__ == "__main__":
    main()
