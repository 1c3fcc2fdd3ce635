//! Which rule each shape of query gets, on real databases. That no rule misses a key is checked by the
//! generated queries in `tests/origins/following`.

use snowshed::{Loaded, Loader};
use testkit::{Database, MariaDb, Postgres};

use super::route::Goal;
use super::trigger::When;
use super::{Pending, Rules};
use crate::follow::change::{Change, Logged, Rows};
use crate::source::unbudgeted;
use crate::{KeyRule, Origin, Source, SourceSettings};

const INT: &str = r#"{"type": "int"}"#;
const TEXT: &str = "{}";
const PAGES: &str =
    r#"{"parts": [{"name": "genre", "type": "int"}, {"name": "page", "type": "int"}]}"#;

const FILMS: &str = "
    CREATE TABLE genre (id int PRIMARY KEY, name varchar(20));
    CREATE TABLE film (id int PRIMARY KEY, slug varchar(20), genre int, sequel_of int, plays int);
    CREATE TABLE actor (id bigint PRIMARY KEY, name varchar(20));
    CREATE TABLE part (film int, actor int, PRIMARY KEY (film, actor));
    CREATE VIEW billing AS SELECT p.film, a.name FROM part p JOIN actor a ON a.id = p.actor;
    CREATE VIEW cast_size AS SELECT film, count(*) AS n FROM part GROUP BY film;
    CREATE VIEW first_films AS SELECT id, slug FROM film ORDER BY id LIMIT 3;
    INSERT INTO film VALUES (1, 'up', 7, NULL, 0), (2, 'jaws', 7, NULL, 0), (3, 'her', 8, 1, 0);
    INSERT INTO part VALUES (1, 10), (2, 10), (3, 11)";

struct Db {
    origin: Origin,
    database: Database,
}

impl Db {
    fn with(server: &testkit::SqlServer, schema: &str) -> Self {
        let database = server.database();
        database.execute(schema);
        Self { origin: Origin::from_url(&database.url()).unwrap(), database }
    }

    fn both(schema: &str) -> [Self; 2] {
        [Self::with(Postgres::shared(), schema), Self::with(MariaDb::shared(), schema)]
    }

    fn source(&self, key: &str, query: &str, reads: Option<&[&str]>) -> Source {
        let settings = SourceSettings {
            query: Some(query.into()),
            key: KeyRule::new(&serde_json::from_str(key).unwrap()).unwrap(),
            followed_as: Some("films".into()),
            reads: reads.map(|names| names.iter().map(ToString::to_string).collect()),
            ..SourceSettings::default()
        };
        self.origin.source(&settings).unwrap()
    }

    async fn infer(&self, key: &str, query: &str, reads: Option<&[&str]>) -> Result<Rules, String> {
        let source = self.source(key, query, reads);
        Rules::infer(&source, false, &mut Default::default(), &unbudgeted())
            .await
            .map_err(|error| error.to_string())
    }

    /// Each line is a query, then `=>` and its [`summary`].
    async fn expect(&self, key: &str, cases: &str) {
        let mut wrong = String::new();
        for (query, wanted) in cases.lines().filter_map(|line| line.split_once(" => ")) {
            let found = self.infer(key, query, None).await.map(|rules| summary(&rules));
            if !found.as_ref().map_or_else(|error| error.contains(wanted), |it| it == wanted) {
                wrong += &format!("\n{query}\n        gave {found:?}");
            }
        }
        assert!(wrong.is_empty(), "on {}:{wrong}", self.origin);
    }
}

/// For each table: `key`, `parts`, `all` for a cutover, or the table that it is joined to.
fn summary(rules: &Rules) -> String {
    let mut all = std::collections::BTreeSet::new();
    for (table, triggers) in &rules.plan.triggers {
        for trigger in triggers {
            let goal = match &rules.plan.routes[trigger.route].goal {
                _ if trigger.columns.is_none() => "all",
                Goal::Cutover(_) => "all",
                Goal::Key => "key",
                Goal::Parts(_) => "parts",
                Goal::Join { route, .. } => &rules.plan.routes[*route].table.name,
            };
            let when = match trigger.when {
                When::Written(_) => "",
                When::Deleted => ".delete",
                When::Updated(_) => ".update",
            };
            all.insert(format!("{}{when}:{goal}", table.name));
        }
    }
    Vec::from_iter(all).join(" ")
}

