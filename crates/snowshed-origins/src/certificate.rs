//! The fields of a certificate that `rustls` doesn't show. They are needed for what private servers
//! often have and OpenSSL accepts: X.509 version 1, no issuer but itself, a name only in the subject.

use std::time::Duration;

use der::asn1::{AnyRef, GeneralizedTime, UtcTime};
use der::{Decode, Reader, SliceReader};
use jiff::Timestamp;
use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};

/// The tag of the version, which version 1 leaves out.
const VERSION_TAG: u8 = 0xa0;
/// The attribute 2.5.4.3.
const COMMON_NAME: &[u8] = &[6, 3, 0x55, 4, 3];

/// Each field is a whole DER element, with its tag and length.
pub(crate) struct Certificate<'a> {
    pub(crate) is_version_1: bool,
    pub(crate) key_info: &'a [u8],
    issuer: &'a [u8],
    subject: &'a [u8],
    validity: &'a [u8],
    signed_part: &'a [u8],
    signature_algorithm: &'a [u8],
    signature: &'a [u8],
}

impl<'a> Certificate<'a> {
    pub(crate) fn parse(der: &'a [u8]) -> Option<Self> {
        let [signed_part, signature_algorithm, signature] = members(der)?[..] else { return None };
        let fields = members(signed_part)?;
        let is_version_1 = fields.first()?[0] != VERSION_TAG;
        let [_serial, _algorithm, issuer, validity, subject, key_info, ..] =
            fields[usize::from(!is_version_1)..]
        else {
            return None;
        };
        Some(Self {
            is_version_1,
            key_info,
            issuer,
            subject,
            validity,
            signed_part,
            signature_algorithm,
            signature,
        })
    }

    pub(crate) fn check_dates(&self, now: UnixTime) -> Result<(), CertificateError> {
        let dates = members(self.validity).unwrap_or_default().into_iter().map(since_1970);
        let [Some(start), Some(end)] = dates.collect::<Vec<_>>()[..] else {
            return Err(CertificateError::BadEncoding);
        };
        match Duration::from_secs(now.as_secs()) {
            now if now < start => Err(CertificateError::NotValidYet),
            now if now > end => Err(CertificateError::Expired),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_signed_by(
        &self,
        issuer: &Certificate<'_>,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let is_used = |algorithm: &&dyn SignatureVerificationAlgorithm| {
            content(self.signature_algorithm) == Some(&algorithm.signature_alg_id())
        };
        let used: Vec<_> = algorithms.iter().copied().filter(is_used).collect();
        self.issuer == issuer.subject
            && bits(self.signature).is_some_and(|it| issuer.has_signed(self.signed_part, it, &used))
    }

    /// Whether this certificate's key made `signature` with one of the `algorithms`.
    pub(crate) fn has_signed(
        &self,
        message: &[u8],
        signature: &[u8],
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> bool {
        let [kind, key] = members(self.key_info).unwrap_or_default()[..] else { return false };
        algorithms.iter().any(|algorithm| {
            content(kind) == Some(&algorithm.public_key_alg_id())
                && bits(key)
                    .is_some_and(|key| algorithm.verify_signature(key, message, signature).is_ok())
        })
    }

    pub(crate) fn common_name(&self) -> Option<&'a str> {
        let attributes = members(self.subject)?.into_iter().filter_map(members).flatten();
        attributes.filter_map(members).find_map(|attribute| match attribute[..] {
            [COMMON_NAME, name] => str::from_utf8(content(name)?).ok(),
            _ => None,
        })
    }
}

/// When the first of these certificates ends.
pub fn chain_end(chain: &[CertificateDer<'_>]) -> Option<Timestamp> {
    let end =
        |der: &CertificateDer<'_>| since_1970(members(Certificate::parse(der)?.validity)?.get(1)?);
    Timestamp::UNIX_EPOCH.checked_add(chain.iter().filter_map(end).min()?).ok()
}

fn content(element: &[u8]) -> Option<&[u8]> {
    AnyRef::from_der(element).ok().map(AnyRef::value)
}

/// The elements of a sequence or set.
fn members(element: &[u8]) -> Option<Vec<&[u8]>> {
    let (mut reader, mut members) = (SliceReader::new(content(element)?).ok()?, Vec::new());
    while !reader.is_finished() {
        members.push(reader.tlv_bytes().ok()?);
    }
    Some(members)
}

/// The bytes of a bit string, which begins with its count of unused bits.
fn bits(element: &[u8]) -> Option<&[u8]> {
    content(element)?.strip_prefix(&[0])
}

fn since_1970(time: &[u8]) -> Option<Duration> {
    let short = UtcTime::from_der(time).map(|time| time.to_unix_duration());
    short.or_else(|_| GeneralizedTime::from_der(time).map(|time| time.to_unix_duration())).ok()
}
