//! Rows of the Markdown table. A ratio says how many times better snowshed did, so more is better.

use std::fmt::{self, Display};

pub const HEADER: &str =
    "| What | snowshed | Peer | Ratio | Target | Result |\n|---|---|---|---|---|---|";

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    PerSecond,
    Bytes,
    Bits,
    Count,
    /// A share of which less is better.
    Share,
    HitRatio,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let scaled = |steps: &[(f64, &str)]| {
            let fitting = steps.iter().rfind(|(size, _)| value.abs() >= *size);
            let (size, name) = fitting.unwrap_or(&steps[0]);
            format!("{}{name}", digits(value / size))
        };
        match self {
            Self::Seconds => scaled(&[(1e-9, " ns"), (1e-6, " µs"), (1e-3, " ms"), (1.0, " s")]),
            Self::PerSecond => scaled(&[(1.0, "/s"), (1e3, "k/s"), (1e6, "M/s")]),
            Self::Bytes => scaled(&[(1.0, " B"), (1e3, " kB"), (1e6, " MB"), (1e9, " GB")]),
            Self::Bits => format!("{} bits", digits(value)),
            Self::Count => digits(value),
            Self::Share | Self::HitRatio => format!("{}%", digits(value * 100.0)),
        }
    }
}

/// Three significant digits, but all of a whole number's.
fn digits(value: f64) -> String {
    let whole = (value - value.round()).abs() < 1e-9;
    let decimals = if whole { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.0$}", decimals as usize)
}

#[must_use]
pub struct Row {
    what: String,
    unit: Unit,
    ours: f64,
    peer: Option<(String, f64)>,
    /// The target in words, and whether it is met.
    target: Option<(String, bool)>,
}

impl Row {
    pub fn new(what: impl Display, unit: Unit, ours: f64) -> Self {
        Self { what: what.to_string(), unit, ours, peer: None, target: None }
    }

    pub fn beside(self, peer: impl Display, theirs: f64) -> Self {
        Self { peer: Some((peer.to_string(), theirs)), ..self }
    }

    /// Sets the target, if there is one, to a ratio to the peer.
    pub fn times(self, least: impl Into<Option<f64>>) -> Self {
        let Some(least) = least.into() else { return self };
        let met = self.ratio().is_some_and(|ratio| ratio >= least);
        self.target(format!("{least}x"), met)
    }

    pub fn at_most(self, most: impl Into<Option<f64>>) -> Self {
        let Some(most) = most.into() else { return self };
        let (words, met) = (format!("≤ {}", self.unit.show(most)), self.ours <= most);
        self.target(words, met)
    }

    pub fn at_least(self, least: impl Into<Option<f64>>) -> Self {
        let Some(least) = least.into() else { return self };
        let (words, met) = (format!("≥ {}", self.unit.show(least)), self.ours >= least);
        self.target(words, met)
    }

    pub fn target(self, words: impl Display, met: bool) -> Self {
        Self { target: Some((words.to_string(), met)), ..self }
    }

    pub fn print(self) {
        println!("{self}");
    }

    fn ratio(&self) -> Option<f64> {
        let (_, theirs) = self.peer.as_ref()?;
        let ratio = match self.unit {
            Unit::PerSecond | Unit::HitRatio => self.ours / theirs,
            _ => theirs / self.ours,
        };
        ratio.is_finite().then_some(ratio)
    }
}

impl Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, ours) = (&self.what, self.unit.show(self.ours));
        let peer = self.peer.as_ref();
        let peer =
            peer.map_or(String::new(), |(name, it)| format!("{name}: {}", self.unit.show(*it)));
        let ratio = self.ratio().map_or(String::new(), |ratio| digits(ratio) + "x");
        let (target, result) = match &self.target {
            Some((words, met)) => (words.as_str(), if *met { "met" } else { "**missed**" }),
            None => ("", ""),
        };
        write!(out, "| {what} | {ours} | {peer} | {ratio} | {target} | {result} |")
    }
}
