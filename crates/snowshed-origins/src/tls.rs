//! TLS settings, named as libpq names them. Certificate files are read for each new database
//! connection, so they can be replaced while a node runs.

use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, RootCertStore};

use crate::Error;
use crate::address::Address;
use crate::error::bail;
use crate::verifier::tls_client;

/// From least to most strict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone)]
pub(crate) struct Tls {
    pub(crate) mode: Mode,
    /// A file of trusted certificates, in place of the system's.
    roots: Option<String>,
    /// The files of the client's certificate and key.
    pub(crate) identity: Option<(String, String)>,
}

impl Tls {
    /// Takes the TLS parameters out of `address`.
    pub(crate) fn take(address: &mut Address) -> Result<Self, Error> {
        let mode = address.take(&["sslmode", "ssl-mode"]);
        let mut mode = match mode.map(|mode| mode.to_lowercase().replace('_', "-")).as_deref() {
            Some("disable" | "disabled") => Mode::Disable,
            None | Some("allow" | "prefer" | "preferred") => Mode::Prefer,
            Some("require" | "required") => Mode::Require,
            Some("verify-ca") => Mode::VerifyCa,
            Some("verify-full" | "verify-identity") => Mode::VerifyFull,
            Some(_) => {
                bail!("`sslmode` must be disable, prefer, require, verify-ca or verify-full")
            }
        };
        let mut roots = address.take(&["sslrootcert", "ssl-ca"]);
        if mode != Mode::Disable && roots.is_some() {
            mode = mode.max(Mode::VerifyCa);
        }
        roots.take_if(|roots| roots == "system");
        // Anyone can get a certificate from a public authority, so only its name proves anything.
        if mode == Mode::VerifyCa && roots.is_none() {
            mode = Mode::VerifyFull;
        }
        let certificate = address.take(&["sslcert", "ssl-cert"]);
        let key = address.take(&["sslkey", "ssl-key"]);
        if certificate.is_some() != key.is_some() {
            bail!("`sslcert` and `sslkey` must be given together");
        }
        Ok(Self { mode, roots, identity: certificate.zip(key) })
    }

    /// The certificates to trust. There are none in a mode that checks none.
    pub(crate) fn roots(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        match &self.roots {
            _ if self.mode < Mode::VerifyCa => Ok(Vec::new()),
            Some(file) => certificates(file),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }

    pub(crate) fn client_config(&self) -> Result<ClientConfig, Error> {
        let (mode, mut roots) = (self.mode, RootCertStore::empty());
        roots.add_parsable_certificates(self.roots()?);
        let builder = tls_client(move |shown| {
            if mode < Mode::VerifyCa {
                return Ok(());
            }
            let parsed = ParsedCertificate::try_from(shown.certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &roots,
                shown.chain,
                shown.now,
                shown.algorithms,
            )?;
            if mode == Mode::VerifyFull { verify_server_name(&parsed, shown.name) } else { Ok(()) }
        });
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_file(key)
            .map_err(|error| Error::new(format!("can't read a private key from {key}: {error}")))?;
        builder.with_client_auth_cert(certificates(certificate)?, key).map_err(Error::new)
    }
}

fn certificates(file: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => bail!("{file} holds no PEM certificate"),
        Ok(found) => Ok(found),
        Err(error) => bail!("can't read certificates from {file}: {error}"),
    }
}
