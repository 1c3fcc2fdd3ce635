//! The outcome as one HTML page that loads nothing else. Every claim in it is worked out from the figures.

use std::cmp::Ordering;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::baseline::{JITTER, POLL};
use super::figures::{Figures, STEP, WINDOW};
use super::measure::{MEASURES, Measure, PEAK_LOAD, count};
use super::meter::{POOL, POOL_WAIT};
use super::outcome::{NAMES, Outcome, SNOWSHED, SceneOutcome};
use super::plot::{self, CLASSES};
use super::workload::DEADLINE;

pub fn render(outcome: &Outcome) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "snowshed drill" }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body {
                div.brand { "snowshed drill " small { (outcome.started.strftime("%F %R UTC")) } }
                h1 { "What reached the database" }
                p.lead { (headline(outcome)) }
                p.faint { (outcome.setting()) }
                (summary(outcome))
                @for scene in &outcome.scenes { (section(scene)) }
                (method(outcome))
            }
        }
    };
    page.into_string()
}

fn headline(outcome: &Outcome) -> String {
    let against_the_better = |scene: &SceneOutcome| {
        let baselines = [&scene.plain, &scene.textbook];
        baselines.map(|baseline| PEAK_LOAD.compare(&scene.snowshed, baseline)).into_iter().max()?
    };
    let scenes = |ordering| {
        outcome.scenes.iter().filter(|scene| against_the_better(scene) == Some(ordering)).count()
    };
    let mut text = format!(
        "snowshed had the lowest peak load in {} of {} scenes",
        scenes(Ordering::Less),
        outcome.scenes.len()
    );
    for (ordering, verb) in [(Ordering::Equal, "tied"), (Ordering::Greater, "was beaten")] {
        if scenes(ordering) > 0 {
            text += &format!(", {verb} in {}", scenes(ordering));
        }
    }
    let wrong = count(outcome.total(SNOWSHED, |of| of.wrong) as f64);
    let requests = count(outcome.total(SNOWSHED, |of| of.requests) as f64);
    format!("{text}, and gave {wrong} wrong answers to {requests} requests.")
}

fn summary(outcome: &Outcome) -> Markup {
    let total = |label: &str, of: fn(&Figures) -> u64| {
        html! { tr { th { (label) " " small { "in all" } } @for place in 0..3 { td { (count(outcome.total(place, of) as f64)) } } } }
    };
    html! {
        div.panel { table {
            (head(html! { "Peak load " small { "busy connections, of " (POOL) } }))
            tbody {
                @for scene in &outcome.scenes {
                    tr {
                        th { a href={ "#" (scene.name) } { (scene.title) } }
                        @for (place, figures) in scene.figures().into_iter().enumerate() {
                            td.(CLASSES[place]).best[is_best(PEAK_LOAD, scene, place)] {
                                (PEAK_LOAD.show(figures))
                                div.bar { div style=(format!("width:{:.1}%", figures.peak_load / POOL as f64 * 100.0)) {} }
                            }
                        }
                    }
                }
                (total("Queries", |of| of.queries))
                (total("Rows asked for", |of| of.rows))
                (total("Wrong or stale answers", |of| of.wrong))
                (total("Errors", |of| of.errors))
            }
        } }
    }
}

fn section(scene: &SceneOutcome) -> Markup {
    html! {
        section id=(scene.name) {
            div.wide { (plot::render(scene, &plot::WIDE)) }
            div.narrow { (plot::render(scene, &plot::NARROW)) }
            div.panel { p { (scene.story) } table {
                (head(html! { small { "Less is better; a clear winner is in bold" } }))
                tbody {
                    @for measure in &MEASURES {
                        tr.part[measure.is_part()] {
                            th { (measure.name) " " small { (measure.unit) } }
                            @for (place, figures) in scene.figures().into_iter().enumerate() {
                                td.(CLASSES[place]).best[is_best(measure, scene, place)] { (measure.show(figures)) }
                            }
                        }
                    }
                }
            } ul {
                @for concession in &scene.concessions { li { (concession) } }
                @for note in scene.notes() { li.faint { (note) } }
            } }
        }
    }
}

fn head(corner: Markup) -> Markup {
    html! { thead { tr { th { (corner) } @for (name, class) in NAMES.iter().zip(CLASSES) { th class=(class) { (name) } } } } }
}

fn is_best(measure: &Measure, scene: &SceneOutcome, place: usize) -> bool {
    let all = scene.figures();
    let beats = |other: usize| measure.compare(all[place], all[other % 3]) == Some(Ordering::Less);
    beats(place + 1) && beats(place + 2)
}

fn method(outcome: &Outcome) -> Markup {
    html! {
        section {
            h2 { "How it was measured" }
            ul {
                li { strong { "Plain cache-aside" } " reads the cache, and on a miss runs the query and stores the row." }
                li {
                    strong { "The textbook remedy" } " adds, in every scene, a SETNX lock polled every "
                    (POLL.as_millis()) " ms, cached absence, and expiry spread at random over "
                    (JITTER * 100.0) "% of the ttl. Like the plain one, it has no tier of its own in front \
                    of the store, and loads one key for each request."
                }
                li {
                    strong { "snowshed" } " has the same ttl, a filter in the penetration scene, a \
                    scheduled cutover at midnight, and follows the database when another program \
                    writes. Every other setting is the default."
                }
                li {
                    strong { "The same conditions." } " The three ran side by side in one process, on the \
                    same tables with the same SQL. Each had its own " (POOL) " connections, for which a \
                    query waited at most " (POOL_WAIT.as_secs()) " s, and each was warmed with batched queries."
                }
                li {
                    strong { "Emulated cost." } " The queries are real, and each holds its connection for the \
                    extra time stated under its scene, so that a small load does what a large one does to a \
                    busy database. A batch pays for each of its rows. " code { "--query-cost 0" } " adds nothing."
                }
                li {
                    strong { "Time is compressed." } " Values live for seconds here. With a ttl of minutes, \
                    random expiry and snowshed's refreshes are both spread more thinly, and peak lower."
                }
                li {
                    strong { "Origin load" } " is the number of connections busy with a query, averaged over "
                    (STEP * 1e3 * WINDOW as f64) " ms. Work done in advance (the warm-up, snowshed's scan for \
                    its filter and its loading of the next day's rates) is in every plot, peak and total."
                }
                li {
                    strong { "Open loop." } " Each request is sent when it is due, and its latency counts from \
                    then, which adds about a millisecond of timer. One with no answer in " (DEADLINE.as_secs())
                    " s is an error. Errors are in the percentiles. Every answer is checked against what the \
                    table held."
                }
                li {
                    strong { "Ties." } " Loads and latencies tie if they are within 10%, 0.2 connections or \
                    1 ms of each other. Counts tie only if they are equal."
                }
            }
            p { small { "snowshed " (outcome.version) ", seed " (outcome.load.seed) ", " (outcome.cores) " cores." } }
        }
    }
}
