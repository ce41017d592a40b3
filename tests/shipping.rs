//! Completions, man pages and packages, and the binary away from its checkout.

mod lab;

use std::path::Path;
use std::process::Command;

use lab::{Lab, is_there, outcome};

fn verbs(lab: &Lab) -> Vec<String> {
    let help = lab.run("--help").stdout;
    let listing = help.lines().skip_while(|&line| line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listing.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name)).map(str::to_owned).collect()
}

#[test]
fn ctrl_c_leaves_no_half_written_output() {
    use std::io::Write;
    let lab = Lab::new();
    let mut child = lab.command("convert /dev/stdin -o out.lmat").stdin(std::process::Stdio::piped()).spawn().unwrap();
    let (mut input, files) = (child.stdin.take().unwrap(), || lab.path("").read_dir().unwrap().count());
    input.write_all(b"LMA-TRACE/1\n").unwrap();
    while files() == 0 {
        input.write_all(b"free null\n").unwrap();
    }
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::INT).unwrap();
    assert_eq!((child.wait().unwrap().code(), files()), (None, 0));
}

#[test]
fn the_examples_of_the_walk_throughs_give_what_the_page_says() {
    let (lab, examples) = (Lab::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/docs/examples"));
    let mut compiler = Command::new("cc");
    compiler.args(["-g", &format!("{examples}/service.c"), "-o", "service"]).current_dir(lab.path(""));
    assert!(compiler.status().unwrap().success());
    let answer = lab.run("explain --json -- ./service").json();
    assert!(
        answer["cause"] == "fragmentation" && answer["culprit"]["frames"][0]["function"] == "take_note",
        "{answer}"
    );

    std::fs::copy(format!("{examples}/heap/heap.c"), lab.path("heap.c")).unwrap();
    assert_eq!(lab.run("init").code, 0);
    let found = lab.run("fuzz -a lma-lab.toml --max-findings 1 --time 10m --jobs 1 --json").json();
    assert_eq!(found["findings"][0]["signature"], "impossible_size:calloc");
}

#[test]
fn bash_completes_commands_options_and_values() {
    let lab = Lab::new();
    lab.write("script", lab.run("completions bash").stdout);
    let complete = |line: &str| {
        let call = r#"source ./script; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _lma__lab lma-lab "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
        let mut bash = Command::new("bash");
        outcome(bash.args(["-c", call, "bash", "lma-lab"]).args(line.split(' ')).current_dir(lab.path(""))).stdout
    };
    assert_eq!(complete("fu"), "fuzz\n");
    assert_eq!(complete("compare --ht"), "--html\n");
    assert_eq!(complete("replay --binding "), "dynamic static\n");
    assert_eq!(complete("corpus pro"), "promote\n");
}

#[test]
fn each_command_has_a_man_page() {
    let lab = Lab::new();
    assert_eq!(lab.run("man -o pages/man1").code, 0);
    let verbs = verbs(&lab);
    assert!(verbs.len() > 15, "{verbs:?}");
    for verb in verbs {
        assert!(lab.read("pages/man1/lma-lab.1").contains(&format!("lma\\-lab\\-{verb}(1)")), "{verb}");
        assert!(lab.read(&format!("pages/man1/lma-lab-{verb}.1")).contains("Example"), "{verb}");
    }
}

#[test]
fn the_tarball_and_the_deb_hold_a_binary_that_works_by_itself() {
    let has = |tool| is_there(tool, Command::new(tool).arg("--version").output().is_ok());
    if !has("dpkg-shlibdeps") || !has("jq") {
        return;
    }
    let lab = Lab::new();
    let shell = |script: &str| {
        let done = outcome(Command::new("sh").args(["-ec", script]).current_dir(lab.path("")));
        assert_eq!(done.code, 0, "{script}: {done:#?}");
        done.stdout
    };
    let mut build = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("packaging/build.sh"));
    let built = outcome(build.args(["dist", env!("CARGO_BIN_EXE_lma-lab")]).current_dir(lab.path("")));
    assert_eq!(built.code, 0, "{built:#?}");
    shell("mkdir tar; tar -C tar --strip-components 1 -xf dist/*.tar.gz; dpkg-deb -x dist/*.deb deb");
    assert!(shell("dpkg-deb -f dist/*.deb Depends").contains("libc6 (>= "));

    for prefix in ["tar", "deb/usr"] {
        for file in ["include/lma_port.h", "share/man/man1/lma-lab.1.gz", "share/bash-completion/completions/lma-lab"] {
            assert!(lab.path(prefix).join(file).is_file(), "{prefix}/{file}");
        }
        assert!(lab.read(&format!("{prefix}/share/doc/lma-lab/LICENSES-THIRD-PARTY")).contains("Zstandard"));
        let bare = format!("env -i {prefix}/bin/lma-lab");
        let replayed = shell(&format!("{bare} record -o it.lmat -- /bin/ls; {bare} replay it.lmat -a glibc"));
        assert!(replayed.contains("PASS glibc"), "{replayed}");
    }
}

#[test]
fn a_cache_that_cannot_be_written_names_the_way_out() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "", "");
    lab.write("file", "");
    let blocked = outcome(lab.command("allocators it.toml").env_remove("XDG_CACHE_HOME").env("HOME", lab.path("file")));
    assert!(blocked.code == 3 && blocked.stdout.contains("set XDG_CACHE_HOME"), "{blocked:#?}");
}

#[test]
fn a_reader_that_has_gone_does_not_turn_a_failure_into_a_pass() {
    let lab = Lab::new();
    lab.manifest("it.toml", "broken.c", "ignores_alignment", "");
    lab.trace("it.txt", "alloc o1 size=8 align=4096; alloc o2 size=8 align=4096");
    for (words, code) in [("replay it.txt -a it.toml", 1), ("replay it.txt -a glibc", 0), ("dump it.txt", 0)] {
        let (_, writer) = std::io::pipe().unwrap();
        assert_eq!(outcome(lab.command(words).stdout(writer)).code, code, "{words}");
    }
}
