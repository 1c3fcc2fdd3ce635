//! Origin load over time as an SVG that stands alone: one lane for each contender, on one scale. It
//! paints its own background, so it can be read on any page.

use maud::{Markup, PreEscaped, html};

use super::figures::Figures;
use super::measure::{MEASURES, PEAK_LOAD, count};
use super::meter::POOL;
use super::outcome::{NAMES, SceneOutcome};

pub const CLASSES: [&str; 3] = ["plain", "textbook", "snowshed"];
const WIDTH: f64 = 880.0;
const HEIGHT: f64 = 452.0;
const LEFT: f64 = 232.0;
const RIGHT: f64 = 852.0;
const TOP: f64 = 96.0;
const LANE: f64 = 88.0;
const GAP: f64 = 24.0;
const BOTTOM: f64 = TOP + 3.0 * LANE + 2.0 * GAP;

pub fn render(scene: &SceneOutcome) -> Markup {
    let span = scene.plain.load.len() as f64 * scene.step_seconds;
    let x = |second: f64| {
        tenth(LEFT + (second - scene.first_second).clamp(0.0, span) / span * (RIGHT - LEFT))
    };
    let seconds = (0..=(span + scene.first_second) as usize).step_by(span as usize / 12 + 1);
    let (start, event) = (x(0.0), x(scene.event_second));
    html! {
        svg.plot xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (WIDTH) " " (HEIGHT) }
            width=(WIDTH) height=(HEIGHT) role="img" {
            title { (scene.title) ". Origin load over time." }
            style { (PreEscaped(include_str!("plot.css"))) }
            rect.card x="0.5" y="0.5" width=(WIDTH - 1.0) height=(HEIGHT - 1.0) rx="10" {}
            text.title x="28" y="38" { (scene.title) }
            text.faint x="28" y="59" {
                "Busy database connections, out of " (POOL) ". Emulated cost for all three: "
                (scene.emulated_cost.query_ms) " ms a query and " (scene.emulated_cost.row_ms) " ms a row."
            }
            rect.set-up x=(LEFT) y=(TOP) width=(tenth(start - LEFT)) height=(BOTTOM - TOP) {}
            text.faint x=(LEFT) y=(TOP - 9.0) { "set-up" }
            @for (place, figures) in scene.figures().into_iter().enumerate() {
                g class=(CLASSES[place]) transform={ "translate(0 " (TOP + place as f64 * (LANE + GAP)) ")" } {
                    (lane(NAMES[place], figures))
                }
            }
            line.event x1=(event) x2=(event) y1=(TOP - 4.0) y2=(BOTTOM) {}
            text.middle x=(event) y=(TOP - 9.0) { (scene.event) }
            @for second in seconds {
                text.faint.middle x=(x(second as f64)) y=(BOTTOM + 22.0) { (second) " s" }
            }
        }
    }
}

fn lane(name: &str, figures: &Figures) -> Markup {
    let point = |(step, load): (usize, &f64)| {
        let x = LEFT + (step as f64 + 0.5) / figures.load.len() as f64 * (RIGHT - LEFT);
        format!("{x:.1},{:.1}", LANE * (1.0 - load / POOL as f64))
    };
    let points = figures.load.iter().enumerate().map(point).collect::<Vec<_>>().join(" ");
    let [.., p99] = &MEASURES;
    let (wrong, failed) = (count(figures.wrong as f64), count(figures.errors as f64));
    let (class, answers) = match (figures.wrong, figures.errors) {
        (0, 0) => ("faint", "every answer right".into()),
        (_, 0) => ("fault", format!("{wrong} wrong answers")),
        (0, _) => ("fault", format!("{failed} failed requests")),
        _ => ("fault", format!("{wrong} wrong, {failed} failed")),
    };
    html! {
        text.name x="28" y="14" { (name) }
        text x="28" y="43" { tspan.peak { (PEAK_LOAD.show(figures)) } tspan.faint dx="6" { "at peak" } }
        text.faint x="28" y="63" { (count(figures.queries as f64)) " queries, p99 " (p99.show(figures)) " ms" }
        text class=(class) x="28" y="81" { (answers) }
        @for (y, load) in [(0.0, POOL), (LANE, 0)] {
            line.grid x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
            text.faint.tick x=(RIGHT + 5.0) y=(y + 4.0) { (load) }
        }
        polygon.area points={ (LEFT) "," (LANE) " " (points) " " (RIGHT) "," (LANE) } {}
        polyline.curve points=(points) {}
    }
}

fn tenth(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}
