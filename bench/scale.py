#!/usr/bin/env python3
"""Measures how time and memory grow with a trace's calls, threads and processes.

Needs a release build of lma-lab, cc and make. Prints a Markdown table.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from comparing import MIB, run
from recording import BENCH, print_head, print_row

SAMPLE_SECONDS = 0.05
MAKEFILE = ".PHONY: all\nall: $(shell seq -f %g.o $(JOBS))\n%.o:\n\t@$(CC) -c -o /dev/null -x c /dev/null\n"
CASES = {
    "calls-7": "./churn 10000000 1 1",
    "calls-8": "./churn 100000000 1 1",
    "calls-9": "./churn 1000000000 1 1",
    "threads-3": "./churn 4000000 1000 100",
    "threads-4": "./churn 40000000 10000 1000",
    "threads-4-long": "./churn 400000000 10000 1000",
    "make-200": "make -j64 JOBS=200",
    "make-2000": "make -j64 JOBS=2000",
}


def own_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096


def family_bytes(pid: int) -> int:
    """Of a process and all below it. Pages that they share count for each."""
    total = 0
    with contextlib.suppress(OSError):
        total += own_bytes(pid)
        for task in Path(f"/proc/{pid}/task").iterdir() if total else []:
            total += sum(family_bytes(int(child)) for child in (task / "children").read_text().split())
    return total


def watch(command: list[Any], directory: Path, resident: Callable[[int], int]) -> tuple[bytes, str]:
    """Gives the command's output, and its time and peak memory."""
    with tempfile.TemporaryFile() as output:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, cwd=directory, stdout=output)
        while process.poll() is None:
            peak = max(peak, resident(process.pid))
            time.sleep(min(SAMPLE_SECONDS, (time.perf_counter() - started) / 50))
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return output.read(), f"{time.perf_counter() - started:.1f} s, {peak / MIB:.0f} MiB"


def measure(lma_lab: Path, program: str, directory: Path) -> None:
    _, recording = watch([lma_lab, "record", "-o", "it.lmat", "--", *program.split()], directory, own_bytes)
    output, validation = watch([lma_lab, "info", "--json", "it.lmat"], directory, own_bytes)
    info = json.loads(output)
    if not info["complete"]:
        raise SystemExit(f"the trace of {program} is incomplete")
    _, replay = watch([lma_lab, "replay", "it.lmat", "-a", "glibc"], directory, family_bytes)
    processes = info["processes"]
    counts = [info["calls"], sum(it["threads"] for it in processes), len(processes)]
    live = max(it["peak_live_bytes"] for it in processes)
    print_row([f"`{program}`", *(f"{count:,}" for count in counts), f"{live / MIB:.0f} MiB", recording, validation, replay])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lma-lab", type=Path, default=BENCH.parent / "target/release/lma-lab")
    parser.add_argument("--only", action="append", choices=list(CASES), help="a case to run; all by default")
    args = parser.parse_args()
    print_head("program", "calls", "threads", "processes", "peak live", "`record`", "`info`", "`replay`")
    with tempfile.TemporaryDirectory() as directory:
        run(["cc", "-O2", "-pthread", "churn.c", "-o", Path(directory, "churn")])
        Path(directory, "Makefile").write_text(MAKEFILE)
        for name in args.only or CASES:
            measure(args.lma_lab.resolve(), CASES[name], Path(directory))


if __name__ == "__main__":
    main()
