//! The catalog of MySQL and MariaDB. Its tables hide whatever the role has no right to, so each thing
//! that matters is asked for in a way that fails instead.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use regex::Regex;
use snowshed::Call;

use super::{Action, Column, Equality, ForeignKey, Relation, View};
use crate::error::Fault;
use crate::follow::change::TableId;
use crate::follow::rules::text::{Name, Text, Token, column_name, tokenize};
use crate::sql::Database;
use crate::sql::row::Scalar;
use crate::sql::template::tokens;
use crate::{Error, Kind};

/// Each write to a table in one of these is in the log, under that table's name.
const ENGINES: [&str; 4] = ["InnoDB", "MyISAM", "Aria", "RocksDB"];
const SYSTEM_SCHEMAS: [&str; 4] = ["information_schema", "performance_schema", "mysql", "sys"];

pub(super) async fn relation(
    database: &Arc<Database>,
    name: &Name,
    call: &Call,
) -> Result<Option<Relation>, Error> {
    let schema = name.schema.as_deref().map_or("DATABASE()".into(), literal);
    let place = format!("WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {}", literal(&name.name));
    let ask = async |columns: &str, table: &str, order: &str| {
        let sql = format!("SELECT {columns} FROM information_schema.{table} {place} {order}");
        database.texts(&sql, call).await
    };
    let found = ask("TABLE_SCHEMA, TABLE_NAME, TABLE_TYPE, ENGINE", "TABLES", "").await?;
    let Some([schema, name, kind, engine]) = found.first().map(|row| &row[..]) else {
        return Ok(None);
    };
    let indexed = ask("COLUMN_NAME", "STATISTICS", "AND SEQ_IN_INDEX = 1").await?.concat();
    let about = "COLUMN_NAME, DATA_TYPE, COLLATION_NAME, EXTRA, PRIVILEGES";
    let columns = ask(about, "COLUMNS", "ORDER BY ORDINAL_POSITION").await?;
    let mut relation = Relation {
        id: TableId::new(schema, name),
        columns: columns.iter().filter_map(|row| column(row, &indexed)).collect(),
        refusal: None,
        view: None,
        is_materialized: false,
        security: None,
        foreign_keys: Vec::new(),
    };
    let quoted = format!("{}.{}", Kind::Mysql.quote(schema), Kind::Mysql.quote(name));
    if SYSTEM_SCHEMAS.contains(&&*schema.to_lowercase()) {
        relation.refusal = Some("is a system table, so the log doesn't show its changes".into());
    } else if kind == "VIEW" {
        // This needs the right to see the view's text, and each table under it.
        let explain = format!("EXPLAIN SELECT 1 FROM {quoted} WHERE FALSE");
        let explained = unless_denied(database.first_column(&explain, call).await)?;
        let definition = ask("VIEW_DEFINITION", "VIEWS", "").await?.concat().concat();
        if explained.is_none() || definition.is_empty() {
            relation.refusal = Some(
                "is a view that the role can't look into; grant it SHOW VIEW, and SELECT on the \
                 tables that the view reads"
                    .into(),
            );
        } else {
            let text = Text::plain(parsable(&definition), Kind::Mysql);
            relation.view = Some(View { text, sees_all_rows: true });
        }
    } else if kind != "BASE TABLE" {
        // A delete from a system-versioned table is logged as an update of a hidden column.
        relation.refusal = Some(format!("is of the type {kind}, not a plain table"));
    } else if !ENGINES.iter().any(|known| known.eq_ignore_ascii_case(engine)) {
        relation.refusal =
            Some(format!("has the engine {engine}, so the log may not show its changes"));
    } else {
        match unless_denied(database.texts(&format!("SHOW CREATE TABLE {quoted}"), call).await)? {
            None => relation.refusal = Some("needs a grant of SELECT on the whole table".into()),
            Some(_) if logs_cascades(database, call).await? => {}
            Some(rows) => relation.foreign_keys = foreign_keys(&rows[0][1], schema),
        }
    }
    Ok(Some(relation))
}

/// A view's text, without the few things that the server writes there and the parser doesn't know.
/// Each becomes something that binds as tightly, and proves as little.
fn parsable(definition: &str) -> String {
    let Ok(words) = tokens(definition, Kind::Mysql).collect::<Result<Vec<_>, _>>() else {
        return definition.into();
    };
    let (mut text, mut rest) = (String::new(), &words[..]);
    loop {
        let (written, length) = match rest {
            [] => return text,
            ["!", next, ..] if *next != "=" => ("+", 1),
            ["MOD", " ", ..] => ("%", 1),
            ["charset", " ", _, ")", ..] => ("", 3),
            [word, ..] => (*word, 1),
        };
        text += written;
        rest = &rest[length..];
    }
}

fn unless_denied<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if error.fault == Fault::Invalid => Ok(None),
        Err(error) if error.to_string().ends_with("(error 1345)") => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// MySQL 9.6 and later do, unless foreign keys are left to InnoDB.
