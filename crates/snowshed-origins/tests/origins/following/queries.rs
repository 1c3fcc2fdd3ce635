//! Makes up queries. Each has one right answer, but the database may refuse some.
//!
//! Every table has the integer columns `id`, `a`, `b` and `v`, and the text column `s`. Their values
//! are few, so that most joins find rows. A cache returns no text, since a loose collation leaves the
//! choice of spelling to the database.

use fastrand::Rng;

pub const COLUMNS: [&str; 5] = ["id", "a", "b", "v", "s"];
pub const TEXTS: [&str; 5] = ["x", "X", "y", "Y", "z"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Int,
    Text,
    /// The integers `:one` and `:two`.
    Pair,
    None,
}

impl Key {
    pub fn rule(self) -> &'static str {
        match self {
            Self::Int => r#"{"type": "int"}"#,
            Self::Text => "{}",
            Self::Pair => {
                r#"{"parts": [{"name": "one", "type": "int"}, {"name": "two", "type": "int"}]}"#
            }
            Self::None => r#"{"parts": []}"#,
        }
    }

    pub fn all(self) -> Vec<Vec<u8>> {
        let numbers = |last| (1..=last).map(|number: u8| number.to_string());
        let pairs = numbers(3).flat_map(|one| numbers(3).map(move |two| format!("{one}:{two}")));
        match self {
            Self::Int => numbers(6).map(Into::into).collect(),
            Self::Text => TEXTS.map(Into::into).into(),
            Self::Pair => pairs.map(Into::into).collect(),
            Self::None => vec![Vec::new()],
        }
    }

    fn parameters(self) -> &'static [&'static str] {
        match self {
            Self::Int | Self::Text => &[":key"],
            Self::Pair => &[":one", ":two"],
            Self::None => &[],
        }
    }
}

/// A table, view, CTE or subquery, under some name.
#[derive(Clone)]
pub struct Item {
    pub name: String,
    pub columns: Vec<&'static str>,
}

pub struct Queries<'a> {
    rng: &'a mut Rng,
    is_postgres: bool,
    relations: Vec<Item>,
    key: Key,
    aliases: usize,
    /// How many more subqueries it may have.
    room: usize,
}

/// The items that a condition can name: its own `FROM`'s, and those of the queries around it.
#[derive(Clone, Copy)]
struct Scope<'a> {
    own: &'a [Item],
    outer: &'a [Item],
}

impl<'a> Queries<'a> {
    pub fn new(rng: &'a mut Rng, is_postgres: bool, relations: &[Item]) -> Self {
        Self { rng, is_postgres, relations: relations.into(), key: Key::None, aliases: 0, room: 2 }
    }

    pub fn view(mut self) -> String {
        self.room = 1;
        self.query(&COLUMNS, &[], false)
    }

    pub fn cache(mut self) -> (Key, String) {
        use Key::*;
        self.key = self.pick(&[Int, Int, Int, Int, Text, Text, Text, Pair, Pair, Pair, None]);
        self.room = self.rng.usize(1..=2);
        let mut with = String::new();
        if self.one_in(5) {
            let has_key = self.one_in(2);
            with = format!("WITH w AS ({}) ", self.query(&COLUMNS, &[], has_key));
            let cte = Item { name: "w".into(), columns: COLUMNS.into() };
            self.relations.extend([cte.clone(), cte.clone(), cte]);
        }
        let has_key = !self.one_in(4);
        (self.key, with + &self.query(&COLUMNS[..4], &[], has_key))
    }

