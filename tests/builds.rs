//! Candidates that come with a build of their own: Cargo, CMake and `compile_commands.json`.

mod lab;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::{Lab, Outcome, is_there, outcome};
use serde_json::{Value, json};

fn write(lab: &Lab, files: &[(&str, &str)]) {
    for (name, text) in files {
        std::fs::create_dir_all(lab.path(name).parent().unwrap()).unwrap();
        lab.write(name, text);
    }
}

fn files_under(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = |path: PathBuf| match std::fs::read(&path) {
        Ok(contents) => [(path, contents)].into(),
        Err(_) => files_under(&path),
    };
    paths.flat_map(files).collect()
}

/// With a cache that goes when the test ends, since each of these builds has a folder of its own.
fn run(lab: &Lab, words: &str) -> Outcome {
    outcome(lab.command(words).env("XDG_CACHE_HOME", lab.path("cache")).env("CARGO_NET_OFFLINE", "true"))
}

fn replay(lab: &Lab, more: &str) -> Value {
    lab.trace("it.txt", "alloc o1 size=24; alloc o2 size=24; free o1; free o2");
    run(lab, &format!("replay it.txt -a it.toml --json {more}")).json()
}

fn assert_passes(lab: &Lab, more: &str) {
    let verdict = replay(lab, more);
    assert_eq!(verdict["status"], "PASS", "{verdict:#}");
}

fn assert_refused(lab: &Lab, cause: &str) {
    let outcome = run(lab, "allocators it.toml");
    assert!(outcome.code == 2 && outcome.stderr.contains(cause), "{cause}: {outcome:#?}");
}

fn assert_takes_a_schedule(lab: &Lab) {
    lab.trace("schedule.txt", "concurrency controlled; t1 alloc o1 size=8; t2 alloc o2 size=8");
    let outcome = run(lab, "replay schedule.txt -a it.toml");
    assert_eq!(outcome.code, 0, "{outcome:#?}");
}

/// The figures of a campaign's case, which has the same name as its section.
fn figures(lab: &Lab, case: &str, settings: &str) -> Value {
    lab.write("campaign.toml", format!("[{case}]\n{settings}"));
    let report = run(lab, "test -a it.toml --campaign campaign.toml --json").json();
    let found = report["cases"].as_array().unwrap().iter().find(|it| it["id"] == case).unwrap();
    assert_eq!(found["status"], "PASS", "{found:#}");
    found["figures"][case].clone()
}

fn has_cmake() -> bool {
    is_there("cmake", Command::new("cmake").arg("--version").output().is_ok())
}

const SMALL: &str = "contract = { max_size = 300, survives_refusal = false, reclaims = false }\n";

const HEAP: &str = r#"#include "heap.h"
#include "settings.h"
void *pages(size_t size);
EXPORT void *dut_malloc(size_t size) { return (char *)pages(padded(size)) + SHIFT; }
EXPORT void dut_free(void *block) { free(block); }
"#;
const HEADER: &str = "#include <stdlib.h>
extern int statistic;
static inline size_t padded(size_t size)
{
    statistic = 1;
    return size;
}
";
const PAGES: &str = "#include <stdlib.h>\nint statistic;\nvoid *pages(size_t size) { return malloc(size); }\n";

