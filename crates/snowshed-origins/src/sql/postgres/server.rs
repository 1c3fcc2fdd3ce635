//! Connecting to PostgreSQL.

use std::sync::Arc;

use parking_lot::RwLock;

use super::Session;
use super::types::Types;
use super::wire::Wire;
use crate::address::Address;
use crate::sql::{Access, Connection, Driver, Pending};
use crate::tls::Tls;

pub(super) struct Server {
    pub(super) address: Address,
    pub(super) tls: Tls,
    pub(super) startup: Vec<(&'static str, String)>,
    pub(super) types: RwLock<Types>,
}

impl Driver for Server {
    fn connect(self: Arc<Self>, _: Access) -> Pending<'static, Box<dyn Connection>> {
        Box::pin(async move {
            let mut wire = Wire::open(&self, None).await?;
            wire.sign_in(&self).await?;
            Ok(Box::new(Session::new(self, wire)) as _)
        })
    }

    fn schema_query(&self) -> &'static str {
        include_str!("schema.sql")
    }
}
