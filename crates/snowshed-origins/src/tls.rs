//! TLS settings, named as libpq names them. Certificate files are read for each new database
//! connection, so they can be replaced while a node runs.

use std::sync::{Arc, Once};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys};

use crate::Error;
use crate::address::{Address, plain};
use crate::error::bail;
use crate::trust::Trust;
use crate::verifier::tls_client;

/// The parameters with which one client or another chooses a [`Mode`].
const MODE_PARAMETERS: &str = "sslmode ssl tls useSSL requireSSL verifyServerCertificate \
    ssl_verify_cert ssl_verify_identity sslaccept sslfactory";

/// From least to most strict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Mode {
    /// What a parameter asks for, if anything, by its value in [`plain`] form.
    fn asked_by(name: &str, value: &str) -> Result<Option<Self>, Error> {
        Ok(Some(match (name, value) {
            ("sslmode" | "ssl" | "tls", "disable" | "disabled") => Self::Disable,
            ("sslmode" | "ssl" | "tls", "allow" | "prefer" | "preferred") => Self::Prefer,
            ("sslmode" | "ssl", "require" | "required" | "noverify" | "trust") => Self::Require,
            ("sslmode" | "ssl", "verifyca") => Self::VerifyCa,
            ("sslmode" | "ssl", "verifyfull" | "verifyidentity") => Self::VerifyFull,
            ("sslmode", _) => {
                bail!("`sslmode` must be disable, prefer, require, verify-ca or verify-full")
            }
            ("ssl" | "tls" | "useSSL", "false" | "0") => Self::Disable,
            ("ssl" | "useSSL" | "requireSSL", "true" | "1")
            | ("ssl", "rejectunauthorizedfalse")
            | ("tls", "skipverify")
            | ("sslaccept", "acceptinvalidcerts")
            | ("sslfactory", "orgpostgresqlsslnonvalidatingfactory") => Self::Require,
            ("verifyServerCertificate" | "ssl_verify_cert", "true" | "1") => Self::VerifyCa,
            ("tls" | "ssl_verify_identity", "true" | "1")
            | ("ssl", "rejectunauthorizedtrue")
            | ("sslaccept", "strict") => Self::VerifyFull,
            (_, "false" | "0") => return Ok(None),
            _ => bail!("the URL's `{name}` has a value that is not supported; use `sslmode`"),
        }))
    }
}

pub(crate) struct Tls {
    pub(crate) mode: Mode,
    /// A file of trusted certificates, in place of the system's.
    roots: Option<String>,
    /// The files of the client's certificate and key.
    pub(crate) identity: Option<(String, String)>,
    warned: Once,
}

impl Tls {
    /// Takes the TLS parameters out of a database's `address`. The strictest that it has holds.
    pub(crate) fn take(address: &mut Address) -> Result<Self, Error> {
        // To Prisma, whose parameter `sslaccept` is, `sslcert` is the authority.
        let is_prisma = address.get(&["sslaccept"]).is_some() && address.get(&["sslkey"]).is_none();
        let prisma_roots = is_prisma.then(|| address.take(&["sslcert"])).flatten();
        let mut mode = None;
        for name in MODE_PARAMETERS.split(' ') {
            if let Some(value) = address.take(&[name]) {
                mode = mode.max(Mode::asked_by(name, &plain(&value))?);
            }
        }
        let mut tls = Self::with_files(mode.unwrap_or(Mode::Prefer), address)?;
        if tls.mode != Mode::Disable && tls.roots.is_some() {
            tls.mode = tls.mode.max(Mode::VerifyCa);
        }
        tls.roots = tls.roots.or(prisma_roots);
        // Anyone can get a certificate from a public authority, so only its name proves anything.
        if tls.mode == Mode::VerifyCa && tls.named_roots().is_none() {
            tls.mode = Mode::VerifyFull;
        }
        Ok(tls)
    }

    /// Takes the parameters that name files out of `address`.
    pub(crate) fn with_files(mode: Mode, address: &mut Address) -> Result<Self, Error> {
        let roots = address.take(&["sslrootcert", "ssl-ca", "serverSslCert"]);
        let (certificate, key) = (address.take(&["sslcert"]), address.take(&["sslkey"]));
        if certificate.is_some() != key.is_some() {
            bail!("`sslcert` and `sslkey` must be given together");
        }
        Ok(Self { mode, roots, identity: certificate.zip(key), warned: Once::new() })
    }

    /// Says, once, that `prefer` has gone without the TLS that a server offered.
    pub(crate) fn warn_of_plaintext(&self, host: &str, cause: &Error) {
        self.warned.call_once(|| {
            tracing::warn!(host, %cause, "TLS failed, so the origin is read without it");
        });
    }

    pub(crate) fn has_files(&self) -> bool {
        self.roots.is_some() || self.identity.is_some()
    }

    /// When the client's certificate ends, if it has one that can be read.
    pub(crate) fn certificate_end(&self) -> Option<jiff::Timestamp> {
        crate::chain_end(&certificates(&self.identity.as_ref()?.0).ok()?)
    }

    fn named_roots(&self) -> Option<&str> {
        self.roots.as_deref().filter(|roots| *roots != "system")
    }

    /// The certificates to trust. There are none in a mode that checks none.
    pub(crate) fn roots(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        match self.named_roots() {
            _ if self.mode < Mode::VerifyCa => Ok(Vec::new()),
            Some(file) => certificates(file),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }

    pub(crate) fn client_config(&self) -> Result<ClientConfig, Error> {
        let (mode, trust) = (self.mode, Trust::new(self.roots()?, self.named_roots().is_some()));
        let builder = tls_client(move |shown| match mode {
            Mode::VerifyFull => trust.check_issuer(&shown).and_then(|()| trust.check_name(&shown)),
            Mode::VerifyCa => trust.check_issuer(&shown),
            _ => Ok(()),
        });
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_file(key)
            .map_err(|error| Error::new(format!("can't read a private key from {key}: {error}")))?;
        let key =
            builder.crypto_provider().key_provider.load_private_key(key).map_err(Error::new)?;
        // `with_client_auth_cert` would refuse a certificate of version 1.
        let identity = CertifiedKey::new(certificates(certificate)?, key);
        if identity.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
            bail!("`sslkey` is not the key of {certificate}");
        }
        Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))))
    }
}

fn certificates(file: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => bail!("{file} holds no PEM certificate"),
        Ok(found) => Ok(found),
        Err(error) => bail!("can't read certificates from {file}: {error}"),
    }
}
