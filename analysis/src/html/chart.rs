//! The geometry of the report's charts. The template draws them as SVG.

use serde::Serialize;

pub const WIDE: (f64, f64) = (900.0, 320.0);
pub const HALF: (f64, f64) = (440.0, 240.0);
const LEFT: f64 = 70.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 44.0;

/// The classes of the nth line. The style sheet has seven colours, and later lines are dashed.
pub fn line_class(index: usize) -> String {
    const COLOURS: usize = 7;
    format!("line c{}{}", index % COLOURS, if index < COLOURS { "" } else { " dashed" })
}

/// Maps values to the share of an axis's length.
pub struct Axis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From zero to `most`, with ticks at round multiples of a power of `base`.
    pub fn linear(most: f64, base: f64, label: impl Fn(f64) -> String) -> Self {
        let rough = (most / 5.0).max(1.0);
        let unit = base.powf(rough.log(base).floor());
        let step = [1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0].into_iter().find(|step| step * unit >= rough);
        let step = step.unwrap_or(base) * unit;
        let high = most.max(step);
        let ticks = (0..).map(|index| f64::from(index) * step).take_while(|&tick| tick <= high);
        Self { low: 0.0, high, is_logarithmic: false, ticks: ticks.map(|tick| (tick, label(tick))).collect() }
    }

    /// Between the powers of ten around `least` and `most`.
    pub fn logarithmic(least: f64, most: f64, label: impl Fn(f64) -> String) -> Self {
        let first = least.max(1.0).log10().floor() as i32;
        let last = (most.max(1.0).log10().ceil() as i32).max(first + 1);
        let ticks = (first..=last).map(|power| 10f64.powi(power)).map(|tick| (tick, label(tick))).collect();
        Self { low: 10f64.powi(first), high: 10f64.powi(last), is_logarithmic: true, ticks }
    }

    /// The values 0, 1, 2 and so on, with room for a bar at each. At most `most_ticks` are labelled, the last always.
    pub fn categories(labels: &[String], most_ticks: usize) -> Self {
        let all = labels.iter().enumerate().map(|(index, label)| (index as f64, label.clone()));
        let ticks = all.rev().step_by(labels.len().div_ceil(most_ticks).max(1)).collect();
        Self { low: -0.5, high: labels.len() as f64 - 0.5, is_logarithmic: false, ticks }
    }

    fn share(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.max(self.low).ln() } else { value };
        (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
    }
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    x_title: &'static str,
    width: f64,
    height: f64,
    left: f64,
    right: f64,
    bottom: f64,
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
    shapes: Vec<Shape>,
    #[serde(skip)]
    axes: (Axis, Axis),
}

#[derive(Serialize)]
struct Shape {
    /// Its classes in the style sheet.
    class: String,
    /// Shown under the pointer.
    label: String,
    points: String,
}

impl Chart {
    pub fn new(title: impl Into<String>, x_title: &'static str, (width, height): (f64, f64), x: Axis, y: Axis) -> Self {
        let (left, right, bottom) = (LEFT, width - RIGHT, height - BOTTOM);
        let (x_ticks, y_ticks, shapes) = Default::default();
        let mut chart = Self {
            title: title.into(),
            x_title,
            width,
            height,
            left,
            right,
            bottom,
            x_ticks,
            y_ticks,
            shapes,
            axes: (x, y),
        };
        chart.x_ticks = chart.axes.0.ticks.iter().map(|(value, label)| (chart.x(*value), label.clone())).collect();
        chart.y_ticks = chart.axes.1.ticks.iter().map(|(value, label)| (chart.y(*value), label.clone())).collect();
        chart
    }

    fn x(&self, value: f64) -> f64 {
        (self.left + self.axes.0.share(value) * (self.right - self.left)).round()
    }

    fn y(&self, value: f64) -> f64 {
        (self.bottom - self.axes.1.share(value) * (self.bottom - TOP)).round()
    }

    pub fn draw(&mut self, class: &str, label: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        let points: Vec<_> = points.into_iter().map(|(x, y)| format!("{},{}", self.x(x), self.y(y))).collect();
        self.shapes.push(Shape { class: class.into(), label: label.into(), points: points.join(" ") });
    }
}
