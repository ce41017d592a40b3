//! The kit that all reports share. A report is one page, which needs no other file and no network.

pub mod chart;

use minijinja::{Environment, UndefinedBehavior};

/// Renders a page that may use the macros and the style sheet of `parts.html`.
pub fn fill(template: &str, values: impl serde::Serialize) -> String {
    let source = [include_str!("parts.html"), template].concat();
    let mut engine = Environment::new();
    engine.set_undefined_behavior(UndefinedBehavior::Strict);
    // The name's ending turns escaping on.
    engine.render_named_str("report.html", &source, values).expect("the template fits its values")
}
