//! What following needs of a database, and the SQL that provides it.
//!
//! Once a table is published, PostgreSQL refuses the application's own `UPDATE` and `DELETE` unless the
//! table has a replica identity that all its publications can carry. The SQL never brings that about.

use std::collections::HashMap;

use postgres_protocol::Oid;
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{CATALOG_TIMEOUT, Session, as_table, unexpected};
use crate::Error;
use crate::error::bail;
use crate::follow::change::TableId;
use crate::follow::stream::Watched;

pub(super) const PUBLICATION: &str = "snowshed";

/// Whether the publication `p` has every change. By its root, a partition's `TRUNCATE` would be left out.
const IS_COMPLETE: &str =
    "pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot";

pub(super) struct Survey {
    settings: Settings,
    watched: Vec<TableId>,
    members: Vec<Member>,
}

#[derive(Deserialize)]
struct Settings {
    is_logical: bool,
    has_generated_option: bool,
    standbys: String,
    application_name: String,
    role: String,
    is_rds: bool,
    may_replicate: bool,
    free_slots: i64,
    has_publication: bool,
}

/// A watched table, or one whose rows are part of it.
#[derive(Deserialize)]
struct Member {
    /// Of the watched table, from 1.
    place: usize,
    oid: Option<Oid>,
    /// Quoted.
    name: Option<String>,
    kind: MemberKind,
    is_parent: bool,
    is_published_by_parent: bool,
    is_published: bool,
    is_narrowed: bool,
    identity: Identity,
    /// What follows `REPLICA IDENTITY` to give it the one that it has, unless that is `FULL`.
    identity_clause: Option<String>,
    /// Why `REPLICA IDENTITY FULL` would make its updates fail.
    obstacle: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MemberKind {
    Table,
    Partitioned,
    /// Refreshing a materialized one changes its definition's digest.
    View,
    Missing,
    System,
    Foreign,
    Unlogged,
}

/// How much of an old row the log has.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Identity {
    Full,
    Key,
    None,
}

impl Survey {
    pub(super) async fn take(session: &mut Session, watched: &Watched) -> Result<Self, Error> {
        let settings = include_str!("settings.sql").replace("{complete}", IS_COMPLETE);
        let members = include_str!("members.sql");
        Ok(Self {
            settings: ask(session, &settings, watched).await?.pop().ok_or_else(unexpected)?,
            members: ask(session, members, watched).await?,
            watched: watched.tables.iter().cloned().collect(),
        })
    }

    /// The watched tables that each table is, or is part of.
    pub(super) fn owners(&self) -> HashMap<Oid, Vec<TableId>> {
        let mut owners = HashMap::<_, Vec<_>>::new();
        for member in &self.members {
            owners.entry(member.oid.unwrap_or(0)).or_default().push(self.owner(member).clone());
        }
        owners
    }

    /// The tables that can gain rows by gaining a partition or an heir, each with its watched table.
    pub(super) fn parents(&self) -> Vec<(Oid, TableId)> {
        let parents = self.members.iter().filter(|member| member.is_parent);
        parents.filter_map(|member| Some((member.oid?, self.owner(member).clone()))).collect()
    }

    /// Fails unless every change to the watched tables can be read. Otherwise it returns advice.
    pub(super) fn check(&self) -> Result<Vec<String>, Error> {
        refuse_to_be_standby(&self.settings.standbys, &self.settings.application_name)?;
        let mut faults = Vec::new();
        let mut advice = Vec::new();
        if !self.settings.may_replicate {
            faults.push(format!("the role {} may not replicate", self.settings.role));
        }
        if !self.settings.has_publication {
            faults.push(format!("there is no publication `{PUBLICATION}` of every kind of change"));
        }
        for member in self.tables()? {
            let name = self.name(member);
            if !(member.is_published || member.is_published_by_parent) {
                faults.push(format!("{name} is not published"));
            } else if member.kind == MemberKind::Table && member.identity == Identity::None {
                faults.push(format!("{name} has no replica identity"));
            } else if member.kind == MemberKind::Table && member.identity == Identity::Key {
                advice.push(format!(
                    "the log has only the key of {name}'s old rows, so an update or delete may cut its \
                     caches over; `snowshed setup` prints the SQL that logs whole rows"
                ));
            }
        }
        if !self.settings.is_logical {
            if faults.is_empty() && !self.settings.is_rds {
                bail!(
                    "`wal_level` is not `logical`. Restart PostgreSQL if you have run `snowshed setup`, \
                     or else run `ALTER SYSTEM SET wal_level = logical` first"
                );
            }
            faults.push("`wal_level` is not `logical`, which takes a restart".into());
        }
        if !faults.is_empty() {
            bail!(
                "{}. Run this SQL, which `snowshed setup` prints, as an administrator.\n\n{}",
                faults.join("; "),
                self.setup()?.trim_end()
            );
        }
        if self.settings.free_slots < 2 {
            advice.push(
                "raise `max_replication_slots`: following takes one, and a second to hand over"
                    .into(),
            );
        }
        Ok(advice)
    }

