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
from safetensors.torch import load_file, save_file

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
QWEN_MOE: dict[str, Any] = SIZES | {
    "head_dim": 12,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "norm_topk_prob": True,
    "mlp_only_layers": [0],
}
DEEPSEEK: dict[str, Any] = SIZES | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 14,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 18,
    "n_shared_experts": 2,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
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
    # Saves a layer's experts as two tensors.
    is_stacked: bool = False
    is_fp8: bool = False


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
    Tiny("qwen3-moe", "qwen3_moe", QWEN_MOE),
    Tiny("qwen3-moe-fp8", "qwen3_moe", QWEN_MOE, is_fp8=True),
    Tiny("deepseek-v3", "deepseek_v3", DEEPSEEK, is_stacked=True),
    Tiny(
        "deepseek-v3-fp8",
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
        is_terse=True,
        is_fp8=True,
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
            weight.normal_(0.0, (1.0 if "embed" in name else 1.5) * weight.shape[-1] ** -0.5)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(0.0, 0.2)
    shutil.rmtree(folder, ignore_errors=True)
    model.to(tiny.dtype).save_pretrained(
        folder, max_shard_size=tiny.shard_size, save_original_format=not tiny.is_stacked
    )
    if tiny.is_terse:
        keys = {"model_type": tiny.model_type} | tiny.keys
        (folder / "config.json").write_text(json.dumps(keys, indent=2) + "\n")
    if tiny.is_fp8:
        quantize(folder)


def quantize(folder: Path) -> None:
    """Transformers leaves alone a matrix that is not whole blocks. Each of these is within one."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if "_proj" in name and name.endswith(".weight"):
            scale = weight.float().abs().max() / 448
            tensors[name] = (weight.float() / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale.reshape(1, 1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    keys = json.loads((folder / "config.json").read_text()) | {"quantization_config": FP8}
    (folder / "config.json").write_text(json.dumps(keys, indent=2) + "\n")


def far_from_a_tie(exact: Any, coarse: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Which tokens keep their experts under twice the error that `coarse` has at the router.

    Only the last layer has experts, so a token that goes to others changes no logits but its own.
    """
    if not hasattr(exact.config, "moe_intermediate_size"):
        return torch.ones(tokens.shape[1], dtype=torch.bool)
    inputs: list[torch.Tensor] = []
    for model in (exact, coarse):
        router = model.model.layers[-1].mlp.gate
        with router.register_forward_pre_hook(lambda _, own: inputs.append(own[0].flatten(0, -2))):
            model(tokens)
    noise = 2 * (inputs[1] - inputs[0]).std() * torch.randn(100, *inputs[0].shape)
    _, _, ids = exact.model.layers[-1].mlp.gate(inputs[0] + noise)
    chosen = ids.sort().values.unflatten(0, (len(noise), -1))
    return (chosen == chosen[0]).all(2).all(0)


def expectations(folder: Path) -> dict[str, torch.Tensor] | None:
    """None if a greedy choice is close, or the answer is dull."""

    def load(dtype: torch.dtype) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, experts_implementation="eager"
        )

    exact, prompt = load(torch.float64), torch.randint(SIZES["vocab_size"], (1, PROMPT_TOKENS))
    mask = torch.ones_like(prompt)
    tokens = exact.generate(prompt, attention_mask=mask, max_new_tokens=ANSWER_TOKENS)
    logits = exact(tokens).logits[0]
    best = logits[PROMPT_TOKENS - 1 : -1].topk(2).values
    if (best[:, 0] - best[:, 1]).min() < 0.02 or len(tokens[0, PROMPT_TOKENS:].unique()) < 8:
        return None
    steady = far_from_a_tie(exact, load(torch.bfloat16), tokens)
    narrow = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
    errors = {
        f"error_{name}": (load(dtype)(tokens).logits[0] - logits)[steady].abs().max().reshape(1)
        for name, dtype in narrow.items()
    }
    answer = tokens[0, PROMPT_TOKENS:]
    found = {"prompt": prompt[0], "answer": answer, "logits": logits} | errors
    if not steady.all():
        found["near_ties"] = (~steady).nonzero().flatten()
    return {name: values.float() for name, values in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="write only these")
    names = parser.parse_args().names
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    for tiny in (tiny for tiny in MODELS if tiny.name in names or not names):
        for seed in itertools.count():
            torch.manual_seed(seed)
            write_checkpoint(tiny, FOLDER / tiny.name)
            if expected := expectations(FOLDER / tiny.name):
                save_file(expected, FOLDER / tiny.name / "expected.safetensors")
                print(f"{tiny.name}: seed {seed}, by transformers {transformers.__version__}")
                break


if __name__ == "__main__":
    main()
