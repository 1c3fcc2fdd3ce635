//! Makes up queries, by putting shapes into each other's holes. Each query has one right answer, but the
//! database may refuse it.
//!
//! Every relation has the integer columns `id`, `a`, `b` and `v`, and the text column `s`. A cache
//! returns no text, since a loose collation leaves the choice of spelling to the database.
//!
//! | In a shape | Stands for |
//! |---|---|
//! | `{x}` | A table, a view or another shape, under the name `x`. With `{x!}` it is a shape that has the key |
//! | `<x>` | The columns of `x`, apart from `id` |
//! | `[x.@ = :k]` | A condition on the key, or on each of its parts. It is true in a shape that has no key |
//! | `x.~` | The column that joins it |

use fastrand::Rng;

pub const TEXTS: [&str; 8] = ["j", "J", "k", "K", "l", "L", "m", "M"];
/// Their texts are of one type. In the first two they are unique.
pub const TABLES: [&str; 4] = ["t0", "t1", "t2", "parted"];
/// Its texts are compared byte by byte.
pub const EXACT: &str = "exact";

const FILTER: &str = "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k]";

/// Ways to tie tables to the key, and ways that only seem to. Each can be a whole query.
const TIES: &[&str] = &[
    FILTER,
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ IN (:ks)]",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k::bigint]",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k] OR x.b = 2",
    "SELECT x.id AS id, <x> FROM {x} WHERE NOT ([x.@ = :k])",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ < :k]",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k + 1]",
    "SELECT y.v AS id, <x> FROM {x} JOIN {y} ON y.~ = x.~ WHERE [x.@ = :k]",
    "SELECT y.v AS id, <x> FROM {x} JOIN {y} USING (b) WHERE [y.@ = :k]",
    "SELECT y.v AS id, <x> FROM {x}, {y} WHERE (x.a, x.~) = (y.a, y.~) AND [x.@ = :k]",
    "SELECT y.v AS id, <x> FROM {x} JOIN {y} ON y.a = x.id WHERE [x.id = :k]",
    "SELECT y.v AS id, <x> FROM {x} JOIN {y} ON y.~ IS NOT DISTINCT FROM x.~ WHERE [x.@ = :k]",
    "SELECT y.v AS id, <x> FROM {x} JOIN {y} ON y.~ <=> x.~ WHERE [x.@ = :k]",
    "SELECT z.v AS id, <x> FROM {x} JOIN {y} ON y.~ = x.~ JOIN {z} ON z.id = y.v WHERE [x.@ = :k]",
    "SELECT z.v AS id, <x> FROM {x} LEFT JOIN ({y} JOIN {z} ON z.~ = y.~) ON y.id = x.b WHERE [x.@ = :k]",
    "SELECT y.v AS id, <x> FROM {x} LEFT JOIN {y} ON y.~ = x.~ WHERE [x.@ = :k]",
    "SELECT y.v AS id, <x> FROM {x} LEFT JOIN {y} ON y.~ = x.~ AND [y.@ = :k]",
    "SELECT y.v AS id, <x> FROM {y!} RIGHT JOIN {x} ON y.~ = x.~",
    "SELECT y.v AS id, <x> FROM {x} FULL JOIN {y!} ON y.~ = x.~",
    "SELECT y.v AS id, <x> FROM {y!} FULL JOIN {x} ON y.~ = x.~",
    "SELECT x.id AS id, <x> FROM {x} WHERE x.~ IN (SELECT y.~ FROM {y} WHERE [y.@ = :k])",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k] AND b IN (SELECT b FROM {y} WHERE v < 3)",
    // MariaDB's prepared statements can be wrong about whether a null is in an empty set.
    "SELECT x.id AS id, <x> FROM {x} WHERE x.~ IS NOT NULL AND x.~ NOT IN (SELECT y.~ FROM {y} WHERE [y.@ = :k])",
    "SELECT x.id AS id, <x> FROM {x} WHERE x.b = (SELECT y.b FROM {y} WHERE [y.@ = :k] ORDER BY 1 LIMIT 1)",
    "SELECT x.id AS id, <x> FROM {x} WHERE EXISTS (SELECT 1 FROM {y} WHERE y.~ = x.~ AND [y.@ = :k])",
    "SELECT x.id AS id, <x> FROM {x} WHERE EXISTS (SELECT 1 FROM (SELECT y.~ FROM {y}) y WHERE y.~ = x.~ AND [a = :k])",
    "SELECT x.id AS id, <x> FROM {x} WHERE NOT EXISTS (SELECT 1 FROM {y} WHERE y.~ = x.~ AND [y.@ = :k])",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k] AND NOT EXISTS (SELECT 1 FROM {y} WHERE y.~ = x.~ AND y.v < 3)",
    "SELECT x.id AS id, <x> FROM {x} WHERE EXISTS (SELECT count(*) FROM {y} WHERE y.~ = x.~ AND [y.@ = :k])",
    "SELECT (SELECT sum(y.v) FROM {y} WHERE y.~ = x.~) AS id, <x> FROM {x} WHERE [x.@ = :k]",
    "SELECT y.v AS id, <x> FROM {x} LEFT JOIN LATERAL (SELECT y.v FROM {y} WHERE y.~ = x.~ ORDER BY 1 LIMIT 1) y ON true WHERE [x.@ = :k]",
    "WITH w AS (SELECT * FROM {x}) SELECT y.v AS id, <x> FROM w x JOIN w y ON y.~ = x.~ WHERE [x.@ = :k]",
];

