#!/usr/bin/env python3
"""Runs the command on edited batch files, message files and models, and prints each run that crashes or hangs."""

import argparse
import copy
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MODEL = str(FIXTURES / "llama/model.gguf")
LINES = 200

NUMBERS = [0, 1, 2, 3, -1, 63, 65, 319, 320, 2**16, 2**31, 2**32 - 1, 2**63, 2**64 - 1, 0.5, 1e-45, 1e38, 1e308, -1e38]
OTHERS: list[Any] = [None, True, "", "é", "<|im_end|>", "\x1b[2J\x9b", "(a*)*", "a" * 3000, [], [""], [[]], {}]

CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "the"}]},
    {"role": "assistant", "content": "iron", "reasoning": "hm", "tool_calls": [CALL]},
    {"role": "tool", "content": {"a": 1}},
]
REQUESTS = [
    {"id": 1, "prompt": "the", "temperature": 1, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1, "stop": ["a", "b"]},
    {"prompt": "the", "top_logprobs": 2, "repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1},
    {"prompt": "the", "json_schema": {"type": "array", "items": {"type": "integer", "maximum": 9}, "maxItems": 2}},
    {"messages": MESSAGES, "regex": "a+", "max_tokens": 2},
]
GENERATION = {"eos_token_id": [1, 2], "suppress_tokens": [3], "do_sample": True, "temperature": 1, "top_k": 5}


def edited(value: Any) -> Any:
    """A copy in which one value is replaced."""
    if isinstance(value, list | dict) and value and random.random() < 0.9:
        value = copy.copy(value)
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = edited(value[key])
        return value
    return random.choice(NUMBERS if isinstance(value, int | float) and random.random() < 0.9 else NUMBERS + OTHERS)


def saved(value: Any) -> bytes:
    """JSON, now and then with a few bytes replaced."""
    text = bytearray(json.dumps(value, ensure_ascii=False).encode())
    if random.random() < 0.1:
        start = random.randrange(len(text))
        text[start : start + random.randrange(4)] = bytes([random.randrange(1, 256)])
    return bytes(text)


def batch(folder: Path) -> list[str]:
    (folder / "batch").write_bytes(b"\n".join(saved(edited(random.choice(REQUESTS))) for _ in range(LINES)))
    return [MODEL, "--batch", str(folder / "batch"), "-c", "256"]


def messages(folder: Path) -> list[str]:
    (folder / "messages").write_bytes(saved(edited(edited(MESSAGES))))
    return [MODEL, "--messages", str(folder / "messages")]


def model(folder: Path) -> list[str]:
    source = random.choice(sorted(FIXTURES.glob("**/config.json")))
    shutil.copytree(source.parent, folder, dirs_exist_ok=True)
    files = {"config.json": json.loads(source.read_text()), "generation_config.json": GENERATION}
    for name, value in files.items():
        (folder / name).write_bytes(saved(edited(value) if random.random() < 0.7 else value))
    return [str(folder), "the iron"]


def fault(command: list[str]) -> str | None:
    try:
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        return "it does not end"
    said = result.stderr.decode(errors="replace")
    is_sound = result.returncode in (0, 1) and len(said.splitlines()) <= 2 and "\x1b" not in said
    return None if is_sound else f"status {result.returncode}: {said[:300]!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("castiron")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    end, runs, faults = time.monotonic() + arguments.seconds, 0, 0
    while time.monotonic() < end:
        folder = Path(tempfile.mkdtemp(prefix="castiron-fuzz-"))
        (case,) = random.choices([batch, messages, model], weights=[1, 4, 15])
        command = [arguments.castiron, "run", *case(folder), "-n", "3", "-t", "1", "--device", "cpu"]
        runs += 1
        if problem := fault(command):
            faults += 1
            print(" ".join(command), problem, sep="\n    ", flush=True)
        else:
            shutil.rmtree(folder)
    print(f"{faults} of {runs} runs failed")
    raise SystemExit(faults > 0)


if __name__ == "__main__":
    main()