    fn query(&mut self, columns: &[&'static str], outer: &[Item], has_key: bool) -> String {
        let select = self.select(columns, outer, has_key);
        let order: Vec<_> = (1..=columns.len()).map(|at| at.to_string()).collect();
        match self.rng.u8(..10) {
            0 | 1 => format!("{select} ORDER BY {} LIMIT {}", order.join(", "), self.rng.u8(2..5)),
            2 => {
                let operation = self.pick(&["UNION", "UNION ALL", "EXCEPT", "INTERSECT"]);
                format!("{select} {operation} {}", self.select(columns, outer, has_key))
            }
            _ => select,
        }
    }

    fn select(&mut self, columns: &[&'static str], outer: &[Item], has_key: bool) -> String {
        let (from, own) = self.from(outer);
        let scope = Scope { own: &own, outer };
        let mut conditions = Vec::new();
        for parameter in self.key.parameters().iter().filter(|_| has_key) {
            // Mostly one table has the whole key.
            let own = if self.one_in(3) { &own[..] } else { &own[..1] };
            conditions.push(format!("{} = {parameter}", self.column(own, self.key == Key::Text)));
        }
        if !outer.is_empty() && !self.one_in(4) {
            conditions.push(self.equality(&own, outer));
        }
        while conditions.len() < 4 && self.one_in(3) {
            conditions.push(self.condition(scope));
        }
        let filter = match &conditions[..] {
            [] => String::new(),
            _ => format!(" WHERE {}", conditions.join(" AND ")),
        };

        let mut values: Vec<_> = columns.iter().map(|it| self.column(&own, *it == "s")).collect();
        let last = columns.iter().rposition(|column| *column != "s");
        let (mut distinct, mut groups) = ("", String::new());
        match (self.rng.u8(..10), last) {
            (0, _) => distinct = "DISTINCT ",
            (1 | 2, Some(last)) => {
                let summed = values.remove(last);
                if !values.is_empty() {
                    groups = format!(" GROUP BY {}", values.join(", "));
                }
                values.insert(last, format!("{}({summed})", self.pick(&["count", "max", "min"])));
            }
            (3, Some(last)) => {
                let over = self.pick(&["count(*) OVER (PARTITION BY", "rank() OVER (ORDER BY"]);
                values[last] = format!("{over} {})", values[last]);
            }
            (4 | 5, Some(last)) if self.room > 0 => values[last] = self.scalar(scope),
            (6, _) if own.len() == 1 && own[0].columns == columns => {
                return format!("SELECT * FROM {from}{filter}");
            }
            _ => {}
        }
        let named = values.iter().zip(columns).map(|(value, name)| format!("{value} AS {name}"));
        let named = named.collect::<Vec<_>>().join(", ");
        format!("SELECT {distinct}{named} FROM {from}{filter}{groups}")
    }

    fn from(&mut self, outer: &[Item]) -> (String, Vec<Item>) {
        let (mut sql, first) = self.item(&[]);
        let mut items = vec![first];
        for _ in 0..self.pick(&[0, 0, 0, 1, 1, 2]).min(1 + self.room) {
            let joins =
                ["JOIN", "JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"];
            let join = self.pick(&joins[..if self.is_postgres { 7 } else { 6 }]);
            let is_lateral = self.is_postgres && !join.starts_with(['R', 'F']) && self.one_in(3);
            let (mut right, item) = self.item(if is_lateral { &items } else { &[] });
            let mut added = vec![item];
            if self.one_in(8) {
                let (inner, item) = self.item(&[]);
                let on = self.equality(std::slice::from_ref(&item), &added);
                right = format!("({right} {} {inner} ON {on})", self.pick(&joins[2..6]));
                added.push(item);
            }
            let mut on = format!("ON {}", self.equality(&added, &items));
            items.extend(added);
            if self.key != Key::None && self.one_in(5) {
                let parameter = self.pick(self.key.parameters());
                on += &format!(" AND {} = {parameter}", self.column(&items, self.key == Key::Text));
            } else if self.one_in(5) {
                on += &format!(" AND {}", self.condition(Scope { own: &items, outer }));
            } else if items.len() == 2 && self.one_in(6) {
                on = format!("USING ({})", self.pick(&COLUMNS));
            }
            sql += &format!(" {join} {right} {on}");
        }
        (sql, items)
    }

    /// `before` is what a `LATERAL` subquery can name.
    fn item(&mut self, before: &[Item]) -> (String, Item) {
        self.aliases += 1;
        let name = format!("r{}", self.aliases);
        if self.room == 0 || !self.one_in(if before.is_empty() { 3 } else { 1 }) {
            let relation = self.relations[self.rng.usize(..self.relations.len())].clone();
            return (format!("{} {name}", relation.name), Item { name, ..relation });
        }
        self.room -= 1;
        let mut columns = COLUMNS.to_vec();
        if self.one_in(2) {
            columns.remove(self.rng.usize(..4));
        }
        let has_key = self.one_in(3);
        let lateral = if before.is_empty() { "" } else { "LATERAL " };
        (
            format!("{lateral}({}) {name}", self.query(&columns, before, has_key)),
            Item { name, columns },
        )
    }

    fn condition(&mut self, scope: Scope) -> String {
        let visible = [scope.own, scope.outer].concat();
        let number = self.column(scope.own, false);
        match self.rng.u8(..if self.room > 0 { 16 } else { 8 }) {
            0 | 1 => self.equality(scope.own, &visible),
            2 => format!("{number} {} {}", self.pick(&["<", ">", "<>"]), self.rng.u8(1..5)),
            3 => format!("{number} IS {}NULL", self.pick(&["", "NOT "])),
            4 => format!("({} OR {})", self.condition(scope), self.condition(scope)),
            5..=7 if self.key != Key::None => {
                let parameter = self.pick(self.key.parameters());
                format!("{} = {parameter}", self.column(&visible, self.key == Key::Text))
            }
            5..=7 => format!("NOT ({})", self.equality(scope.own, &visible)),
            8 => format!("{number} = {}", self.scalar(scope)),
            shape => {
                self.room -= 1;
                let is_text = self.one_in(5);
                let (has_key, is_correlated) = (self.one_in(2), shape > 12 || self.one_in(4));
                let outer = if is_correlated { &visible[..] } else { &[] };
                let query = self.query(&[if is_text { "s" } else { "a" }], outer, has_key);
                let not = self.pick(&["", "", "NOT "]);
                match shape {
                    ..=12 => format!("{} {not}IN ({query})", self.column(scope.own, is_text)),
                    _ => format!("{not}EXISTS ({query})"),
                }
            }
        }
    }

    fn scalar(&mut self, scope: Scope) -> String {
        self.room -= 1;
        let has_key = self.one_in(4);
        let select = self.select(&["v"], &[scope.own, scope.outer].concat(), has_key);
        format!("({select} ORDER BY 1 LIMIT 1)")
    }

    fn equality(&mut self, left: &[Item], right: &[Item]) -> String {
        let is_text = self.one_in(5);
        let mut sides = [self.column(left, is_text), self.column(right, is_text)];
        self.rng.shuffle(&mut sides);
        sides.join(" = ")
    }

    /// Now and then it lacks its table's name, and so may mean another table's, or be refused.
    fn column(&mut self, items: &[Item], is_text: bool) -> String {
        let Item { name, columns } = &items[self.rng.usize(..items.len())];
        let column = if is_text { "s" } else { self.pick(&columns[..columns.len() - 1]) };
        if self.one_in(25) { column.into() } else { format!("{name}.{column}") }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }
}
