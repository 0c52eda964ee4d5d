#!/usr/bin/env python3
"""Write the docs' tables and chart from benches/results. The chart needs matplotlib."""

import argparse
import json
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PEER_NAMES = {
    "torch": "PyTorch",
    "compile": "torch.compile",
    "flashinfer": "FlashInfer",
    "vllm": "vLLM",
    "fa3": "FlashAttention-3",
    "flashmla": "FlashMLA",
    "cublas": "cuBLAS",
    "cublaslt": "cuBLASLt",
    "deepgemm": "DeepGEMM",
}

Column = Callable[[str], str]


def read(name: str) -> dict[str, dict[str, Any]]:
    cases: dict[str, dict[str, Any]] = defaultdict(dict)
    for line in (ROOT / "benches/results" / name).read_text("utf-8-sig").splitlines():
        if "case" in (row := json.loads(line)):
            cases[row.pop("case")].update(row)
    return dict(cases)


OURS, NVRTC = read("h200.jsonl"), read("h200-nvrtc.jsonl")
# Ours reads pages, so a peer that does not is no rival.
PEERS = {
    case: {name: time for name, time in times.items() if "contiguous" not in name}
    for case, times in read("h200-peers.jsonl").items()
}


def cases(pattern: str) -> list[str]:
    def natural(case: str) -> list[str]:
        return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", case)]

    return sorted((case for case in OURS if re.fullmatch(pattern, case)), key=natural)


def micros(time: float | None) -> str:
    return "" if time is None else f"{time:,.{2 if time < 10 else 1 if time < 1000 else 0}f}"


def field(name: str) -> Column:
    return lambda case: micros(OURS.get(case, {}).get(name))


def cost_of(title: str, name: str) -> dict[str, Column]:
    """A case's time under another setting, and how much longer that is."""
    return {
        title: field(name),
        "Cost": lambda case: f"{OURS[case][name] / OURS[case]['ours'] - 1:+.1%}",
    }


def llvm_cost(case: str) -> float:
    return float(OURS[case]["ours"] / NVRTC[case]["ours"])


def costliest_under_llvm() -> list[str]:
    """One case for each op that loses over 5%."""
    ops: dict[str, list[str]] = defaultdict(list)
    for case in cases("(?!empty|copy|cube_dim).*"):
        if case in NVRTC and llvm_cost(case) > 1.05:
            ops[case.split()[0]].append(case)
    return [max(group, key=llvm_cost) for group in ops.values()]


def warm_up_table() -> list[str]:
    columns: dict[str, Column] = {
        "Whole": lambda row: f"{OURS[row]['ours'] / 1e6:.2f} s",
        "Sampling ops": lambda row: f"{OURS[row]['sampling'] / 1e6:.2f} s",
        "First request": lambda row: micros(OURS[row]["first_request"]),
        "Hundredth": lambda row: micros(OURS[row]["hundredth_request"]),
    }
    return table("Case", cases("warm_up .*"), columns)


def of(old: str, new: str, column: Column) -> Column:
    """The column of the case whose name has `new` for the pattern `old`."""
    return lambda case: column(re.sub(old, new, case))


def ratio(case: str) -> float:
    return float(min(PEERS[case].values()) / OURS[case]["ours"])


def peer(case: str) -> str:
    if case not in PEERS:
        return ""
    name, time = min(PEERS[case].items(), key=lambda item: item[1])
    if case.startswith(("decode", "prompt")):
        return micros(time)
    added = ", add" if name.endswith("then add") else ""
    return f"{micros(time)} ({PEER_NAMES[name.split()[0].rstrip(',')]}{added})"


def speed_up(case: str) -> str:
    if case not in PEERS:
        return ""
    return f"{ratio(case):.2f}×" if ratio(case) >= 0.995 else f"**{ratio(case):.2f}×**"


def share(case: str) -> str:
    line, copy = OURS[case], OURS["copy 1 GB"]
    part = line["bytes"] / line["ours"] / (copy["bytes"] / copy["ours"])
    return f"{part:.0%}" if line["bytes"] > 4e7 else ""


def teraflops(case: str) -> str:
    tokens, outputs, inputs = map(int, case.split()[-1].split("x"))
    return f"{2 * tokens * outputs * inputs / OURS[case]['ours'] / 1e6:,.0f}"


def tokens_a_second(case: str) -> str:
    return f"{int(case.split('=')[1]) * 1e6 / OURS[case]['ours']:,.0f}"


def scratch(case: str) -> str:
    return f"{OURS[case]['scratch_bytes'] / 1e9:.1f} GB"


def entry(group: str, name: str) -> Column:
    return lambda case: micros(OURS[case][group].get(name))


def table(first: str, rows: Iterable[str], columns: dict[str, Column]) -> list[str]:
    lines = [[first, *columns], ["---"] * (1 + len(columns))]
    lines += [[row, *(column(row) for column in columns.values())] for row in rows]
    return [f"| {' | '.join(cells)} |" for cells in lines]


