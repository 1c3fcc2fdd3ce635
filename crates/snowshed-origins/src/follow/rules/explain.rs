//! A cache's rules in plain words.

use serde::Serialize;

use super::Rules;
use super::catalog::Column;
use super::route::{Goal, Reason, Route};
use super::trigger::{Trigger, When};
use crate::follow::change::TableId;

/// What a change to one table does to a followed cache. A table that is read in several ways has several.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TableRule {
    /// The table, with its schema.
    pub table: String,
    /// Whether the change invalidates the whole cache.
    pub cuts_over: bool,
    /// What the change invalidates.
    pub rule: String,
    /// How to get a better rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
}

impl Rules {
    pub(crate) fn explain(&self) -> Vec<TableRule> {
        let mut rules = Vec::new();
        for (table, triggers) in &self.plan.triggers {
            // Beside a cutover on each write, nothing else matters.
            let is_total = |trigger: &&Trigger| {
                matches!(trigger.when, When::Written(_))
                    && matches!(self.plan.routes[trigger.route].goal, Goal::Cutover(_))
            };
            let has_total = triggers.iter().any(|trigger| is_total(&trigger));
            for trigger in triggers.iter().filter(|trigger| !has_total || is_total(trigger)) {
                let rule = self.explain_one(table, trigger);
                if !rules.contains(&rule) {
                    rules.push(rule);
                }
            }
        }
        rules.extend(self.plan.materialized.iter().map(|view| TableRule {
            table: view.to_string(),
            cuts_over: true,
            rule: "a refresh cuts the cache over".into(),
            advice: None,
        }));
        rules
    }

    fn explain_one(&self, table: &TableId, trigger: &Trigger) -> TableRule {
        let route = &self.plan.routes[trigger.route];
        let child = &route.table.name;
        let change = match &trigger.when {
            When::Written(_) => "a change".into(),
            When::Deleted => format!("a delete, which cascades to `{child}`,"),
            When::Updated(names) => {
                format!("an update of {}, which cascades to `{child}`,", list(names))
            }
        };
        let (effect, advice) = match (&trigger.columns, &route.goal) {
            (_, Goal::Cutover(reason)) => {
                let (why, advice) = explain_cutover(reason);
                (format!("cuts the cache over, as {why}"), Some(advice))
            }
            (None, _) => (
                "cuts the cache over, as the log leaves out the cascade's rows".into(),
                Some(format!(
                    "if that is frequent, have the application change `{child}` itself, in place of \
                     the foreign key's action; MySQL 9.6 and later log cascades"
                )),
            ),
            (Some(names), Goal::Key) if names.is_empty() => ("invalidates the value".into(), None),
            (Some(names), Goal::Key) => (format!("invalidates the key in {}", list(names)), None),
            (Some(names), Goal::Parts(_)) => {
                (format!("invalidates every key that has the row's {}", list(names)), None)
            }
            (Some(_), Goal::Join { .. }) => self.explain_join(route),
        };
        TableRule {
            table: table.to_string(),
            cuts_over: trigger.columns.is_none() || matches!(route.goal, Goal::Cutover(_)),
            rule: format!("{change} {effect}"),
            advice,
        }
    }

    fn explain_join<'a>(&'a self, mut route: &'a Route) -> (String, Option<String>) {
        let (mut steps, mut advice) = (Vec::new(), None);
        while let Goal::Join { route: next, columns } = &route.goal {
            route = &self.plan.routes[*next];
            let names: Vec<_> = columns.iter().map(|column| &*column.name).collect();
            let step = format!("`{} ({})`", route.table.name, names.join(", "));
            if !columns.iter().any(|Column { is_indexed, .. }| *is_indexed) {
                advice.get_or_insert(format!(
                    "add an index on {step}; without one, each change scans that table, and a scan \
                     that is slow becomes a cutover"
                ));
            }
            steps.push(step);
        }
        (format!("invalidates the keys found through {}", steps.join(", then ")), advice)
    }
}

/// Why it is one, and what to do about it.
fn explain_cutover(reason: &Reason) -> (String, String) {
    const JOIN_IT: &str = "if it changes often, join it in the query itself";
    match reason {
        Reason::Untied => (
            "no equality ties the table to the key".into(),
            "if it changes often, compare one of its columns with the key, or join it by `=` on \
             columns of one type and collation; neither counts under `OR` or `NOT IN`, or from \
             outside a subquery with a `LIMIT` or a window"
                .into(),
        ),
        Reason::OnlyParts => (
            "the row has only some parts of the key".into(),
            "without a `filter`, it would invalidate just the keys with those parts".into(),
        ),
        Reason::Unreadable(table) => (
            format!("the role can't look up its keys in `{table}`"),
            format!("let the role SELECT every row of `{table}`"),
        ),
        Reason::Doubt(doubt) => (
            format!("the query {doubt}"),
            "if it changes often, write the query with plain joins and subqueries".into(),
        ),
        Reason::Function => ("a function reads the table".into(), JOIN_IT.into()),
        Reason::Policy(table) => (
            format!("the row-level security of `{table}` reads the table"),
            format!("{JOIN_IT}, and give the role BYPASSRLS"),
        ),
    }
}

fn list(names: &[String]) -> String {
    format!("`{}`", names.join("`, `"))
}