fn cmake_project(kind: &str, export: &str) -> Lab {
    let lab = Lab::new();
    let list = format!(
        r#"cmake_minimum_required(VERSION 3.20)
project(heap C)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(SHIFT 0 CACHE STRING "")
add_compile_options(-Wall -Werror -flto)
add_link_options(-flto -Wl,--no-undefined -s "-Wl,--version-script=${{CMAKE_SOURCE_DIR}}/exports")
configure_file(shift.in ${{CMAKE_SOURCE_DIR}}/shift.txt)
add_custom_command(OUTPUT settings.h DEPENDS shift.txt COMMAND cp ${{CMAKE_SOURCE_DIR}}/shift.txt settings.h VERBATIM)
add_library(pages STATIC pages.c unused.c)
add_library(heap {kind} src/heap.c settings.h)
target_include_directories(heap PRIVATE include ${{CMAKE_BINARY_DIR}})
target_compile_definitions(heap PRIVATE "EXPORT={export}")
target_link_libraries(heap PRIVATE pages)
add_executable(heap-test test.c)
"#
    );
    write(
        &lab,
        &[
            ("tree/CMakeLists.txt", &list),
            ("tree/shift.in", "#define SHIFT @SHIFT@\n"),
            ("tree/exports", "{ global: dut_*; local: *; };"),
            ("tree/src/heap.c", HEAP),
            ("tree/include/heap.h", HEADER),
            ("tree/pages.c", PAGES),
            ("tree/unused.c", "void absent(void);\nvoid unused(void) { absent(); }\n"),
            ("tree/test.c", "#error it is not the library's\n"),
            ("it.toml", &format!("{SMALL}cmake = {{ source = 'tree', target = 'heap' }}")),
        ],
    );
    lab
}

