#!/usr/bin/env python3
"""Measures the fuzzer and the minimizer, and prints Markdown tables.

    cargo build --release --bins --examples
    bench/fuzzing.py bugs | reports | defects | reduce [NAME...]
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CACHED = ROOT / "tests/allocators/cached"

# A defect of the cached allocator or of broken.c, and a trace that shows it.
NEEDLES = {
    "dirty_calloc": "alloc o1 size=70000\nalloc o2 size=90000\nfree o1\nfree o2\ncalloc o3 size=70000",
    "class_edge": "alloc o1 size=3590",
    "grow_short_neighbour": "alloc o1 size=65536\nalloc o2 size=65536\nalloc o3 size=65536\nfree o2\nrealloc o1 size=139264",
}


def run(command: list[str | Path], env: dict[str, str] | None = None) -> dict[str, Any]:
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def rows(path: Path, names: list[str]) -> list[dict[str, str]]:
    with path.open() as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if not names or next(iter(row.values())) in names]


def search(args: argparse.Namespace, manifest: Path, out: Path, seed: int, env: dict[str, str], *more: str) -> list[dict[str, Any]]:
    """Fuzzes from an empty corpus."""
    options = ["--time", f"{args.seconds}s", "--seed", str(seed), "--json", *more]
    return list(run([args.build / "lma-lab", "fuzz", "-a", manifest, "-o", out, *options], env)["findings"])


def libraries(args: argparse.Namespace, name: str) -> tuple[Path, Path]:
    """The buggy and the fixed build of a case."""
    buggy, fixed = (args.libraries.resolve() / f"{name}-{side}.so" for side in ("buggy", "fixed"))
    if not fixed.exists():
        subprocess.run([ROOT / "bench/bugs/build.sh", name, args.libraries], check=True)
    return buggy, fixed


def first_finding(args: argparse.Namespace, manifest: Path, out: Path, seed: int, env: dict[str, str]) -> dict[str, Any]:
    return next(iter(search(args, manifest, out, seed, env, "--max-findings", "1")), {})


def program_fails(finding: dict[str, Any], library: list[Path], env: dict[str, str]) -> bool:
    program = Path(finding["reproducer"]).with_suffix("")
    subprocess.run(["cc", finding["reproducer"], "-o", program, "-pthread", "-ldl"], check=True)
    return subprocess.run([program, *library], env=os.environ | env, capture_output=True, check=False).returncode != 0


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.1f} ({max(values):.1f})" if values else "-"


def bugs(args: argparse.Namespace, scratch: Path) -> None:
    print("| case | found | seconds | most calls (known) | C program tells the builds apart | plain random: found | seconds |")
    print("|---|---|---|---|---|---|---|")
    for case in rows(ROOT / "bench/bugs/cases.tsv", args.names):
        name = case["case"]
        buggy, fixed = libraries(args, name)
        manifest = scratch / f"{name}.toml"
        keeps = json.dumps(case["realloc_keeps_alignment"] == "yes")
        contract = f"min_align = {case['min_align']}\nrealloc_keeps_alignment = {keeps}"
        manifest.write_text(f"library = {json.dumps(str(buggy))}\n[contract]\n{contract}\n")
        seeds = range(1, args.seeds + 1)
        found = [one for seed in seeds if (one := first_finding(args, manifest, scratch / f"{name}-{seed}", seed, {}))]
        apart = sum(program_fails(one, [buggy], {}) and not program_fails(one, [fixed], {}) for one in found)
        plain = [run([args.build / "examples/baselines", "random", manifest, str(seed), str(args.plain)]) for seed in seeds]
        times = [one["seconds"] for one in plain if one["signature"]]
        calls = max((one["calls"] for one in found), default="-")
        print(
            f"| {name} | {len(found)}/{args.seeds} | {spread([one['found_after'] for one in found])} | {calls} ({case['calls']}) "
            f"| {apart}/{len(found)} | {len(times)}/{args.seeds} | {spread(times)} |",
            flush=True,
        )


def reports(args: argparse.Namespace, scratch: Path) -> None:
    """These builds have other bugs too, so only a finding of the case's kinds whose trace passes on the fixed build counts."""
    print("| case | found | seconds | most calls | signatures | C program tells the builds apart |\n|---|---|---|---|---|---|")
    for case in rows(ROOT / "bench/bugs/reports.tsv", args.names):
        name = case["case"]
        sides = libraries(args, name)
        buggy, fixed = (scratch / library.with_suffix(".toml").name for library in sides)
        for manifest, library in zip((buggy, fixed), sides, strict=True):
            manifest.write_text(f"library = {json.dumps(str(library))}\n" + (ROOT / f"bench/bugs/manifests/{name}.toml").read_text())
        found = []
        for seed in range(1, args.seeds + 1):
            findings = search(args, buggy, scratch / f"{name}-{seed}", seed, {})
            findings = [one for one in findings if one["kind"] in case["kinds"].split(",")]
            replays = ((one, run([args.build / "lma-lab", "replay", one["trace"], "-a", fixed, "--json"])) for one in findings)
            found += sorted((one for one, replay in replays if replay["status"] == "PASS"), key=lambda one: one["found_after"])[:1]
        apart = sum(program_fails(one, [sides[0]], {}) and not program_fails(one, [sides[1]], {}) for one in found)
        signatures = ", ".join(sorted({f"`{one['signature']}`" for one in found}))
        calls = max((one["calls"] for one in found), default="-")
        print(
            f"| {name} | {len(found)}/{args.seeds} | {spread([one['found_after'] for one in found])} | {calls} | {signatures} "
            f"| {apart}/{len(found)} |",
            flush=True,
        )


