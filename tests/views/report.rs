use serde_json::json;

use crate::browser::Browser;
use crate::lab::Lab;
use crate::traces::{AWKWARD, Text};

/// Over two seconds, `burst` comes and goes, while `index` and the awkward functions keep their blocks.
fn open(lab: &Lab, small_sites: usize) -> Option<Browser> {
    let mut text = Text::default();
    text.line("time ns=0");
    text.alloc(0, 4 << 20, &["index", "load", "main"]);
    for name in AWKWARD {
        text.alloc(0, 1 << 20, &[name, "main"]);
    }
    for number in 0..small_sites {
        text.alloc(0, 16, &[&format!("small_{number}")]);
    }
    let mut bursts = Vec::new();
    for step in 1..=20 {
        text.line(&format!("time ns={step}00000000"));
        if step <= 10 {
            bursts.push(text.alloc(0, 1 << 20, &["burst", "main"]));
        } else {
            text.line(&format!("free o{}", bursts.pop().unwrap()));
        }
    }
    text.save(lab, "it.txt");
    let outcome = lab.run("explain it.txt -a glibc --html report.html");
    assert_eq!(outcome.code, 0, "{outcome:#?}");
    Browser::open(lab, "report.html")
}

const FIRST_SITES: &str = "#sites tbody summary code";

#[test]
fn the_report_works_by_pointer_and_by_keyboard() {
    let lab = Lab::new();
    let Some(mut page) = open(&lab, 0) else { return };
    let has_frame = |page: &mut Browser, name| page.texts("#flame button").iter().any(|it| it.starts_with(name));
    assert_eq!(page.evaluate("document.querySelector('main > :first-child h1') !== null"), true);

    // The flame graph follows the chosen moment.
    page.click("#to-end");
    assert!(has_frame(&mut page, "index") && !has_frame(&mut page, "burst"));
    page.click("#to-peak");
    assert!(has_frame(&mut page, "burst") && page.text("#moment").ends_with("at the peak"));

    let ticks = |page: &mut Browser| page.texts("#timeline > text");
    let whole = ticks(&mut page);
    page.drag("#timeline", 0.4, 0.6);
    assert!(whole.contains(&"0 s".into()) && !ticks(&mut page).contains(&"0 s".into()));
    page.press("0");
    assert_eq!(ticks(&mut page), whole);
    page.press("+ +");
    assert_ne!(ticks(&mut page), whole);
    page.press("- - Home ArrowRight");
    assert_eq!((ticks(&mut page), page.evaluate("document.activeElement.ariaValueNow")), (whole, json!("1")));

    page.press("End Tab Tab ArrowDown ArrowDown");
    assert!(page.text("#flame-detail").starts_with("load: 4.0 MiB"), "{}", page.text("#flame-detail"));
    page.press("Enter");
    assert!(has_frame(&mut page, "index") && !has_frame(&mut page, "Vec<"));
    page.press("Escape");
    assert!(has_frame(&mut page, "Vec<"));

    page.click("[data-column=live]");
    assert_eq!(page.text(FIRST_SITES), "index");
    page.press("Enter");
    assert_eq!(page.text(FIRST_SITES), "burst");
    page.press("/ L o a d");
    assert_eq!((page.texts(FIRST_SITES), page.text("#sites tfoot th")), (vec!["index".into()], "1 of 17 match".into()));
    assert!(page.text("#flame .match").starts_with("load"));

    page.call(
        "Emulation.setDeviceMetricsOverride",
        json!({"width": 600, "height": 800, "deviceScaleFactor": 1, "mobile": false}),
    );
    assert_eq!(
        page.evaluate("new Promise(requestAnimationFrame).then(() => document.documentElement.scrollWidth <= 600)"),
        true
    );
}

#[test]
fn names_stay_text_and_many_sites_make_few_elements() {
    let lab = Lab::new();
    let Some(mut page) = open(&lab, 20_000) else { return };
    page.click("[data-column=live]");
    let names = page.texts(FIRST_SITES);
    assert!([0, 1, 2, 4, 5].iter().all(|&index| names.contains(&AWKWARD[index].into())), "{names:?}");
    assert_eq!(
        page.evaluate("[document.images.length, document.querySelectorAll('*').length < 2000]"),
        json!([0, true])
    );
    page.press("/ _ 1 9 9 9 9");
    assert_eq!(page.texts(FIRST_SITES), ["small_19999"]);
}

#[test]
fn a_trace_without_sites_or_times_still_has_its_charts() {
    let lab = Lab::new();
    lab.trace("it.txt", "alloc o1 size=3000000; alloc o2 size=8; free o2");
    assert_eq!(lab.run("explain it.txt -a glibc --html report.html").code, 0);
    let Some(mut page) = Browser::open(&lab, "report.html") else { return };
    page.click("#timeline");
    page.press("+ + + ArrowLeft End");
    assert!(page.texts("#flame button").len() > 1 && page.text("main").contains("--stacks"));
    assert!(!page.evaluate("document.querySelector('main').innerHTML").as_str().unwrap().contains("NaN"));
}