#[test]
fn a_cmake_target_gives_every_variant_and_its_tree_stays_as_it_was() {
    if !has_cmake() {
        return;
    }
    let lab = cmake_project("SHARED", r#"__attribute__((visibility(\"default\")))"#);
    let before = files_under(&lab.path("tree"));
    ["", "--detector asan", "--binding static"].iter().for_each(|more| assert_passes(&lab, more));
    assert_takes_a_schedule(&lab);
    let coverage = figures(&lab, "coverage", "");
    let files: Vec<_> = coverage.as_object().unwrap().keys().collect();
    assert_eq!(files, ["tree/include/heap.h", "tree/pages.c", "tree/src/heap.c"]);
    let mutants = figures(&lab, "mutation", "mutants = 10");
    let survivor = json!({ "file": "tree/include/heap.h", "line": 5, "original": "statistic = 1;", "mutated": ";" });
    assert!(mutants["survivors"].as_array().unwrap().contains(&survivor), "{mutants:#}");
    assert_eq!(files_under(&lab.path("tree")), before);
}

#[test]
fn only_what_has_changed_is_compiled_again() {
    if !has_cmake() {
        return;
    }
    // A static library often hides every symbol.
    let lab = cmake_project("STATIC", "");
    lab.write("tree/exports", "{ global: *; };");
    let compiled = || {
        let log = run(&lab, "-v allocators it.toml").stderr;
        ["heap.c", "pages.c"].map(|file| log.lines().any(|line| line.contains(file) && line.contains("\"-c\"")))
    };
    assert_eq!([compiled(), compiled()], [[true, true], [false, false]]);
    lab.write("tree/include/heap.h", HEADER.replace("= 1", "= 2"));
    assert_eq!(compiled(), [true, false]);
    assert_passes(&lab, "");
    lab.write("tree/shift.in", "#define SHIFT 1\n");
    assert_eq!(replay(&lab, "")["finding"]["kind"], "misaligned");

    lab.write("tree/pages.c", "\nvoid *pages(void) { return undeclared; }");
    assert_refused(&lab, &format!("\n{}:2:", lab.path("tree/pages.c").display()));
    lab.write("it.toml", "cmake = { source = 'tree', target = 'hep' }");
    assert_refused(&lab, r#"no library "hep"; it has ["heap", "pages"]"#);
}

#[test]
fn a_header_only_target_lends_its_flags_to_the_manifests_file() {
    if !has_cmake() {
        return;
    }
    let lab = Lab::new();
    let list = "cmake_minimum_required(VERSION 3.20)\nproject(heap CXX)\nadd_library(heap INTERFACE)
        target_include_directories(heap INTERFACE include)\ntarget_compile_features(heap INTERFACE cxx_std_20)";
    let functions = "#include <heap.hpp>\nextern \"C\" void *dut_malloc(size_t size) { return allocate(size); }
        extern \"C\" void dut_free(void *block) { operator delete(block); }";
    let header = "#include <stddef.h>\ntemplate <class T> concept Size = true;
        void *allocate(Size auto size) { return operator new(size); }";
    write(&lab, &[("tree/CMakeLists.txt", list), ("tree/include/heap.hpp", header), ("functions.cc", functions)]);
    lab.write("it.toml", "cmake = { source = 'tree', target = 'heap' }");
    assert_refused(&lab, "header-only");
    lab.write("it.toml", lab.read("it.toml") + "\nsources = ['functions.cc']");
    assert_passes(&lab, "");
}

#[test]
fn the_library_is_picked_out_of_compile_commands() {
    let lab = Lab::new();
    write(
        &lab,
        &[
            ("tree/src/heap.c", &format!("{HEAP}#ifdef DEMO\nint main(void) {{}}\n#endif\n")),
            ("tree/src/all.c", "#include \"heap.c\"\n"),
            ("tree/src/tool.c", "int main(void) { return 0; }"),
            ("tree/include/heap.h", HEADER),
            ("tree/pages.c", PAGES),
            ("tree/tests/helper.c", "#error it is not the library's\n"),
            ("tree/build/settings.h", ""),
            ("it.toml", "compile_commands = 'tree/build/compile_commands.json'"),
        ],
    );
    let flags = "-I../include -I. -DEXPORT= -fvisibility=hidden -Werror -flto -MD -MF out.d";
    let commands = [
        ("src/heap.c", "libheap.a.p", "-DSHIFT=1"),
        ("src/heap.c", "libheap.so.p", "-fPIC '-DSHIFT=(1 - 1)'"),
        ("src/all.c", "liball.a.p", "-DSHIFT=1"),
        ("src/tool.c", "tool.p", ""),
        ("pages.c", "libpages.a.p", ""),
        ("tests/helper.c", "libhelper.so.p", "-fPIC"),
    ];
    // Meson's objects tell of their targets, and those of a plain Makefile do not.
    for has_targets in [true, false] {
        let entries = commands.map(|(file, target, more)| {
            let folder = if has_targets { target } else { "." };
            let command = format!("ccache cc {flags} {more} -o {folder}/it.o -c ../{file}");
            let (key, value) =
                if has_targets { ("command", json!(command)) } else { ("arguments", json!(shlex::split(&command))) };
            json!({ "directory": lab.path("tree/build"), "file": format!("../{file}"), key: value })
        });
        lab.write("tree/build/compile_commands.json", json!(entries).to_string());
        let before = files_under(&lab.path("tree"));
        assert_passes(&lab, "");
        assert_takes_a_schedule(&lab);
        assert_eq!(files_under(&lab.path("tree")), before);
    }
    lab.write(
        "it.toml",
        "compile_commands = { path = 'tree/build/compile_commands.json', files = ['tree/src/all.c'] }",
    );
    assert_eq!(replay(&lab, "")["finding"]["kind"], "misaligned");
}

#[test]
fn a_racy_lock_in_a_crate_is_found_from_its_cargo_toml() {
    let lab = Lab::new();
    let package = "package = { name = 'racy', version = '0.1.0', edition = '2024' }\nlib.crate-type = ['cdylib']
        features.sound = []\ndependencies = { talc = '=5.2.0', lma-port = '0.1' }";
    let code = std::fs::read_to_string(lab::fixture("racy_lock.rs")).unwrap();
    write(&lab, &[("tree/Cargo.toml", package), ("tree/src/lib.rs", &code), ("it.toml", "cargo = 'tree/Cargo.toml'")]);
    let before = files_under(&lab.path("tree"));
    let found = run(&lab, "fuzz -a it.toml --time 5m --max-findings 1 --jobs 1 --seed 1 --json").json();
    let finding = &found["findings"][0];
    assert!(finding["calls"].as_u64().unwrap() <= 10, "{found:#}");
    assert_eq!(files_under(&lab.path("tree")), before);
    // A thread finds the lock free, and takes it only after another has. A further preemption may come before that.
    let report = lab.read(finding["report"].as_str().unwrap());
    let line_of = |text| format!("at src/lib.rs:{}", 1 + code.lines().position(|line| line.contains(text)).unwrap());
    let (load, store) = (line_of("self.0.load("), line_of("self.0.store(true"));
    assert!(report.find(&load).unwrap() < report.rfind(&store).unwrap() && report.contains("is preempted"), "{report}");

    lab.write("it.toml", "cargo = { manifest = 'tree/Cargo.toml', features = ['sound'] }");
    let sound = run(&lab, "fuzz -a it.toml --time 5s --jobs 1 --seed 1 --json").json();
    assert_eq!(sound["findings"], json!([]));
}

/// A member of a workspace, without std, whose build script compiles C and writes a file beside itself.
fn crate_with_c() -> Lab {
    let lab = Lab::new();
    let package = "package = { name = 'my-heap', version.workspace = true, edition = '2021' }
        build-dependencies.cc = '1'";
    let script = r#"fn main() {
        cc::Build::new().file("../../count.c").compile("count");
        std::fs::write("generated.h", "").unwrap();
        println!("cargo::rerun-if-changed=../../count.c");
    }"#;
    let code = r#"#![no_std]
#![deny(warnings)]
use core::alloc::{GlobalAlloc, Layout};
extern "C" {
    fn count(size: usize);
    fn memalign(align: usize, size: usize) -> *mut u8;
    fn free(block: *mut u8);
}
pub struct Heap;
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        memalign(layout.align(), layout.size())
    }
    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        if block.is_null() {
            return count(0);
        }
        free(block)
    }
}
pub fn never_called() -> u8 { 1 }
"#;
    write(
        &lab,
        &[
            ("tree/rust/Cargo.toml", "workspace = { members = ['heap'], package.version = '0.1.0' }"),
            ("tree/rust/heap/Cargo.toml", package),
            ("tree/rust/heap/build.rs", script),
            ("tree/rust/heap/src/lib.rs", code),
            ("tree/count.c", "char counts[8];\nvoid count(unsigned long size) { counts[size % 8] = 1; }"),
            ("it.toml", &format!("{SMALL}cargo.manifest = 'tree/rust/Cargo.toml'\n")),
        ],
    );
    lab
}