/// It tries again if a busy machine makes a query back run out of time.
async fn after_updates(rules: &Rules, table: &str, columns: &str, rows: &[[&str; 2]]) -> String {
    let mut effects = String::new();
    testkit::eventually_async("a query back is in time", async || {
        effects = try_updates(rules, table, columns, rows).await;
        effects != "slow_join"
    })
    .await;
    effects
}

/// `rows` has the old and the new row of each update, with `?` for what is unknown.
async fn try_updates(rules: &Rules, table: &str, columns: &str, rows: &[[&str; 2]]) -> String {
    let cell = |text| if text == "?" { Logged::Unknown } else { Logged::Text(str::as_bytes(text)) };
    let row = |cells| Some(str::split(cells, ' ').map(cell).collect());
    let rows = Rows {
        table: rules.watched().tables.iter().find(|it| it.name == table).unwrap().clone(),
        columns: columns.split(' ').map(String::from).collect(),
        changes: rows.iter().map(|[old, new]| Change { old: row(old), new: row(new) }).collect(),
    };
    let mut pending = Pending::default();
    rules.note(&rows, &mut pending);
    let effects = rules.resolve(pending, &unbudgeted()).await;
    let keys = effects.keys.into_iter().map(|key| String::from_utf8(key).unwrap());
    let mut all: Vec<_> = keys.chain(effects.tags).chain(effects.cutover.map(Into::into)).collect();
    all.sort();
    all.join(" ")
}

