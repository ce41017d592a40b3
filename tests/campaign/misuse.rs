use serde_json::Value;

use crate::lab::Lab;
use crate::support::text;

fn with_status<'a>(allocator: &'a Value, status: &str) -> Vec<&'a str> {
    let cases = allocator["cases"].as_array().unwrap().iter().filter(|case| case["status"] == status);
    cases.filter_map(|case| text(&case["id"]).strip_suffix("/48")).collect()
}

#[test]
fn each_kind_of_misuse_tells_allocators_apart() {
    let lab = Lab::new();
    ["sound", "trusting"].iter().for_each(|name| lab.manifest(&format!("{name}.toml"), "hardened.c", name, ""));
    lab.write("bump.c", "void *malloc(unsigned long size) { static char pool[1 << 27], *next = pool + 64; \
        return (next += (size + 63) & -32) - ((size + 63) & -32); } void free(void *it) {} \
        void *realloc(void *it, unsigned long size) { return it ? __builtin_memmove(malloc(size), it, size) : malloc(size); }");
    lab.write("bump.toml", "sources = ['bump.c']");
    let outcome = lab.run("misuse -a sound.toml -a trusting.toml -a bump.toml --json");
    let json = outcome.json();
    let [sound, trusting, bump] = [0, 1, 2].map(|index| &json["allocators"][index]);
    assert!(outcome.code == 1 && sound["status"] == "EXPECTED_DETECTION", "{sound}");
    assert_eq!(with_status(sound, "EXPECTED_DETECTION").len(), 13);
    assert_eq!(with_status(trusting, "FAIL"), ["wrong_size", "wrong_alignment"]);
    assert_eq!(with_status(bump, "UNSUPPORTED"), ["wrong_size", "wrong_alignment"]);
    assert_eq!(with_status(bump, "FAIL").len(), 11);
}

#[test]
fn the_program_for_each_kind_of_misuse_tells_the_builds_apart() {
    let lab = Lab::new();
    for (kind, defect) in [
        ("wrong_size", "trusting"),
        ("wrong_alignment", "trusting"),
        ("foreign_free", "sloppy"),
        ("misaligned_free", "sloppy"),
        ("realloc_after_free", "sloppy"),
    ] {
        lab.manifest("it.toml", "hardened.c", defect, "");
        lab.trace("it.txt", &format!("profile misuse; alloc o1 size=64 align=64; abuse o1 kind={kind}"));
        let found = lab.run(&format!("minimize it.txt -a it.toml -o {kind}.txt --json")).json();
        assert_eq!([defect, ""].map(|defect| lab.reproduce(&found["reproducer"], defect)), [1, 0], "{kind}");
    }
}