#[test]
fn a_crate_that_knows_nothing_of_the_lab_gives_every_variant() {
    let lab = crate_with_c();
    let before = files_under(&lab.path("tree"));
    let export = "cargo.export = 'static HEAP: my_heap::Heap = my_heap::Heap; lma_port::export!(HEAP);'";
    assert_refused(&lab, "does not call `lma_port::export!`");
    lab.write("it.toml", lab.read("it.toml") + export);
    assert_passes(&lab, "--detector asan");
    let file = &figures(&lab, "coverage", "")["tree/rust/heap/src/lib.rs"];
    assert_eq!(file["branches"], json!({ "reached": 1, "total": 2 }));
    assert_eq!(
        json!([file["unreached_lines"], file["unreached_functions"]]),
        json!([[[17, 17], [22, 22]], ["my_heap::never_called"]])
    );
    let mutants = figures(&lab, "mutation", "mutants = 1");
    assert_eq!(mutants["survivors"][0]["original"], "count(layout.size());");
    assert_eq!(files_under(&lab.path("tree")), before);

    lab.write("tree/count.c", lab.read("tree/count.c").replace("% 8", "% 16"));
    assert_eq!(replay(&lab, "--detector asan")["finding"]["signature"], "detector:asan:global-buffer-overflow:count");
    lab.write("tree/rust/heap/src/lib.rs", "\nnonsense");
    assert_refused(&lab, &format!("--> {}:2:", lab.path("tree/rust/heap/src/lib.rs").display()));
}

#[test]
fn msan_sees_the_rust_of_a_crate_and_the_c_of_its_build_script() {
    if !is_there("clang", Command::new("clang").arg("--version").output().is_ok()) {
        return;
    }
    let lab = crate_with_c();
    let export = "cargo.export = 'static HEAP: my_heap::Heap = my_heap::Heap; lma_port::export!(HEAP);'";
    lab.write("it.toml", lab.read("it.toml") + export);
    assert_passes(&lab, "--detector msan");
    // Only the Rust branches on what the C has left unset.
    lab.write("tree/count.c", "void count(int *out) { int unset[1]; *out = unset[0]; }");
    let code = lab.read("tree/rust/heap/src/lib.rs").replace("size: usize);", "out: *mut i32);");
    let code = code.replace("count(layout.size());", "let mut it = 0; count(&mut it); if it == 1 { count(&mut it) }");
    lab.write("tree/rust/heap/src/lib.rs", code.replace("count(0)", "()"));
    let signature = replay(&lab, "--detector msan")["finding"]["signature"].to_string();
    assert!(signature.contains("detector:msan:") && signature.contains("Heap"), "{signature}");
}

