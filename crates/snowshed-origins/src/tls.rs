//! TLS settings, named as libpq names them. Certificate files are read for each new database
//! connection, so they can be replaced while a node runs.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::Error;
use crate::address::Address;
use crate::error::bail;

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
        #[allow(deprecated, reason = "`ring` lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.roots()?);
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(Error::new)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier {
                mode: self.mode,
                roots,
                algorithms,
            }));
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

/// Checks as much of the server's certificate as the mode asks for.
#[derive(Debug)]
struct Verifier {
    mode: Mode,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode >= Mode::VerifyCa {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                chain,
                now,
                algorithms,
            )?;
            if self.mode == Mode::VerifyFull {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
