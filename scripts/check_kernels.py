#!/usr/bin/env python3
"""Compile every kernel for GPUs that are not here, and hold each to its chip's limits.

Run it through scripts/check-kernels.sh, which builds and installs what it needs.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from chips import CHIPS, NEEDS_PATCH, Chip
from kernel_usage import Usage, amd_main_loop, amd_occupancy, amd_usage, is_matrix, nvidia_usage

# For each unit. A few spilled words stay in the first cache; an array in memory does not.
MOST_SPILLED_BYTES = 64
MATRIX_KERNELS = (
    "tiles_gemm",
    "decode_gemm",
    "cooperative_gemm",
    "attend",
    "attend_latent",
    "prefill_tiles",
)
KERNELS = Path(__file__).parent.parent / "crates/fused-ops-kernels/src"


def compile_for(chip: Chip, command: list[Path], folder: Path) -> list[Path]:
    settings = chip.environment | {"STUB_FOLDER": str(folder)}
    subprocess.run(command, env=os.environ | settings, check=True)
    return sorted(folder.iterdir())


def compiled_serially(chip: Chip, program: Path) -> list[str]:
    """With the kernel cache on, warm-up's threads must have loaded our kernels before the device."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        files = compile_for(chip, [program, Path(cache)], Path(folder))
        kernels = [file.name.split(".") for file in files]
    ours = [kernel for kernel in kernels if re.search("softmax|norm|quantize|gemm", kernel[1])]
    if not ours:
        return ["  nothing was launched with the kernel cache on"]
    return [f"  {name} was not compiled ahead" for _, name, _, _, spares in ours if spares == "0"]


def launched_early(files: list[Path]) -> list[str]:
    """From Hopper on, a graph may launch these before the last has ended, so each must first wait."""
    source = "".join(file.read_text() for file in KERNELS.rglob("*.rs"))
    names = tuple(re.findall(r"create_dummy_kernel.*?fn (\w+)", source, re.DOTALL))
    faults = []
    for file in files:
        name, ptx = file.name.split(".")[1], file.read_text()
        is_hopper_or_later = int(re.findall(r"^\.target sm_(\d+)", ptx, re.MULTILINE)[0]) >= 90
        before, wait, _ = ptx.partition("griddepcontrol.wait")
        is_early = not wait or re.search(r"\b(ld|st|atom|red)\.global", before)
        if is_hopper_or_later and name.startswith(names) and is_early:
            faults.append(f"  {name} touches memory before it waits for earlier kernels")
    return faults


def matrix_rows(chip: Chip, kernels: list[tuple[Path, int, Usage]]) -> list[str]:
    """For docs/platforms.md: of each matrix kernel, the form with most matrix instructions a loop."""
    rows = []
    for family in MATRIX_KERNELS:
        forms = [
            (amd_main_loop(file), units, usage)
            for file, units, usage in kernels
            if re.match(f"{family}_[fo]_", file.name.split(".")[1])
        ]
        if forms := [form for form in forms if form[0]]:
            loop, units, usage = max(
                forms, key=lambda form: (sum(map(is_matrix, form[0])), form[1], form[2].registers)
            )
            matrix = [mnemonic for mnemonic in loop if is_matrix(mnemonic)]
            cells = [chip.name, f"`{family}`", units, f"{len(matrix)} `{matrix[0]}`", len(loop)]
            occupancy = f"{amd_occupancy(chip, usage, units):g}"
            cells += [usage.registers, occupancy, usage.spilled_bytes]
            rows.append(f"| {' | '.join(map(str, cells))} |")
    return rows


def check(chip: Chip, chips: list[Chip], program: Path) -> bool:
    is_first_of_vendor = chip == next(other for other in chips if other.is_amd == chip.is_amd)
    has_cores = len(os.sched_getaffinity(0)) > 1
    faults = compiled_serially(chip, program) if is_first_of_vendor and has_cores else []
    kernels = []
    codes: dict[str, bytes] = {}
    with tempfile.TemporaryDirectory() as folder:
        for file in compile_for(chip, [program], Path(folder)):
            _, name, units, launch_bytes, _ = file.name.split(".")
            # A name ends in the hash that CubeCL's disk cache goes by.
            if codes.setdefault(name, file.read_bytes()) != file.read_bytes():
                faults.append(f"  {name} is the name of two kernels: see common/variant.rs")
            own = amd_usage(file) if chip.is_amd else nvidia_usage(file)
            shared_bytes = own.shared_bytes + int(launch_bytes)
            kernels.append((file, int(units), replace(own, shared_bytes=shared_bytes)))
            faults += [
                f"  {name} at {units} units: {found} {what}, over {most}"
                for what, found, most in [
                    ("registers a unit", own.registers, chip.unit_registers),
                    ("registers", own.registers * int(units), chip.cube_registers),
                    ("bytes of shared memory", shared_bytes, chip.shared_bytes),
                    ("spilled bytes a unit", own.spilled_bytes, MOST_SPILLED_BYTES),
                ]
                if found > most
            ]
        rows = matrix_rows(chip, kernels) if chip.is_amd else []
        faults += [] if chip.is_amd else launched_early([file for file, _, _ in kernels])
    usages = [usage for _, _, usage in kernels]
    summary = (
        f"{chip.name}: {len(usages)} kernels,"
        f" at most {max(usage.registers for usage in usages)} registers,"
        f" {max(usage.shared_bytes for usage in usages)} bytes of shared memory"
        f" and {max(usage.spilled_bytes for usage in usages)} spilled bytes"
    )
    print(summary, *rows, *faults, sep="\n", flush=True)
    return not faults


def passes(chip: Chip, chips: list[Chip], program: Path) -> bool:
    """A compiler that crashes fails its chip, and the others are still checked."""
    try:
        return check(chip, chips, program)
    except subprocess.CalledProcessError as error:
        print(f"{chip.name}: {error}", error.stderr or "", sep="\n", flush=True)
        return False


def is_refused(chip: Chip, program: Path) -> bool:
    """With an error that names it, where CubeCL would panic."""
    run = subprocess.run(program, env=os.environ | chip.environment, capture_output=True, text=True)
    is_clear = f"does not know AMD's {chip.name}" in run.stderr and "panicked" not in run.stderr
    print(f"{chip.name}: {'refused' if is_clear else 'not refused clearly: ' + run.stderr}")
    return is_clear


def main() -> int:
    known = [name for name, chip in CHIPS.items() if chip != NEEDS_PATCH]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built tests/offline")
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=known)
    arguments = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        chips = [CHIPS[name] for name in arguments.chips]
        verdicts = list(pool.map(lambda chip: passes(chip, chips, arguments.program), chips))
    if NEEDS_PATCH not in chips and any(chip.is_amd for chip in chips):
        verdicts.append(is_refused(NEEDS_PATCH, arguments.program))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
