//! Connections to a loopback port, plain or with TLS.

use std::io;
use std::sync::{Arc, LazyLock};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use testkit::Certificates;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

static TLS: LazyLock<TlsConnector> = LazyLock::new(|| {
    let authority = CertificateDer::from_pem_file(Certificates::shared().ca());
    let mut roots = RootCertStore::empty();
    roots.add(authority.expect("a PEM file")).expect("a certificate");
    #[allow(deprecated, reason = "`ring` lacks post-quantum key exchange, but builds anywhere")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions().expect("TLS versions");
    Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into()
});

#[derive(Clone, Copy)]
pub struct Port {
    pub number: u16,
    pub tls: bool,
}

impl Port {
    pub fn free() -> Self {
        Self { number: testkit::free_port(), tls: false }
    }

    pub async fn connect(self) -> io::Result<Box<dyn Stream>> {
        let stream = TcpStream::connect(("127.0.0.1", self.number)).await?;
        stream.set_nodelay(true)?;
        if !self.tls {
            return Ok(Box::new(stream));
        }
        let name = ServerName::try_from("localhost").expect("a name");
        Ok(Box::new(TLS.connect(name, stream).await?))
    }
}
