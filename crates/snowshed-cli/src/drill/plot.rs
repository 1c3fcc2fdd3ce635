//! Origin load over time as an SVG that stands alone: one lane for each contender, on one scale. It
//! paints its own background, so it can be read on any page.

use maud::{Markup, PreEscaped, html};

use super::figures::Figures;
use super::measure::{MEASURES, PEAK_LOAD, count};
use super::meter::POOL;
use super::outcome::{NAMES, SceneOutcome};

pub const CLASSES: [&str; 3] = ["plain", "textbook", "snowshed"];

/// Where the parts of a plot go.
pub struct Layout {
    width: f64,
    margin: f64,
    /// The edges of the lanes, and the top of the first.
    left: f64,
    right: f64,
    top: f64,
    lane_height: f64,
    /// From the top of one lane to the top of the next.
    lane_step: f64,
    title_size: u8,
    /// Where the second line under the title starts.
    cost: [f64; 2],
    /// From the first lane's top, the line that names the set-up and the event.
    captions: f64,
    /// The labels of the time axis, at most.
    ticks: usize,
    /// From a lane's top, where its labels start: the name, the peak, the queries and the answers.
    labels: [[f64; 2]; 4],
}

/// With each lane's labels to its left.
pub const WIDE: Layout = Layout {
    width: 880.0,
    margin: 28.0,
    left: 232.0,
    right: 852.0,
    top: 96.0,
    lane_height: 88.0,
    lane_step: 112.0,
    title_size: 19,
    cost: [290.0, 59.0],
    captions: -9.0,
    ticks: 12,
    labels: [[28.0, 14.0], [28.0, 43.0], [28.0, 63.0], [28.0, 81.0]],
};

/// For a phone, with each lane's labels above it.
pub const NARROW: Layout = Layout {
    width: 370.0,
    margin: 12.0,
    left: 12.0,
    right: 344.0,
    top: 168.0,
    lane_height: 64.0,
    lane_step: 148.0,
    title_size: 15,
    cost: [12.0, 77.0],
    captions: 400.0,
    ticks: 6,
    labels: [[12.0, -48.0], [204.0, -48.0], [12.0, -29.0], [12.0, -11.0]],
};

pub fn render(scene: &SceneOutcome, layout: &Layout) -> Markup {
    let &Layout { width, margin, left, right, top, lane_height, lane_step, cost, .. } = layout;
    let lane_top = |place: usize| top + place as f64 * lane_step;
    let bottom = lane_top(2) + lane_height;
    let (axis, captions) = (bottom + 22.0, top + layout.captions);
    let height = axis.max(captions) + 22.0;
    let span = scene.plain.load.len() as f64 * scene.step_seconds;
    let x = |second: f64| {
        tenth(left + (second - scene.first_second).clamp(0.0, span) / span * (right - left))
    };
    let seconds =
        (0..=(span + scene.first_second) as usize).step_by(span as usize / layout.ticks + 1);
    let (start, event) = (x(0.0), x(scene.event_second));
    html! {
        svg.plot xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (width) " " (height) }
            width=(width) height=(height) role="img" {
            title { (scene.title) ". Origin load over time." }
            style { (PreEscaped(include_str!("plot.css"))) }
            rect.card x="0.5" y="0.5" width=(width - 1.0) height=(height - 1.0) rx="10" {}
            text.title x=(margin) y="38" font-size=(layout.title_size) { (scene.title) }
            text.faint x=(margin) y="59" { "Busy database connections, out of " (POOL) "." }
            text.faint x=(cost[0]) y=(cost[1]) {
                "Emulated cost: " (scene.emulated_cost.query_ms) " ms a query, "
                (scene.emulated_cost.row_ms) " ms a row."
            }
            text.faint x=(left) y=(captions) { "set-up" }
            @for (place, figures) in scene.figures().into_iter().enumerate() {
                g class=(CLASSES[place]) transform={ "translate(0 " (lane_top(place)) ")" } {
                    rect.set-up x=(left) width=(tenth(start - left)) height=(lane_height) {}
                    (lane(NAMES[place], figures, layout))
                    line.event x1=(event) x2=(event) y1="-4" y2=(lane_height) {}
                }
            }
            text.middle x=(event) y=(captions) { (scene.event) }
            @for second in seconds {
                text.faint.middle x=(x(second as f64)) y=(axis) { (second) " s" }
            }
        }
    }
}

fn lane(name: &str, figures: &Figures, layout: &Layout) -> Markup {
    let &Layout {
        left,
        right,
        lane_height,
        labels: [at_name, at_peak, at_queries, at_answers],
        ..
    } = layout;
    let point = |(step, load): (usize, &f64)| {
        let x = left + (step as f64 + 0.5) / figures.load.len() as f64 * (right - left);
        format!("{x:.1},{:.1}", lane_height * (1.0 - load / POOL as f64))
    };
    let points = figures.load.iter().enumerate().map(point).collect::<Vec<_>>().join(" ");
    let [.., p99] = &MEASURES;
    let queries = if figures.queries == 1 { "query" } else { "queries" };
    let (wrong, failed) = (count(figures.wrong as f64), count(figures.errors as f64));
    let (class, answers) = match (figures.wrong, figures.errors) {
        (0, 0) => ("faint", "every answer right".into()),
        (_, 0) => ("fault", format!("{wrong} wrong answers")),
        (0, _) => ("fault", format!("{failed} failed requests")),
        _ => ("fault", format!("{wrong} wrong, {failed} failed")),
    };
    html! {
        text.name x=(at_name[0]) y=(at_name[1]) { (name) }
        text x=(at_peak[0]) y=(at_peak[1]) { tspan.peak { (PEAK_LOAD.show(figures)) } tspan.faint dx="6" { "at peak" } }
        text.faint x=(at_queries[0]) y=(at_queries[1]) { (count(figures.queries as f64)) " " (queries) ", p99 " (p99.show(figures)) " ms" }
        text class=(class) x=(at_answers[0]) y=(at_answers[1]) { (answers) }
        @for (y, load) in [(0.0, POOL), (lane_height, 0)] {
            line.grid x1=(left) x2=(right) y1=(y) y2=(y) {}
            text.faint.tick x=(right + 5.0) y=(y + 4.0) { (load) }
        }
        polygon.area points={ (left) "," (lane_height) " " (points) " " (right) "," (lane_height) } {}
        polyline.curve points=(points) {}
    }
}

fn tenth(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}
