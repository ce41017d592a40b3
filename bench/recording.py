#!/usr/bin/env python3
"""Measures what recording costs on the workloads, beside heaptrack in the same rounds.

Needs a release build of lma-lab, cc, g++, sqlite3 and heaptrack. Prints a Markdown table.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

BENCH = Path(__file__).resolve().parent
INPUTS = BENCH / "workloads"
TOOLS = ["cc", "g++", "sqlite3", "heaptrack"]
MODES = [[], ["--stacks", "sampled"], ["--stacks", "all"]]
COLUMNS = [
    "workload",
    "calls",
    "plain",
    "default",
    "--stacks sampled",
    "--stacks all",
    "heaptrack --raw",
    "share of heaptrack's added time that `all` adds",
    "bytes a call: default, sampled, all",
    "heaptrack's bytes a call",
]


@dataclass
class Workload:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    # heaptrack does not follow children, so a compiler driver has to start it for them.
    is_driver: bool = False

    def under_heaptrack(self, options: list[str]) -> list[str]:
        if self.is_driver:
            return [self.command[0], "-wrapper", ",".join(["heaptrack", *options]), *self.command[1:]]
        return ["heaptrack", *options, *self.command]

    def seconds(self, command: list[str]) -> float:
        started = time.perf_counter()
        subprocess.run(command, cwd=INPUTS, env=os.environ | self.environment, capture_output=True, check=True)
        return time.perf_counter() - started


def workloads(pipeline: Path) -> dict[str, Workload]:
    return {
        "python": Workload([sys.executable, "objects.py"], {"PYTHONMALLOC": "malloc"}),
        "sqlite": Workload(["sqlite3", ":memory:", ".read orders.sql"]),
        "compiler": Workload(["g++", "-O1", "-S", "-o", os.devnull, "templates.cpp"], is_driver=True),
        "pipeline-2": Workload([str(pipeline), "1"]),
        "pipeline-8": Workload([str(pipeline), "4"]),
    }


def heaptrack_bytes(workload: Workload, scratch: Path) -> int | None:
    """The size of heaptrack's default output. On the compiler, making that runs out of memory."""
    if workload.is_driver:
        return None
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        workload.seconds(workload.under_heaptrack(["-o", f"{directory}/default"]))
        return sum(path.stat().st_size for path in Path(directory).iterdir())


def measure(workload: Workload, lma_lab: Path, rounds: int, scratch: Path) -> list[str]:
    traces = [scratch / f"{index}.lmat" for index in range(len(MODES))]
    recorders = [[str(lma_lab), "record", *mode, "-o", str(trace)] for mode, trace in zip(MODES, traces, strict=True)]
    commands = [
        workload.command,
        *([*recorder, "--", *workload.command] for recorder in recorders),
        workload.under_heaptrack(["--raw", "-o", str(scratch / "raw")]),
    ]
    times = [[workload.seconds(command) for command in commands] for _ in range(rounds)]
    plain, *recorded, peer = (statistics.median(column) for column in zip(*times, strict=True))

    infos = [subprocess.run([lma_lab, "info", "--json", trace], capture_output=True, check=True) for trace in traces]
    summaries = [json.loads(info.stdout) for info in infos]
    if not all(summary["complete"] for summary in summaries):
        sys.exit(f"a trace of {workload.command} is incomplete")
    calls = summaries[0]["calls"]
    peer_bytes = heaptrack_bytes(workload, scratch)
    return [
        f"{calls:,}",
        f"{plain:.2f} s",
        *(f"{seconds / plain:.2f}" for seconds in [*recorded, peer]),
        f"{(recorded[-1] - plain) / (peer - plain):.0%}" if peer > plain else "unavailable",
        ", ".join(f"{trace.stat().st_size / calls:.3f}" for trace in traces),
        f"{peer_bytes / calls:.3f}" if peer_bytes else "unavailable",
    ]


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*columns: str) -> None:
    print_row(list(columns))
    print_row(["---"] * len(columns))


def parse_arguments(description: str | None) -> argparse.Namespace:
    """`only` has the names of the workloads to run."""
    known = list(workloads(Path()))
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--lma-lab", type=Path, default=BENCH.parent / "target/release/lma-lab")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", choices=known, help="a workload to run; all by default")
    args = parser.parse_args()
    args.only = args.only or known
    return args


def main() -> None:
    args = parse_arguments(__doc__)
    if missing := [str(tool) for tool in [args.lma_lab, *TOOLS] if not shutil.which(tool)]:
        sys.exit(f"not found: {', '.join(missing)}")

    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        pipeline = scratch / "pipeline"
        subprocess.run(["cc", "-O2", "-pthread", INPUTS / "pipeline.c", "-o", pipeline], check=True)
        print_head(*COLUMNS)
        for name in args.only:
            print_row([name, *measure(workloads(pipeline)[name], args.lma_lab.resolve(), args.rounds, scratch)])


if __name__ == "__main__":
    main()
