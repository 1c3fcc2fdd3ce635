//! PostgreSQL's catalog.

use std::collections::BTreeSet;
use std::sync::Arc;

use snowshed::Call;

use super::{Column, Equality, Relation, RowSecurity, View};
use crate::follow::change::TableId;
use crate::follow::rules::text::{Name, Text, Token};
use crate::sql::Database;
use crate::sql::row::Scalar;
use crate::{Error, Kind};

/// What was made with the cluster has a lower id.
const FIRST_USER_ID: u32 = 16384;

const RELATION: &str = "
    SELECT c.oid, n.nspname, c.relkind, CASE WHEN c.relkind = 'v' THEN pg_get_viewdef(c.oid) END,
      (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE oid = c.relowner),
      CASE WHEN c.relrowsecurity THEN row_security_active(c.oid) END,
      (SELECT string_agg(', ' || pg_get_expr(polqual, polrelid), '' ORDER BY polname)
       FROM pg_policy WHERE polrelid = c.oid AND polcmd IN ('r', '*')),
      (WITH RECURSIVE family(id) AS (
         SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = id)
       SELECT min(CASE WHEN relkind = 'f' THEN 'foreign'
                       WHEN relkind = 'r' AND relpersistence <> 'p' THEN 'unlogged' END)
       FROM pg_class JOIN family ON oid = id)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace";

const COLUMNS: &str = "
    SELECT a.attname, CASE WHEN b.typtype = 'e' THEN 'an enum' ELSE b.typname END,
      format_type(b.oid, -1), CASE WHEN NOT l.collisdeterministic THEN l.oid END,
      a.attgenerated <> '',
      has_column_privilege(c.oid, a.attnum, 'SELECT') AND has_schema_privilege(c.relnamespace, 'USAGE'),
      EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indkey[0] = a.attnum AND indpred IS NULL)
    FROM pg_class c
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN pg_type t ON t.oid = a.atttypid
    JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
    LEFT JOIN pg_collation l ON l.oid = a.attcollation";

/// Built-in functions that read whichever table or large object their arguments name.
const READERS: &str = "^((query|table|cursor|schema|database)_to_xml.*|ts_stat|ts_rewrite|lo_get)$";

pub(super) async fn relation(
    database: &Arc<Database>,
    name: &Name,
    call: &Call,
) -> Result<Option<Relation>, Error> {
    let place = match &name.schema {
        Some(schema) => format!("n.nspname = {}", literal(schema)),
        None => "pg_table_is_visible(c.oid)".into(),
    };
    // The name may be a guess, and no query can read an index or a type.
    let sql = format!(
        "{RELATION} WHERE c.relname = {} AND {place} AND c.relkind NOT IN ('i', 'I', 'c')",
        literal(&name.name)
    );
    let found = database.texts(&sql, call).await?.pop().unwrap_or_default();
    let [id, schema, kind, definition, sees_all_rows, is_active, policies, unlogged] = &found[..]
    else {
        return Ok(None);
    };
    let refusal = match (&**kind, &**unlogged) {
        _ if id.parse().is_ok_and(|id: u32| id < FIRST_USER_ID) => Some("a system table or view"),
        (_, "foreign") => Some("a foreign table, or has a partition that is"),
        (_, "unlogged") => Some("unlogged, or has a partition that is"),
        ("r" | "p" | "v" | "m", _) => None,
        _ => Some("not a table"),
    };
    let sql = format!("{COLUMNS} WHERE c.oid = {} ORDER BY a.attnum", literal(id));
    let columns = database.texts(&sql, call).await?;
    Ok(Some(Relation {
        id: TableId::new(schema, &name.name),
        columns: columns.iter().filter_map(|row| column(row)).collect(),
        refusal: refusal.map(|what| format!("is {what}, so the log doesn't show its changes")),
        view: (kind == "v" && refusal.is_none()).then(|| View {
            text: Text::plain(definition.clone(), Kind::Postgres),
            sees_all_rows: sees_all_rows == "t",
        }),
        is_materialized: kind == "m",
        security: (!is_active.is_empty()).then(|| RowSecurity {
            is_active: is_active == "t",
            policies: Text::plain(format!("SELECT 1{policies}"), Kind::Postgres),
        }),
        foreign_keys: Vec::new(),
    }))
}

