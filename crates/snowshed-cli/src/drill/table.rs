//! The outcome as text for a terminal.

use super::measure::MEASURES;
use super::outcome::{NAMES, Outcome};

pub fn render(outcome: &Outcome) -> String {
    let row = |label: &str, [plain, textbook, snowshed]: [String; 3]| {
        format!("{label:<40}{plain:>18}{textbook:>18}{snowshed:>11}")
    };
    let mut lines = vec![outcome.setting()];
    for scene in &outcome.scenes {
        lines.extend([String::new(), row(scene.title, NAMES.map(String::from))]);
        for measure in &MEASURES {
            let indent = if measure.is_part() { "    " } else { "  " };
            let comma = if measure.unit.is_empty() { "" } else { ", " };
            let label = format!("{indent}{}{comma}{}", measure.name, measure.unit);
            lines.push(row(&label, scene.figures().map(|figures| measure.show(figures))));
        }
        lines.extend(
            scene.concessions.iter().chain(&scene.notes()).map(|line| format!("  * {line}")),
        );
    }
    lines.join("\n") + "\n"
}
