//! Makes up tables, and writes to them. The database may refuse a write, as it would an application's.

use fastrand::Rng;

use super::queries::{COLUMNS, Item, Queries, TEXTS};

const TABLES: usize = 5;
/// It has no foreign key, and none refers to it.
const PARTITIONED: usize = TABLES - 1;

pub struct Schema {
    pub rng: Rng,
    is_postgres: bool,
    /// The tables, and then the views.
    relations: Vec<Item>,
}

impl Schema {
    pub fn new(seed: u64, is_postgres: bool) -> Self {
        Self { rng: Rng::with_seed(seed), is_postgres, relations: Vec::new() }
    }

    pub fn queries(&mut self) -> Queries<'_> {
        Queries::new(&mut self.rng, self.is_postgres, &self.relations)
    }

    /// `texts` has the types that the text columns may have.
    pub fn create_tables(&mut self, texts: &[&str]) -> String {
        let text = self.pick(texts);
        let mut script = Vec::new();
        for table in 0..TABLES {
            let mut columns = format!("id int PRIMARY KEY, a int, b bigint, v int, s {text}");
            if (1..PARTITIONED).contains(&table) && self.rng.u8(..3) > 0 {
                columns += &format!(
                    ", FOREIGN KEY (a) REFERENCES t{} (id) ON DELETE {} ON UPDATE {}",
                    self.rng.usize(..table),
                    self.pick(&["CASCADE", "SET NULL"]),
                    self.pick(&["CASCADE", "SET NULL"])
                );
            }
            let partitions = match (table, self.is_postgres) {
                (PARTITIONED, true) => format!(
                    "PARTITION BY RANGE (id);
                     CREATE TABLE low PARTITION OF t{table} FOR VALUES FROM (0) TO (4);
                     CREATE TABLE high PARTITION OF t{table} FOR VALUES FROM (4) TO (99)"
                ),
                (PARTITIONED, false) => "PARTITION BY RANGE (id) \
                    (PARTITION low VALUES LESS THAN (4), PARTITION high VALUES LESS THAN (99))"
                    .into(),
                _ => String::new(),
            };
            let rows: Vec<_> = (1..=5).map(|id| self.row(id)).collect();
            script.push(format!("CREATE TABLE t{table} ({columns}) {partitions}"));
            script.push(format!("INSERT INTO t{table} VALUES {}", rows.join(", ")));
            self.add_relation(format!("t{table}"));
        }
        script.join(";\n")
    }

    /// Lets later queries read a table or view.
    pub fn add_relation(&mut self, name: String) {
        self.relations.push(Item { name, columns: COLUMNS.into() });
    }

    /// One statement that changes rows.
    pub fn write(&mut self) -> String {
        let (table, id) = (self.rng.usize(..TABLES), self.rng.u8(1..=6));
        let column = self.pick(&["id", "a", "a", "b", "b", "v", "v", "s", "s"]);
        let value = self.value(column);
        match self.rng.u8(..16) {
            0..=3 => format!("INSERT INTO t{table} (id, a, b, v, s) VALUES {}", self.row(id)),
            4 => format!("DELETE FROM t{table} WHERE id = {id}"),
            5 => format!("UPDATE t{table} SET {column} = {value} WHERE b <> {id}"),
            6 => format!("UPDATE t{table} SET v = 4 - v"),
            _ => format!("UPDATE t{table} SET {column} = {value} WHERE id = {id}"),
        }
    }

    pub fn transaction(&mut self) -> String {
        let [kept, undone, last] = [(); 3].map(|()| self.write());
        let end = self.pick(&["COMMIT", "COMMIT", "ROLLBACK"]);
        format!("BEGIN; {kept}; SAVEPOINT s; {undone}; ROLLBACK TO SAVEPOINT s; {last}; {end}")
    }

    /// A change that the log gives no rows for. Each leaves every query valid.
    pub fn ddl(&mut self) -> String {
        let (table, row) = (self.rng.usize(..TABLES), self.row(2));
        let parent = format!("t{PARTITIONED}");
        match (self.rng.u8(..4), self.is_postgres) {
            (0, _) => format!("TRUNCATE {parent}; INSERT INTO {parent} VALUES {row}"),
            (1, true) => format!(
                "ALTER TABLE {parent} DETACH PARTITION low; UPDATE low SET v = 4 - v, a = b;
                 ALTER TABLE {parent} ATTACH PARTITION low FOR VALUES FROM (0) TO (4)"
            ),
            (1, false) => format!("ALTER TABLE {parent} TRUNCATE PARTITION low"),
            // A view holds on to its columns' types, so this may be refused.
            (2, true) => format!("ALTER TABLE t{table} ALTER v TYPE int USING 4 - v"),
            (2, false) => {
                format!(
                    "ALTER TABLE t{table} CHANGE v b0 int, CHANGE b v bigint; \
                         ALTER TABLE t{table} CHANGE b0 b int"
                )
            }
            _ => {
                let view = Queries::new(&mut self.rng, self.is_postgres, &self.relations[..TABLES]);
                format!("CREATE OR REPLACE VIEW v0 AS {}", view.view())
            }
        }
    }

    fn row(&mut self, id: u8) -> String {
        let [a, b, v, s] = ["a", "b", "v", "s"].map(|column| self.value(column));
        format!("({id}, {a}, {b}, {v}, {s})")
    }

    fn value(&mut self, column: &str) -> String {
        match column {
            "id" => self.rng.u8(1..=6).to_string(),
            _ if self.rng.u8(..8) == 0 => "NULL".into(),
            "s" => format!("'{}'", self.pick(&TEXTS)),
            _ => self.rng.u8(1..=3).to_string(),
        }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }
}