fn column(row: &[String]) -> Option<Column> {
    let [name, kind, type_name, collation, is_generated, is_readable, is_indexed] = row else {
        return None;
    };
    let typed = match &**kind {
        "int2" | "int4" | "int8" => Some((Scalar::Int, "int8")),
        "text" | "varchar" => Some((Scalar::Text, "text")),
        "citext" => Some((Scalar::Text, &**type_name)),
        "an enum" => Some((Scalar::Label, &**type_name)),
        "bpchar" => Some((Scalar::Padded, "bpchar")),
        "numeric" => Some((Scalar::Decimal, "numeric")),
        "uuid" => Some((Scalar::Uuid, "uuid")),
        "bytea" => Some((Scalar::Hex, "bytea")),
        "date" => Some((Scalar::Date, "date")),
        "timestamp" | "timestamptz" => Some((Scalar::Time, &**kind)),
        _ => None,
    };
    let is_loose = kind == "citext" || !collation.is_empty();
    let equality = typed.filter(|_| is_generated != "t").map(|(scalar, type_name)| Equality {
        scalar,
        type_name: type_name.into(),
        loose_collation: is_loose.then(|| collation.clone()),
    });
    Some(Column {
        name: name.clone(),
        equality,
        is_generated: is_generated == "t",
        is_hidden: false,
        is_readable: is_readable == "t",
        is_indexed: is_indexed == "t",
    })
}

/// The tables and views that PostgreSQL locks to plan `query`, which it doesn't run. Partitions are
/// left to their parents.
pub(crate) async fn locked_by(
    database: &Arc<Database>,
    query: &str,
    call: &Call,
) -> Result<Vec<Name>, Error> {
    // The two statements are one transaction.
    let script = format!(
        "SELECT FROM (\n{query}\n) snowshed_rows LIMIT 0;
         WITH locked AS (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid())
         SELECT json_build_array(nspname, relname)::text
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.oid IN (TABLE locked) AND c.oid >= {FIRST_USER_ID} AND relkind IN ('r', 'p', 'v', 'm', 'f')
           AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid AND inhparent IN (TABLE locked))
         ORDER BY 1"
    );
    let name = |json: &String| {
        let (schema, name) = serde_json::from_str(json).map_err(Error::new)?;
        Ok(Name { schema: Some(schema), name })
    };
    database.first_column(&script, call).await?.iter().map(name).collect()
}

/// A function can be called by name, as a row's field, or through an operator or a cast. Those of an
/// extension are trusted to read no table if they are immutable or in C, save for a few.
pub(super) async fn functions(
    database: &Arc<Database>,
    texts: &[&Text],
    call: &Call,
) -> Result<BTreeSet<String>, Error> {
    let calls = list(texts.iter().flat_map(|text| text.calls()));
    let fields = list(texts.iter().flat_map(|text| text.qualified()).filter_map(|it| it.1.name()));
    let names = list(texts.iter().flat_map(|text| text.names()));
    let signs = texts.iter().flat_map(|text| &text.tokens).map(|token| match token {
        Token::Sign(sign) => *sign,
        _ => ' ',
    });
    let signs = literal(&signs.collect::<String>());
    let sql = format!(
        "SELECT proname FROM pg_proc WHERE proname = ANY({calls}) AND proname ~ '{READERS}'
         UNION SELECT proname FROM pg_proc p
         WHERE p.oid >= {FIRST_USER_ID} AND (proname = ANY({calls})
             OR proname = ANY({fields}) AND proargtypes[0] IN (SELECT oid FROM pg_type WHERE typtype IN ('c', 'p'))
             OR p.oid IN (SELECT oprcode FROM pg_operator WHERE strpos({signs}, oprname) > 0)
             OR p.oid IN (SELECT castfunc FROM pg_cast JOIN pg_type t ON t.oid = casttarget
                          WHERE castcontext = 'i' OR typname = ANY({names})))
           AND NOT (prokind = 'f' AND prolang = (SELECT oid FROM pg_language WHERE lanname = 'internal'))
           AND NOT EXISTS (
             SELECT FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
             WHERE d.classid = 'pg_proc'::regclass AND d.objid = p.oid AND d.deptype = 'e'
               AND extname NOT IN ('dblink', 'tablefunc', 'xml2')
               AND (provolatile = 'i' OR prolang = (SELECT oid FROM pg_language WHERE lanname = 'c')))"
    );
    Ok(database.texts(&sql, call).await?.into_iter().flatten().collect())
}

fn list<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let literals: Vec<_> = texts.collect::<BTreeSet<_>>().into_iter().map(literal).collect();
    format!("ARRAY[{}]::name[]", literals.join(", "))
}

fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}