def defects(args: argparse.Namespace, scratch: Path) -> None:
    print("| defect | found after, s | signature | calls | threads | reproduced | C program tells the builds apart |")
    print("|---|---|---|---|---|---|---|")
    for defect in rows(CACHED / "defects.tsv", args.names):
        name, env = defect["name"], {"DEFECT": defect["name"]}
        if one := first_finding(args, CACHED / "cached.toml", scratch / name, args.seeds, env):
            apart = "yes" if program_fails(one, [], env) and not program_fails(one, [], {}) else "no"
            cells = f"{one['found_after']:.0f} | `{one['signature']}` | {one['calls']} | {one['threads']}"
            print(f"| {name} | {cells} | {one['reproduced']}/{one['runs']} | {apart} |", flush=True)
        else:
            print(f"| {name} | not found | | | | | |", flush=True)


def reduce(args: argparse.Namespace, scratch: Path) -> None:
    print("| failure | calls | `minimize`: calls | seconds | delta debugging: calls | seconds |\n|---|---|---|---|---|---|")
    broken = scratch / "broken.toml"
    broken.write_text(f"sources = [{json.dumps(str(ROOT / 'tests/allocators/broken.c'))}]\n")
    for name in args.names or NEEDLES:
        needle = scratch / f"{name}.txt"
        needle.write_text(f"LMA-TRACE/1\n{NEEDLES[name]}\nfinish\n")
        manifest = CACHED / "cached.toml" if rows(CACHED / "defects.tsv", [name]) else broken
        result = run([args.build / "examples/baselines", "reduce", manifest, needle, str(args.seconds)], {"DEFECT": name})
        cells = " | ".join(f"{result[way]['calls']:,} | {result[way]['seconds']:.1f}" for way in ("minimize", "delta_debugging"))
        print(f"| {name} | {result['calls_before']:,} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["bugs", "reports", "defects", "reduce"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=5, help="how many for each bug, and which one for the defects")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--plain", type=int, default=10, help="seconds for the plain random fuzzer")
    parser.add_argument("--build", type=Path, default=ROOT / "target/release")
    parser.add_argument("--libraries", type=Path, default=ROOT / "target/bugs")
    parser.add_argument("--keep", type=Path, help="a new folder for the findings")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = args.keep or Path(temporary)
        scratch.mkdir(exist_ok=not args.keep)
        {"bugs": bugs, "reports": reports, "defects": defects, "reduce": reduce}[args.what](args, scratch)


if __name__ == "__main__":
    main()
