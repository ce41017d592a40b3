"""The cases of planted.py, and the builds that they need.

All defects of one allocator are in one build, and the variable PLANTED switches one on when the library is loaded. C and C++
see each switch as a constant, so it is no scheduling point and has no number for the search to learn.
"""

import csv
import json
import os
import re
import shutil
import subprocess
import tomllib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PLANTED, BUGS, PEERS = (ROOT / "bench" / name for name in ("planted", "bugs", "peers"))
ALLOCATORS = tomllib.loads((PLANTED / "allocators.toml").read_text())
DEFECTS = tomllib.loads((PLANTED / "defects.toml").read_text())
RUST_COVERAGE = "-Cpasses=sancov-module " + " ".join(
    f"-Cllvm-args=-sanitizer-coverage-{it}" for it in ("level=3", "inline-8bit-counters", "pc-table", "trace-compares")
)


@dataclass
class Case:
    name: str
    allocator: str | None = None
    """None for a real bug, which has two libraries in place of a switch."""
    is_race: bool = False
    is_held_out: bool = False
    is_sound: bool = False
    suits_peers: bool = True
    has_clean_twin: bool = True
    kinds: list[str] = field(default_factory=list)
    """If there are any, only findings of these kinds count."""
    manifest: str = ""


def rows(name: str) -> list[dict[str, str]]:
    with (BUGS / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def all_cases() -> list[Case]:
    cases = [Case(name, it["allocator"], it.get("race", False), it.get("held_out", False)) for name, it in DEFECTS.items()]
    for row in rows("cases.tsv"):
        contract = {"min_align": int(row["min_align"]), "realloc_keeps_alignment": row["realloc_keeps_alignment"] == "yes"}
        cases.append(Case(row["case"], has_clean_twin=row["fixed_is_clean"] == "yes", manifest=toml({"contract": contract})))
    for row in rows("reports.tsv"):
        # These need functions or checks that the peers do not have.
        manifest = (BUGS / f"manifests/{row['case']}.toml").read_text()
        cases.append(Case(row["case"], suits_peers=False, kinds=row["kinds"].split(","), manifest=manifest))
    return cases + [Case(f"sound-{name}", name, is_sound=True, has_clean_twin=False) for name in ALLOCATORS]


def toml(table: dict[str, Any]) -> str:
    def value(it: Any) -> str:
        return "{ " + ", ".join(f"{key} = {value(it[key])}" for key in it) + " }" if isinstance(it, dict) else json.dumps(it)

    return "".join(f"{key} = {value(it)}\n" for key, it in table.items())


def write(path: Path, text: str) -> Path:
    """Leaves a file alone that has this text, so that nothing is built again for it."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path


def make(target: Path, inputs: list[Path], command: list[str | Path]) -> Path:
    if not target.exists() or any(it.stat().st_mtime > target.stat().st_mtime for it in inputs):
        subprocess.run([*command, "-o", target], cwd=target.parent, check=True)
    return target


def edited(text: str, edit: dict[str, str], switch: str) -> str:
    found = re.search(r"\s+".join(map(re.escape, edit["old"].split())), text)
    if not found:
        raise SystemExit(f"{edit['file']} does not have {edit['old']}")
    return text[: found.start()] + edit["new"].replace("PLANTED", switch).replace("$old", found[0]) + text[found.end() :]


def c_switches(names: list[str]) -> dict[str, str]:
    declared = "".join(f'extern const char planted_{it} __attribute__((visibility("hidden")));\n' for it in names)
    defined = "".join(f'char is_{it} __asm__("planted_{it}");\n' for it in names)
    chosen = "".join(f'    is_{it} = name && !strcmp(name, "{it}");\n' for it in names)
    choose = f'static void choose(void)\n{{\n    const char *name = getenv("PLANTED");\n{chosen}}}\n'
    source = f"#include <stdlib.h>\n#include <string.h>\n{defined}__attribute__((constructor(101))) {choose}"
    return {"switches.h": declared, "switches.c": source}


def rust_switches(names: list[str]) -> str:
    defined = "".join(f"pub static mut {it.upper()}: bool = false;\n" for it in names)
    chosen = "".join(f'{it.upper()} = core::ffi::CStr::from_ptr(name).to_bytes() == b"{it}";\n' for it in names)
    return f"""
mod planted {{
{defined}extern "C" {{ fn getenv(name: *const u8) -> *const core::ffi::c_char; }}
#[used] #[link_section = ".init_array"] static CHOOSE: unsafe extern "C" fn() = choose;
unsafe extern "C" fn choose() {{ let name = getenv(b"PLANTED\\0".as_ptr()); if !name.is_null() {{\n{chosen}}} }}
}}
"""


@dataclass(frozen=True)
class Builds:
    folder: Path

    def package(self, allocator: str) -> Path:
        """Has Cargo download it."""
        name, version = ALLOCATORS[allocator]["package"].split("@")
        project = {"package": {"name": "fetch", "edition": "2024"}, "lib": {"path": "lib.rs"}, "workspace": {}}
        manifest = write(self.folder / "fetch" / allocator / "Cargo.toml", toml(project | {"dependencies": {name: f"={version}"}}))
        listed = subprocess.run(["cargo", "-q", "metadata", "--format-version=1"], cwd=manifest.parent, stdout=subprocess.PIPE, check=True)
        return Path(next(it for it in json.loads(listed.stdout)["packages"] if it["name"] == name)["manifest_path"]).parent

    @cache  # noqa: B019
    def plant(self, allocator: str) -> dict[str, Any]:
        """Makes a copy with all the defects in it, and returns its manifest."""
        plan, copy, package = ALLOCATORS[allocator], self.folder / allocator, self.package(allocator)
        original = package / plan.get("folder", "")
        if not (copy / "edits").exists():
            shutil.copytree(original, copy, dirs_exist_ok=True)
            env = os.environ | {"PACKAGE": str(package)}
            subprocess.run(plan.get("configure", ":"), shell=True, cwd=copy, env=env, stdout=subprocess.DEVNULL, check=True)
            write(copy / "edits", "[{}]")
        names = [name for name, defect in DEFECTS.items() if defect["allocator"] == allocator]
        switch = (lambda name: f"crate::planted::{name.upper()}") if "heap" in plan else (lambda name: f"planted_{name}")
        edits = [(fix, "") for fix in plan.get("fixes", [])] + [(it, switch(name)) for name in names for it in DEFECTS[name]["edits"]]
        # A file goes back to what it was if its last edit has been removed.
        earlier = [name for name in json.loads((copy / "edits").read_text())[0] if (original / name).exists()]
        files = {name: (original / name).read_text() for name in earlier + [edit["file"] for edit, _ in edits]}
        for edit, variable in edits:
            files[edit["file"]] = edited(files[edit["file"]], edit, variable)
        manifest: dict[str, Any] = {"contract": plan.get("contract", {})}
        if "heap" in plan:
            files["src/lib.rs"] = (original / "src/lib.rs").read_text() + rust_switches(names)
            files["Cargo.toml"] = (original / "Cargo.toml").read_text() + "\n[workspace]\n"
            cargo = {key: plan[key] for key in ("features", "dependencies") if key in plan}
            manifest["cargo"] = cargo | {"export": plan["heap"] + "\nlma_port::export!(Dut);"}
        else:
            files |= c_switches(names) | {name: (PLANTED / name).read_text() for name in (plan["adapter"], "family.h")}
            manifest |= {"sources": [plan["adapter"], "switches.c"], "prefix": "dut_"}
            manifest["cflags"] = ["-w", "-include", "switches.h", *plan["cflags"]]
            if "sources" in plan:
                files["all.c"] = "".join(f'#include "{it.relative_to(copy)}"\n' for it in sorted(copy.glob(plan["sources"])))
                manifest["sources"].append("all.c")
        for name, text in files.items():
            write(copy / name, text)
        write(copy / "edits", json.dumps([files, manifest]))
        return manifest

    def libraries(self, case: Case) -> tuple[Path, Path]:
        buggy, fixed = (self.folder / "bugs" / f"{case.name}-{side}.so" for side in ("buggy", "fixed"))
        if not fixed.exists():
            subprocess.run([BUGS / "build.sh", case.name, fixed.parent], check=True)
        return buggy, fixed

    def manifests(self, case: Case) -> tuple[Path, Path]:
        """With the defect, and without it."""
        if case.allocator is None:
            buggy, fixed = (write(it.with_suffix(".toml"), toml({"library": str(it)}) + case.manifest) for it in self.libraries(case))
            return buggy, fixed
        manifest, copy = self.plant(case.allocator), self.folder / case.allocator
        names = ("sound" if case.is_sound else case.name, "sound")
        faulty, sound = (write(copy / f"{name}.toml", toml(manifest | {"env": {"PLANTED": name}})) for name in names)
        return faulty, sound

    def witness(self, case: Case) -> Path:
        text = DEFECTS[case.name]["witness"]
        lines = [] if "concurrency" in text else ["concurrency " + ("controlled" if case.is_race else "serial")]
        for line in text.splitlines():
            run = re.search(r"\{(\d+)\.\.(\d+)(?:\.\.(\d+))?\}", line)
            lines += [line.replace(run[0], str(it)) for it in range(int(run[1]), int(run[2]) + 1, int(run[3] or 1))] if run else [line]
        return write(self.folder / "witnesses" / f"{case.name}.txt", "\n".join(["LMA-TRACE/1", *lines, "finish\n"]))

    def reproducer(self, case: Case) -> Path:
        source = BUGS / f"repro/{case.name}.c"
        return make(self.libraries(case)[0].with_name(case.name), [source], ["cc", source, "-ldl", "-pthread"])

    def peer_library(self, allocator: str, has_coverage: bool) -> Path:
        manifest, plan, copy = self.plant(allocator), ALLOCATORS[allocator], self.folder / allocator
        name = "coverage" if has_coverage else "plain"
        if "heap" not in plan:
            compiler = ["clang", "-fsanitize=fuzzer-no-link"] if has_coverage else ["cc"]
            flags = ["-O2", "-fPIC", "-shared", "-pthread", "-fno-builtin-malloc", *manifest["sources"], *manifest["cflags"]]
            if plan["adapter"].endswith(".cc"):
                flags = ["-xc++", "-std=gnu++17", *flags, "-lstdc++"]
            return make(copy / f"{name}.so", [copy / "edits"], [*compiler, *flags])
        shim = self.folder / f"{allocator}-{name}"
        crate = {plan["package"].split("@")[0]: {"path": str(copy), "features": plan.get("features", [])}}
        project = {"package": {"name": "dut", "edition": "2021"}, "lib": {"crate-type": ["cdylib"]}, "workspace": {}}
        project |= {"profile": {"release": {"panic": "abort"}}, "dependencies": crate | plan.get("dependencies", {})}
        write(shim / "Cargo.toml", toml(project))
        write(shim / "src/lib.rs", (BUGS / "shim/lib.rs").read_text())
        write(shim / "src/backend.rs", (BUGS / "shim/global_alloc.rs").read_text() + plan["heap"])
        # With a target named, the flags do not reach build scripts.
        host = subprocess.run(["rustc", "--print=host-tuple"], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
        env = os.environ | {"RUSTFLAGS": "-Awarnings " + RUST_COVERAGE * has_coverage, "CARGO_TARGET_DIR": "target"}
        subprocess.run(["cargo", "-q", "build", "--release", "--target", host], cwd=shim, env=env, check=True)
        return shim / "target" / host / "release/libdut.so"

    def peer(self, tool: str, case: Case, is_faulty: bool, seconds: int, seed: int) -> tuple[list[str | Path], dict[str, str]]:
        """The command and its environment. On a real bug, the harness has no coverage of the allocator, and nor has the lab."""
        library = self.peer_library(case.allocator, tool == "harness") if case.allocator else self.libraries(case)[not is_faulty]
        env, source = {"PLANTED": case.name if is_faulty else "sound"}, PEERS / f"{tool}.c"
        if tool == "stress":
            program = make(self.folder / "stress", [source], ["cc", "-O2", source, "-pthread", "-ldl"])
            max_align = ALLOCATORS.get(case.allocator or "", {}).get("contract", {}).get("max_align", 1 << 30)
            return [program, library, "dut_", str(seconds), str(seed), str(max_align)], env
        program = make(library.with_suffix(".harness"), [source, library], ["clang", "-O2", "-fsanitize=fuzzer", source, library])
        options = ["-max_len=4096", "-len_control=0", "-rss_limit_mb=0", "-timeout=10"]
        return [program, f"-max_total_time={seconds}", f"-seed={seed}", *options], env
