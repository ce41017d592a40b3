//! `tune` on traces and on programs. No test here depends on how fast the machine is.

mod lab;

use std::process::Command;

use lab::{Lab, outcome};
use serde_json::{Value, json};

/// The spaces of these tests are small, so the search ends long before that.
const TUNE: &str = "tune --json --time 1m";
const BOTH: &str = "[vary]\nLEFT = ['off', 'on']\nRIGHT = ['on']\nIDLE = ['1']";

fn lab(vary: &str) -> Lab {
    let lab = Lab::new();
    lab.manifest("mine.toml", "tunable.c", "", vary);
    lab.trace("it.txt", &Vec::from_iter((1..=300).map(|object| format!("alloc o{object} size=100"))).join(";"));
    lab
}

fn build(lab: &Lab, body: &str) {
    let includes = ["stdio", "stdlib", "string", "unistd"].map(|it| format!("#include <{it}.h>\n"));
    lab.write("app.c", format!("{}int main(void) {{ {body} }}", includes.concat()));
    let built = outcome(Command::new("cc").args(["app.c", "-o", "app"]).current_dir(lab.path("")));
    assert_eq!(built.code, 0, "{}", built.stderr);
}

fn run_line(lab: &Lab, best: &Value) -> String {
    outcome(Command::new("sh").args(["-c", best["apply"].as_str().unwrap()]).current_dir(lab.path(""))).stdout
}

#[test]
fn it_finds_settings_that_only_help_together_and_adds_no_idle_one() {
    let outcome = lab(BOTH).run(&format!("{TUNE} it.txt -a mine.toml --for memory"));
    let (result, expected) = (outcome.json(), json!([0, "mine", {"LEFT": "on", "RIGHT": "on"}, false, 12]));
    let best = &result["best"];
    assert_eq!(json!([outcome.code, best["name"], best["env"], best["confirmed"], result["tried"]]), expected);
}

#[test]
fn each_goal_has_its_winner_and_shows_the_other_s() {
    let lab = lab("");
    lab.manifest("mine.toml", "tunable.c", "slow", "[vary]\nWAY = ['quick']");
    for (goal, best, other) in
        [("time", json!({"WAY": "quick"}), json!({})), ("memory", json!({}), json!({"WAY": "quick"}))]
    {
        let result = lab.run(&format!("{TUNE} it.txt -a mine.toml --for {goal}")).json();
        let shown = Vec::from_iter(result["variants"].as_array().unwrap().iter().map(|it| it["env"].clone()));
        assert!(result["best"]["env"] == best && shown == [best, other], "{result}");
    }
}

#[test]
fn settings_without_effect_are_never_advised() {
    let lab = lab("[vary]\nIDLE = ['1', '2', '3', '4']");
    let result = lab.run(&format!("{TUNE} it.txt -a mine.toml --for memory")).json();
    assert_eq!(json!([result["best"]["env"], result["tried"]]), json!([{}, 5]));
}

#[test]
fn a_setting_that_breaks_the_allocator_is_reported_and_does_not_win() {
    let lab = lab("[vary]\nLEFT = ['on']\nRIGHT = ['on']\nWAY = ['overlapping']");
    let outcome = lab.run(&format!("{TUNE} it.txt -a mine.toml --for memory"));
    let result = outcome.json();
    assert_eq!(json!([outcome.code, result["best"]["env"]]), json!([1, {"LEFT": "on", "RIGHT": "on"}]));
    assert_eq!(result["failures"][0]["env"]["WAY"], "overlapping");
}

#[test]
fn real_runs_confirm_or_overrule_the_replay() {
    let lab = lab("[vary]\nLEFT = ['on']\nRIGHT = ['on']");
    let tune = |more: &str| {
        build(&lab, &format!("for (int i = 0; i < 500; i++) memset(malloc(100), 1, 100); {more} usleep(200000);"));
        lab.run(&format!("{TUNE} -a mine.toml --for memory -- ./app")).json()["best"].take()
    };
    let best = tune(r#"printf("%s", getenv("LEFT") ?: "");"#);
    assert!(best["confirmed"] == true && run_line(&lab, &best) == "on", "{best}");

    // Neither is in the trace, which was recorded without the setting.
    for trouble in ["abort()", "memset(malloc(50 << 20), 1, 50 << 20)"] {
        let best = tune(&format!(r#"if (getenv("LEFT")) {trouble};"#));
        assert_eq!(json!([best["env"], best["confirmed"]]), json!([{}, false]), "{best}");
    }
}

#[test]
fn installed_allocators_are_made_to_give_back_a_burst() {
    let lab = Lab::new();
    build(
        &lab,
        r#"static void *burst[8000]; char line[100];
        for (int i = 0; i < 8000; i++) burst[i] = memset(malloc(8000), 1, 8000);
        for (int i = 0; i < 8000; i++) free(burst[i]);
        for (int i = 0; i < 30; i++) usleep(10000), free(malloc(50));
        FILE *status = fopen("/proc/self/status", "r");
        while (fgets(line, sizeof line, status)) if (!strncmp(line, "RssAnon:", 8)) printf("%d", atoi(line + 8));"#,
    );
    for name in ["jemalloc", "tcmalloc"].into_iter().filter(|name| lab.has_allocator(name)) {
        let best =
            lab.run(&format!("tune --json --time 0s --no-confirm --for memory -a {name} -- ./app")).json()["best"]
                .take();
        assert!(run_line(&lab, &best).parse::<u64>().unwrap() < 30_000, "{best}");
    }
}

#[test]
fn an_allocator_without_known_settings_is_bad_input() {
    let outcome = lab("").run("tune it.txt -a mine.toml");
    assert!(outcome.code == 2 && outcome.stderr.contains("[vary]"), "{outcome:#?}");
}