/// What an equality outside a view or subquery may or may not pass through.
const LAYERS: &[&str] = &[
    "SELECT * FROM {x} WHERE [x.@ = :k]",
    "SELECT DISTINCT 0 AS id, x.a AS a, x.b AS b, 0 AS v, x.s AS s FROM {x} WHERE [x.@ = :k]",
    "SELECT count(*) AS id, x.a AS a, max(x.b) AS b, min(x.v) AS v, min(x.s) AS s FROM {x} WHERE [x.@ = :k] GROUP BY x.a",
    "SELECT count(*) AS id, max(x.a) AS a, x.b AS b, min(x.v) AS v, min(x.s) AS s FROM {x} WHERE [x.@ = :k] GROUP BY x.b",
    "SELECT count(*) AS id, x.a AS a, x.b AS b, sum(x.v) AS v, min(x.s) AS s FROM {x} WHERE [x.@ = :k] GROUP BY ROLLUP (x.a, x.b)",
    "SELECT count(*) AS id, x.a AS a, x.b AS b, sum(x.v) AS v, min(x.s) AS s FROM {x} WHERE [x.@ = :k] GROUP BY x.a, x.b WITH ROLLUP",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k] UNION SELECT y.id AS id, <y> FROM {y} WHERE [y.@ = :k]",
    "SELECT x.id AS id, <x> FROM {x} WHERE [x.@ = :k] UNION ALL SELECT y.id, y.b, y.a, y.v, y.s FROM {y}",
    "SELECT 0 AS id, x.a AS a, 1 AS b, 0 AS v, x.s AS s FROM {x} WHERE [x.@ = :k] EXCEPT SELECT 0, y.b, 1, 0, y.s FROM {y}",
    "SELECT 0 AS id, x.a AS a, 1 AS b, 0 AS v, x.s AS s FROM {x} WHERE [x.@ = :k] INTERSECT SELECT 0, y.b, 1, 0, y.s FROM {y}",
    "SELECT x.v AS id, <x> FROM {x} WHERE [x.@ = :k] ORDER BY 1, 2, 3, 4, 5 LIMIT 3",
    "SELECT sum(x.v) OVER (PARTITION BY x.b) AS id, <x> FROM {x} WHERE [x.@ = :k]",
    "SELECT DISTINCT ON (x.b) x.v AS id, <x> FROM {x} WHERE [x.@ = :k] ORDER BY x.b, 1, 2, 4, 5",
];

