//! Collector events in both forms, and under the validator.

use lmatrace::*;

const TEXT: &str = include_str!("golden/collector.txt");
const BINARY: &[u8] = include_bytes!("golden/collector.lmat");

fn parse(lines: &str) -> Result<Trace, Error> {
    Trace::from_bytes(format!("LMA-TRACE/1\n{}\nfinish\n", lines.replace(';', "\n")).as_bytes())
}

#[test]
fn the_golden_files_pin_both_forms() {
    assert_eq!(str::from_utf8(&Trace::from_bytes(BINARY).unwrap().to_bytes(Form::Text)).unwrap(), TEXT);
    assert_eq!(Trace::from_bytes(TEXT.as_bytes()).unwrap().to_bytes(Form::Binary), BINARY);
}

#[test]
fn ways_refusals_and_parameters_survive_both_forms() {
    let lines = "new o1 slots=1 size=4294967295 form=255 rooted way=31;root o1 way=1;store o1 slot=0 target=o1 way=2;\
                 finalizer o1 resurrects way=3;refuse;refuse skip=4294967295 count=65535 every=2 lasting;\
                 tune parameter=255 value=7";
    let trace = parse(&format!("profile collector; {lines}")).unwrap();
    let text = String::from_utf8(Trace::from_bytes(&trace.to_bytes(Form::Binary)).unwrap().to_bytes(Form::Text));
    assert!(text.as_ref().unwrap().contains(&lines.replace(';', "\nt0 ")), "{text:?}");
}

#[test]
fn what_breaks_a_rule_is_refused_with_its_cause() {
    assert!(parse("new o1").unwrap_err().to_string().contains("needs `profile collector`"));
    for (lines, expected) in [
        ("alloc o1 size=1", "no meaning under"),
        ("new o0", "stands for null"),
        ("new o1; new o1", "o1 is already live"),
        ("new o1 slots=1; store o1 slot=0 target=o2", "o2 is not live"),
        ("new o1 slots=1; load o1 slot=1", "no such slot"),
        ("new o1 slots=2; copy o1 slot=1 source=o1 from=0 count=2", "past the last slot"),
        ("new o1 slots=2; copy o1 slot=0 source=null from=0 count=1", "o0 is not live"),
        ("new o1 slots=3 hold=ephemeron", "two slots"),
        ("new o1 hold=ephemeron; weak o1", "stays one"),
        ("new o1 size=7; decoy o1 target=o1", "8 bytes"),
        ("new o1; t1 root o1 after=t0", "has not published"),
        ("new o1 slots=65536", "not a valid slots"),
        ("new o1 way=32", "up to 31"),
        ("refuse every=0", "at least 1"),
        ("collect", "minor or full is missing"),
    ] {
        let error = parse(&format!("profile collector; {lines}")).unwrap_err().to_string();
        assert!(error.contains(expected), "{lines}: {error}");
    }
}

#[test]
fn edits_follow_both_objects_of_an_event() {
    let stores = "store o7 slot=0 target=o5; store o7 slot=0 target=o9";
    let mut trace = parse(&format!("profile collector; new o5; new o9; new o7 slots=1; {stores}")).unwrap();
    trace.events.remove(0);
    trace.repair();
    trace.renumber();
    assert_eq!(trace, parse("profile collector; new o1; new o2 slots=1; store o2 slot=0 target=o1").unwrap());
}
