//! Races that a search finds, and their reduction.

use serde_json::json;

use crate::lab::Lab;
use crate::{STRESS, fuzz};

#[test]
fn a_race_in_a_long_round_with_many_preemptions_is_reduced_to_a_few_calls() {
    let lab = Lab::new();
    // The lock is tested and taken in two steps, and only the threads that meet inside it get one block twice.
    lab.write(
        "it.c",
        "#include <stdatomic.h>
        #include <stdlib.h>
        static atomic_int lock, calls;
        static char *latest;
        void *it_malloc(size_t size) {
            calls++;
            while (lock) {}
            if (lock++) return latest;
            char *block = latest = malloc(size);
            calls++;
            lock = 0;
            return block;
        }
        void it_free(void *block) { calls++; free(block); }",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'\n[contract]\nreclaims = false\nfork = false");
    let others = "plain,long,threads,controlled,brief_controlled,contention,lifetimes,crowds,large_blocks,\
        large_heaps,aged,brief_aged,aged_threads,plain_long";
    let finding = &fuzz(&lab, &format!("-a it.toml --max-findings 1 --without {others},{STRESS}"))["findings"][0];
    assert_eq!(finding["found_by"][0], "controlled_stress", "{finding}");
    assert!(finding["calls"].as_u64() <= Some(8) && finding["reproduced"] == finding["runs"], "{finding}");
}

#[test]
fn a_missing_acquire_or_release_is_found_and_sound_lock_free_code_passes() {
    let lab = Lab::new();
    let manifest = |release: &str, acquire: &str, more: &str| {
        let flags = format!("'-DRELEASE=memory_order_{release}', '-DACQUIRE=memory_order_{acquire}', '-D{more}'");
        let contract = "[contract]\nreclaims = false\nmax_size = 256\nmax_align = 256";
        lab.manifest("it.toml", "ordered.c", "", &format!("prefix = 'it_'\ncflags = [{flags}]\n{contract}"));
    };
    for (release, acquire) in [("relaxed", "acquire"), ("release", "relaxed")] {
        manifest(release, acquire, "PLAIN");
        let finding = fuzz(&lab, &format!("-a it.toml --max-findings 1 -o {release}"))["findings"][0].take();
        assert!(
            finding["detail"]["seen"].as_str().unwrap().contains("into it_malloc on: an atomic lacks"),
            "{finding}"
        );
        let trace = finding["trace"].as_str().unwrap();
        assert!(lab.read(trace).contains("kind=stale_read"));
        for (release, acquire, more) in [("release", "acquire", "PLAIN"), ("relaxed", "relaxed", "FENCES")] {
            manifest(release, acquire, more);
            let again = lab.run(&format!("replay {trace} -a it.toml"));
            assert!(again.code == 0 || again.stdout.contains("no longer applies"), "{more}: {again:?}");
        }
    }
    for (release, acquire, more) in [("release", "acquire", "PLAIN"), ("relaxed", "relaxed", "ASSEMBLY")] {
        manifest(release, acquire, more);
        let outcome = lab.run("fuzz -a it.toml --time 2s --jobs 1 --no-faults --json").json();
        assert_eq!(outcome["findings"], json!([]), "{more}");
    }
    // The main thread gets the memory in which one that has exited had its thread-local data.
    manifest("release", "acquire", "PLAIN");
    let first =
        "t1 alloc o1 size=0; t1 alloc o2 size=0; t1 free o2; t1 alloc o3 size=1; t1 free o3; t1 free o1; t1 detach";
    let stale = "preempt function=it_malloc line=+3 kind=stale_read; alloc o5 size=0; alloc o6 size=0";
    lab.trace("heir.txt", &format!("concurrency controlled; attach; {first}; t2 alloc o4 size=1; {stale}"));
    assert_eq!(lab.run("replay heir.txt -a it.toml").code, 0);
}

/// Starts from these traces, with no time to search. Gives each finding's signature, and the others with its cause.
#[test]
fn a_race_that_takes_two_preemptions_of_one_call_is_found() {
    let lab = Lab::new();
    lab.write(
        "it.c",
        "#include <stdlib.h>
        static _Atomic int calls;
        void *it_malloc(size_t size) {
            int first = calls;
            int second = calls;
            if (first != second && second != calls)
                abort();
            calls++;
            return malloc(size);
        }
        void it_free(void *block) { free(block); }",
    );
    lab.write("it.toml", "sources = ['it.c']\nprefix = 'it_'\n[contract]\nreclaims = false");
    let trace = fuzz(&lab, "-a it.toml --max-findings 1")["findings"][0]["trace"].as_str().unwrap().to_owned();
    let text = lab.read(&trace);
    let stops: Vec<_> = text.lines().map(|line| line.contains(" preempt ")).collect();
    assert!(stops.windows(2).any(|pair| pair == [true; 2]), "{text}");
    assert_eq!(lab.run(&format!("replay {trace} -a it.toml")).code, 1);

    lab.trace("calls.txt", "concurrency controlled; alloc o1 size=8; t1 alloc o2 size=8; t1 alloc o3 size=8");
    let explore = |bound| lab.run(&format!("explore schedules calls.txt -a it.toml --bound {bound}")).code;
    assert_eq!([1, 2].map(explore), [0, 1]);
    let stops = "preempt function=it_malloc line=+1 kind=load;".repeat(4);
    lab.trace("many.txt", &format!("concurrency controlled; {stops} alloc o1 size=8"));
    assert_eq!(lab.run("replay many.txt -a it.toml --json").json()["status"], "UNSUPPORTED");
}
