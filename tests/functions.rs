//! An allocator's whole interface, from its description: each kind of function is searched, reduced and reproduced.

mod lab;

use std::process::Command;

use lab::{Lab, fixture, outcome};
use serde_json::Value;

/// The manifest of that name in `tests/allocators`, with a defect, and with `edit` applied.
fn manifest(lab: &Lab, name: &str, defect: &str, edit: [&str; 2]) {
    let text = std::fs::read_to_string(fixture(&format!("{name}.toml"))).unwrap();
    let text = text
        .replace(&format!("\"{name}.c\"]"), &format!("{:?}]\nenv.DEFECT = {defect:?}", fixture(&format!("{name}.c"))));
    assert!(text.contains(edit[0]), "{}", edit[0]);
    lab.write("it.toml", text.replacen(edit[0], edit[1], 1));
}

/// Searches until the first finding, and tries its C program with and without the defect.
fn finds(lab: &Lab, defect: &str, kinds: &str) -> Value {
    let found = lab.run(&format!("fuzz -a it.toml --time 3m --seed 1 -j 1 --max-findings 1 --json -o {defect}")).json();
    let finding = &found["findings"][0];
    assert!(kinds.split(' ').any(|kind| finding["kind"] == kind), "{defect}: {found:#}");
    assert!(finding["calls"].as_u64() <= Some(10), "{defect}: {finding:#}");
    assert_eq!(
        [defect, ""].map(|defect| lab.reproduce(&finding["reproducer"], defect)),
        [1, 0],
        "{defect}: {finding:#}"
    );
    found
}

const DAMAGE: &str = "corruption overlap unusable_memory crash";

#[test]
fn a_defect_in_each_way_to_get_or_free_a_block_is_found() {
    let lab = Lab::new();
    for (defect, kinds) in [
        ("alloc", "misaligned"),
        ("realloc", "calloc_not_zero"),
        ("grow", "realloc_lost_contents"),
        ("shrink", "realloc_lost_contents"),
        ("resize", "moved_block"),
        ("usable_size", "usable_size"),
        ("free", "corruption"),
    ] {
        manifest(&lab, "heaps", defect, ["", ""]);
        finds(&lab, defect, kinds);
    }
}

#[test]
fn a_defect_in_each_function_of_a_heap_is_found() {
    let lab = Lab::new();
    for (defect, kinds) in [
        ("heap_new", "inconsistent"),
        ("heap_delete", "corruption"),
        ("heap_destroy", DAMAGE),
        ("heap_reset", "inconsistent"),
        ("mark", DAMAGE),
        ("rewind", "corruption"),
        ("maintain", "corruption"),
        ("thread_done", "corruption"),
    ] {
        manifest(&lab, "heaps", defect, ["", ""]);
        finds(&lab, defect, kinds);
    }
}

#[test]
fn a_defect_in_each_function_of_a_region_is_found() {
    let lab = Lab::new();
    for (defect, kinds) in
        [("init", "outside_region"), ("add", "outside_region"), ("extend", "outside_region"), ("pop", DAMAGE)]
    {
        manifest(&lab, "regions", defect, ["", ""]);
        finds(&lab, defect, kinds);
    }
}

#[test]
fn a_heap_that_ends_races_with_other_threads_and_can_leak_its_record() {
    let lab = Lab::new();
    let made = "attach; t1 heap_new heap=h1 with=ex_heap_new; t1 alloc o1 heap=h1 size=8 with=ex_heap_alloc";
    let more = "t1 alloc o2 heap=h1 size=8 with=ex_heap_alloc; t2 barrier";
    lab.trace(
        "race.txt",
        &format!("{made}; {more}; t1 heap_delete heap=h1 with=ex_heap_delete; t2 free o2; t2 free o1"),
    );
    let round = made.replace("attach", "snapshot").replace("t1 ", "");
    lab.trace("cycle.txt", &format!("{round}; heap_destroy heap=h1 with=ex_heap_destroy; free o1; snapshot"));
    for (defect, command) in [("racy_delete", "explore schedules race.txt"), ("heap_record", "replay cycle.txt")] {
        let codes = [defect, ""].map(|defect| {
            manifest(&lab, "heaps", defect, ["", ""]);
            lab.run(&format!("{command} -a it.toml")).code
        });
        assert_eq!(codes, [1, 0], "{defect}");
    }
}

