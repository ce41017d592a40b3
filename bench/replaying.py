#!/usr/bin/env python3
"""Measures how fast traces are validated and replayed: beside the program that made them, and at large sizes.

Needs a release build of lma-lab, cc, g++ and sqlite3. Prints a Markdown table.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from comparing import MIB, ask, record, run
from recording import BENCH, Workload, print_row, workloads

SAMPLE_SECONDS = 0.05


def time_beside_program(lma_lab: Path, name: str, workload: Workload, rounds: int, trace: Path) -> None:
    record(lma_lab, workload, trace)
    commands: list[list[Any]] = [workload.command, [lma_lab, "info", trace], [lma_lab, "replay", trace, "-a", "glibc"]]
    runs = [[run(command, workload.environment).wall for command in commands] for _ in range(rounds)]
    plain, info, replay = (statistics.median(column) for column in zip(*runs, strict=True))
    timed = ask(lma_lab, "compare", trace, "--allocator=glibc", "--idle=0s", "--time=0s")
    empty = timed["empty_seconds"]["median"] / timed["allocators"][0]["seconds"]["median"]
    print_row([name, f"{plain:.2f} s", *(f"{ratio:.2f}" for ratio in (info / plain, replay / plain, empty))])


def resident_bytes(pid: int) -> int:
    """Of a process and all below it. Pages that they share count for each."""
    total = 0
    with contextlib.suppress(OSError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
        total += sum(resident_bytes(int(it)) for it in Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return total


def watch(*command: Any) -> tuple[Any, list[str]]:
    """Gives the command's JSON, and its time and peak memory."""
    with tempfile.TemporaryFile() as output:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen([*command, "--json"], stdout=output)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(min(SAMPLE_SECONDS, (time.perf_counter() - started) / 50))
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return json.load(output), [f"{time.perf_counter() - started:.2f} s", f"{peak / MIB:.0f} MiB"]


def measure_size(lma_lab: Path, trace: Path) -> None:
    info, validation = watch(lma_lab, "info", trace)
    _, replay = watch(lma_lab, "replay", trace, "-a", "glibc")
    processes = info["processes"]
    counts = [info["calls"], sum(it["threads"] for it in processes), len(processes)]
    live = max(it["peak_live_bytes"] for it in processes)
    print_row([trace.stem, *(f"{count:,}" for count in counts), f"{live / MIB:.0f} MiB", *validation, *replay])


def print_head(*columns: str) -> None:
    print_row(list(columns))
    print_row(["---"] * len(columns))


def main() -> None:
    known = list(workloads(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="large traces to measure, instead of the workloads")
    parser.add_argument("--lma-lab", type=Path, default=BENCH.parent / "target/release/lma-lab")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", choices=known, help="a workload to run; all by default")
    args = parser.parse_args()
    lma_lab = args.lma_lab.resolve()

    if args.traces:
        print_head("trace", "calls", "threads", "processes", "peak live", "`info`", "memory", "`replay`", "memory")
        for trace in args.traces:
            measure_size(lma_lab, trace)
        return
    print_head("workload", "the program", "`info` over it", "checked `replay` over it", "timed: empty over glibc")
    with tempfile.TemporaryDirectory() as directory:
        pipeline, trace = Path(directory, "pipeline"), Path(directory, "trace.lmat")
        run(["cc", "-O2", "-pthread", "pipeline.c", "-o", pipeline])
        for name in args.only or known:
            time_beside_program(lma_lab, name, workloads(pipeline)[name], args.rounds, trace)


if __name__ == "__main__":
    main()
