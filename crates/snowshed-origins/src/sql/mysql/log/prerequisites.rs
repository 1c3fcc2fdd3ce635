//! What the server and the user need before the log can be followed, and how to get it.

use foldhash::HashMap;

use super::super::standing::GTID_STEPS;
use super::connection::{EndOfLog, LogConnection};
use crate::Error;
use crate::error::bail;
use crate::follow::stream::Watched;

const SETTINGS: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN \
    ('log_bin', 'binlog_format', 'binlog_row_image', 'gtid_mode', 'wsrep_on', 'log_slave_updates')";

pub(super) struct Prerequisites {
    /// Statements that are safe to run at any time, and again.
    settings: Vec<String>,
    /// What needs a restart, or the user's own judgement.
    manual_steps: Vec<String>,
    grant: String,
}

impl Prerequisites {
    pub(super) async fn survey(on: &mut LogConnection) -> Result<Self, Error> {
        let values: HashMap<String, String> = on.all(SETTINGS).await?.into_iter().collect();
        let is = |name: &str, value: &str| values.get(name).is_some_and(|its| its == value);
        let (mut settings, mut manual_steps) = (Vec::new(), Vec::new());
        let can_persist = !on.is_mariadb && on.conn.server_version() >= (8, 0, 0);
        for (name, value) in [("binlog_format", "ROW"), ("binlog_row_image", "FULL")] {
            if !is(name, value) {
                settings.push(match can_persist {
                    true => format!("SET PERSIST {name} = '{value}';"),
                    false => format!("SET GLOBAL {name} = '{value}'; /* and put it in the server's config file */"),
                });
            }
        }
        if !is("log_bin", "ON") {
            manual_steps.push(
                "put `log_bin` and `binlog_format = ROW` under [mysqld] in the server's config file, take \
                 out any `skip_log_bin`, and restart it"
                    .into(),
            );
        }
        if is("wsrep_on", "ON") && !is("log_slave_updates", "ON") {
            manual_steps
                .push("put `log_slave_updates` in the server's config file, and restart it".into());
        }
        if !on.is_mariadb && !is("gtid_mode", "ON") {
            manual_steps.push(format!(
                "turn on GTIDs, running each of these on the server and its replicas before the next: {GTID_STEPS}"
            ));
        }
        let grant = format!(
            "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {};",
            on.account().await?
        );
        Ok(Self { settings, manual_steps, grant })
    }

    pub(super) fn setup(&self) -> String {
        let mut lines =
            vec!["-- Lets snowshed follow the binary log. Run it as an administrator.".to_owned()];
        lines.extend(self.manual_steps.iter().map(|step| format!("-- You must also {step}")));
        lines.push(self.grant.clone());
        if !self.settings.is_empty() {
            lines.push("-- Until a session reconnects, its writes may cause cutovers.".into());
        }
        lines.extend(self.settings.iter().cloned());
        lines.join("\n") + "\n"
    }

    pub(super) fn check_settings(&self) -> Result<(), Error> {
        let run = (!self.settings.is_empty()).then(|| format!("run `{}`", self.settings.join(" ")));
        let steps: Vec<_> = run.iter().chain(&self.manual_steps).map(String::as_str).collect();
        if !steps.is_empty() {
            bail!(
                "the server's binary log can't be followed yet: {}; the user also needs `{}`",
                steps.join("; and "),
                self.grant
            );
        }
        Ok(())
    }

    /// Adds the remedy to an error that says that the user may not read the log.
    pub(super) fn explain(&self, error: Error) -> Error {
        let text = error.to_string();
        match ["(error 1045)", "(error 1227)"].iter().any(|denied| text.ends_with(denied)) {
            true => {
                Error::new(format!("the user may not read the binary log; run `{}`", self.grant))
            }
            false => error,
        }
    }
}

/// Fails if the log leaves out a watched table. Otherwise it returns advice.
pub(super) fn check_filters(log: &EndOfLog, watched: &Watched) -> Result<Vec<String>, Error> {
    for table in watched.tables.iter().chain(&watched.views) {
        let lists_it = |list: &str| list.split(',').any(|schema| schema == table.schema);
        if if log.only.is_empty() { lists_it(&log.except) } else { !lists_it(&log.only) } {
            bail!(
                "the binary log leaves out {table}; take `binlog_do_db` and `binlog_ignore_db` out of \
                 the server's config file, and restart it"
            );
        }
    }
    let is_filtered = !log.only.is_empty() || !log.except.is_empty();
    let advice = "the binary log leaves out some databases, and with them any `ALTER` or `TRUNCATE` from \
        a session that is using one of those";
    Ok(is_filtered.then(|| advice.into()).into_iter().collect())
}