/// Both allocators abort at a call that their descriptions do not allow.
#[test]
fn a_search_makes_only_the_calls_that_a_description_allows() {
    let lab = Lab::new();
    let only_heaps = format!(
        "sources = [{:?}]\nfunction = [\n{}]",
        fixture("heaps.c"),
        include_str!("allocators/heaps.toml")
            .lines()
            .filter(|line| ["\"heap\"", "heap_new", "thread_init"].iter().any(|word| line.contains(word)))
            .chain(["{ name = 'ex_free', does = 'free', args = ['block'] }"])
            .collect::<String>()
    );
    for name in ["heaps", "regions", ""] {
        if name.is_empty() {
            lab.write("it.toml", &only_heaps)
        } else {
            manifest(&lab, name, "", ["", ""])
        }
        let searched = lab.run("fuzz -a it.toml --time 4s --seed 1 -j 1 --json").json();
        assert!(
            searched["findings"] == Value::Array(Vec::new()) && searched["calls"].as_u64() > Some(0),
            "{searched:#}"
        );
        // A few may end at the limit on memory. Calls that a replay refuses would end far more.
        let count = |name: &str| searched[name].as_u64().unwrap();
        assert!(count("inconclusive") <= 3 + count("traces") / 100, "{searched:#}");
    }
}

#[test]
fn plain_traces_run_on_an_allocator_that_needs_a_region_under_both_bindings() {
    let lab = Lab::new();
    manifest(&lab, "regions", "", ["", ""]);
    lab.trace("it.txt", "alloc o1 size=100; calloc o2 size=5000; realloc o1 size=300; free o1; free o2");
    for binding in ["dynamic", "static"] {
        let replayed = lab.run(&format!("replay it.txt -a it.toml --binding {binding} --json")).json();
        assert!(replayed["status"] == "PASS" && replayed["refused"] == 0, "{replayed:#}");
        assert_eq!(replayed["emulated"][0], "free by leaving the block allocated");
        let compared = lab.run(&format!("compare it.txt -a it.toml --binding {binding} --json")).json();
        assert_eq!(compared["allocators"][0]["status"], "PASS", "{compared:#}");
    }
}

#[test]
fn a_mark_may_know_its_heap() {
    let lab = Lab::new();
    lab.write(
        "stack.c",
        "#include <stdlib.h>
         struct stack { char *top; _Alignas(16) char bytes[4096]; };
         struct mark { struct stack *stack; char *top; } saved;
         void *stack_new(void) { struct stack *it = malloc(sizeof *it); it->top = it->bytes; return it; }
         void *stack_alloc(struct stack *it, size_t size) { return (it->top += 256) - 256; }
         void *stack_mark(struct stack *it) { saved = (struct mark){it, it->top}; return &saved; }
         void stack_rewind(struct mark *mark) { mark->stack->top = mark->top; }",
    );
    lab.write(
        "it.toml",
        "sources = ['stack.c']\nfunction = [{ name = 'stack_new', does = 'heap_new' },
         { name = 'stack_alloc', does = 'alloc', args = ['heap', 'size'] },
         { name = 'stack_mark', does = 'mark', args = ['heap'] },
         { name = 'stack_rewind', does = 'rewind', args = ['mark'] }]",
    );
    let alloc = |object| format!("alloc o{object} heap=h1 size=100 with=stack_alloc");
    let start = format!("heap_new heap=h1 with=stack_new; {}; mark heap=h1 with=stack_mark; {}", alloc(1), alloc(2));
    lab.trace("it.txt", &format!("{start}; rewind heap=h1 with=stack_rewind; {}", alloc(3)));
    let verdict = lab.run("replay it.txt -a it.toml --json").json();
    assert!(verdict["status"] == "PASS" && verdict["refused"] == 0, "{verdict:#}");
}