/// Every seed has a cache for each of these, and for a few of the other shapes.
const STAPLES: &[&str] = &[
    "SELECT x.id AS id, <x> FROM v0 x WHERE x.a = :key",
    "SELECT x.id AS id, <x> FROM parted x WHERE x.a IN (:keys)",
    "SELECT z.v AS id, <x> FROM t0 x JOIN t1 y ON y.b = x.b JOIN t2 z ON z.id = y.v WHERE x.a = :key",
    "SELECT y.v AS id, <x> FROM t2 x LEFT JOIN t1 y ON y.b = x.b AND y.a = :key",
    "SELECT y.v AS id, <x> FROM t1 x JOIN t1 y ON y.id = x.b WHERE x.a = :key",
    "SELECT (SELECT sum(y.v) FROM t0 y WHERE y.b = x.b) AS id, <x> FROM parted x WHERE x.a = :key",
    "SELECT x.id AS id, <x> FROM t1 x WHERE x.a = :key AND NOT EXISTS (SELECT 1 FROM t2 y WHERE y.b = x.b AND y.v < 3)",
    "SELECT x.id AS id, <x> FROM t2 x WHERE NOT EXISTS (SELECT 1 FROM t0 y WHERE y.b = x.b AND y.a = :key)",
    "SELECT * FROM (SELECT sum(x.v) OVER (PARTITION BY x.b) AS id, <x> FROM t0 x) x WHERE x.a = :key",
];

/// Where the spelling of a text matters. Only a cache of single rows keeps keys such as `J`.
const SPELLINGS: &[(Key, &str)] = &[
    (Key::Text, "SELECT x.id AS id, <x> FROM {x} WHERE lower(x.s) = :key"),
    (Key::Text, "SELECT x.id AS id, <x> FROM exact x WHERE x.s LIKE :key"),
    (Key::Int, "SELECT y.v AS id, <x> FROM exact x JOIN {y} ON y.s = x.s WHERE x.a = :key"),
    (Key::Unique, "SELECT y.v AS id, <x> FROM t0 x JOIN t1 y ON y.s = x.s WHERE x.s = :key"),
    (Key::Unique, "SELECT y.v AS id, <x> FROM t1 x LEFT JOIN t0 y ON y.s = x.s WHERE x.s = :key"),
    (Key::Unique, "SELECT y.v AS id, <x> FROM t1 x JOIN t2 y ON y.id = x.b WHERE x.s = :key"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Int,
    Text,
    /// A text that has one row at most.
    Unique,
    /// The integers `:one` and `:two`.
    Pair,
    None,
}

impl Key {
    pub fn rule(self) -> &'static str {
        match self {
            Self::Int => r#"{"type": "int"}"#,
            Self::Text | Self::Unique => "{}",
            Self::Pair => {
                r#"{"parts": [{"name": "one", "type": "int"}, {"name": "two", "type": "int"}]}"#
            }
            Self::None => r#"{"parts": []}"#,
        }
    }

    pub fn all(self) -> Vec<Vec<u8>> {
        let keys: &[&str] = match self {
            Self::Int => &["1", "2", "3", "4"],
            Self::Text => &["j", "J", "k", "l", "_"],
            Self::Unique => &TEXTS,
            Self::Pair => &["1:1", "1:3", "2:2", "2:4", "3:3", "4:2"],
            Self::None => &[""],
        };
        keys.iter().map(|key| key.as_bytes().into()).collect()
    }
}

pub struct Queries<'a> {
    rng: &'a mut Rng,
    views: &'a [&'a str],
    key: Key,
    /// How many more holes may get a shape that they don't need.
    room: usize,
    /// Whether it varies the columns that shapes compare.
    is_free: bool,
    /// The tables that it has not read yet. One that is read twice has two rules, which cover for each other.
    unread: Vec<&'static str>,
}

