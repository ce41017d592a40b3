#!/usr/bin/env python3
"""Fuzzes Lua with each bug of lua-bugs.toml, and prints a Markdown table.

    cargo build --release
    bench/collectors.py [NAME...]

It fails unless each bug is found and reduced, with a reproducer that fails with the bug and passes on Lua as released.
The name `none` stands for no bug, and then nothing must be found.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CRATE, VERSION, FOLDER = "lua-src", "551.1.1", "lua-5.4.9"
CORE = "lapi lcode lctype ldebug ldo ldump lfunc lgc llex lmem lobject lopcodes lparser lstate lstring ltable ltm lundump lvm lzio"
MOST_EVENTS = 30
# One build holds all the bugs, and the environment switches one on.
SWITCH = """#include <stdlib.h>
static int chosen_bug;
__attribute__((constructor)) static void choose_bug(void) { chosen_bug = atoi(getenv("LUA_BUG") ?: "0"); }
"""


def released_sources(work: Path) -> Path:
    manifest = work / "Cargo.toml"
    manifest.write_text(
        f'[package]\nname = "sources"\nedition = "2024"\n[lib]\npath = "none.rs"\n[workspace]\n'
        f'[dependencies]\n{CRATE} = "={VERSION}"\n'
    )
    metadata = json.loads(subprocess.check_output(["cargo", "metadata", "-q", "--format-version=1"], cwd=work))
    return next(Path(it["manifest_path"]).parent / FOLDER for it in metadata["packages"] if it["name"] == CRATE)


def copy_core(sources: Path, folder: Path, prologue: str) -> None:
    shutil.copytree(sources, folder, dirs_exist_ok=True)
    includes = "".join(f'#include "{name}.c"\n' for name in CORE.split())
    (folder / "core.c").write_text(f'#define LUA_CORE\n#include "lprefix.h"\n{prologue}{includes}')


def plant(folder: Path, number: int, name: str, bug: dict[str, Any]) -> None:
    for file, old, new in bug.get("edits", []) + ([[*bug["omit"], "if (!BUG) @"]] if "omit" in bug else []):
        text = (folder / file).read_text()
        if old not in text:
            raise SystemExit(f"{name}: {file} does not contain {old!r}")
        (folder / file).write_text(text.replace(old, new.replace("BUG", f"(chosen_bug == {number})").replace("@", old)))


def hunt(args: argparse.Namespace, manifest: Path, released: Path, seed: int) -> tuple[bool, str]:
    """Fuzzes from an empty corpus, and gives whether that went as it should and the cells of a row."""
    out = manifest.with_suffix(f".{seed}")
    shutil.rmtree(out, ignore_errors=True)
    options = ["--time", f"{args.seconds}s", "--jobs", args.jobs, "--seed", str(seed), "--max-findings", "1", "--json"]
    command = [args.build / "lma-lab", "fuzz", "-a", manifest, "-o", out, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    result = json.loads(done.stdout)
    if not result["findings"]:
        return manifest.stem == "none" and result["status"] == "PASS", f"| | nothing in {result['traces']} traces |"
    finding, program = result["findings"][0], out / "repro"
    subprocess.run(["cc", finding["reproducer"], "-o", program, "-pthread", "-ldl"], check=True)
    codes = [subprocess.run(run, capture_output=True, check=False).returncode for run in ([program], [program, released])]
    row = f"{finding['found_after']:.1f} | {finding['calls']} | `{finding['signature']}` | {codes[0]}, {codes[1]}"
    return codes == [1, 0] and finding["calls"] <= MOST_EVENTS, row


def main(args: argparse.Namespace, work: Path) -> int:
    bugs = tomllib.loads((ROOT / "bench/lua-bugs.toml").read_text()) | {"none": {"fixed_by": ""}}
    if unknown := set(args.names) - set(bugs):
        raise SystemExit(f"no such bug: {', '.join(sorted(unknown))}")
    sources, released = released_sources(work), work / "released.so"
    copy_core(sources, work / "released", "")
    if not released.exists():
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", work / "released/core.c", "-o", released, "-lm"], check=True)
    copy_core(sources, work / "buggy", SWITCH)
    for number, (name, bug) in enumerate(bugs.items(), 1):
        plant(work / "buggy", number, name, bug)

    print("| bug | fixed by | seconds | events | finding | reproducer's exit codes |\n|---|---|---|---|---|---|")
    failures = 0
    for number, (name, bug) in enumerate(bugs.items(), 1):
        manifest = work / f"{name}.toml"
        manifest.write_text(f'sources = ["buggy/core.c"]\ncflags = ["-O1", "-lm"]\nenv.LUA_BUG = "{number}"\n')
        for seed in (args.seed or [1]) if name in (args.names or bugs) else []:
            has_succeeded, row = hunt(args, manifest, released, seed)
            failures += not has_succeeded
            print(f"| {name} | {bug.get('fixed_by', 'planted')} | {row} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--build", type=Path, default=ROOT / "target/release", help="the folder of lma-lab")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--jobs", default="1")
    parser.add_argument("--seed", type=int, action="append")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the builds and the findings")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        sys.exit(main(arguments, folder))
