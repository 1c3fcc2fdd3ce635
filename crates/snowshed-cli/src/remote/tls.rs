//! Which certificates a node may show. There is no way to skip the check.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, Error, RootCertStore};
use snowshed::BoxError;
use snowshed_origins::tls_client;

pub enum Trust {
    /// For plain HTTP.
    Nobody,
    System,
    File(PathBuf),
    /// The config's own certificate, whose name is seldom the address that the node listens on.
    Exactly(CertificateDer<'static>),
}

impl Trust {
    pub fn client_config(self) -> Result<ClientConfig, BoxError> {
        let authorities = match self {
            Self::Nobody => Vec::new(),
            Self::System => rustls_native_certs::load_native_certs().certs,
            Self::File(file) => (CertificateDer::pem_file_iter(&file).and_then(Iterator::collect))
                .map_err(|error| format!("cannot read {}: {error}", file.display()))?,
            Self::Exactly(certificate) => {
                let builder = tls_client(move |shown| match *shown.certificate == certificate {
                    true => Ok(()),
                    false => {
                        Err(Error::General("the node's certificate is not the config's".into()))
                    }
                });
                return Ok(builder.with_no_client_auth());
            }
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities);
        #[allow(deprecated, reason = "`ring` lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(builder.with_root_certificates(roots).with_no_client_auth())
    }
}
