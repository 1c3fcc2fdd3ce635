//! A private certificate authority, and a server certificate that it signed.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::folder::Folder;
use crate::process::run;

const CONFIG: &str = "
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
[nameless]
basicConstraints = critical, CA:FALSE
[server]
basicConstraints = critical, CA:FALSE
extendedKeyUsage = serverAuth, clientAuth
subjectAltName = DNS:localhost, IP:127.0.0.1
";

/// PEM files for TLS on `localhost` and `127.0.0.1`.
pub struct Certificates(Folder);

impl Certificates {
    /// A new authority that nothing else trusts, and its server certificate.
    pub fn generate() -> Self {
        let folder = Folder::new();
        folder.write("openssl.cnf", CONFIG);
        let issue = |name: &str, signer: &[&str]| {
            run(Command::new("openssl")
                .current_dir(folder.path())
                .args("req -x509 -config openssl.cnf -days 7 -nodes -newkey ec".split(' '))
                .args(["-pkeyopt", "ec_paramgen_curve:P-256", "-extensions", name])
                .args(["-subj", &format!("/CN=snowshed test {name}")])
                .args(["-keyout", &format!("{name}.key"), "-out", &format!("{name}.pem")])
                .args(signer))
        };
        issue("ca", &[]);
        issue("server", &["-CA", "ca.pem", "-CAkey", "ca.key"]);
        Self(folder)
    }

    /// What these `openssl` commands write, which must be `ca.pem`, `server.pem` and `server.key`. They may read
    /// `openssl.cnf`, with its extensions `ca`, `server` and `nameless`.
    pub fn made_by(commands: &[&str]) -> Self {
        let folder = Folder::new();
        folder.write("openssl.cnf", CONFIG);
        for command in commands {
            run(Command::new("openssl")
                .current_dir(folder.path())
                .args(command.split_whitespace()));
        }
        Self(folder)
    }

    /// The certificates of every server that this crate starts.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Certificates> = LazyLock::new(Certificates::generate);
        &SHARED
    }

    /// The authority's certificate, for clients to trust.
    pub fn ca(&self) -> PathBuf {
        self.0.path().join("ca.pem")
    }

    /// The server's certificate.
    pub fn cert(&self) -> PathBuf {
        self.0.path().join("server.pem")
    }

    /// The server's private key, as PKCS #8.
    pub fn key(&self) -> PathBuf {
        self.0.path().join("server.key")
    }

    /// Gives a server its own `ca.pem`, `server.pem` and `server.key`, as it may run as another user.
    pub(crate) fn copy_to(&self, folder: &Folder) {
        run(Command::new("cp").args([self.ca(), self.cert(), self.key()]).arg(folder.path()));
    }
}