impl<'a> Queries<'a> {
    pub fn new(rng: &'a mut Rng, views: &'a [&'a str]) -> Self {
        Self { rng, views, key: Key::None, room: 0, is_free: false, unread: Vec::new() }
    }

    /// Shapes with nothing around them whose cutover could hide a wrong rule. Eight seeds in a row have them all.
    pub fn plain_shapes(&mut self, seed: u64) -> Vec<(Key, String)> {
        let staples = STAPLES.iter().map(|shape| (Key::Int, *shape, None));
        let ties = TIES.iter().map(|shape| (Key::Int, *shape, None));
        let layers = LAYERS.iter().map(|layer| (Key::Int, FILTER, Some(*layer)));
        let spellings = SPELLINGS.iter().map(|(key, shape)| (*key, *shape, None));
        let make = |(key, shape, layer): (Key, &str, Option<&str>)| {
            (self.key, self.unread) = (key, Vec::new());
            let layer = layer.map(|layer| format!("({}) x", self.fill(layer, false, true)));
            let shape = layer.map_or(shape.into(), |layer| shape.replace("{x}", &layer));
            (key, self.fill(&shape, true, false))
        };
        let others = ties.chain(layers).skip(seed as usize % 8).step_by(8);
        staples.chain(spellings).chain(others).map(make).collect()
    }

    /// Several shapes in one.
    pub fn cache(mut self) -> (Key, String) {
        use Key::*;
        self.key = self.pick(&[Int, Int, Int, Text, Text, Pair, Pair, None]);
        (self.room, self.is_free) = (self.rng.usize(1..=3), true);
        let shape = self.pick(TIES);
        (self.key, self.fill(shape, self.key != None, false))
    }

    pub fn view(mut self) -> String {
        self.is_free = true;
        self.any_shape(false)
    }

    fn any_shape(&mut self, has_key: bool) -> String {
        let shapes = self.pick(&[TIES, LAYERS]);
        let shape = self.pick(shapes);
        self.fill(shape, has_key, true)
    }

    fn fill(&mut self, shape: &str, has_key: bool, has_text: bool) -> String {
        let link = if self.is_free && self.rng.u8(..5) == 0 { "s" } else { "b" };
        let shape = replace_each(shape, ['[', ']'], |on_key| self.condition(on_key, has_key));
        let mut sql = shape.replace('~', link);
        for name in ["x", "y", "z"] {
            let text = if has_text { format!(", {name}.s AS s") } else { String::new() };
            let columns = format!("{name}.a AS a, {name}.b AS b, {name}.v AS v{text}");
            sql = sql.replace(&format!("<{name}>"), &columns);
            if self.is_free && self.rng.u8(..3) == 0 {
                let [one, other] =
                    [(); 2].map(|()| format!("{name}.{}", self.pick(&["id", "a", "b", "v"])));
                sql = sql.replace(&one, "#").replace(&other, &one).replace('#', &other);
            }
        }
        replace_each(&sql, ['{', '}'], |hole| {
            format!("{} {}", self.relation(has_key, hole.ends_with('!')), &hole[..1])
        })
    }

    fn condition(&mut self, on_key: &str, has_key: bool) -> String {
        let with = |column, parameter| on_key.replace('@', column).replace(":k", parameter);
        match self.key {
            _ if !has_key => "1 = 1".into(),
            Key::Text => with("s", ":key"),
            // Rows give both parts of the key, or only one.
            Key::Pair => {
                let second = self.pick(&[" = ", " <= "]);
                format!("{} AND {}", with("a", ":one"), with("v", ":two").replace(" = ", second))
            }
            _ => with("a", ":key"),
        }
    }

    fn relation(&mut self, may_have_key: bool, needs_key: bool) -> String {
        if self.room > 0 && self.rng.u8(..3) > 0 {
            self.room -= 1;
            let has_key = may_have_key && (needs_key || self.rng.u8(..4) == 0);
            return format!("({})", self.any_shape(has_key));
        }
        if needs_key {
            return format!("({})", self.fill(FILTER, may_have_key, true));
        }
        if self.is_free && !self.views.is_empty() && self.rng.u8(..4) == 0 {
            return self.pick(self.views).into();
        }
        if self.unread.is_empty() || self.is_free && self.rng.u8(..6) == 0 {
            self.unread = TABLES.into();
        }
        self.unread.swap_remove(self.rng.usize(..self.unread.len())).into()
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}

/// Replaces each piece of `text` that is in `brackets`.
fn replace_each(text: &str, brackets: [char; 2], mut with: impl FnMut(&str) -> String) -> String {
    let pieces = text.split(brackets).enumerate();
    pieces.map(|(at, piece)| if at % 2 == 0 { piece.into() } else { with(piece) }).collect()
}
