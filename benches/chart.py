#!/usr/bin/env python3
"""Draw the figures that compare.py wrote as an SVG bar chart.

    benches/chart.py results.jsonl --title "H100 SXM" > chart.svg

Each test has a scale of its own, from zero to its fastest engine.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

COLOURS = {"castiron": "#d9480f", "llama.cpp tuned": "#6c757d", "llama.cpp": "#adb5bd"}
WIDTH, MARGIN, BARS_LEFT, BARS_WIDTH = 820, 16, 270, 400
BAR, GAP, HEADER = 16, 12, 70

# Tokens a second, by model and test, then by engine.
Speeds = dict[tuple[str, str], dict[str, float]]


def describe(line: dict[str, Any]) -> str:
    test = f"prompt of {line['prompt']:,}" if line["prompt"] else "generation"
    test += f" after {line['depth']:,}" if line["depth"] else ""
    return test + (f", {line['sequences']} sequences" if line["sequences"] > 1 else "")


def read(paths: list[Path]) -> Speeds:
    speeds: Speeds = {}
    for path in paths:
        try:
            for line in map(json.loads, filter(bytes.strip, path.read_bytes().splitlines())):
                speeds.setdefault((line["model"], describe(line)), {})[line["engine"]] = line["tokens_per_second"]
        except (OSError, ValueError, KeyError) as error:
            sys.exit(f"{path}: not the output of compare.py: {error!r}")
    return speeds


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def bar(x: float, y: float, width: float, engine: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{COLOURS[engine]}"/>'


def draw_test(top: int, model: str, test: str, speeds: dict[str, float]) -> Iterator[str]:
    yield text(MARGIN, top + 12, model, 'font-weight="bold"')
    yield text(MARGIN, top + 12 + BAR, test)
    best_peer = max((speed for engine, speed in speeds.items() if engine != "castiron"), default=0)
    for index, engine in enumerate(engine for engine in COLOURS if engine in speeds):
        speed, y = speeds[engine], top + index * BAR
        width = BARS_WIDTH * speed / max(speeds.values())
        label = f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"
        if engine == "castiron" and best_peer:
            label += f" ({speed / best_peer:.2f}\N{MULTIPLICATION SIGN})"
        yield bar(BARS_LEFT, y, width, engine)
        yield text(BARS_LEFT + width + 6, y + 12, label)


def draw(title: str, speeds: Speeds) -> str:
    parts = [text(MARGIN, 26, title, 'font-size="16" font-weight="bold"'), text(MARGIN, 52, "Tokens per second")]
    for index, engine in enumerate(COLOURS):
        x = BARS_LEFT + index * 150
        parts += [bar(x, 40, BAR, engine), text(x + BAR + 6, 52, engine)]
    top = HEADER
    for (model, test), engines in speeds.items():
        parts += draw_test(top, model, test, engines)
        top += max(len(engines), 2) * BAR + GAP
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top}" width="{WIDTH}"'
    opening += ' font-family="sans-serif" font-size="13" fill="#212529">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--title", default="castiron and llama.cpp")
    args = parser.parse_args()
    sys.stdout.buffer.write(draw(args.title, read(args.results)).encode())


if __name__ == "__main__":
    main()
