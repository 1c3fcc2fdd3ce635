//! Whether a server's certificate is to be trusted. The system's authorities are held to the rules
//! of the web. With authorities that the user names, what `psql` accepts is accepted too.

use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::CertificateDer;
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error, RootCertStore};

use crate::certificate::Certificate;
use crate::verifier::Shown;

pub(crate) struct Trust {
    store: RootCertStore,
    /// The certificates that the user named. There are none if the store is the system's.
    named: Vec<CertificateDer<'static>>,
}

impl Trust {
    pub(crate) fn new(roots: Vec<CertificateDer<'static>>, are_named: bool) -> Self {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        Self { store, named: if are_named { roots } else { Vec::new() } }
    }

    pub(crate) fn check_issuer(&self, shown: &Shown<'_>) -> Result<(), Error> {
        let is_signed_by_named = |certificate: &Certificate<'_>| {
            let mut issuers = self.named.iter().filter_map(|root| Certificate::parse(root));
            issuers.any(|issuer| certificate.is_signed_by(&issuer, shown.algorithms))
        };
        match Certificate::parse(shown.certificate) {
            Some(certificate) if self.named.contains(shown.certificate) => {
                Ok(certificate.check_dates(shown.now)?)
            }
            Some(old) if old.is_version_1 && is_signed_by_named(&old) => {
                Ok(old.check_dates(shown.now)?)
            }
            Some(old) if old.is_version_1 => Err(Error::General(
                "the server's certificate is of X.509 version 1, and `sslrootcert` holds neither \
                 it nor the certificate that signed it"
                    .into(),
            )),
            _ => verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(shown.certificate)?,
                &self.store,
                shown.chain,
                shown.now,
                shown.algorithms,
            ),
        }
    }

    /// The subject's common name counts only in a certificate that lists no other names.
    pub(crate) fn check_name(&self, shown: &Shown<'_>) -> Result<(), Error> {
        let by_list = ParsedCertificate::try_from(shown.certificate)
            .and_then(|parsed| verify_server_name(&parsed, shown.name));
        let certificate = Certificate::parse(shown.certificate).filter(|_| !self.named.is_empty());
        let Some(certificate) = certificate else { return by_list };
        let lists_none = certificate.is_version_1
            || matches!(&by_list, Err(Error::InvalidCertificate(
                CertificateError::NotValidForNameContext { presented, .. }
            )) if presented.is_empty());
        let Some(name) = certificate.common_name().filter(|_| lists_none) else { return by_list };
        let host = shown.name.to_str();
        let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
        if [Some(&*host), wildcard.as_deref()]
            .iter()
            .flatten()
            .any(|it| it.eq_ignore_ascii_case(name))
        {
            return Ok(());
        }
        let (expected, presented) = (shown.name.to_owned(), vec![name.into()]);
        Err(CertificateError::NotValidForNameContext { expected, presented }.into())
    }
}
