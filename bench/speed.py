#!/usr/bin/env python3
"""Runs the lab and the libFuzzer harness in turn on sound allocators, and prints how fast each is.

    cargo build --release
    bench/speed.py [ALLOCATOR...]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from planted_builds import ROOT, Builds, Case, all_cases


def lab_rates(args: argparse.Namespace, manifest: Path, seed: int, jobs: int) -> tuple[float, float]:
    """Traces and calls a second."""
    with tempfile.TemporaryDirectory() as out:
        options = ["-o", out, "--json", f"--time={args.seconds}s", f"--seed={seed}", f"--jobs={jobs}"]
        result = json.loads(subprocess.run([args.lab, "fuzz", "-a", manifest, *options], stdout=subprocess.PIPE, check=False).stdout)
    return result["traces_per_second"], result["traces_per_second"] * result["calls"] / result["traces"]


def harness_rate(args: argparse.Namespace, builds: Builds, case: Case, seed: int) -> float:
    command, env = builds.peer("harness", case, False, args.seconds, seed)
    start = time.monotonic()
    done = subprocess.run(command, env=os.environ | env, cwd=args.folder, capture_output=True, text=True, check=True)
    return int(re.findall(r"calls: (\d+)", done.stderr)[-1]) / (time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("allocators", nargs="*", default=["mimalloc2"])
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--lab", type=Path, default=ROOT / "target/release/lma-lab")
    parser.add_argument("--folder", type=Path, default=ROOT / "target/planted", help="for builds, which are reused")
    args = parser.parse_args()
    builds, seeds = Builds(args.folder.resolve()), range(1, args.seeds + 1)
    print("| allocator | traces a second | with two jobs | calls a second | the harness's | ratio |\n|---|---|---|---|---|---|")
    for case in (case for case in all_cases() if case.is_sound and case.allocator in args.allocators):
        manifest = builds.manifests(case)[1]
        rows = [(*lab_rates(args, manifest, seed, 1), harness_rate(args, builds, case, seed)) for seed in seeds]
        traces, calls, theirs = (statistics.median(column) for column in zip(*rows, strict=True))
        doubled = lab_rates(args, manifest, 1, 2)[0]
        print(f"| {case.allocator} | {traces:,.0f} | {doubled:,.0f} | {calls:,.0f} | {theirs:,.0f} | {calls / theirs:.1f} |", flush=True)


if __name__ == "__main__":
    main()