#[test]
fn a_call_that_the_description_does_not_have_is_unsupported() {
    let lab = Lab::new();
    manifest(&lab, "heaps", "", ["", ""]);
    for (trace, cause) in [
        ("alloc o1 size=1 with=mallocx", "event 1 calls mallocx, which is not described"),
        ("alloc o1 size=1 with=ex_grow", "is described as doing something else"),
        ("alloc o1 size=1 with=ex_heap_alloc", "needs a heap"),
        ("alloc o1 size=1 align=64 with=ex_zalloc", "takes no alignment"),
    ] {
        lab.trace("it.txt", trace);
        let verdict = lab.run("replay it.txt -a it.toml --json").json();
        assert!(verdict["status"] == "UNSUPPORTED" && verdict["reason"].as_str().unwrap().contains(cause), "{verdict}");
    }
}

#[test]
fn a_description_that_cannot_be_right_is_an_error_with_its_line() {
    let lab = Lab::new();
    for (name, edit, cause) in [
        ("heaps", ["ex_grow", "ex_gorw"], "does not define ex_gorw, which line 12 of the manifest"),
        (
            "heaps",
            ["\"old_size\"]", "\"size\"]"],
            "line 9 of the manifest: the function ex_free_plain has no use for the argument \"size\"",
        ),
        (
            "heaps",
            ["[\"size\", \"align\"]", "[\"size\", \"size\"]"],
            "line 6 of the manifest: the function ex_alloc_aligned has the argument \"size\" twice",
        ),
        (
            "heaps",
            ["zeroes = true }", "takes = 'plain' }"],
            "line 5 of the manifest: the function ex_zalloc cannot have `takes`",
        ),
        (
            "heaps",
            [", zeroes = true }", " }"],
            "line 11 of the manifest: the function ex_rezalloc takes blocks that no function makes",
        ),
        (
            "heaps",
            ["\"heap_new\"", "'maintain'"],
            "line 7 of the manifest: the function ex_heap_alloc takes a heap, but no function does heap_new",
        ),
        ("heaps", ["\"resize\"", "'expand'"], "line 14"),
        ("regions", ["\"rewind\"", "'maintain'"], "line 8 of the manifest: the function rg_push needs a rewind"),
        (
            "regions",
            ["\"region\", \"region_size\"]", "'region']"],
            "line 4 of the manifest: the function rg_init needs both",
        ),
    ] {
        manifest(&lab, name, "", edit);
        let refused = lab.run("allocators it.toml");
        assert!(refused.code == 2 && refused.stderr.contains(cause), "{edit:?}: {refused:#?}");
    }
}

#[test]
fn a_description_that_misstates_the_allocator_is_named_as_the_cause() {
    let lab = Lab::new();
    for (name, edit, function) in [
        ("heaps", ["[\"heap\", \"size\", \"align\"]", "['size', 'align', 'heap']"], "ex_heap_alloc in line 7"),
        ("heaps", ["[\"block\", \"old_size\"]", "['old_size', 'block']"], "ex_free_plain in line 9"),
        ("heaps", ["\"heap_destroy\"", "'heap_delete'"], "ex_heap_destroy in line 17"),
        ("heaps", ["\"check\",", "'check', returns = 'bool',"], "ex_check in line 21"),
        ("regions", ["[\"region\", \"region_size\"]", "['region_size', 'region']"], "rg_init in line 4"),
    ] {
        manifest(&lab, name, "", edit);
        let searched = lab.run("fuzz -a it.toml --time 1m --max-findings 1 --json").json();
        let reason = searched["reason"].as_str().unwrap();
        assert!(searched["status"] == "BLOCKED" && reason.contains(function), "{edit:?}: {searched:#}");
    }
    manifest(&lab, "heaps", "", ["\"check\",", "'check', returns = 'bool', confirmed = true,"]);
    lab.trace("it.txt", "heap_new heap=h1 with=ex_heap_new; check heap=h1 with=ex_check");
    assert_eq!(lab.run("replay it.txt -a it.toml --json").json()["finding"]["kind"], "inconsistent");
}