def tables() -> dict[str, list[str]]:
    ours, burn = field("ours"), field("burn")
    compared = {"Ours": ours, "Fastest peer": peer, "Speed-up": speed_up}
    flat = {"Flat rows": of("$", " flat", ours)}
    shared = {"Share of copy": share}
    unbiased = {
        "Ours, no bias": of(r"\+bias", "", ours),
        "Peer, no bias": of(r"\+bias", "", peer),
        "Speed-up, no bias": of(r"\+bias", "", speed_up),
    }
    one_row = of("1 live of 64", "batch=1", ours)
    cube_dims = {
        str(units): entry("plans", f"best guess at cube_dim={units}")
        for units in (128, 256, 512, 1024)
    }
    steps = cases("decode (bf16|fp8) batch.*")
    parts = dict.fromkeys(part for case in steps for part in OURS[case]["parts"])
    layers = "(gemma_|add_|rms_|silu_|gelu_|concat_|rope|norm|kv_|downcast_|quantize_).*"
    headlines = [
        "decode fp8 batch=1",
        "decode bf16 batch=16",
        "prompt bfloat16 4096",
        "sample t+k+p float32 1x151936",
        "mask k+p float32 1x151936",
        "moe fp8 64",
        "softmax bfloat16 128x128256",
        "rms_norm bfloat16 16384x4096",
        "fp8_gemm+bias 16x7168x7168",
        "fp8_gemm 4096x7168x7168",
    ]
    specs: dict[str, tuple[list[str], dict[str, Column]]] = {
        "headlines": (headlines, compared),
        "limits": (["empty launch", "copy 1 GB"], {"Ours": ours, "The peers' script": peer}),
        "sampler": (
            cases("sample .*x151936"),
            compared | flat | {"Stock Burn": burn, "Host sampler": field("host")},
        ),
        "mask": (cases("mask .*x151936"), compared | flat),
        "cube_dim": (cases("cube_dim .*"), cube_dims),
        "softmax": (cases("softmax .*x(32000|128256)"), compared | {"Stock Burn": burn}),
        "growth": (
            cases("(softmax|mask|sample) .*x262144"),
            {"Ours": ours, "Vocabulary 2,621,440": of("$", "0", ours)},
        ),
        "layers": (cases(layers), compared | shared | {"Stock Burn": burn}),
        "gemm": (cases(r"fp8_gemm\+bias .*"), compared | unbiased | {"TFLOP/s": teraflops}),
        "portable": (
            cases("fp8_gemm_portable .*"),
            {"Ours": ours, "TFLOP/s": teraflops, "By shifts": field("by_shifts")}
            | {"FP8 `mma.sync`": field("mma_fp8")}
            | shared,
        ),
        "linear": (cases("linear .*"), compared | {"TFLOP/s": teraflops}),
        "attention": (cases("attention .*"), compared | shared),
        "prefill": (cases("prefill .*"), compared),
        "mla": (cases("mla .*"), compared | shared),
        "moe": (cases("moe .*"), compared | shared),
        "verify": (cases("verify .*"), compared),
        "speculative": (steps, {"Plain": ours} | cost_of("With 4 drafts", "speculative")),
        "invariant": (
            steps + cases("prompt .* 4096"),
            {"Usual": ours} | cost_of("Batch-invariant", "invariant"),
        ),
        "prompt": (cases("prompt .*"), compared | {"Scratch": scratch}),
        "live": (cases("decode .* live .*"), {"Step": ours, "One-row decoder": one_row}),
        "train": (cases("train .*"), {"Ours": ours, "Stock Burn": burn}),
        "decode": (
            steps,
            compared
            | {"Tokens a second": tokens_a_second}
            | {"Stock Burn": of("bf16|fp8", "stock", ours)}
            | shared
            | {"Eager": field("eager")},
        ),
        "parts": (steps, {part: entry("parts", part) for part in parts}),
        "compilers": (
            costliest_under_llvm(),
            {
                "Default": ours,
                "`nvrtc`": lambda case: micros(NVRTC[case]["ours"]),
                "Time, against `nvrtc`": lambda case: f"{round(100 * (llvm_cost(case) - 1)):+}%",
            },
        ),
    }
    made = {name: table("Case", *spec) for name, spec in specs.items()}
    return made | {"warm_up": warm_up_table()}


def filled(text: str, made: dict[str, list[str]]) -> str:
    """Each table stands between its two comments."""
    return re.sub(
        r"(<!-- table (\w+) -->\n).*?(<!-- end -->)",
        lambda found: found[1] + "\n".join(made[found[2]]) + "\n" + found[3],
        text,
        flags=re.DOTALL,
    )


def draw_chart(path: Path) -> None:
    from matplotlib import pyplot

    ratios: dict[str, list[float]] = defaultdict(list)
    for case in PEERS:
        if case in OURS and not case.startswith(("empty", "copy")):
            ratios[case.split()[0]].append(ratio(case))
    ops = sorted(ratios, key=lambda op: statistics.geometric_mean(ratios[op]))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed"})
    figure, axes = pyplot.subplots(figsize=(8, 4.8), layout="constrained")
    for op in ops:
        colours = ["tab:blue" if value >= 0.995 else "tab:red" for value in ratios[op]]
        axes.scatter(ratios[op], [op] * len(colours), c=colours, alpha=0.6)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.8, 1, 1.5, 2, 3, 5, 10], ["0.8×", "1×", "1.5×", "2×", "3×", "5×", "10×"])
    axes.minorticks_off()
    axes.set_xlabel("Speed-up over the fastest peer on an H200. Each dot is a case; red is a loss.")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a table is stale")
    checks, made = parser.parse_args().check, tables()
    for page in [ROOT / "README.md", ROOT / "docs/performance.md"]:
        text = page.read_text("utf-8")
        if not checks:
            page.write_text(filled(text, made), "utf-8")
        elif filled(text, made) != text:
            sys.exit(f"the tables of {page.name} are stale: run scripts/report.py")
    if not checks:
        draw_chart(ROOT / "docs/speed-up.svg")


if __name__ == "__main__":
    main()
