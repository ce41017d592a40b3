#!/usr/bin/env python3
"""Measures how fast traces are validated and replayed, beside the program that made them.

Needs a release build of lma-lab, cc, g++ and sqlite3. Prints a Markdown table.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from comparing import ask, record, run
from recording import Workload, parse_arguments, print_head, print_row, workloads


def time_beside_program(lma_lab: Path, name: str, workload: Workload, rounds: int, trace: Path) -> None:
    record(lma_lab, workload, trace)
    commands: list[list[Any]] = [workload.command, [lma_lab, "info", trace], [lma_lab, "replay", trace, "-a", "glibc"]]
    runs = [[run(command, workload.environment).wall for command in commands] for _ in range(rounds)]
    plain, info, replay = (statistics.median(column) for column in zip(*runs, strict=True))
    timed = ask(lma_lab, "compare", trace, "--allocator=glibc", "--idle=0s", "--time=0s")
    empty = timed["empty_seconds"]["median"] / timed["allocators"][0]["seconds"]["median"]
    print_row([name, f"{plain:.2f} s", *(f"{ratio:.2f}" for ratio in (info / plain, replay / plain, empty))])


def main() -> None:
    args = parse_arguments(__doc__)
    lma_lab = args.lma_lab.resolve()

    print_head("workload", "the program", "`info` over it", "checked `replay` over it", "timed: empty over glibc")
    with tempfile.TemporaryDirectory() as directory:
        pipeline, trace = Path(directory, "pipeline"), Path(directory, "trace.lmat")
        run(["cc", "-O2", "-pthread", "pipeline.c", "-o", pipeline])
        for name in args.only:
            time_beside_program(lma_lab, name, workloads(pipeline)[name], args.rounds, trace)


if __name__ == "__main__":
    main()
