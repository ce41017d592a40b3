//! A detector's PASS means that it saw the candidate's code, and that nothing kept its report from the lab.

mod lab;

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use lab::{Lab, fixture, is_there, outcome};

const ASAN: &str = "FAIL detector:asan:global-buffer-overflow:go_wrong";
const UBSAN: &str = "FAIL detector:ubsan:signed-integer-overflow";
const VALGRIND: &str = "FAIL detector:valgrind:conditional-jump-or-move-depends-on-uninitialised-value(s):go_wrong";

/// `more` is the rest of the manifest.
fn careless(more: &str) -> Lab {
    let lab = Lab::new();
    lab.trace("it.txt", "alloc o1 size=8; free o1");
    lab.write("it.toml", format!("sources = [{:?}]\n{more}", fixture("careless.c")));
    lab
}

fn verdict(lab: &Lab, words: &str, env: &[(&str, &str)]) -> String {
    let verdict = outcome(lab.command(&format!("replay it.txt --json {words}")).envs(env.iter().copied())).json();
    format!("{} {}", verdict["status"].as_str().unwrap(), verdict["reason"].as_str().unwrap_or_default())
}

#[track_caller]
fn expect(lab: &Lab, tool: &str, env: &[(&str, &str)], start: &str) {
    let seen = verdict(lab, &format!("-a it.toml --detector {tool}"), env);
    assert!(seen.starts_with(start), "{seen}\n{}", lab.read("it.toml"));
}

fn shell(lab: &Lab, script: &str) {
    let ran =
        outcome(Command::new("sh").args(["-ec", script, "sh"]).arg(fixture("careless.c")).current_dir(lab.path("")));
    assert_eq!(ran.code, 0, "{ran:#?}");
}

fn script(lab: &Lab, name: &str, text: &str) {
    lab.write("script", format!("#!/bin/sh\n{text}\n"));
    // A copy that another process makes is not open for writing in any child of this one, and so can be run.
    shell(lab, &format!("cp script {name}"));
    std::fs::set_permissions(lab.path(name), PermissionsExt::from_mode(0o755)).unwrap();
}

#[test]
fn no_flag_or_doing_of_the_candidate_hides_a_report() {
    assert_eq!(verdict(&careless(""), "-a it.toml", &[]), "PASS ");
    for flags in ["'-flto', '-fno-sanitize=all'", "'-DQUIET', '-DOWN_OPTIONS'", "'-DLOUD', '-lm'", "'-DIN_BACKGROUND'"]
    {
        expect(&careless(&format!("cflags = [{flags}]")), "asan", &[], ASAN);
    }
    expect(&careless("cflags = ['-DQUIET']"), "ubsan", &[], UBSAN);
}

#[test]
fn no_option_in_the_shell_or_the_manifest_hides_a_report() {
    let silent = "exitcode=0:halt_on_error=0:log_path=/dev/null";
    let variables = ["ASAN_OPTIONS", "LSAN_OPTIONS", "UBSAN_OPTIONS"];
    let lab = careless(&format!("[env]\n{}", variables.map(|name| format!("{name} = '{silent}'\n")).concat()));
    let env = variables.map(|name| (name, silent));
    expect(&lab, "asan", &env, ASAN);
    expect(&lab, "ubsan", &env, UBSAN);
}

#[test]
fn valgrind_sees_a_malloc_of_the_plain_name_whatever_the_user_has_set() {
    if is_there("valgrind", Command::new("valgrind").arg("--version").output().is_ok()) {
        let silent = "--undef-value-errors=no";
        let flags = "cflags = ['-DMALLOC=malloc', '-DFREE=free', '-DQUIET']";
        let lab = careless(&format!("{flags}\nenv = {{ VALGRIND_OPTS = '{silent}' }}"));
        lab.write(".valgrindrc", silent);
        expect(&lab, "valgrind", &[("VALGRIND_OPTS", silent)], VALGRIND);
    }
}

#[test]
fn msan_reports_what_nothing_has_set_and_not_what_uninstrumented_code_has() {
    if !is_there("clang", Command::new("clang").arg("--version").output().is_ok()) {
        return;
    }
    let lab = careless("");
    let with = |flag: &str| lab.manifest("it.toml", "uninitialised.c", "", &format!("cflags = ['-D{flag}']"));
    for (flag, function) in [("MARKED", "it_malloc"), ("OF_THE_HEAP", "look_at"), ("OF_THE_STACK", "look_at")] {
        with(flag);
        expect(&lab, "msan", &[], &format!("FAIL detector:msan:use-of-uninitialized-value:{function}"));
    }
    let found = lab.run("minimize it.txt -a it.toml --detector msan -o less.txt --json").json();
    assert_eq!(lab.reproduce(&found["reproducer"], ""), 1);
    with("SOUND");
    expect(&lab, "msan", &[], "PASS");
    expect(&lab, "msan", &[("CLANG", "missing")], "BLOCKED msan cannot be used: run `apt install clang`");
}