fn small_crate(code: &str) -> Lab {
    let lab = Lab::new();
    let package = "package = { name = 'heap', version = '0.1.0', edition = '2021' }";
    write(&lab, &[("Cargo.toml", package), ("src/lib.rs", code), ("it.toml", "cargo = 'Cargo.toml'")]);
    lab
}

#[test]
fn a_crate_may_have_its_own_panic_handler_and_no_dependency_on_the_port() {
    let lab = small_crate(
        r#"#![no_std]
        extern "C" { fn memalign(align: usize, size: usize) -> *mut u8; fn free(block: *mut u8); fn abort() -> !; }
        struct Heap;
        unsafe impl core::alloc::GlobalAlloc for Heap {
            unsafe fn alloc(&self, it: core::alloc::Layout) -> *mut u8 { assert!(it.size() > 0); memalign(it.align(), it.size()) }
            unsafe fn dealloc(&self, block: *mut u8, _: core::alloc::Layout) { free(block) }
        }
        #[panic_handler] fn panic(_: &core::panic::PanicInfo) -> ! { unsafe { abort() } }
        static HEAP: Heap = Heap;
        #[cfg(lma_lab)] lma_port::export!(HEAP);"#,
    );
    assert_passes(&lab, "");
    assert_passes(&lab, "--detector ubsan");
    assert_takes_a_schedule(&lab);
}

#[test]
fn tsan_knows_the_locks_of_std() {
    let lab = small_crate(
        "use std::alloc::{GlobalAlloc, Layout, System};
        static LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
        static mut CALLS: u64 = 0;
        struct Heap;
        unsafe impl GlobalAlloc for Heap {
            unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
                let _guard = (layout.size() == 8).then(|| LOCK.lock());
                std::thread::sleep(std::time::Duration::from_millis(20));
                CALLS = std::hint::black_box(CALLS) + 1;
                System.alloc(layout)
            }
            unsafe fn dealloc(&self, block: *mut u8, layout: Layout) { System.dealloc(block, layout) }
        }
        static HEAP: Heap = Heap;
        lma_port::export!(HEAP);",
    );
    let status = |size| {
        let calls: String = (1..9).map(|object| format!("; t{} alloc o{object} size={size}", 1 + object % 2)).collect();
        lab.trace("it.txt", &format!("t0 attach; t1 attach; t2 attach; t0 barrier{calls}"));
        run(&lab, "replay it.txt -a it.toml --detector tsan --json").json()["status"].take()
    };
    assert_eq!([8, 16].map(status), ["PASS", "FAIL"]);
}

#[test]
fn the_lab_carries_every_file_of_the_port() {
    let port = Path::new(env!("CARGO_MANIFEST_DIR")).join("port");
    let carried: Vec<_> = lma_port::CRATE.iter().map(|(name, _)| port.join(name)).collect();
    files_under(&port.join("src")).keys().for_each(|file| assert!(carried.contains(file), "{file:?}"));
}

fn init(lab: &Lab) -> Value {
    let outcome = run(lab, "init tree --json");
    assert_eq!(outcome.code, 0, "{outcome:#?}");
    assert_eq!(outcome.json()["manifest"], "tree/lma-lab.toml");
    outcome.json()
}