#[tokio::test]
async fn equalities_give_keys_and_joins_and_nothing_else_does() {
    for db in Db::both(FILMS) {
        db.expect(INT, "
            SELECT * FROM film WHERE id IN (:keys) => film:key
            SELECT slug FROM film WHERE genre = :key ORDER BY plays LIMIT 5 => film:key
            SELECT count(*) AS n FROM film WHERE genre = :key => film:key
            SELECT slug FROM film WHERE id = :key OR plays > 9 => film:all
            SELECT slug FROM film WHERE id = :key AND (plays > 9 OR genre = 1) => film:key
            SELECT slug FROM film WHERE id = :key + 1 => film:all
            SELECT slug FROM film WHERE id > :key => film:all
            SELECT slug, name FROM film f JOIN genre g ON g.id = f.genre WHERE f.id = :key => film:key genre:film
            SELECT slug, name FROM film f, genre g WHERE g.id = genre AND f.id = :key => film:key genre:film
            SELECT slug, name FROM film f LEFT JOIN genre g ON g.id = f.genre WHERE f.id = :key => film:key genre:film
            SELECT slug, name FROM genre g RIGHT JOIN film f ON g.id = f.genre WHERE f.id = :key => film:key genre:film
            SELECT slug, name FROM film f LEFT JOIN genre g ON g.id = f.genre AND g.id = :key => film:all genre:key
            SELECT slug, name FROM film f LEFT JOIN genre g ON g.id = f.genre AND f.id = :key => film:all genre:all
            SELECT a.slug FROM film a JOIN film b ON a.id = b.sequel_of WHERE b.id = :key => film:film film:key
            SELECT n, actor FROM cast_size JOIN part USING (film) WHERE film = :key => part:key
            SELECT name FROM billing WHERE film = :key => actor:part part:key
            SELECT slug FROM first_films WHERE id = :key => film:all
            SELECT n FROM (SELECT id, rank() OVER (ORDER BY plays) AS n FROM film) r WHERE id = :key => film:all
            SELECT name FROM (SELECT genre FROM film WHERE id = :key LIMIT 1) f JOIN genre g ON g.id = f.genre => film:key genre:film
            SELECT (SELECT count(*) FROM part WHERE film = f.id) AS n FROM film f WHERE id = :key => film:key part:key
            SELECT (SELECT max(plays) FROM film) AS n FROM film WHERE id = :key => film:all film:key
            SELECT name FROM actor WHERE id IN (SELECT actor FROM part WHERE film = :key) => actor:part part:key
            SELECT name FROM actor WHERE id NOT IN (SELECT actor FROM part WHERE film = :key) => actor:all part:key
            SELECT name FROM genre WHERE id = (SELECT genre FROM film WHERE id = :key) => film:key genre:film
            SELECT name FROM actor a WHERE EXISTS (SELECT 1 FROM part WHERE actor = a.id AND film = :key) => actor:part part:key
            SELECT name FROM actor a WHERE EXISTS (SELECT count(*) FROM part WHERE actor = a.id AND film = :key) => actor:all part:key
            SELECT slug FROM film f WHERE id = :key AND NOT EXISTS (SELECT 1 FROM part WHERE film = f.id) => film:key part:key
            SELECT slug FROM film WHERE id = :key AND genre NOT IN (SELECT id FROM genre) => film:key genre:all
            SELECT name FROM actor a WHERE NOT EXISTS (SELECT 1 FROM part WHERE actor = a.id AND film = :key) => actor:all part:key
            SELECT x FROM (SELECT id, name AS x FROM genre UNION SELECT id, slug FROM film) u WHERE id = :key => film:key genre:key
            WITH film AS (SELECT id, name FROM genre) SELECT name FROM film WHERE id = :key => genre:key
            WITH f AS (SELECT * FROM film) SELECT a.slug FROM f a, f b WHERE a.id = :key => film:all film:key
            WITH RECURSIVE s AS (SELECT id FROM film WHERE id = :key UNION SELECT f.id FROM film f JOIN s ON sequel_of = s.id) SELECT * FROM s => film:all
            SELECT slug FROM film JOIN genre ON name = slug WHERE film.id = :key => film:key genre:film
        ").await;
        db.expect(TEXT, "
            SELECT name FROM film f JOIN billing b ON b.film = f.id WHERE slug = :key => actor:part film:key part:film
            SELECT id FROM film WHERE lower(slug) = lower(:key) => film:key
            SELECT id FROM film WHERE slug LIKE :key => film:all
        ").await;
        db.expect(r#"{"parts": []}"#, "SELECT count(*) AS n FROM billing => actor:key part:key")
            .await;
    }
}

#[tokio::test]
async fn a_view_is_understood_in_the_words_in_which_the_database_gives_it_back() {
    let common = [
        "CASE WHEN plays > 1 THEN 'a' ELSE 'b' END",
        "coalesce(slug, 'x')",
        "plays % 2",
        "slug LIKE 'a%'",
        "slug NOT IN ('a', 'b')",
        "plays BETWEEN 1 AND 2",
        "trim(slug)",
        "substring(slug FROM 1 FOR 2)",
        "position('a' IN slug)",
        "left(slug, 1)",
        "extract(year FROM current_date)",
        "current_timestamp + INTERVAL '1' DAY",
        "CAST(plays AS char(9))",
        "CAST(plays AS decimal(9, 2))",
        "sequel_of IS NOT NULL",
        "NOT EXISTS (SELECT 1 FROM film o WHERE o.id = f.id)",
    ];
    let postgres = [
        "now() AT TIME ZONE 'UTC'",
        "'{}'::jsonb ->> 'a'",
        "ARRAY[plays, genre]",
        "(ARRAY[plays])[1]",
        "slug ~* 'a'",
        "slug ILIKE 'a'",
        "slug || 'a'",
        "plays IS DISTINCT FROM 1",
        "plays::float8",
        "now()::timestamp(0)",
        "slug COLLATE \"C\"",
        "to_tsvector('simple', slug) @@ 'a'",
        "(SELECT json_agg(json_build_object('a', o.slug) ORDER BY o.id) FILTER (WHERE o.plays > 0)
          FROM film o WHERE o.id = f.id)",
        "ARRAY(SELECT n FROM unnest(ARRAY[1]) WITH ORDINALITY u(x, n))",
        "(SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY n) FROM generate_series(1, 2) n)",
    ];
    let mysql = [
        "if(plays, 1, 2)",
        "plays DIV 2",
        "slug REGEXP 'a'",
        "CAST(slug AS unsigned)",
        "date(now())",
        "CONVERT(slug USING latin1)",
        "slug COLLATE utf8mb4_bin",
        "timestampdiff(day, now(), now())",
        "json_unquote(json_extract('{}', '$.a'))",
        "plays <=> 1",
        "concat(slug, 'é')",
        "(SELECT group_concat(DISTINCT o.slug ORDER BY o.slug SEPARATOR ', ') FROM film o WHERE o.id = f.id)",
    ];
    for (db, own) in Db::both(FILMS).into_iter().zip([&postgres[..], &mysql]) {
        let (mut views, mut cases) = (String::new(), String::new());
        for (number, value) in common.iter().chain(own).enumerate() {
            views += &format!("CREATE VIEW v{number} AS SELECT id, {value} AS x FROM film f;");
            let value = value.replace('\n', " ");
            let query = format!("SELECT id FROM v{number} WHERE id = :key /* {value} */");
            cases += &format!("{query} => film:key\n");
        }
        db.database.execute(&views);
        db.expect(INT, &cases).await;
    }
}

#[tokio::test]
async fn a_changed_row_gives_its_old_and_new_keys_unless_no_used_column_changed() {
    for db in Db::both(FILMS) {
        let query = "SELECT name FROM film f JOIN billing b ON b.film = f.id WHERE slug = :key";
        let rules = db.infer(TEXT, query, None).await.unwrap();
        assert_eq!(rules.rounds(), 2);
        let film = async |rows| after_updates(&rules, "film", "id slug plays", rows).await;
        assert_eq!(film(&[["1 up 0", "1 down 0"]]).await, "down up");
        assert_eq!(film(&[["1 up 0", "1 up 1"]]).await, "");
        assert_eq!(film(&[["1 ? ?", "1 up 1"]]).await, "unknown_row");
        let renamed = [["10 Ann", "10 Bo"]];
        assert_eq!(after_updates(&rules, "actor", "id name", &renamed).await, "jaws up");

        for whole in ["*", "f.*"] {
            let query = format!("SELECT {whole} FROM film f WHERE id = :key");
            let rules = db.infer(INT, &query, None).await.unwrap();
            assert_eq!(after_updates(&rules, "film", "id plays", &[["1 0", "1 1"]]).await, "1");
        }

        db.database.execute("ALTER TABLE part RENAME TO gone");
        assert_eq!(after_updates(&rules, "actor", "id name", &renamed).await, "failed_join");
    }
}

#[tokio::test]
async fn a_row_with_some_parts_of_the_key_gives_a_tag_that_their_values_carry() {
    let db = Db::with(Postgres::shared(), FILMS);
    let query = "SELECT slug, name FROM film JOIN billing ON film = id WHERE genre = :genre \
        ORDER BY slug LIMIT 1 OFFSET :page";
    let rules = db.infer(PAGES, query, None).await.unwrap();
    assert_eq!(summary(&rules), "actor:part film:parts part:film");
    assert_eq!(after_updates(&rules, "actor", "id name", &[["10 A", "10 B"]]).await, "films:7:*");

    let source = db.source(PAGES, query, None);
    let loaded = source.load(&[b"7:5".to_vec()], &unbudgeted()).await.unwrap();
    let [Loaded::Tagged(absent, tags)] = &loaded[..] else { panic!("{loaded:?}") };
    assert!(matches!(**absent, Loaded::Absent));
    assert_eq!(tags, &[b"films:7:*", b"films:*:5"]);

    let with_filter =
        Rules::infer(&source, true, &mut Default::default(), &unbudgeted()).await.unwrap();
    assert_eq!(summary(&with_filter), "actor:all film:all part:all");
}

#[tokio::test]
async fn a_query_back_that_finds_too_much_or_waits_is_a_cutover() {
    // On a shared server, the lock would hold up other tests' new slots.
    let db = Db::with(&Postgres::start(), FILMS);
    let rules = db.infer(INT, "SELECT name FROM billing WHERE film = :key", None).await.unwrap();
    db.database.execute("INSERT INTO part SELECT n, 12 FROM generate_series(1, 10002) n");
    assert_eq!(after_updates(&rules, "actor", "id name", &[["12 A", "12 B"]]).await, "wide_join");

    let origin = db.origin.clone();
    let holder =
        tokio::spawn(async move { origin.execute("BEGIN; LOCK part; SELECT pg_sleep(60)").await });
    testkit::eventually_async("the table is locked", async || {
        db.database.value("SELECT count(*) FROM pg_locks WHERE relation = 'part'::regclass AND mode = 'AccessExclusiveLock'") == "1"
    })
    .await;
    assert_eq!(try_updates(&rules, "actor", "id name", &[["10 A", "10 B"]]).await, "slow_join");
    holder.abort();
}

#[tokio::test]
async fn a_function_needs_reads() {
    for db in Db::both(FILMS) {
        let body = "(SELECT count(*) FROM part WHERE film = f)";
        db.database.execute(&format!(
            "CREATE FUNCTION size_of(f int) RETURNS int {} RETURN {body};
             CREATE VIEW sized AS SELECT id, size_of(id) AS n FROM film",
            if db.origin.kind() == crate::Kind::Mysql { "READS SQL DATA" } else { "" }
        ));
        for query in [
            "SELECT size_of(id) AS n FROM film WHERE id = :key",
            "SELECT n FROM sized WHERE id = :key",
        ] {
            let refusal = db.infer(INT, query, None).await.err().unwrap();
            assert!(refusal.contains("`size_of`") && refusal.contains("`reads`"), "{refusal}");
            let rules = db.infer(INT, query, Some(&["billing"])).await.unwrap();
            assert!(summary(&rules).starts_with("actor:all film:"), "{}", summary(&rules));
            assert!(summary(&rules).ends_with(" part:all"));
            assert_eq!(rules.watched().functions, ["size_of"]);
            let refusal = db.infer(INT, query, Some(&["parts"])).await.err().unwrap();
            assert!(refusal.contains("no such table"), "{refusal}");
        }
    }
}

#[tokio::test]
async fn a_query_that_reads_no_table_is_refused() {
    for db in Db::both("CREATE FUNCTION tax(n int) RETURNS int RETURN n * 2") {
        let refusal = db.infer(INT, "SELECT tax(:key) AS n", Some(&[])).await.err().unwrap();
        assert!(refusal.contains("no table") && refusal.contains("`follow = false`"), "{refusal}");
    }
}

#[tokio::test]
async fn a_view_or_policy_that_cannot_be_parsed_hides_no_table() {
    let db = Db::with(Postgres::shared(), FILMS);
    db.database.execute(
        "CREATE TYPE label AS (x int);
         CREATE VIEW odd AS SELECT concat(VARIADIC ARRAY[name]) AS label FROM actor;
         CREATE VIEW one AS SELECT id FROM genre;
         ALTER TABLE genre ENABLE ROW LEVEL SECURITY;
         CREATE POLICY named ON genre USING (EXISTS (SELECT FROM film WHERE concat(VARIADIC ARRAY[slug]) = 'up'))",
    );
    let rules = db.infer(INT, "SELECT slug FROM film WHERE id = :key", Some(&["odd"])).await;
    assert_eq!(summary(&rules.unwrap()), "actor:all film:key");

    let role = format!("{}_owner", db.database.name());
    db.database.execute(&format!(
        "CREATE ROLE {role}; GRANT SELECT ON genre, film TO {role}; ALTER VIEW one OWNER TO {role}"
    ));
    db.expect(
        INT,
        "
        SELECT slug FROM film JOIN one USING (id) WHERE id = :key => film:all film:key genre:key
        SELECT slug FROM film, (TABLE pg_am) a WHERE id = :key => is a system table
    ",
    )
    .await;
}

#[tokio::test]
async fn an_update_counts_however_the_query_spells_its_column() {
    let long = "n".repeat(63);
    let db = Db::with(
        Postgres::shared(),
        &format!("CREATE TABLE t (id int, list int[], n int, {long} int)"),
    );
    for (value, column, effect) in [
        ("list[1:N]", "n", "1"),
        (&long, &long, "1"),
        (&format!("{long}_more"), &long, "no_rule"),
        (&format!("\"{long}_more\""), &long, "no_rule"),
        (r#"U&"\006e""#, "n", "no_rule"),
    ] {
        let query = format!("SELECT {value} AS x FROM t WHERE id = :key");
        let rules = db.infer(INT, &query, None).await.unwrap();
        let found =
            after_updates(&rules, "t", &format!("id list {column}"), &[["1 {} 0", "1 {} 1"]]).await;
        assert_eq!(found, effect, "{value}");
    }
}

#[tokio::test]
async fn postgres_shows_what_a_query_reads_in_its_own_ways() {
    let db = Db::with(Postgres::shared(), FILMS);
    db.database.execute("
        CREATE EXTENSION citext; CREATE EXTENSION pg_trgm; CREATE EXTENSION unaccent;
        CREATE TABLE member (name citext, score numeric, seen timestamptz, twice int GENERATED ALWAYS AS (score * 2) STORED);
        CREATE TABLE post (author citext, plain text);
        CREATE TABLE play (film int, day date) PARTITION BY RANGE (day);
        CREATE TABLE plays PARTITION OF play DEFAULT;
        CREATE UNLOGGED TABLE scratch (id int);
        CREATE MATERIALIZED VIEW totals AS SELECT * FROM cast_size;
        CREATE VIEW namesakes AS SELECT f.slug, g.id FROM film f JOIN genre g ON g.name = f.slug;
        CREATE FUNCTION rating(film) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
        CREATE FUNCTION beats(int, int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN true; END';
        CREATE OPERATOR >>> (function = beats, leftarg = int, rightarg = int)");
    db.expect(INT, "
        SELECT day FROM play WHERE film = :key::int => play:key
        SELECT n, slug FROM totals JOIN film ON id = film WHERE id = :key => film:key
        SELECT slug FROM film f FULL JOIN genre g ON g.id = f.genre WHERE f.id = :key => film:key genre:all
        SELECT p.* FROM film f, LATERAL (SELECT actor FROM part WHERE film = f.id LIMIT 1) p WHERE id = :key => film:key part:key
        SELECT id FROM (SELECT DISTINCT ON (genre) id FROM film) f WHERE id = :key => film:all
        SELECT n FROM (SELECT genre, count(*) n FROM film GROUP BY ROLLUP (genre)) f WHERE genre = :key => film:all
        SELECT name FROM (TABLE billing) b WHERE film = :key => actor:all part:all
        SELECT name FROM member WHERE score = :key => member:key
        SELECT name FROM member WHERE twice = :key => member:all
        SELECT unaccent(slug) % 'a' AS near FROM film WHERE id = :key => film:key
        SELECT f.rating FROM film f WHERE id = :key => the function `rating`
        SELECT slug FROM film WHERE id = :key AND plays >>> 3 => the function `beats`
        SELECT query_to_xml('TABLE film', true, true, '') AS x, :key AS k => the function `query_to_xml`
        SELECT id FROM scratch WHERE id = :key => `public.scratch` is unlogged
        SELECT relname FROM pg_class WHERE relnatts = :key => is a system table
    ").await;
    db.expect(TEXT, "
        SELECT id FROM namesakes WHERE slug = :key => film:key genre:key
        SELECT score FROM member JOIN post ON author = name WHERE name = :key => member:key post:member
        SELECT score FROM member JOIN post ON plain = name WHERE name = :key => member:key post:all
        SELECT n FROM (SELECT author, count(*) n FROM post GROUP BY 1) p WHERE author = :key => post:all
        SELECT name FROM member WHERE score = :key => member:all
        SELECT plain FROM post WHERE plain = :key AND :key IN (SELECT name FROM member) => member:all post:key
        SELECT name FROM member WHERE seen = :key => member:all
    ").await;
    let rules = db.infer(INT, "SELECT to_jsonb(f) AS j FROM film f WHERE id = :key", None).await;
    assert_eq!(after_updates(&rules.unwrap(), "film", "id plays", &[["1 0", "1 1"]]).await, "1");
}

#[tokio::test]
async fn a_query_back_is_used_only_where_it_sees_what_the_query_sees() {
    let mut db = Db::with(Postgres::shared(), FILMS);
    let role = format!("{}_reader", db.database.name());
    db.database.execute(&format!(
        "CREATE ROLE {role} LOGIN PASSWORD '{}'; GRANT SELECT ON billing, actor TO {role}",
        testkit::PASSWORD
    ));
    db.origin = Origin::from_url(&db.database.url().replace(testkit::USER, &role)).unwrap();
    let through_view = "SELECT name FROM billing WHERE film = :key => actor:all";
    db.expect(INT, &format!("{through_view} part:key")).await;
    db.database.execute(&format!(
        "GRANT SELECT ON part, film TO {role}; ALTER TABLE part ENABLE ROW LEVEL SECURITY;
         CREATE POLICY played ON part USING (film IN (SELECT id FROM film WHERE plays > 0))"
    ));
    db.expect(INT, &format!("{through_view} film:all part:key")).await;
    let direct = "SELECT name FROM part JOIN actor ON id = actor WHERE film = :key";
    db.expect(INT, &format!("{direct} => actor:part film:all part:key")).await;
}

#[tokio::test]
async fn mysql_watches_the_tables_that_cascade_to_those_it_reads() {
    let mut db = Db::with(MariaDb::shared(), &format!("{FILMS};
        CREATE TABLE studio (id int PRIMARY KEY);
        CREATE TABLE set_ (id int PRIMARY KEY, studio int, FOREIGN KEY (studio) REFERENCES studio (id) ON DELETE CASCADE);
        CREATE TABLE prop (id int, set_ int, film int,
          FOREIGN KEY (set_) REFERENCES set_ (id) ON DELETE SET NULL,
          FOREIGN KEY (film) REFERENCES film (id) ON DELETE CASCADE ON UPDATE CASCADE);
        CREATE TABLE scratch (id int) ENGINE = MEMORY"));
    let logs_cascades =
        db.database.query("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'").len() == 1;
    let cascades = "
        SELECT id FROM prop WHERE film = :key => film.delete:key film.update:key prop:key
        SELECT set_ FROM prop WHERE id = :key => film.delete:all prop:key set_.delete:all studio.delete:all";
    db.expect(
        INT,
        if logs_cascades { "SELECT id FROM prop WHERE film = :key => prop:key" } else { cascades },
    )
    .await;
    db.expect(
        INT,
        "
        SELECT slug FROM film WHERE id = :key AND plays || genre => film:all
        SELECT name FROM billing WHERE film = :key /*! OR 1 */ => actor:all film:all part:all
        SELECT id FROM scratch WHERE id = :key => has the engine MEMORY
    ",
    )
    .await;

    let (name, role) = (db.database.name().to_owned(), format!("{}_reader", db.database.name()));
    let grant = |rights: &str, table: &str| format!("GRANT {rights} ON {name}.{table} TO {role};");
    let create = format!("CREATE USER {role} IDENTIFIED BY '{}';", testkit::PASSWORD);
    db.database.execute(
        &[create, grant("SELECT, SHOW VIEW", "billing"), grant("SELECT", "prop")].concat(),
    );
    db.origin = Origin::from_url(&db.database.url().replace(testkit::USER, &role)).unwrap();
    db.expect(INT, "SELECT name FROM billing WHERE film = :key => the role can't look into").await;
    if !logs_cascades {
        db.expect(INT, "SELECT id FROM prop WHERE id = :key => so the role needs SELECT on it")
            .await;
    }
    db.database.execute(&[grant("SELECT", "part"), grant("SELECT", "actor")].concat());
    db.expect(INT, "SELECT name FROM billing WHERE film = :key => actor:part part:key").await;
}
