//! Reads the certificates and the key for TLS to Redis. An error names its setting, and never shows
//! what a file holds.

use std::fmt::Display;
use std::path::Path;

use parking_lot::Mutex;
use redis::{ClientTlsConfig, TlsCertificates};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::address::Settings;
use crate::base::Error;

/// For a URL without TLS. Ignoring the files would send in the clear what was meant to be private.
pub fn refuse_files(settings: &Settings) -> Result<(), Error> {
    let files = [("ca_file", &settings.ca_file), ("cert", &settings.cert), ("key", &settings.key)];
    match files.into_iter().find(|(_, file)| file.is_some()) {
        Some((setting, _)) => Err(Error::invalid(format_args!(
            "the Redis URL must start with rediss or valkeys for {setting} to be used"
        ))),
        None => Ok(()),
    }
}

/// The files are read again for each connection, so they can be replaced while a node runs.
pub struct Files {
    settings: Settings,
    last_good: Mutex<TlsCertificates>,
}

impl Files {
    pub fn read(settings: &Settings) -> Result<Self, Error> {
        Ok(Self { last_good: certificates(settings)?.into(), settings: settings.clone() })
    }

    pub fn latest(&self) -> TlsCertificates {
        match certificates(&self.settings) {
            Ok(read) => *self.last_good.lock() = read,
            Err(error) => {
                tracing::warn!(%error, "connecting to Redis with the certificates that were last read")
            }
        }
        self.last_good.lock().clone()
    }
}

fn certificates(settings: &Settings) -> Result<TlsCertificates, Error> {
    // The client takes the process's provider. An application that has chosen one keeps it.
    #[allow(deprecated, reason = "`ring` lacks post-quantum key exchange, but builds anywhere")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let root_cert = match &settings.ca_file {
        Some(path) => Some(read_pem::<CertificateDer>("ca_file", path, "certificate")?.0),
        None => None,
    };
    let client_tls = match (&settings.cert, &settings.key) {
        (Some(cert), Some(key)) => Some(client_certificate(cert, key)?),
        (None, None) => None,
        _ => return Err(Error::invalid("cert and key must be given together")),
    };
    Ok(TlsCertificates { client_tls, root_cert })
}

fn client_certificate(cert: &Path, key: &Path) -> Result<ClientTlsConfig, Error> {
    let (client_cert, certificate) = read_pem::<CertificateDer>("cert", cert, "certificate")?;
    let (client_key, private_key) = read_pem::<PrivateKeyDer>("key", key, "unencrypted key")?;
    // The client would find a wrong pair only as it connects, which looks like an outage.
    let provider = CryptoProvider::get_default().expect("a provider has been installed");
    match CertifiedKey::from_der(vec![certificate], private_key, provider) {
        Ok(_) => Ok(ClientTlsConfig { client_cert, client_key }),
        Err(rustls::Error::InconsistentKeys(_)) => {
            Err(Error::invalid("key is not the key of cert"))
        }
        Err(error) => Err(Error::invalid(format_args!("cert and key can't be used: {error}"))),
    }
}

/// A file's text without a byte order mark or stray spaces, and the first `T` in it.
fn read_pem<T: PemObject>(setting: &str, path: &Path, what: &str) -> Result<(Vec<u8>, T), Error> {
    let error =
        |cause: &dyn Display| Error::invalid(format_args!("{setting} {}: {cause}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|cause| error(&cause))?;
    let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().map(str::trim).collect();
    let pem = lines.join("\n").into_bytes();
    match T::from_pem_slice(&pem) {
        Ok(first) => Ok((pem, first)),
        Err(_) => Err(error(&format_args!("it holds no {what} in PEM"))),
    }
}
