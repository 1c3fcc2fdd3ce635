//! How far a PostgreSQL server has got through its write-ahead log.

use super::Session;
use crate::Error;
use crate::error::bail;
use crate::sql::replicas::{Position, Standing};

/// A primary's position is where it inserts: under `synchronous_commit = off`, commits return before
/// they are written. On a quiet primary that can stay ahead of what is sent, for the 15 s until its
/// next flush, which the horizon makes up for.
///
/// Few roles may see the timeline that a standby receives, and its control file
/// has the new one only from the next restartpoint.
const STANDING: &str = "
    SELECT pg_is_in_recovery(),
      format('the database %s, the role %s, the schemas %s and the time zone %s',
        current_database(), current_user, current_schemas(false), current_setting('TimeZone')),
      (SELECT system_identifier FROM pg_control_system()) || ' ' || CASE WHEN pg_is_in_recovery()
        THEN coalesce((SELECT nullif(received_tli, 0) FROM pg_stat_wal_receiver), greatest(
          (SELECT timeline_id FROM pg_control_checkpoint()),
          (SELECT min_recovery_end_timeline FROM pg_control_recovery())))
        ELSE ('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::int END,
      CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
        ELSE pg_current_wal_insert_lsn() END - '0/0',
      CASE WHEN pg_is_in_recovery() THEN txid_snapshot_xmin(txid_current_snapshot())
        ELSE txid_snapshot_xmax(txid_current_snapshot()) END";

impl Session {
    pub(super) async fn ask_for_standing(&mut self) -> Result<Standing, Error> {
        let mut cells = Vec::new();
        self.queue(STANDING, &[], &[])?;
        self.sync(|message| {
            if let super::Message::DataRow(body) = message {
                cells = super::texts(&body)?;
            }
            Ok(())
        })
        .await?;
        let Ok([in_recovery, session, timeline, bytes, horizon]) = <[String; 5]>::try_from(cells)
        else {
            bail!("the server did not give its position")
        };
        let mut position = Position::default();
        position.add(&timeline, 0..=bytes.parse().map_err(Error::new)?);
        Ok(Standing {
            is_replica: in_recovery == "t",
            session,
            position,
            horizon: horizon.parse().ok(),
        })
    }
}
