//! Certificates as private servers really have them.

use std::path::Path;

use snowshed_origins::{Error, Origin};
use testkit::{Certificates, Database, MariaDb, Postgres, eventually_async};

use crate::fixture::*;

const NEW_KEY: &str = "req -config openssl.cnf -nodes -newkey rsa:2048";

/// A server's certificate that an authority signed, with these further arguments.
fn signed(name: &str, arguments: &str) -> Certificates {
    Certificates::made_by(&[
        &format!("{NEW_KEY} -x509 -extensions ca -subj /CN=ca -keyout ca.key -out ca.pem"),
        &format!("{NEW_KEY} -subj /CN={name} -keyout server.key -out request.pem"),
        &format!("x509 -req -in request.pem -CA ca.pem -CAkey ca.key -out server.pem {arguments}"),
    ])
}

async fn is_encrypted(database: &Database, mode: &str, root: Option<&Path>) -> Result<bool, Error> {
    let root = root.map(|root| format!("&sslrootcert={}", root.display())).unwrap_or_default();
    let url = format!("{}?sslmode={mode}{root}", database.url());
    Db::at(url, ()).is_encrypted().await
}

/// The same URL with a name for the server that no certificate here has.
async fn by_another_name(database: &Database, mode: &str, root: &Path) -> Result<(), Error> {
    let url = database.url().replace("127.0.0.1", "localhost");
    let origin = Origin::from_url(&format!("{url}?sslmode={mode}&sslrootcert={}", root.display()))?;
    origin.rows("SELECT 1").await.map(drop)
}

#[tokio::test]
async fn postgres_may_have_a_certificate_of_version_1() {
    let certificates = signed("127.0.0.1", "");
    let (ca, database) = (certificates.ca(), Postgres::start_with(&certificates).database());
    // This authority has the same name as the real one.
    let impostor = signed("127.0.0.1", "");
    for version in ["TLSv1.3", "TLSv1.2"] {
        database.execute(&format!("ALTER SYSTEM SET ssl_max_protocol_version = '{version}'"));
        database.execute("SELECT pg_reload_conf()");
        eventually_async("the server uses that version", async || {
            let used = "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
            let rows = Origin::from_url(&database.url()).unwrap().rows(used).await.unwrap();
            rows[0][0].as_deref() == Some(version)
        })
        .await;
        assert!(is_encrypted(&database, "require", None).await.unwrap());
        assert!(is_encrypted(&database, "verify-full", Some(&ca)).await.unwrap());
        assert_fails(is_encrypted(&database, "verify-ca", Some(&impostor.ca())).await, "version 1");
    }
    assert_fails(is_encrypted(&database, "verify-full", None).await, "version 1");
    assert_fails(by_another_name(&database, "verify-full", &ca).await, "not valid for name");
    by_another_name(&database, "verify-ca", &ca).await.unwrap();
    let (cert, key) = (certificates.cert(), certificates.key());
    let files = format!("sslcert={}&sslkey={}", cert.display(), key.display());
    let client = Db::at(format!("{}?sslmode=require&{files}", database.url()), ());
    assert!(client.is_encrypted().await.unwrap());
}

#[tokio::test]
async fn an_expired_certificate_is_refused_however_it_is_trusted() {
    let certificates = signed("127.0.0.1", "-days -1");
    let database = Postgres::start_with(&certificates).database();
    for root in [certificates.ca(), certificates.cert()] {
        assert_fails(is_encrypted(&database, "verify-ca", Some(&root)).await, "Expired");
    }
}

fn self_signed(extensions: &str) -> Certificates {
    Certificates::made_by(&[
        &format!(
            "{NEW_KEY} -x509 -extensions {extensions} -subj /CN=127.0.0.1 -keyout server.key -out server.pem"
        ),
        "x509 -in server.pem -out ca.pem",
    ])
}

#[tokio::test]
async fn a_self_signed_certificate_is_its_own_root() {
    let (certificates, impostor) = (self_signed("ca"), self_signed("ca"));
    let (own, database) = (certificates.cert(), Postgres::start_with(&certificates).database());
    assert!(is_encrypted(&database, "verify-full", Some(&own)).await.unwrap());
    assert_fails(is_encrypted(&database, "verify-ca", Some(&impostor.cert())).await, "certificate");
    assert_fails(by_another_name(&database, "verify-full", &own).await, "not valid for name");

    let certificates = self_signed("server");
    let database = MariaDb::start_with(&certificates).database();
    assert!(is_encrypted(&database, "verify-full", Some(&certificates.cert())).await.unwrap());
}

#[tokio::test]
async fn verify_ca_takes_the_certificate_that_mysql_makes_for_itself() {
    let name = "MySQL_Server_Auto_Generated_Server_Certificate";
    let certificates = signed(name, "-extfile openssl.cnf -extensions nameless");
    let (ca, database) = (certificates.ca(), MariaDb::start_with(&certificates).database());
    assert!(is_encrypted(&database, "VERIFY_CA", Some(&ca)).await.unwrap());
    assert_fails(is_encrypted(&database, "VERIFY_IDENTITY", Some(&ca)).await, "not valid for name");
    let stranger = Certificates::shared().ca();
    assert_fails(is_encrypted(&database, "VERIFY_CA", Some(&stranger)).await, "UnknownIssuer");
}
