//! Which figures are shown, how, and when two of them are a tie.

use std::cmp::Ordering;

use super::figures::Figures;

/// Timed figures that differ by no more than this share are a tie.
const NOISE: f64 = 0.1;

/// A figure as the table and the report show it. Less is better in all of them.
pub struct Measure {
    pub name: &'static str,
    pub unit: &'static str,
    pub of: fn(&Figures) -> f64,
    kind: MeasureKind,
}

#[derive(PartialEq)]
enum MeasureKind {
    Count,
    /// It depends on timing, so a difference up to this, or up to `NOISE`, is a tie.
    Timed(f64),
    /// A part of the count above it, on which nobody wins.
    Part,
}

const fn measure(
    name: &'static str,
    unit: &'static str,
    kind: MeasureKind,
    of: fn(&Figures) -> f64,
) -> Measure {
    Measure { name, unit, of, kind }
}

pub static MEASURES: [Measure; 11] = [
    measure("peak origin load", "busy connections", MeasureKind::Timed(0.2), |of| of.peak_load),
    measure("peak query rate", "a second", MeasureKind::Count, |of| of.peak_queries_per_second),
    measure("peak concurrency", "", MeasureKind::Count, |of| of.peak_concurrency as f64),
    measure("queries", "", MeasureKind::Count, |of| of.queries as f64),
    measure("of those, in advance", "", MeasureKind::Part, |of| of.queries_in_advance as f64),
    measure("rows asked for", "", MeasureKind::Count, |of| of.rows as f64),
    measure("of those, in advance", "", MeasureKind::Part, |of| of.rows_in_advance as f64),
    measure("wrong or stale answers", "", MeasureKind::Count, |of| of.wrong as f64),
    measure("errors", "", MeasureKind::Count, |of| of.errors as f64),
    measure("p50 latency", "ms", MeasureKind::Timed(1.0), |of| of.p50_ms),
    measure("p99 latency", "ms", MeasureKind::Timed(1.0), |of| of.p99_ms),
];
pub static PEAK_LOAD: &Measure = &MEASURES[0];

impl Measure {
    pub fn is_part(&self) -> bool {
        self.kind == MeasureKind::Part
    }

    pub fn show(&self, figures: &Figures) -> String {
        match ((self.of)(figures), &self.kind) {
            (value @ ..100.0, MeasureKind::Timed(_)) => format!("{value:.1}"),
            (value, _) => count(value),
        }
    }

    /// `Less` if `one` is the better; `None` if this figure is no contest.
    pub fn compare(&self, one: &Figures, other: &Figures) -> Option<Ordering> {
        let (one, other) = ((self.of)(one), (self.of)(other));
        let slack = match self.kind {
            MeasureKind::Count => 0.0,
            MeasureKind::Timed(least) => least.max(NOISE * one.max(other)),
            MeasureKind::Part => return None,
        };
        Some(if (one - other).abs() <= slack { Ordering::Equal } else { one.total_cmp(&other) })
    }
}

/// A whole number, with commas.
pub fn count(number: f64) -> String {
    indicatif::HumanCount(number.round() as u64).to_string()
}
