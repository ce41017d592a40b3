#!/usr/bin/env python3
"""Runs the lab and its two peers on defects in real allocators, and prints what each finds and how soon.

    cargo build --release
    bench/planted.py                                  # all but those that are set aside
    bench/planted.py jemalloc races --seeds 1 --first --tools lab
    bench/planted.py sound --seconds 600              # the allocators without a defect
    bench/planted.py --witnesses all

A name is a defect, an allocator, or one of `races`, `real`, `held_out`, `all` and `sound`. Only `held_out` and `all`
include what is set aside. planted/defects.toml has the planted defects, and bugs/ the real ones. The harness needs
clang with libFuzzer, which is libclang-rt-dev on Debian.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from planted_builds import ROOT, Builds, Case, all_cases, write


@dataclass
class Run:
    seconds: float | None = None
    """Until the first finding that is due to the defect."""
    signatures: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """Findings that the sound build has too."""
    traces: int = 0
    found_by: list[str] = field(default_factory=list)
    """The kind of trace that met that finding, and the way in which it was preempted."""


def parsed(output: str, errors: str) -> dict[str, Any]:
    if not output:
        raise SystemExit(errors)
    return dict(json.loads(output))


def lab(args: argparse.Namespace, *words: str | Path) -> dict[str, Any]:
    done = subprocess.run([args.lab, *words, "--json"], capture_output=True, text=True, check=False)
    return parsed(done.stdout, done.stderr)


def passes(args: argparse.Namespace, trace: str | Path, manifest: Path) -> bool:
    """A preemption inside the defect's own code does not apply to the sound build, which makes that replay INCOMPLETE."""
    replay = lab(args, "replay", trace, "-a", manifest)
    return bool(replay["status"] == "PASS" or replay["status"] == "INCOMPLETE" and "preempt" in replay["reason"])


def fuzz(args: argparse.Namespace, manifest: Path, out: Path, seed: int, is_enough: Callable[[Path], bool]) -> dict[str, Any]:
    """Stops at the first finding for whose trace `is_enough` holds. A finding is saved before it is reduced, and after."""
    shutil.rmtree(out, ignore_errors=True)
    command = [args.lab, "fuzz", "-a", manifest, "-o", out, "--json", f"--time={args.seconds}s", f"--seed={seed}", "--jobs=1"]
    command += [f"--without={name}" for name in args.without]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as search:
        seen: set[tuple[Path, float]] = set()
        # The folders of findings move once the search is over.
        watched_until = time.monotonic() + args.seconds
        while True:
            try:
                return parsed(*search.communicate(timeout=0.2))
            except subprocess.TimeoutExpired:
                saved = out.glob("findings/*/trace.txt") if time.monotonic() < watched_until else []
                new = {(trace, trace.stat().st_mtime) for trace in saved} - seen
                seen |= new
                if any(is_enough(trace) for trace, _ in new):
                    search.send_signal(signal.SIGINT)
                    watched_until = 0


def run_lab(args: argparse.Namespace, builds: Builds, case: Case, seed: int) -> Run:
    faulty, sound = builds.manifests(case)

    def is_due_to_defect(trace: Path) -> bool:
        has_kind = not case.kinds or trace.parent.name.split("-")[0] in case.kinds
        return has_kind and (case.is_sound or passes(args, trace, sound))

    result = fuzz(args, faulty, args.folder / "out" / f"{case.name}-{seed}", seed, lambda it: args.first and is_due_to_defect(it))
    if result["status"] == "BLOCKED":
        raise SystemExit(f"{case.name}: {result['reason']}")
    run = Run(traces=result["traces"])
    for finding in sorted(result["findings"], key=lambda finding: finding["found_after"]):
        trace = Path(finding["trace"])
        # A search that is stopped early may report another symptom first.
        if any(map(is_due_to_defect, [trace, *trace.parent.glob("also/*/trace.txt")])):
            # The proof of a leak can end after the search has.
            if run.seconds is None and finding["found_after"] <= args.seconds:
                run.seconds, run.found_by = finding["found_after"], finding.get("found_by", [])
            run.signatures.append(finding["signature"])
        else:
            run.others.append(finding["signature"])
    return run


