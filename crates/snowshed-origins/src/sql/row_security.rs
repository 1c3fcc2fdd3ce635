//! Finds out whether PostgreSQL's row-level security keeps rows from a query, which it does without
//! a word. With `row_security` off, such a query is an error instead, also through views and functions.

use std::sync::Arc;

use super::Database;
use crate::error::bail;
use crate::{Error, Kind};

/// The tables whose policies bind this role, and whether any of those policies lets it read.
const BOUND_TABLES: &str = "SELECT c.relname, EXISTS (
      SELECT FROM pg_policy p, unnest(p.polroles) r
      WHERE p.polrelid = c.oid AND p.polpermissive AND p.polcmd IN ('r', '*')
        AND CASE r WHEN 0 THEN true ELSE pg_has_role(r, 'USAGE') END)::int
    FROM pg_class c WHERE c.relrowsecurity AND row_security_active(c.oid)";

tokio::task_local! {
    static REFUSED: ();
}

/// Whether the work that is being started must fail rather than be given only some rows.
pub(super) fn is_refused() -> bool {
    REFUSED.try_with(|()| ()).is_ok()
}

/// Runs `check`, and adds to its advice what row-level security does to its queries. A table of
/// which no row can be seen is an error.
pub(crate) async fn check<F: Future<Output = Result<Vec<String>, Error>>>(
    database: &Arc<Database>,
    check: impl Fn() -> F,
) -> Result<Vec<String>, Error> {
    let refusal = match REFUSED.scope((), check()).await {
        Err(error) if database.kind == Kind::Postgres => error.to_string(),
        outcome => return outcome,
    };
    let mut advice = check().await?;
    // The code is "insufficient privilege", and the server's own words name the table.
    if !refusal.contains("42501") {
        return Ok(advice);
    }
    let mut tables = database.rows(BOUND_TABLES).await?;
    tables
        .retain(|row| row[0].as_ref().is_some_and(|name| refusal.contains(&format!("\"{name}\""))));
    if let Some(Some(name)) = tables.first().map(|row| &row[0])
        && tables.iter().all(|row| row[1].as_deref() == Some("0"))
    {
        bail!(
            "row-level security hides every row of `{name}` from this role; give the role a \
             policy for SELECT, or BYPASSRLS"
        );
    }
    let table = tables.first().and_then(|row| row[0].as_ref());
    let table = table.map_or("a table that the query reads".into(), |name| format!("`{name}`"));
    advice.push(format!(
        "row-level security applies to {table}, and rows that it hides from this role are served \
         as absent"
    ));
    Ok(advice)
}
