#!/usr/bin/env python3
"""Measures what the checks of a collector's replay cost, and prints a Markdown table.

    cargo build --release
    bench/collector-speed.py [-a COLLECTOR]... [SHAPE...]

The unchecked time is that of `compare`, which counts only the time inside the collector. The checked time is that
of a whole `replay`, from reading the file on. Use an idle machine. It fails if that is more than 20 times as long at a million
objects, or if an object then costs more than twice what it does in a heap of a tenth of the size.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SIZES = (100_000, 1_000_000)
MOST_RATIO, MOST_GROWTH = 20, 2


def run(*command: Any) -> tuple[Any, float]:
    """Gives a command's JSON, and the time that it took."""
    before = time.monotonic()
    output = subprocess.check_output([*command, "--json"])
    return json.loads(output), time.monotonic() - before


def main(args: argparse.Namespace, trace: Path) -> int:
    lab, failures = args.build / "lma-lab", 0
    print("| collector | shape | unchecked | checked | ratio | cost of an object, against a tenth |\n" + "|---" * 6 + "|")
    for collector in args.collector or ["lua", "boehm", "python"]:
        for shape in args.shapes or ["chain", "fan", "old-to-young"]:
            checked = []
            for size in SIZES:
                graph = [lab, "graph", shape, "--size", str(size), "-a", collector, "-o", trace]
                subprocess.run(graph, check=True, capture_output=True)
                checked.append(run(lab, "replay", trace, "-a", collector)[1])
            timed = run(lab, "compare", trace, "-a", collector, "--time", "0s")[0]
            unchecked = timed["allocators"][0]["seconds"]["median"]
            ratio, growth = checked[1] / unchecked, checked[1] / checked[0] * SIZES[0] / SIZES[1]
            failures += ratio > MOST_RATIO or growth > MOST_GROWTH
            print(f"| {collector} | {shape} | {unchecked:.2f} s | {checked[1]:.2f} s | {ratio:.1f} | {growth:.2f} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE")
    parser.add_argument("-a", "--collector", action="append")
    parser.add_argument("--build", type=Path, default=ROOT / "target/release", help="the folder of lma-lab")
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(parser.parse_args(), Path(temporary) / "graph.lmat"))
