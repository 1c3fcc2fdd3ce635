//! What is proved of a query. A *read* is one place where it reads a table, and a *node* is a column of
//! a read or of a subquery.
//!
//! An edge from one node to another says that, in every state of the database, the query's answer
//! stays the same if each row is left out whose first node equals no value of the second. As that
//! holds for any rows, edges can be applied one after another: a row matters to a key only if a path
//! of equal values leads from it to that key.

use std::sync::Arc;

use super::catalog::{Equality, Relation};

/// Nodes are numbered as they are met, so those of one side of a join are a range.
pub(super) type Node = usize;

#[derive(Default)]
pub(super) struct Graph {
    pub(super) reads: Vec<Read>,
    nodes: Vec<Facts>,
}

pub(super) struct Read {
    pub(super) table: Arc<Relation>,
    /// The name that the query has for it.
    pub(super) alias: String,
    /// One for each of the table's columns.
    pub(super) nodes: Vec<Option<Node>>,
    pub(super) is_in_view: bool,
    /// Whether the query may use columns without naming them, as `*` does.
    pub(super) uses_all_columns: bool,
}

struct Facts {
    equality: Equality,
    edges: Vec<(Node, Link)>,
    /// The parts of the key that it must equal.
    parts: Vec<usize>,
}

/// How the values at the two ends of an edge are related.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Link {
    /// One is a copy of the other.
    Same,
    /// They are equal, but a loose collation lets them be spelt differently.
    Equal,
}

impl Graph {
    pub(super) fn next_node(&self) -> Node {
        self.nodes.len()
    }

    pub(super) fn add_node(&mut self, equality: Equality) -> Node {
        self.nodes.push(Facts { equality, edges: Vec::new(), parts: Vec::new() });
        self.nodes.len() - 1
    }

    pub(super) fn equality(&self, node: Node) -> &Equality {
        &self.nodes[node].equality
    }

    /// It is dropped if the database would convert one of the two to compare them.
    pub(super) fn add_edge(&mut self, from: Node, to: Node, link: Link) {
        if self.equality(from) == self.equality(to) {
            self.nodes[from].edges.push((to, link));
        }
    }

    pub(super) fn add_part(&mut self, node: Node, part: usize) {
        self.nodes[node].parts.push(part);
    }

    pub(super) fn parts(&self, node: Node) -> &[usize] {
        &self.nodes[node].parts
    }

    /// `start`, and the nodes that edges lead to from it. `only` limits the edges to one kind.
    pub(super) fn reach(&self, start: Node, only: Option<Link>) -> Vec<Node> {
        let (mut found, mut done) = (vec![start], 0);
        while let Some(&node) = found.get(done) {
            for &(next, link) in &self.nodes[node].edges {
                if only.is_none_or(|only| only == link) && !found.contains(&next) {
                    found.push(next);
                }
            }
            done += 1;
        }
        found
    }
}
