#!/usr/bin/env python3
"""Fuzzes collectors with one bug at a time, and prints a Markdown table.

    cargo build --release
    bench/collectors.py [NAME...]

The bugs are those of lua-bugs.toml, and the defects of the collectors in tests/allocators/collected. A name is one of
the table's, or a part of it on either side of its slash. It fails unless each bug is found and reduced, with a reproducer that fails
with the bug and passes without. The name `none` stands for no bug, and then nothing must be found.
"""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CRATE, VERSION = "lua-src", "551.1.1"
# The name of each in the table, and its folder in the crate.
LUAS = {"lua": "lua-5.4.9", "lua55": "lua-5.5.1"}
CORE = "lapi lcode lctype ldebug ldo ldump lfunc lgc llex lmem lobject lopcodes lparser lstate lstring ltable ltm lundump lvm lzio"
MOST_EVENTS = 30
EXAMPLES = ROOT / "tests/allocators/collected"
# Each name, with its source and its further settings.
COLLECTORS = {name: (name, "") for name in ("tricolour", "copying", "counting", "concurrent")}
COLLECTORS["own-marker"] = ("concurrent", 'env.MARKER = "own"\n')
# No short trace can overflow a stack. A test has a chain of a million objects for it.
NEEDS_A_LONG_TRACE = {"marking_recurses"}
# One build holds all the bugs, and the environment switches one on.
SWITCH = """#include <stdlib.h>
static int chosen_bug;
__attribute__((constructor)) static void choose_bug(void) { chosen_bug = atoi(getenv("LUA_BUG") ?: "0"); }
"""


@dataclass
class Bug:
    name: str
    origin: str
    manifest: str
    sound_source: Path


