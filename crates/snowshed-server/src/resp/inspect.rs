//! `SHED.INSPECT`.

use serde_json::json;

use super::access;
use super::session::Session;
use crate::callers::Permission;

pub async fn inspect(session: &mut Session<'_>, key: &[u8]) -> Result<(), String> {
    let (route, key) = access::route(session, Permission::Admin, key)?;
    let inspection = route.inspect(session.identity()?, key).await;
    match inspection {
        Ok(inspection) => session.replies.bulk(json!(inspection).to_string()),
        Err(error) => session.replies.failure(&error),
    }
    Ok(())
}
