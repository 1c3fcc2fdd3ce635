//! The body of an answer, unpacked a piece at a time, so that a small one can't fill the memory.

use std::io::Write;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Incoming;
use hyper::header::CONTENT_ENCODING;

use super::service::root_cause;
use crate::error::Fault;
use crate::{Error, MAX_VALUE_BYTES};

/// Its errors have [`Fault::Key`] if the answer arrived, but can't be used.
pub(super) struct Body<'a> {
    incoming: &'a mut Incoming,
    gzip: Option<MultiGzDecoder<Vec<u8>>>,
    /// What has arrived and is yet to be unpacked.
    packed: Bytes,
}

impl<'a> Body<'a> {
    pub(super) fn of(response: &'a mut Response<Incoming>) -> Result<Self, Error> {
        let lines = response.headers().get_all(CONTENT_ENCODING).iter();
        let list = lines.map(|line| String::from_utf8_lossy(line.as_bytes()).to_lowercase());
        let list = list.collect::<Vec<_>>().join(",");
        // Some servers put their character set here, and every client overlooks that.
        let changes_bytes = |name: &&str| !matches!(*name, "" | "identity" | "none" | "utf-8");
        let is_empty = hyper::body::Body::is_end_stream(response.body());
        let gzip = match list.split(',').map(str::trim).filter(changes_bytes).collect::<Vec<_>>()[..]
        {
            _ if is_empty => None,
            [] => None,
            ["gzip" | "x-gzip"] => Some(MultiGzDecoder::new(Vec::new())),
            _ => {
                return Err(unusable(format!(
                    "has the encoding {list:.40}, and only gzip is read"
                )));
            }
        };
        Ok(Self { incoming: response.body_mut(), gzip, packed: Bytes::new() })
    }

    /// The whole body, if it is small enough for a value.
    pub(super) async fn whole(response: &'a mut Response<Incoming>) -> Result<Vec<u8>, Error> {
        let whole = Self::up_to(response, MAX_VALUE_BYTES).await?;
        whole.ok_or_else(|| unusable("is larger than 16 MiB"))
    }

    /// The whole body, or `None` if it is longer.
    pub(super) async fn up_to(
        response: &'a mut Response<Incoming>,
        max_bytes: usize,
    ) -> Result<Option<Vec<u8>>, Error> {
        let (mut body, mut whole) = (Self::of(response)?, Vec::new());
        while let Some(piece) = body.next().await? {
            if whole.len() + piece.len() > max_bytes {
                return Ok(None);
            }
            whole.extend_from_slice(&piece);
        }
        Ok(Some(whole))
    }

    /// The next bytes, which may be none. A body that is cut short is an error.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let damaged = |error| unusable(format!("is not valid gzip ({error})"));
        if self.packed.is_empty() {
            let Some(frame) = self.incoming.frame().await else {
                let rest = self.gzip.take().map(MultiGzDecoder::finish).transpose();
                return Ok(rest.map_err(damaged)?.map(Bytes::from));
            };
            let frame = frame
                .map_err(|error| root_cause(&error).context("the origin's answer broke off"))?;
            self.packed = frame.into_data().unwrap_or_default();
        }
        let Some(gzip) = &mut self.gzip else { return Ok(Some(std::mem::take(&mut self.packed))) };
        tokio::task::coop::consume_budget().await;
        // One write takes only as much as fills the decoder's own small buffer.
        self.packed.advance(gzip.write(&self.packed).map_err(damaged)?);
        Ok(Some(std::mem::take(gzip.get_mut()).into()))
    }
}

fn unusable(why: impl std::fmt::Display) -> Error {
    Error::with_fault(Fault::Key, format_args!("the origin's answer {why}"))
}
