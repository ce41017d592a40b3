#!/usr/bin/env python3
"""Measures how closely a replay's resident memory follows real runs, and what `explain` costs on a long trace.

Needs a release build of lma-lab, cc, perl, redis, sqlite3, xz and four allocators. Prints Markdown.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from comparing import MIB, ask, library, run
from recording import BENCH, INPUTS, print_head, print_row, workloads
from scale import family_bytes, watch

ALLOCATORS = ["glibc", "jemalloc", "mimalloc", "tcmalloc"]
SAMPLE_SECONDS = 0.005
TOLERANCE, TOLERANCE_BYTES = 0.15, 8 * MIB


@dataclass
class Case:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    # Those of a server.
    ready: str = ""
    load: str = ""


def cases(scratch: Path) -> dict[str, Case]:
    known, socket = workloads(Path()), scratch / "redis.sock"
    (scratch / "numbers").write_text("".join(f"{number * number}\n" for number in range(1_500_000)))
    return {
        "python": Case(known["python"].command, known["python"].environment),
        "sqlite": Case(known["sqlite"].command),
        "perl, then idle": Case(["perl", "rows.pl", "12"]),
        "xz, two threads": Case(["xz", "-T2", "-3", "--stdout", str(scratch / "numbers")]),
        "redis, 90% deleted": Case(
            ["redis-server", "--port", "0", "--unixsocket", str(socket), "--save", ""],
            ready=f"redis-cli -s {socket} ping",
            load=f"{INPUTS}/thin-out.sh {socket} && sleep 2",
        ),
    }


def shell(command: str) -> bool:
    return subprocess.run(command, shell=True, capture_output=True).returncode == 0


def real_run(case: Case, preload: str) -> tuple[float, float]:
    """The peak and the mean of the anonymous resident memory, taken apart from the lab."""
    environment = os.environ | case.environment | {"LD_PRELOAD": preload}
    process = subprocess.Popen(case.command, cwd=INPUTS, env=environment, stdout=subprocess.DEVNULL)

    def drive() -> None:
        while not shell(case.ready):
            time.sleep(SAMPLE_SECONDS)
        shell(case.load)
        process.terminate()

    if case.load:
        threading.Thread(target=drive).start()
    samples: list[int] = []
    while process.poll() is None:
        with contextlib.suppress(OSError, IndexError):
            samples.append(int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024)
        time.sleep(SAMPLE_SECONDS)
    return max(samples), statistics.mean(samples)


def follow(lma_lab: Path, name: str, case: Case, rounds: int, trace: Path) -> None:
    """One recording, on the program's own allocator, is replayed on all four."""
    server = ["--ready", case.ready, "--load", case.load] if case.load else []
    run([lma_lab, "record", "-o", trace, *server, "--", *case.command], case.environment)
    result = ask(lma_lab, "compare", trace, "--time=0s", *(f"--allocator={it}" for it in ALLOCATORS))
    cells = [name]
    for entry in result["allocators"]:
        runs = [real_run(case, library(lma_lab, entry["name"])) for _ in range(rounds)]
        figures = []
        for figure, column in zip(["peak_rss_bytes", "mean_rss_bytes"], zip(*runs, strict=True), strict=True):
            replayed, real = entry["memory"][figure]["median"], statistics.median(column)
            mark = "" if abs(replayed - real) <= max(TOLERANCE_BYTES, TOLERANCE * real) else "**"
            figures.append(f"{mark}{replayed / MIB:.0f} / {real / MIB:.0f}{mark}")
        cells.append(", ".join(figures))
    print_row(cells)


def cost(lma_lab: Path, scratch: Path, case: Case, name: str) -> None:
    trace = scratch / "long.lmat"
    run([lma_lab, "record", "--stacks", "all", "-o", trace, "--", *case.command], case.environment)
    commands = [[lma_lab, "replay", trace, "--allocator=glibc"], [lma_lab, "explain", trace]]
    info = ask(lma_lab, "info", trace)
    live = max(process["peak_live_bytes"] for process in info["processes"])
    costs = [watch(command, scratch, family_bytes)[1] for command in commands]
    print_row([name, f"{info['calls']:,}", f"{live / MIB:.0f} MiB", *costs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["memory", "cost"])
    parser.add_argument("--lma-lab", type=Path, default=BENCH.parent / "target/release/lma-lab")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the start of a program's name")
    args = parser.parse_args()
    lma_lab = args.lma_lab.resolve()

    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        if args.measure == "memory":
            print_head("program", *ALLOCATORS)
            for name, case in cases(scratch).items():
                if name.startswith(args.only):
                    follow(lma_lab, name, case, args.rounds, scratch / "trace.lmat")
            return
        python = workloads(Path())["python"]
        run(["cc", "-O2", "-g", "-pthread", "churn.c", "-o", scratch / "churn"])
        repeated = "for _ in range(8): exec(open('objects.py').read(), {'__name__': '__main__'})"
        print_head("program", "calls", "peak live", "checked `replay`", "`explain`")
        cost(lma_lab, scratch, Case([str(scratch / "churn"), "100000000", "1", "1"]), "churn")
        cost(lma_lab, scratch, Case([python.command[0], "-c", repeated], python.environment), "python")


if __name__ == "__main__":
    main()
