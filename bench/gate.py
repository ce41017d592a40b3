#!/usr/bin/env python3
"""Measures how often `test --against` fails a build that is 20% slower, and how often it passes an identical one.

Both builds pass their calls on to glibc. The slower one also spins in each malloc, for as long as makes the workload
small-churn take 20% longer. Needs a release build of lma-lab and cc. Prints a Markdown table.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from recording import BENCH, print_head, print_row

SLOWDOWN = 0.2
WORKLOAD = "small-churn"
SOURCE = """#include <stdlib.h>
static __thread unsigned owed;
static unsigned sixteenths;
__attribute__((constructor)) static void start(void) { sixteenths = atoi(getenv("SPIN")); }
void *it_malloc(size_t size)
{
    for (owed += sixteenths; owed >= 256; owed -= 256)
        for (volatile int spin = 0; spin < 16; spin++);
    return malloc(size);
}
void *it_calloc(size_t count, size_t size) { return calloc(count, size); }
void *it_realloc(void *block, size_t size) { return realloc(block, size); }
void *it_aligned_alloc(size_t align, size_t size) { return aligned_alloc(align, size); }
void it_free(void *block) { free(block); }
"""


class Lab:
    def __init__(self, program: Path, folder: Path) -> None:
        self.program, self.folder = program, folder
        (folder / "heap.c").write_text(SOURCE)
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "heap.c", "-o", "heap.so"], cwd=folder, check=True)
        (folder / "brief.toml").write_text('time = "1s"')

    def ask(self, words: str) -> Any:
        done = subprocess.run([self.program, *words.split(), "--json"], cwd=self.folder, capture_output=True)
        return json.loads(done.stdout)

    def build(self, name: str, spin: float) -> None:
        (self.folder / f"{name}.toml").write_text(f'library = "heap.so"\nenv = {{ SPIN = "{round(spin):04}" }}')

    def calibrate(self) -> None:
        spin = 64.0
        for _ in range(4):
            self.build("slower", spin)
            run = self.ask(f"bench -a old.toml -a slower.toml -w {WORKLOAD} --threads 1 --time 6s")["workloads"][0]
            seconds = {it["name"]: it["seconds"]["median"] - run["empty_seconds"]["median"] for it in run["allocators"]}
            spin *= SLOWDOWN / max(seconds["slower"] / seconds["old"] - 1, SLOWDOWN / 4)
        self.build("slower", spin)

    def verdicts(self, name: str, runs: int, only: str = "") -> tuple[str, list[str]]:
        """The measured change of the workload, and each run's verdict over the cases whose ids end with `only`."""
        first = self.ask(f"test -a {name}.toml --against old.toml --campaign brief.toml")
        cases = {it["id"]: it for it in first["cases"] if it["id"].startswith("performance/against/")}

        def verdict() -> str:
            chosen = (case for case in cases if case.endswith(only))
            statuses = (self.ask(f"replay --run {first['run']} --case {case}")["status"] for case in chosen)
            return next((status for status in statuses if status != "PASS"), "PASS")

        return cases[f"performance/against/{WORKLOAD}"]["detail"], [verdict() for _ in range(runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lma-lab", type=Path, default=BENCH.parent / "target/release/lma-lab")
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(args.lma_lab.resolve(), Path(folder))
        lab.build("old", 0)
        lab.build("identical", 0)
        lab.calibrate()
        print_head("the new build", f"measured on `{WORKLOAD}`", "workloads", "PASS", "FAIL", "other")
        for name, only in [("slower", WORKLOAD), ("identical", "")]:
            change, verdicts = lab.verdicts(name, args.runs, only)
            counts = [verdicts.count("PASS"), verdicts.count("FAIL")]
            print_row([name, change, "that one" if only else "all", *map(str, [*counts, args.runs - sum(counts)])])


if __name__ == "__main__":
    main()