#[test]
fn a_sanitizer_that_cannot_see_the_code_is_blocked() {
    let lab = careless("cflags = ['-DATTRIBUTE=__attribute__((no_sanitize(\"address\", \"undefined\", \"thread\")))']");
    for tool in ["asan", "ubsan", "tsan"] {
        expect(&lab, tool, &[], &format!("BLOCKED {tool} cannot be used: it has no checks in most of the code"));
    }

    let build = "cc -O1 -fPIC -DMALLOC=get -DFREE=put \"$1\"";
    shell(&lab, &format!("{build} -c -o heap.o; ar rc libheap.a heap.o; {build} -shared -o libshared.so"));
    shell(&lab, &format!("{build} -fsanitize=address -c -o checked.o; ar rc libchecked.a checked.o"));
    // The shim has checks of its own, for its counters.
    let shim = "long calls[64]; void *shim_malloc(unsigned long size) { calls[size % 64]++; return get(size); }\n\
        void shim_free(void *block) { (void)block; }";
    lab.write("shim.c", format!("void *get(unsigned long);\n{shim}"));
    let hidden = "BLOCKED asan cannot be used: it cannot see into";
    for (flags, expected) in [
        ("'libheap.a'", hidden),
        ("'-Wl,--whole-archive,libheap.a,--no-whole-archive'", hidden),
        ("'-L.', '-l', 'shared'", hidden),
        ("'-L.', '-lchecked', '-Wl,-soname,libshim.so.1'", ASAN),
    ] {
        lab.write("it.toml", format!("sources = ['shim.c']\ncflags = [{flags}]"));
        expect(&lab, "asan", &[], expected);
    }
    let open =
        "#include <dlfcn.h>\n#define get ((void *(*)(long))dlsym(dlopen(\"./libshared.so\", RTLD_NOW), \"get\"))";
    lab.write("shim.c", format!("{open}\n{shim}"));
    lab.write("it.toml", "sources = ['shim.c']");
    expect(&lab, "asan", &[], hidden);

    let refused = careless("").run("replay it.txt -a it.toml --detector asan --binding static");
    assert!(refused.code == 2 && refused.stderr.contains("without asan"), "{refused:#?}");
}

#[test]
fn a_runtime_is_found_as_fedora_lays_it_out() {
    let lab = careless("");
    let real = outcome(Command::new("gcc").arg("-print-file-name=libasan.so")).stdout;
    let real = std::fs::canonicalize(real.trim()).unwrap();
    let compiler = lab.path("cc");
    let env = [("CC", compiler.to_str().unwrap())];
    let answer = |name: &str, path: &str| {
        let others = "-print-file-name=*) echo \"${1#*=}\";; *) exec gcc \"$@\";;";
        script(&lab, "cc", &format!("case $1 in -print-file-name={name}) echo '{path}';; {others} esac"));
    };
    answer("libclang_rt.asan.so", real.to_str().unwrap());
    expect(&lab, "asan", &env, ASAN);

    answer("libasan.so", lab.path("libasan.so").to_str().unwrap());
    lab.write("libasan.so", format!("INPUT ( {} )\n", real.display()));
    expect(&lab, "asan", &env, ASAN);

    // The script comes with the compiler, and the library with a package of its own.
    lab.write("libasan.so", "INPUT ( /usr/lib64/libasan.so.0.0.0 )\n");
    let seen = verdict(&lab, "-a it.toml --detector asan", &env);
    assert!(seen.starts_with("BLOCKED") && seen.contains("dnf install libasan"), "{seen}");
}

/// The row of `lma-lab allocators` for this name.
fn listed(lab: &Lab, name: &str, variable: &str, folders: &[&str]) -> serde_json::Value {
    let folders = std::env::join_paths(folders.iter().map(|folder| lab.path(folder))).unwrap();
    let mut listed = outcome(lab.command(&format!("allocators {name} --json")).env(variable, folders)).json();
    listed["allocators"][0].take()
}

#[test]
fn allocators_are_found_as_other_distributions_lay_them_out() {
    let lab = careless("");
    // Fedora's mimalloc has only prefixed names, and its /usr/lib is for 32-bit libraries.
    shell(&lab, "mkdir lib lib64; cc -shared -fPIC -DMALLOC=mi_malloc -DFREE=mi_free \"$1\" -o lib64/libmimalloc.so.2");
    lab.write("lib/libmimalloc.so.2", [&b"\x7fELF\x01\x01\x01"[..], &[0; 45]].concat());
    let wanted = lab.path("lib64/libmimalloc.so.2");
    let row = listed(&lab, "mimalloc", "LD_LIBRARY_PATH", &["lib", "lib64"]);
    assert!(row["available"] == true && row["library"] == wanted.to_str().unwrap(), "{row}");

    // A folder that only /etc/ld.so.conf names.
    script(&lab, "ldconfig", &format!("echo '\tlibmimalloc.so.2 (libc6,x86-64) => {}'", wanted.display()));
    assert_eq!(listed(&lab, "mimalloc", "PATH", &[""])["library"], wanted.canonicalize().unwrap().to_str().unwrap());
}

#[test]
fn lua_is_found_under_each_name_and_only_in_the_known_versions() {
    let lab = Lab::new();
    if !lab.has_allocator("lua") {
        return;
    }
    let real = listed(&lab, "lua", "LD_LIBRARY_PATH", &[])["library"].take();
    for name in ["liblua-5.4.so", "liblua.so.5.4"] {
        std::fs::copy(real.as_str().unwrap(), lab.path(name)).unwrap();
        let row = listed(&lab, "lua", "LD_LIBRARY_PATH", &[""]);
        assert!(row["available"] == true && row["library"] == lab.path(name).to_str().unwrap(), "{row}");
        std::fs::remove_file(lab.path(name)).unwrap();
    }

    let header = include_str!("../candidate/collectors/lua/library.h");
    let names = header.lines().filter_map(|line| line.trim().strip_prefix("X(")?.split(", ").nth(1));
    lab.write("lua.c", names.map(|name| format!("double {name}(void) {{ return 506; }}\n")).collect::<String>());
    shell(&lab, "cc -shared -fPIC lua.c -o liblua.so");
    let row = listed(&lab, "./liblua.so", "LD_LIBRARY_PATH", &[]);
    assert!(row["available"] == false && row.to_string().contains("the interface of Lua 5.4"), "{row}");
}
