//! Connecting to PostgreSQL, at the first of its hosts that is the kind of server that the URL asks for.

use std::sync::Arc;

use parking_lot::RwLock;

use super::Session;
use super::types::Types;
use super::wire::Wire;
use crate::Error;
use crate::error::{Fault, bail};
use crate::follow::stream::ChangeLog;
use crate::hosts::Hosts;
use crate::sql::{Access, Connection, Driver, Pending, identity};
use crate::tls::Tls;

/// Two rows: the session's name, and the time limit that it came with, in milliseconds.
const ABOUT_SESSION: &str = "SELECT pg_backend_pid() || ' ' || extract(epoch FROM pg_postmaster_start_time()); \
    SELECT (extract(epoch FROM current_setting('statement_timeout')::interval) * 1000)::int";
const WAITING_SESSIONS: &str = "SELECT pid || ' ' || extract(epoch FROM pg_postmaster_start_time()) \
    FROM pg_stat_activity WHERE state = 'idle' AND usename = session_user";

pub(super) struct Server {
    pub(super) hosts: Hosts,
    pub(super) roles: &'static [Role],
    pub(super) tls: Tls,
    pub(super) startup: Vec<(&'static str, String)>,
    pub(super) password: Option<String>,
    pub(super) search_path: Option<String>,
    pub(super) types: RwLock<Types>,
}

/// A kind of server, as `target_session_attrs` names it.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
}

impl Driver for Server {
    fn connect(self: Arc<Self>, _: Access) -> Pending<'static, Box<dyn Connection>> {
        Box::pin(async move {
            let mut outcome = Err(Error::new("the URL asks for no kind of server"));
            for role in self.roles {
                outcome = self.hosts.first(|host| self.connect_to(host, *role)).await;
                if outcome.is_ok() {
                    break;
                }
            }
            Ok(Box::new(outcome?) as _)
        })
    }

    fn change_log(self: Arc<Self>) -> Result<Arc<dyn ChangeLog>, Error> {
        Ok(Arc::new(self))
    }

    fn certificate_end(&self) -> Option<jiff::Timestamp> {
        self.tls.certificate_end()
    }

    fn schema_query(&self) -> &'static str {
        include_str!("schema.sql")
    }

    fn waiting_sessions_query(&self) -> &'static str {
        WAITING_SESSIONS
    }

    fn identify<'a>(&self, connection: &'a mut dyn Connection) -> Pending<'a, String> {
        identity::of_server(connection, identity::POSTGRES)
    }

    fn options(&self) -> &str {
        self.startup_value("options")
    }
}

impl Server {
    pub(super) fn startup_value(&self, name: &str) -> &str {
        self.startup.iter().find(|(given, _)| *given == name).map_or("", |(_, value)| value)
    }

    pub(super) async fn connect_to(
        self: &Arc<Self>,
        host: usize,
        role: Role,
    ) -> Result<Session, Error> {
        let mut wire = Wire::open(self, host, None).await?;
        wire.sign_in(self, &[]).await?;
        let mut session = Session::new(self.clone(), wire);
        match session.execute(ABOUT_SESSION.into()).await {
            Ok(about) => session.wire.note_session(&about),
            // A server that only speaks PostgreSQL's protocol may have none of these functions.
            Err(error) if error.fault == Fault::Final => {}
            Err(error) => return Err(error),
        }
        let (condition, otherwise) = match role {
            Role::Any => return Ok(session),
            Role::ReadWrite => ("NOT current_setting('transaction_read_only')::bool", "read-only"),
            Role::ReadOnly => ("current_setting('transaction_read_only')::bool", "not read-only"),
            Role::Primary => ("NOT pg_is_in_recovery()", "a standby"),
            Role::Standby => ("pg_is_in_recovery()", "not a standby"),
        };
        if session.execute(format!("SELECT {condition}").into()).await? != ["t"] {
            bail!("the server is {otherwise}, which the URL rules out");
        }
        Ok(session)
    }
}
