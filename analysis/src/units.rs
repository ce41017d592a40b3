//! Figures as a person reads them.

pub fn seconds(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (scale, unit) = units.into_iter().find(|&(scale, _)| seconds >= scale * 0.9995).unwrap_or((1e-9, "ns"));
    format!("{} {unit}", three_digits(seconds / scale))
}

pub fn nanoseconds(nanoseconds: f64) -> String {
    if nanoseconds < 999.5 { format!("{nanoseconds:.0} ns") } else { seconds(nanoseconds / 1e9) }
}

pub fn bytes(bytes: f64) -> String {
    bytesize::ByteSize(bytes as u64).to_string()
}

pub fn count(count: f64) -> String {
    let units = [(1e9, " G"), (1e6, " M"), (1e3, " k")];
    match units.into_iter().find(|&(scale, _)| count >= scale * 0.9995) {
        Some((scale, unit)) => format!("{}{unit}", three_digits(count / scale)),
        None => format!("{count:.0}"),
    }
}

fn three_digits(value: f64) -> String {
    let decimals = [9.995, 99.95].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}
