"""Writes the FP8 checkpoint in this folder, and what PyTorch makes of it. Needs torch and safetensors."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

BLOCK = 128
INPUTS = 200
# Outputs, the dtype of the scales, and the shard.
MODULES = {
    "q": (160, torch.float32, 1),
    "k": (40, torch.bfloat16, 1),
    "v": (40, torch.float16, 2),
}


def spread(scales: torch.Tensor, rows: int) -> torch.Tensor:
    return scales.double().repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :INPUTS]


def main() -> None:
    torch.manual_seed(0)
    folder = Path(__file__).parent
    shards: dict[int, dict[str, torch.Tensor]] = {1: {}, 2: {}}
    columns = []
    for name, (rows, dtype, shard) in MODULES.items():
        weight = (torch.randn(rows, INPUTS) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = (torch.rand(-(-rows // BLOCK), -(-INPUTS // BLOCK)) / 50).to(dtype)
        bias = torch.zeros(rows, dtype=torch.bfloat16)
        shards[shard][f"{name}.weight"] = weight
        # As in published checkpoints, a weight's scales may be in another shard.
        shards[2][f"{name}.weight_scale_inv"] = scales
        if name != "k":
            shards[shard][f"{name}.bias"] = bias.normal_()
        columns.append((weight.double() * spread(scales, rows)).T + bias.double())

    files = {shard: f"model-0000{shard}-of-00002.safetensors" for shard in shards}
    for shard, tensors in shards.items():
        save_file(tensors, folder / files[shard], {"format": "pt"})
    places = {name: files[shard] for shard, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places}, indent=2) + "\n"
    )
    # The joined layer's answer to each row of the identity.
    save_file(
        {"identity": torch.cat(columns, 1).float().contiguous()},
        folder / "expected.safetensors",
    )


if __name__ == "__main__":
    main()
