#!/usr/bin/env python3
"""Checks that `generate` gives the greedy text of transformers, on tuned kernels and as a graph."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Explain in a few sentences why the sky is blue.",
    "List three things to pack for a week in the mountains, and say why each matters.",
]
MAX_TOKENS = 64
PENALTIES = [1.0, 1.3]


def reference(name: str, penalty: float) -> list[str]:
    """In f32 on the CPU, one prompt at a time."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
        tokens = model.generate(
            **inputs, do_sample=False, max_new_tokens=MAX_TOKENS, repetition_penalty=penalty
        )
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(answer, skip_special_tokens=True))
    return answers


def agrees(command: list[str], prompts: list[str], answers: list[str]) -> bool:
    flags = [flag for prompt in prompts for flag in ("--prompt", prompt)]
    run = subprocess.run(command + flags, capture_output=True, text=True, check=False)
    print(run.stderr, end="", flush=True)
    wanted = "\n\n".join(answers) + "\n"
    if run.returncode != 0 or run.stdout != wanted:
        print(f"error: generate gave {run.stdout!r}, and transformers {wanted!r}")
        return False
    if not re.search(r"step: one graph, with [1-9][0-9]* tuned shapes", run.stderr):
        print("error: the step was not a graph of tuned kernels")
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built examples/generate")
    parser.add_argument("--device", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    verdicts = []
    for penalty in PENALTIES:
        command = [str(arguments.program), "--model", arguments.model]
        command += ["--device", arguments.device, "--temperature", "0", "--dtype", "f32"]
        command += ["--max-tokens", str(MAX_TOKENS), "--repetition-penalty", str(penalty)]
        answers = reference(arguments.model, penalty)
        verdicts.append(agrees(command, PROMPTS[:1], answers[:1]))
        verdicts.append(agrees(command, PROMPTS, answers))
    print(f"{sum(verdicts)} passed, {verdicts.count(False)} failed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