def run_peer(args: argparse.Namespace, builds: Builds, case: Case, seed: int, tool: str) -> Run:
    """A failure counts unless the same seed also fails on the sound build, in as long a time and a second more."""

    def failure(is_faulty: bool, seconds: int) -> float | None:
        command, env = builds.peer(tool, case, is_faulty, seconds, seed)
        start = time.monotonic()
        done = subprocess.run(command, env=os.environ | env, cwd=args.folder / "out", capture_output=True, check=False)
        return time.monotonic() - start if done.returncode and b"out of memory" not in done.stdout else None

    seconds = failure(True, args.seconds) if case.suits_peers else None
    if seconds is not None and case.has_clean_twin and failure(False, int(seconds) + 2) is not None:
        return Run(others=[tool])
    return Run(seconds)


def run_or_recall(args: argparse.Namespace, builds: Builds, case: Case, seed: int, tool: str) -> Run:
    """All runs together take hours, so each is kept in `--results` and made only once."""
    settings = ["first"] * args.first + [f"without-{name}" for name in args.without] if tool == "lab" else []
    kept = args.results and args.results / ("-".join([tool, case.name, str(seed), f"{args.seconds}s", *settings]) + ".json")
    if kept and kept.exists():
        return Run(**json.loads(kept.read_text()))
    run = run_lab(args, builds, case, seed) if tool == "lab" else run_peer(args, builds, case, seed, tool)
    if kept:
        write(kept, json.dumps(asdict(run)))
    return run


def check_witness(args: argparse.Namespace, builds: Builds, case: Case) -> bool:
    if case.allocator is None:
        program, (buggy, fixed) = builds.reproducer(case), builds.libraries(case)
        fails, is_sound = (subprocess.run([program, it], capture_output=True, check=False).returncode for it in (buggy, fixed))
        shown, is_sound = "its C program" if fails else None, not is_sound
    else:
        trace, (faulty, sound) = builds.witness(case), builds.manifests(case)
        shown = (lab(args, "replay", trace, "-a", faulty, "--timeout=2s").get("finding") or {}).get("signature")
        is_sound = passes(args, trace, sound)
    print(f"| {case.name} | {shown or 'NO'} | {'yes' if is_sound else 'NO'} |", flush=True)
    return bool(shown and is_sound)


def times(runs: list[Run]) -> list[float]:
    return [run.seconds for run in runs if run.seconds is not None]


def median(values: list[float]) -> str:
    return f"{statistics.median(values):.2f}" if values else "-"


def compare(args: argparse.Namespace, builds: Builds, cases: list[Case]) -> None:
    print("| defect | " + " | ".join(f"{tool}: found | seconds" for tool in args.tools) + " | traces | signatures |")
    print("|---" * (3 + 2 * len(args.tools)) + "|")
    results: dict[str, list[list[Run]]] = {tool: [] for tool in args.tools}
    for case in cases:
        cells = [case.name]
        for tool, rows in results.items():
            seeds = range(args.first_seed, args.first_seed + args.seeds)
            runs = [run_or_recall(args, builds, case, seed, tool) for seed in seeds]
            cells += [f"{len(times(runs))}/{len(runs)}", median(times(runs))]
            rows.append(runs)
        runs = [run for rows in results.values() for run in rows[-1]]
        traces = [run.traces for run in runs if run.traces]
        names = sorted({f"`{it}`" for run in runs for it in run.signatures} | {f"(not due to it: {it})" for run in runs for it in run.others})
        print("| " + " | ".join([*cells, f"{statistics.median(traces or [0]):.0f}", ", ".join(names)]) + " |", flush=True)

    print("\n| | searches that found the defect | of the races | defects found at all | median seconds |\n|---|---|---|---|---|")
    for tool, rows in results.items():
        runs = [run for row in rows for run in row]
        races = [run for case, row in zip(cases, rows, strict=True) if case.is_race for run in row]
        share = f"{len(times(runs))}/{len(runs)} ({len(times(runs)) / len(runs):.0%}) | {len(times(races))}/{len(races)}"
        print(f"| {tool} | {share} | {sum(bool(times(row)) for row in rows)}/{len(rows)} | {median(times(runs))} |")
    ours = results.pop("lab", [])
    for tool, rows in results.items() if ours else []:
        pairs = [(case.name, times(own), times(theirs)) for case, own, theirs in zip(cases, ours, rows, strict=True) if times(theirs)]
        both = [(statistics.median(own), statistics.median(theirs)) for _, own, theirs in pairs if own]
        print(f"\nWhere both find it, the lab takes {median([it[0] for it in both])} s and {tool} {median([it[1] for it in both])} s.")
        print(f"Only {tool} finds: {', '.join(name for name, own, _ in pairs if not own) or 'none'}.")
    if not args.first and (counts := [len(run.signatures) for row in ours for run in row if run.signatures]):
        print(f"\nA defect that the lab finds gives {statistics.mean(counts):.2f} findings.")


