#!/usr/bin/env python3
"""Plants the defects of planted.toml in mimalloc, one at a time, and prints how soon a search on one job finds each.

    cargo build --release
    bench/planted.py [NAME...]

The name `sound` stands for mimalloc as it is.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PLAN = tomllib.loads((ROOT / "bench/planted.toml").read_text())
MANIFEST = 'sources = ["src/static.c"]\ncflags = ["-Iinclude", "-DNDEBUG", "-ftls-model=initial-exec"]\nprefix = "mi_"\n'


def fetch(folder: Path) -> Path:
    """Has Cargo download the crate, and returns the folder with its C sources."""
    folder.mkdir(parents=True, exist_ok=True)
    package = '[package]\nname = "fetch"\nedition = "2024"\n[lib]\npath = "lib.rs"\n[workspace]\n'
    (folder / "Cargo.toml").write_text(f'{package}[dependencies]\n{PLAN["crate"]} = "={PLAN["version"]}"\n')
    listed = subprocess.run(["cargo", "metadata", "--format-version=1"], cwd=folder, stdout=subprocess.PIPE, check=True)
    crate = next(one for one in json.loads(listed.stdout)["packages"] if one["name"] == PLAN["crate"])
    return Path(crate["manifest_path"]).parent / str(PLAN["folder"])


def plant(sources: Path, name: str, copy: Path) -> Path:
    shutil.rmtree(copy, ignore_errors=True)
    for part in ("src", "include"):
        shutil.copytree(sources / part, copy / part)
    if name != "sound":
        defect = PLAN["defects"][name]
        text = (copy / defect["file"]).read_text()
        if defect["old"] not in text:
            raise SystemExit(f"{name} does not apply to {defect['file']}")
        (copy / defect["file"]).write_text(text.replace(defect["old"], defect["new"], 1))
    (copy / "mimalloc.toml").write_text(MANIFEST)
    return copy / "mimalloc.toml"


def search(args: argparse.Namespace, manifest: Path, seed: int) -> dict[str, Any]:
    # mimalloc's own segments pile up under some cycles of threads, which would count as finding any defect.
    options = ["--time", f"{args.seconds}s", "--seed", str(seed), "--jobs", "1", "--ignore", "leak", "--max-findings", "1"]
    command = [args.build / "lma-lab", "fuzz", "-a", manifest, "-o", manifest.parent / f"out-{seed}", "--json", *options]
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["sound", *PLAN["defects"]])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--build", type=Path, default=ROOT / "target/release")
    parser.add_argument("--folder", type=Path, default=ROOT / "target/planted", help="for the sources and the findings")
    args = parser.parse_args()
    sources = fetch(args.folder / "fetch")
    print("| defect | found | median seconds | median traces | traces a second | signatures |\n|---|---|---|---|---|---|")
    for name in args.names:
        manifest = plant(sources, name, args.folder / name)
        runs = [search(args, manifest, seed) for seed in range(1, args.seeds + 1)]
        found = [run["findings"][0] for run in runs if run["findings"]]
        seconds = f"{statistics.median(one['found_after'] for one in found):.1f}" if found else "-"
        traces, rate = (statistics.median(run[key] for run in runs) for key in ("traces", "traces_per_second"))
        signatures = ", ".join(sorted({f"`{one['signature']}`" for one in found}))
        print(f"| {name} | {len(found)}/{len(runs)} | {seconds} | {traces:.0f} | {rate:.0f} | {signatures} |", flush=True)


if __name__ == "__main__":
    main()