@cache
def build(source: Path) -> Path:
    """Builds a library once for each state of the source's folder."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(source.parent.iterdir())))
    library = source.parent.with_name(f"{source.stem}-{digest.hexdigest()[:12]}.so")
    if not library.exists():
        flags = ["-O1", "-shared", "-fPIC", "-pthread", "-I", ROOT / "port/include"]
        subprocess.run(["cc", *map(str, flags), source, "-o", library, "-lm"], check=True)
    return library


def crate_folder(work: Path) -> Path:
    manifest = work / "Cargo.toml"
    manifest.write_text(
        f'[package]\nname = "sources"\nedition = "2024"\n[lib]\npath = "none.rs"\n[workspace]\n'
        f'[dependencies]\n{CRATE} = "={VERSION}"\n'
    )
    metadata = json.loads(subprocess.check_output(["cargo", "metadata", "-q", "--format-version=1"], cwd=work))
    return next(Path(it["manifest_path"]).parent for it in metadata["packages"] if it["name"] == CRATE)


def copy_core(sources: Path, folder: Path, prologue: str) -> None:
    shutil.copytree(sources, folder, dirs_exist_ok=True)
    includes = "".join(f'#include "{name}.c"\n' for name in CORE.split())
    (folder / "core.c").write_text(f'#define LUA_CORE\n#include "lprefix.h"\n{prologue}{includes}')


def edits(bug: dict[str, Any]) -> list[list[str]]:
    return [*bug.get("edits", []), *([[*bug["omit"], "if (!BUG) @"]] if "omit" in bug else [])]


def plant(folder: Path, switch: str, name: str, bug: dict[str, Any]) -> None:
    for file, old, new in edits(bug):
        text = (folder / file).read_text()
        if old not in text:
            raise SystemExit(f"{name}: {file} does not contain {old!r}")
        (folder / file).write_text(text.replace(old, new.replace("BUG", switch).replace("@", old)))


def lua_bugs(work: Path, lua: str) -> list[Bug]:
    listed = tomllib.loads((ROOT / "bench/lua-bugs.toml").read_text())
    bugs = {name: bug for name, bug in listed.items() if lua == "lua" or bug.get("also_in") == lua} | {"none": {"fixed_by": ""}}
    sources, released, buggy = crate_folder(work) / LUAS[lua], work / lua / "released", work / lua / "buggy"
    copy_core(sources, released, "")
    for name, bug in bugs.items():
        if bug.get("is_fix"):
            plant(released, "0", name, bug)
    copy_core(sources, buggy, SWITCH)
    found = []
    for number, (name, bug) in enumerate(bugs.items(), 1):
        plant(buggy, f"(chosen_bug == {number})", name, bug)
        manifest = f'sources = ["{lua}/buggy/core.c"]\ncflags = ["-O1", "-lm"]\nenv.LUA_BUG = "{number}"\n'
        found.append(Bug(f"{lua}/{name}", bug.get("fixed_by", "planted"), manifest, released / "core.c"))
    return found


def example_bugs(work: Path) -> list[Bug]:
    sound = work / "sound"
    shutil.rmtree(sound, ignore_errors=True)
    sound.mkdir()
    for file in EXAMPLES.iterdir():
        (sound / file.name).write_text(file.read_text().replace('getenv("DEFECT")', '""'))
    found = []
    for name, (stem, settings) in COLLECTORS.items():
        source = EXAMPLES / f"{stem}.c"
        defects = set(re.findall(r'DEFECT\("(\w+)"\)', source.read_text())) - NEEDS_A_LONG_TRACE
        for defect in [*sorted(defects), "none"]:
            manifest = f'api = "port"\nsources = [{json.dumps(str(source))}]\nenv.DEFECT = "{defect}"\n{settings}'
            found.append(Bug(f"{name}/{defect}", "" if defect == "none" else "planted", manifest, sound / source.name))
    return found


def hunt(args: argparse.Namespace, bug: Bug, work: Path, seed: int) -> tuple[bool, str]:
    """Fuzzes from an empty corpus, and gives whether that went as it should and the cells of a row."""
    manifest = work / f"{bug.name.replace('/', '-')}.toml"
    manifest.write_text(bug.manifest)
    out = manifest.with_suffix(f".{seed}")
    shutil.rmtree(out, ignore_errors=True)
    options = ["--time", f"{args.seconds}s", "--jobs", args.jobs, "--seed", str(seed), "--max-findings", "1", "--json"]
    command = [args.build / "lma-lab", "fuzz", "-a", manifest, "-o", out, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    result = json.loads(done.stdout)
    if not result["findings"]:
        return not bug.origin and result["status"] == "PASS", f"| | nothing in {result['traces']} traces |"
    finding, program = result["findings"][0], out / "repro"
    subprocess.run(["cc", finding["reproducer"], "-o", program, "-pthread", "-ldl"], check=True)
    runs = [[program], [program, build(bug.sound_source)]]
    codes = [subprocess.run(run, capture_output=True, check=False).returncode for run in runs]
    row = f"{finding['found_after']:.1f} | {finding['calls']} | `{finding['signature']}` | {codes[0]}, {codes[1]}"
    return bool(bug.origin) and codes == [1, 0] and finding["calls"] <= MOST_EVENTS, row


def main(args: argparse.Namespace, work: Path) -> int:
    bugs = [bug for lua in LUAS for bug in lua_bugs(work, lua)] + example_bugs(work)
    names = {bug.name: {bug.name, *bug.name.split("/")} for bug in bugs}
    if unknown := set(args.names).difference(*names.values()):
        raise SystemExit(f"no such bug: {', '.join(sorted(unknown))}")

    print("| bug | fixed by | seconds | events | finding | reproducer's exit codes |\n|---|---|---|---|---|---|")
    failures = 0
    for bug in bugs:
        for seed in (args.seed or [1]) if not args.names or names[bug.name] & set(args.names) else []:
            has_succeeded, row = hunt(args, bug, work, seed)
            failures += not has_succeeded
            print(f"| {bug.name} | {bug.origin} | {row} |", flush=True)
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