#[test]
fn the_functions_that_were_never_called_are_listed() {
    let lab = Lab::new();
    manifest(&lab, "heaps", "", ["{ name = \"ex_shrink\"", "# "]);
    let searched = lab.run("fuzz -a it.toml --time 1s -j 1 --json").json();
    assert_eq!(searched["undescribed"], serde_json::json!(["ex_shrink"]));
    assert!(lab.run("allocators it.toml").stdout.contains("not described:\n  ex_shrink"));
}

#[test]
fn the_shipped_descriptions_apply_where_a_library_has_their_symbols() {
    let lab = Lab::new();
    let cxx =
        "alloc o8 size=64 align=64 with=new.aligned; free o8 with=delete.sized.aligned; alloc o9 size=9 with=new_array";
    for (name, trace) in [
        (
            "jemalloc",
            "alloc o1 size=100 align=256 with=mallocx.aligned.zero; free o1 with=sdallocx.aligned; \
          alloc o2 size=9 with=mallocx; realloc o2 size=5000 with=rallocx.zero; realloc o2 size=4999 with=xallocx; free o2",
        ),
        (
            "mimalloc",
            "heap_new heap=h1 with=mi_heap_new; alloc o1 heap=h1 count=3 size=8 with=mi_heap_calloc; \
          realloc o1 heap=h1 size=900 with=mi_heap_rezalloc; heap_destroy heap=h1 with=mi_heap_destroy; free o1",
        ),
        (
            "tcmalloc",
            "alloc o1 size=100 with=tc_malloc; check with=MallocExtension_VerifyAllMemory; free o1 with=tc_free_sized",
        ),
    ] {
        if lab.has_allocator(name) {
            lab.trace("it.txt", &format!("{trace}; {cxx}"));
            let verdict = lab.run(&format!("replay it.txt -a {name} --json")).json();
            assert!(verdict["status"] == "PASS" && verdict["refused"] == 0, "{name}: {verdict:#}");
        }
    }
}

#[test]
fn a_rust_allocator_is_searched_through_all_methods_of_its_trait() {
    let lab = Lab::new();
    let built =
        std::env::current_exe().unwrap().with_file_name("").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_api = |path: &std::path::PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("liballocator_api2-") && name.ends_with(".rlib")
    };
    let api = built.filter(is_api).max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();
    std::fs::copy(api, lab.path("liballocator_api2.rlib")).unwrap();
    let externs = "--crate-type=cdylib --extern lma_port --extern allocator_api2 -L.";
    let port = concat!(env!("CARGO_MANIFEST_DIR"), "/port/src/lib.rs").into();
    for (source, flags) in [(port, "--crate-type=rlib --crate-name=lma_port"), (fixture("allocator.rs"), externs)] {
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "-Dwarnings"]).arg(source).args(flags.split(' ')).current_dir(lab.path(""));
        let built = outcome(&mut rustc);
        assert_eq!(built.code, 0, "{}", built.stderr);
    }
    for (defect, kind) in [("dirty", "calloc_not_zero"), ("stays", "misaligned")] {
        lab.write(
            "it.toml",
            format!("library = 'liballocator.so'\nenv.DEFECT = {defect:?}\ncontract.reclaims = false"),
        );
        assert_eq!(finds(&lab, defect, kind)["threaded_traces"], 0, "it is not Sync");
    }
}