    pub(super) fn setup(&self) -> Result<String, Error> {
        let Settings { role, is_rds, .. } = &self.settings;
        let mut sql = String::from(
            "-- Queries on a table queue behind a statement that waits for its lock, so it soon gives up.\n\
             -- Use `psql -v ON_ERROR_STOP=1` to see that in the exit status, and run this again then.\n",
        );
        sql += "SET lock_timeout = '100ms';\n\n";
        let mut options =
            "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
                .to_owned();
        let ours = format!("SELECT FROM pg_publication p WHERE pubname = '{PUBLICATION}'");
        let mut complete = format!("{ours} AND {IS_COMPLETE}");
        if self.settings.has_generated_option {
            complete += " AND pubgencols = 's'";
            options += ", publish_generated_columns = stored";
        }
        sql += &block(&[
            unless(&ours, &format!("CREATE PUBLICATION {PUBLICATION}")),
            unless(&complete, &format!("ALTER PUBLICATION {PUBLICATION} SET ({options})")),
        ]);
        let tables = self.tables()?;
        for family in tables.chunk_by(|one, other| one.place == other.place) {
            sql += &block(&self.publish(family)?);
        }
        match (self.settings.may_replicate, is_rds) {
            (true, _) => {}
            (false, true) => sql += &format!("GRANT rds_replication TO {role};\n"),
            (false, false) => sql += &format!("ALTER ROLE {role} REPLICATION;\n"),
        }
        match (self.settings.is_logical, is_rds) {
            (true, _) => {}
            (false, true) => {
                sql += "-- Set rds.logical_replication to 1 in the parameter group, and reboot.\n"
            }
            (false, false) => {
                sql += "-- Restart PostgreSQL after this. On Cloud SQL, turn on cloudsql.logical_decoding instead.\n";
                sql += "ALTER SYSTEM SET wal_level = logical;\n";
            }
        }
        Ok(sql)
    }

    /// The steps for one watched table. They share a transaction, so none is published without an identity.
    fn publish(&self, family: &[&Member]) -> Result<Vec<String>, Error> {
        let mut steps = Vec::new();
        for member in family {
            let name = self.name(member);
            let oid = format!("{}::regclass", escape_literal(&name).trim_start());
            match (member.kind, &member.obstacle) {
                (MemberKind::Partitioned, _) if member.identity == Identity::None => bail!(
                    "{name} can't be followed until it has a primary key: once it is published, \
                     PostgreSQL would refuse updates to each new partition"
                ),
                (MemberKind::Partitioned, _) => {}
                (_, Some(obstacle)) => bail!(
                    "{name} can't be given REPLICA IDENTITY FULL, since {obstacle}: PostgreSQL would \
                     refuse its updates. Set `follow = false` on the caches that read it"
                ),
                (_, None) => {
                    let alter = format!("ALTER TABLE ONLY {name} REPLICA IDENTITY");
                    let undo = member.identity_clause.as_ref();
                    steps.extend(undo.map(|it| comment(&format!("To undo: {alter} {it};"))));
                    steps.push(unless(
                        &format!("SELECT FROM pg_class WHERE oid = {oid} AND relreplident = 'f'"),
                        &format!("{alter} FULL"),
                    ));
                }
            }
            if !member.is_published_by_parent {
                steps.push(unless(
                    &format!(
                        "SELECT FROM pg_publication p LEFT JOIN pg_publication_rel ON prpubid = p.oid \
                         WHERE pubname = '{PUBLICATION}' AND (puballtables OR prrelid = {oid})"
                    ),
                    &format!("ALTER PUBLICATION {PUBLICATION} ADD TABLE ONLY {name}"),
                ));
            }
        }
        Ok(steps)
    }

    /// The members whose rows are in the log. It fails if others' rows can change unseen.
    fn tables(&self) -> Result<Vec<&Member>, Error> {
        let mut tables = Vec::new();
        for member in &self.members {
            let why = match member.kind {
                _ if member.is_narrowed => "has a row filter or a column list in the publication",
                MemberKind::Table | MemberKind::Partitioned => {
                    tables.push(member);
                    continue;
                }
                MemberKind::View => continue,
                MemberKind::Missing => "doesn't exist",
                MemberKind::System => "is part of the catalog",
                MemberKind::Foreign => "is not one of this database's own tables",
                MemberKind::Unlogged => "is unlogged",
            };
            bail!(
                "{} {why}, so it can't be followed. Set `follow = false` on the caches that read it",
                self.name(member)
            );
        }
        Ok(tables)
    }

    fn owner(&self, member: &Member) -> &TableId {
        &self.watched[member.place - 1]
    }

    fn name(&self, member: &Member) -> String {
        member.name.clone().unwrap_or_else(|| self.owner(member).to_string())
    }
}

/// Fails if commits could come to wait for our acknowledgements, in place of a real standby's.
pub(super) fn refuse_to_be_standby(standbys: &str, own_name: &str) -> Result<(), Error> {
    let mut names = standbys.split([',', '(', ')']).map(|name| name.trim().trim_matches('"'));
    if names.any(|name| name == "*" || !name.is_empty() && name.eq_ignore_ascii_case(own_name)) {
        bail!(
            "`synchronous_standby_names` is '{standbys}', so commits would wait for snowshed as if it were \
             a standby; list the real standbys there by name"
        );
    }
    Ok(())
}

async fn ask<T: DeserializeOwned>(
    session: &mut Session,
    sql: &str,
    watched: &Watched,
) -> Result<Vec<T>, Error> {
    let sql = sql
        .replace("{publication}", PUBLICATION)
        .replace("{watched}", &as_table(watched.tables.iter()));
    let rows = session.table(&sql, CATALOG_TIMEOUT).await?;
    rows.iter().map(|row| serde_json::from_str(&row.concat()).map_err(Error::new)).collect()
}

/// A line break in a name would end the comment, and make SQL of the rest.
fn comment(text: &str) -> String {
    format!("  -- {}\n", text.replace('\n', "\\n").replace('\r', "\\r"))
}

fn unless(query: &str, statement: &str) -> String {
    format!("  IF NOT EXISTS ({query}) THEN\n    {statement};\n  END IF;\n")
}

fn block(steps: &[String]) -> String {
    let body = steps.concat();
    let mut quote = String::from("$$");
    while body.contains(&quote) {
        quote.insert(1, 'x');
    }
    format!("DO {quote} BEGIN\n{body}END {quote};\n\n")
}
