#!/usr/bin/env python3
"""Time llama.cpp and castiron on one GGUF file in one run, and write a JSON line for each figure.

    benches/compare.py model.gguf --llama llama.cpp/build/bin > results.jsonl

"llama.cpp" has its default settings, with flash attention on. "llama.cpp tuned" is its best on each prompt over
several micro-batch sizes, with and without cuBLAS forced. castiron has its default settings.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

DEFAULT_MICRO_BATCH = 512
# Several sequences are timed over this many tokens each, after prompts of this length.
BATCHED_GENERATE, BATCHED_DEPTH = 64, 256


@dataclass(frozen=True)
class Figure:
    engine: str
    prompt: int
    generate: int
    depth: int
    sequences: int
    tokens_per_second: float
    deviation: float | None = None
    settings: str = ""


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if int(number) > 0]


def joined(values: list[int]) -> str:
    return ",".join(map(str, values)) or "0"


def json_lines(command: list[str], args: argparse.Namespace) -> list[dict[str, Any]]:
    command = command + (["-t", str(args.threads)] if args.threads else [])
    print(shlex.join(command), file=sys.stderr)
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}{command[0]} failed with status {done.returncode}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def castiron(args: argparse.Namespace) -> Iterator[Figure]:
    runs = [["--prompt", joined(args.prompt), "--generate", joined(args.generate), "--depth", args.depth]]
    if args.sequences:
        batched = f"--prompt 0 --generate {BATCHED_GENERATE} --depth {BATCHED_DEPTH} --sequences"
        runs.append([*batched.split(), joined(args.sequences)])
    for tests in runs:
        command = [*shlex.split(args.castiron), "bench", str(args.model), "--json", "--no-share", "-r", args.repeats]
        for line in json_lines(command + tests + shlex.split(args.castiron_options), args):
            keys = ("prompt", "generate", "depth", "sequences", "tokens_per_second", "deviation")
            yield replace(Figure("castiron", *(line[key] for key in keys)), settings=args.castiron_options)


def llama_bench(
    args: argparse.Namespace, program: list[str], prompts: list[int], generate: list[int], micro_batch: int
) -> Iterator[Figure]:
    settings = ["-ub", str(micro_batch), "-b", str(max(micro_batch, 2048))]
    tests = ["-p", joined(prompts), "-n", joined(generate), "-d", args.depth, "-r", args.repeats]
    for line in json_lines([*program, "-m", str(args.model), "-fa", "on", "-o", "jsonl", *tests, *settings], args):
        test = (line["n_prompt"], line["n_gen"], line["n_depth"], 1)
        yield Figure("llama.cpp", *test, line["avg_ts"], line["stddev_ts"], " ".join(settings))


def llama_tuned(args: argparse.Namespace, defaults: list[Figure]) -> Iterator[Figure]:
    trials = [figure for figure in defaults if figure.prompt]
    programs = {"": [str(args.llama / "llama-bench")], ", cuBLAS forced": shlex.split(args.cublas)}
    sizes = sorted(args.micro_batches)
    for note, program in programs.items():
        for smaller, size in zip([0, *sizes], sizes, strict=False):
            # A prompt that fitted in the size before would only run the same way again.
            prompts = [prompt for prompt in args.prompt if prompt > smaller]
            if program and prompts and (note or size != DEFAULT_MICRO_BATCH):
                figures = llama_bench(args, program, prompts, [], size)
                trials += [replace(figure, settings=figure.settings + note) for figure in figures]
    best = {(trial.prompt, trial.depth): trial for trial in sorted(trials, key=lambda t: t.tokens_per_second)}
    return (replace(best[test], engine="llama.cpp tuned") for test in sorted(best))


def llama_batched(args: argparse.Namespace) -> Iterator[Figure]:
    # Each sequence's share of the context is rounded up to 256.
    context = max(args.sequences) * -(-(BATCHED_DEPTH + BATCHED_GENERATE) // 256) * 256
    tests = f"-npp {BATCHED_DEPTH} -ntg {BATCHED_GENERATE} -npl {joined(args.sequences)} -c {context}"
    program = [str(args.llama / "llama-batched-bench"), "-m", str(args.model), "-fa", "on", "--output-format", "jsonl"]
    for line in json_lines(program + tests.split(), args):
        yield Figure("llama.cpp", 0, line["tg"], line["pp"], line["pl"], line["speed_tg"])


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    yield from castiron(args)
    program = [str(args.llama / "llama-bench")]
    defaults = list(llama_bench(args, program, args.prompt, args.generate, DEFAULT_MICRO_BATCH))
    yield from defaults
    if args.micro_batches:
        yield from llama_tuned(args, defaults)
    if args.sequences:
        yield from llama_batched(args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=Path)
    add("--llama", type=Path, required=True, metavar="DIR", help="holds llama-bench and llama-batched-bench")
    add("--cublas", default="", metavar="COMMAND", help="a llama-bench built with GGML_CUDA_FORCE_CUBLAS")
    add("--castiron", default="castiron", metavar="COMMAND")
    add("--castiron-options", default="", metavar="OPTIONS", help="such as '--gpu-tier sm_80'")
    add("--prompt", type=numbers, default="512,4096", help="lengths of prompts, or 0 (%(default)s)")
    add("--generate", type=numbers, default="128", help="tokens to generate, or 0 (%(default)s)")
    add("--depth", default="0", help="tokens in the cache before those tests (%(default)s)")
    add("--sequences", type=numbers, default="0", help=f"also time this many, {BATCHED_GENERATE} tokens each")
    add("--micro-batches", type=numbers, default="512,1024,2048,4096", help="to tune over, or 0 (%(default)s)")
    add("--repeats", default="3")
    add("--threads", type=int, help="CPU threads of both engines")
    args = parser.parse_args()
    for figure in measure(args):
        print(json.dumps({"model": args.model.stem, **asdict(figure)}), flush=True)


if __name__ == "__main__":
    main()