#[test]
fn init_finds_the_target_and_its_functions_and_replaces_nothing() {
    if !has_cmake() {
        return;
    }
    let lab = cmake_project("SHARED", r#"__attribute__((visibility(\"default\")))"#);
    lab.write("tree/src/heap.c", format!("{HEAP}EXPORT void dut_statistics(void) {{}}"));
    let found = init(&lab);
    assert_eq!(
        json!([found["build"], found["recognised"], found["undescribed"], found["to_do"]]),
        json!(["cmake", ["dut_free", "dut_malloc"], ["dut_statistics"], null])
    );
    let manifest = lab.read("tree/lma-lab.toml");
    assert!(
        ["target = \"heap\"", "prefix = \"dut_\"", "dut_statistics"].iter().all(|it| manifest.contains(it)),
        "{manifest}"
    );

    lab.write("tree/lma-lab.toml", "mine");
    assert_eq!((run(&lab, "init tree").code, lab.read("tree/lma-lab.toml")), (2, "mine".into()));
    std::fs::create_dir(lab.path("empty")).unwrap();
    assert_eq!((run(&lab, "init empty").code, files_under(&lab.path("empty")).len()), (2, 0));
}

#[test]
fn init_describes_functions_that_only_have_the_names_of_cs() {
    let lab = Lab::new();
    let pool = "#include <pool.h>
        struct pool { char *next, *end; };
        pool *pool_create(void *memory, size_t bytes) {
            pool *self = memory;
            return self->next = (char *)(self + 1), self->end = (char *)memory + bytes, self;
        }
        void *pool_malloc(pool *self, size_t size) {
            if (size / 16 + 1 > (size_t)(self->end - self->next) / 16) return NULL;
            return (self->next += size / 16 * 16 + 16) - (size / 16 * 16 + 16);
        }
        void pool_free(pool *self, void *block, size_t size) {}
        void pool_free_all(pool *self) {}";
    let header = "#include <stddef.h>\ntypedef struct pool pool;";
    write(&lab, &[("tree/src/pool.c", pool), ("tree/include/pool.h", header), ("tree/demo.c", "int main(void) {}")]);
    let found = init(&lab);
    assert_eq!(
        json!([found["guessed"], found["undescribed"], found["to_do"]]),
        json!([["pool_create", "pool_free", "pool_malloc"], ["pool_free_all"], null])
    );
    let manifest = lab.read("tree/lma-lab.toml");
    for line in ["\nthreads = false", r#"["region", "region_size"]"#, r#"["heap", "block", "old_size"]"#] {
        assert!(manifest.contains(line), "{manifest}");
    }
}

#[test]
fn init_writes_the_export_for_a_crate_and_says_what_is_left() {
    let lab = crate_with_c();
    assert_eq!(init(&lab)["to_do"], Value::Null);
    assert!(lab.read("tree/lma-lab.toml").contains("static HEAP: my_heap::Heap = my_heap::Heap;"));

    std::fs::remove_file(lab.path("tree/lma-lab.toml")).unwrap();
    lab.write("tree/rust/heap/src/lib.rs", lab.read("tree/rust/heap/src/lib.rs").replace("Heap;", "Heap(u8);"));
    assert!(init(&lab)["to_do"].as_str().unwrap().contains("`export`"));
}

#[test]
fn a_report_has_the_stack_the_message_and_the_options() {
    let lab = small_crate(
        "use std::alloc::{GlobalAlloc, Layout, System};
        struct Heap;
        unsafe impl GlobalAlloc for Heap {
            unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
                assert!(std::env::var_os(\"PURGE\").is_none(), \"the list is broken\");
                System.alloc(layout)
            }
            unsafe fn dealloc(&self, block: *mut u8, layout: Layout) { System.dealloc(block, layout) }
        }
        static HEAP: Heap = Heap;
        lma_port::export!(HEAP);",
    );
    lab.write("it.toml", "cargo = 'Cargo.toml'\nvary.PURGE = ['0']");
    let shown = run(&lab, "fuzz -a it.toml --time 5m --max-findings 1 --jobs 1 --seed 1").stdout;
    let report = lab.read(shown.lines().find_map(|line| line.strip_prefix("  report:")).unwrap().trim());
    for part in ["::alloc at src/lib.rs:5\n", "the list is broken", "PURGE=0"] {
        assert!(shown.contains(part) && report.contains(part), "{part}: {shown}{report}");
    }
    assert!(report.contains("cargo build --profile release") && report.contains("int main("), "{report}");
}
