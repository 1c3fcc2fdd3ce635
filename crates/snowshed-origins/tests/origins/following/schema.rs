//! Makes up tables, and writes to them. They have few rows and few values, so that most joins find rows and
//! most writes change an answer. The database may refuse a write, as it would an application's.

use fastrand::Rng;
use snowshed_origins::Kind;

use super::queries::{EXACT, Queries, TABLES, TEXTS};

pub const ALL_TABLES: [&str; 5] = [TABLES[0], TABLES[1], TABLES[2], TABLES[3], EXACT];
/// Those whose texts are unique.
const UNIQUE: [&str; 2] = [TABLES[0], TABLES[1]];
const ROWS: u8 = 6;

pub struct Schema {
    pub rng: Rng,
    kind: Kind,
}

impl Schema {
    pub fn new(seed: u64, kind: Kind) -> Self {
        Self { rng: Rng::with_seed(seed), kind }
    }

    /// `text` and `exact` are types of text.
    pub fn create_tables(&mut self, text: &str, exact: &str) -> String {
        let mut script = Vec::new();
        for (number, table) in ALL_TABLES.into_iter().enumerate() {
            let text = if table == EXACT { exact } else { text };
            let mut columns = format!("id int PRIMARY KEY, a int, b bigint, v int, s {text}");
            if UNIQUE.contains(&table) {
                columns += " UNIQUE";
            }
            if (1..3).contains(&number) && self.rng.u8(..3) > 0 {
                columns += &format!(
                    ", FOREIGN KEY (a) REFERENCES {} (id) ON DELETE {} ON UPDATE {}",
                    self.pick(&TABLES[..number]),
                    self.pick(&["CASCADE", "SET NULL"]),
                    self.pick(&["CASCADE", "SET NULL"])
                );
            }
            let partitions = match (table, self.kind) {
                ("parted", Kind::Postgres) => {
                    "PARTITION BY RANGE (id);
                     CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (4);
                     CREATE TABLE high PARTITION OF parted FOR VALUES FROM (4) TO (99)"
                }
                ("parted", Kind::Mysql) => {
                    "PARTITION BY RANGE (id) \
                     (PARTITION low VALUES LESS THAN (4), PARTITION high VALUES LESS THAN (99))"
                }
                _ => "",
            };
            script.push(format!("CREATE TABLE {table} ({columns}) {partitions}"));
            script.extend(self.fill(table));
        }
        script.join(";\n")
    }

    /// An insert for each row of a full table.
    pub fn fill(&mut self, table: &str) -> Vec<String> {
        (1..=ROWS).map(|id| self.insert(table, id)).collect()
    }

    /// One statement that changes rows.
    pub fn write(&mut self, table: &str) -> String {
        let id = self.rng.u8(1..=ROWS);
        let column = self.pick(&["a", "b", "b", "v", "v", "v", "s"]);
        let value = self.value(table, id, column);
        match self.rng.u8(..16) {
            0 => format!("DELETE FROM {table} WHERE id = {id}"),
            1 => format!("UPDATE {table} SET id = {} WHERE id = {id}", self.rng.u8(1..=ROWS + 1)),
            2 => format!("UPDATE {table} SET v = 5 - v WHERE b <> {id}"),
            3 | 4 => format!("UPDATE {table} SET v = 5 - v WHERE b IS NULL"),
            5..=8 => format!("UPDATE {table} SET v = 5 - v WHERE id = {id}"),
            _ => format!("UPDATE {table} SET {column} = {value} WHERE id = {id}"),
        }
    }

    /// It is refused unless a row has gone.
    pub fn insert_any(&mut self, table: &str) -> String {
        let id = self.rng.u8(1..=ROWS);
        self.insert(table, id)
    }

    pub fn transaction(&mut self, table: &str) -> String {
        let other = self.pick(&ALL_TABLES);
        let [kept, undone, last] = [table, table, other].map(|table| self.write(table));
        let end = self.pick(&["COMMIT", "COMMIT", "ROLLBACK"]);
        format!("BEGIN; {kept}; SAVEPOINT s; {undone}; ROLLBACK TO SAVEPOINT s; {last}; {end}")
    }

    /// A change that the log gives no rows for, of the kind that is next in `turn`. Each leaves every query valid.
    pub fn ddl(&mut self, turn: usize) -> String {
        let table = self.pick(&TABLES);
        let view = Queries::new(&mut self.rng, &[]).view();
        match (turn % 4, self.kind) {
            (_, Kind::Sqlite) => format!("BEGIN; DROP VIEW v0; CREATE VIEW v0 AS {view}; COMMIT"),
            (0, _) => format!("TRUNCATE parted; {}", self.fill("parted").join("; ")),
            (1, Kind::Postgres) => {
                "ALTER TABLE parted DETACH PARTITION low; UPDATE low SET v = 5 - v, a = b;
                 ALTER TABLE parted ATTACH PARTITION low FOR VALUES FROM (0) TO (4)"
                    .into()
            }
            (1, _) => "ALTER TABLE parted TRUNCATE PARTITION low".into(),
            // A view holds on to its columns' types, so this may be refused.
            (2, Kind::Postgres) => {
                format!("ALTER TABLE {} ALTER v TYPE int USING 5 - v", self.pick(&ALL_TABLES))
            }
            (2, _) => format!(
                "ALTER TABLE {table} CHANGE v b0 int, CHANGE b v bigint; ALTER TABLE {table} CHANGE b0 b int"
            ),
            _ => format!("CREATE OR REPLACE VIEW v0 AS {view}"),
        }
    }

    fn insert(&mut self, table: &str, id: u8) -> String {
        let [a, b, v, s] = ["a", "b", "v", "s"].map(|column| self.value(table, id, column));
        format!("INSERT INTO {table} (id, a, b, v, s) VALUES ({id}, {a}, {b}, {v}, {s})")
    }

    fn value(&mut self, table: &str, id: u8, column: &str) -> String {
        match column {
            "s" if UNIQUE.contains(&table) => {
                let spellings = TEXTS.chunks(2).nth(usize::from(id) - 1);
                spellings.map_or("NULL".into(), |spellings| format!("'{}'", self.pick(spellings)))
            }
            _ if self.rng.u8(..if column == "b" { 4 } else { 12 }) == 0 => "NULL".into(),
            "s" => format!("'{}'", self.pick(&TEXTS[..6])),
            "b" => self.rng.u8(1..=3).to_string(),
            _ => self.rng.u8(1..=4).to_string(),
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}