async fn logs_cascades(database: &Arc<Database>, call: &Call) -> Result<bool, Error> {
    let setting = database.texts("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'", call).await?;
    Ok(setting.first().is_some_and(|row| row[1] == "OFF"))
}

fn column(row: &[String], indexed: &[String]) -> Option<Column> {
    let [name, kind, collation, extra, privileges] = row else { return None };
    let typed = match &**kind {
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => Some((Scalar::Int, "")),
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => {
            Some((Scalar::Text, ""))
        }
        "enum" => Some((Scalar::Text, "enum")),
        "binary" | "varbinary" => Some((Scalar::Bytes, "")),
        "decimal" => Some((Scalar::Decimal, "")),
        "uuid" => Some((Scalar::Uuid, "")),
        "date" => Some((Scalar::Date, "")),
        _ => None,
    };
    let is_exact = collation.ends_with("nopad_bin") || collation.ends_with("0900_bin");
    let is_generated = extra.contains("VIRTUAL") || extra.contains("STORED");
    let equality = typed.filter(|_| !is_generated).map(|(scalar, type_name)| Equality {
        scalar,
        type_name: type_name.into(),
        loose_collation: (scalar == Scalar::Text && !is_exact).then(|| collation.clone()),
    });
    Some(Column {
        name: column_name(name, Kind::Mysql),
        equality,
        is_generated,
        is_hidden: extra.contains("INVISIBLE"),
        is_readable: privileges.contains("select"),
        is_indexed: indexed.contains(name),
    })
}

/// The foreign keys in a `CREATE TABLE` that change its rows.
fn foreign_keys(definition: &str, schema: &str) -> Vec<ForeignKey> {
    let tokens = tokenize(definition, Kind::Mysql);
    let starts =
        (1..tokens.len()).filter(|&at| tokens[at - 1].is("foreign") && tokens[at].is("key"));
    let keys = starts.filter_map(|at| foreign_key(&tokens[at..], schema));
    keys.filter(|key| key.on_delete != Action::Nothing || key.on_update != Action::Nothing)
        .collect()
}

/// `KEY (a, b) REFERENCES schema.parent (c, d) ON DELETE CASCADE ON UPDATE SET NULL`
fn foreign_key(tokens: &[Token], schema: &str) -> Option<ForeignKey> {
    let mut pieces = tokens.split(|token| matches!(token, Token::Sign('(' | ')'))).skip(1);
    let mut names = || Some(pieces.next()?.iter().filter_map(Token::name).collect::<Vec<_>>());
    let (columns, parent, referenced) = (names()?, names()?, names()?);
    let actions = pieces.next()?.split(|token| *token == Token::Sign(',')).next()?;
    let action = |event: &str| match actions.windows(2).find(|words| words[0].is(event)) {
        Some([_, action]) if action.is("cascade") => Action::Cascade,
        Some([_, action]) if action.is("set") => Action::SetNull,
        _ => Action::Nothing,
    };
    let (schema, name) = match parent[..] {
        [_, schema, name] => (schema, name),
        _ => (schema, *parent.last()?),
    };
    let folded = |names: Vec<&str>| names.iter().map(|it| column_name(it, Kind::Mysql)).collect();
    Some(ForeignKey {
        columns: folded(columns),
        parent: Name { schema: Some(schema.into()), name: name.into() },
        referenced: folded(referenced),
        on_delete: action("delete"),
        on_update: action("update"),
    })
}

/// A view may call a function that the role can't see. Its text quotes such a name, and no built-in one.
pub(super) async fn functions(
    database: &Arc<Database>,
    query: &Text,
    views: &[&Text],
    call: &Call,
) -> Result<BTreeSet<String>, Error> {
    static QUOTED_CALL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"[`"]([^`"]+)[`"]\("#).expect("a valid pattern"));
    let sql = "SELECT ROUTINE_SCHEMA, ROUTINE_NAME, ROUTINE_SCHEMA = DATABASE() \
        FROM information_schema.ROUTINES WHERE ROUTINE_TYPE = 'FUNCTION'";
    let mut functions = BTreeSet::new();
    for row in database.texts(sql, call).await? {
        let is_near = row[2] == "1" || query.names().any(|it| it.eq_ignore_ascii_case(&row[0]));
        if is_near && query.calls().any(|name| name.to_lowercase() == row[1].to_lowercase()) {
            functions.insert(row[1].clone());
        }
    }
    for view in views {
        let quoted = QUOTED_CALL.captures_iter(&view.sql).map(|found| found[1].to_owned());
        functions.extend(quoted.filter(|name| view.calls().any(|call| call == name)));
    }
    Ok(functions)
}

/// It reads the same whatever `sql_mode` says of backslashes.
fn literal(text: &str) -> String {
    let digits: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("_utf8mb4 X'{digits}'")
}