def ablate(args: argparse.Namespace, builds: Builds, cases: list[Case]) -> None:
    """A defect that something else met first on any seed does not need a method, so only the others are run without it."""
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    runs = {case.name: [run for seed in seeds if (run := run_or_recall(args, builds, case, seed, "lab")).found_by] for case in cases}
    print("| method | searches in which it was first | defects for which it always was | of those, missed without it |\n|---|---|---|---|")
    for name in sorted({name for row in runs.values() for run in row for name in run.found_by}):
        without = argparse.Namespace(**vars(args) | {"without": [name]})
        own = [case for case in cases if runs[case.name] and all(name in run.found_by for run in runs[case.name])]
        missed = [case.name for case in own if run_or_recall(without, builds, case, args.first_seed, "lab").seconds is None]
        firsts = sum(name in run.found_by for row in runs.values() for run in row)
        print(f"| {name} | {firsts} | {len(own)} | {', '.join(missed)} |", flush=True)


def select(names: list[str]) -> list[Case]:
    def is_meant(case: Case, name: str) -> bool:
        if case.is_sound:
            return name in ("sound", case.name)
        groups = {"": True, "races": case.is_race, "real": case.allocator is None, case.allocator: True, case.name: True}
        return name == "all" or (name == "held_out" if case.is_held_out else groups.get(name, False))

    cases = all_cases()
    for name in names:
        if not any(is_meant(case, name) for case in cases):
            raise SystemExit(f"{name} is unknown, or is set aside")
    return [case for case in cases if any(is_meant(case, name) for name in names)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--tools", nargs="+", choices=["lab", "harness", "stress"], default=["lab", "harness", "stress"])
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--cores", type=int, default=2, help="every tool gets the same ones; the lab runs one job")
    parser.add_argument("--first", action="store_true", help="stop each search once it has found the defect, and reduce nothing")
    parser.add_argument("--without", nargs="+", default=[], metavar="METHOD", help="kinds of trace or ways to preempt to leave out")
    parser.add_argument("--ablation", action="store_true", help="leave out each of those in turn, and print what is then missed")
    parser.add_argument("--witnesses", action="store_true", help="check that each defect can be reached, and search for none")
    parser.add_argument("--results", type=Path, help="a folder that keeps each run, so that a later call goes on from there")
    parser.add_argument("--lab", type=Path, default=ROOT / "target/release/lma-lab")
    parser.add_argument("--folder", type=Path, default=ROOT / "target/planted", help="for builds, which are reused, and findings")
    args = parser.parse_args()
    args.folder = args.folder.resolve()
    (args.folder / "out").mkdir(parents=True, exist_ok=True)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    builds, cases = Builds(args.folder), select(args.names)
    if args.witnesses:
        print("| defect | its witness shows | it passes on the sound build |\n|---|---|---|")
        raise SystemExit(not all([check_witness(args, builds, case) for case in cases if not case.is_sound]))
    (ablate if args.ablation else compare)(args, builds, cases)


if __name__ == "__main__":
    main()
