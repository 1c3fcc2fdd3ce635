//! Keys that an issuer publishes, and rotates.

use std::process::Command;
use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{self, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use testkit::{HttpOrigin, eventually};

use crate::callers::{bearing, claims, jwt_with_header, signed};
use crate::client::assert_starts;
use crate::node::{Node, item};

/// A key as it is published, and a token by it.
struct IssuerKey {
    jwk: Value,
    token: String,
}

fn key(algorithm: &str, id: &str) -> IssuerKey {
    let (random, text) = (SystemRandom::new(), |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes));
    let (header, claims) = (json!({ "alg": algorithm, "kid": id }), claims("aud", Value::Null));
    let (mut jwk, token) = match algorithm {
        "RS256" => {
            let pem = Command::new("openssl")
                .args(["genpkey", "-algorithm", "RSA"])
                .output()
                .unwrap()
                .stdout;
            let der = PrivateKeyDer::from_pem_slice(&pem).unwrap();
            let pair = signature::RsaKeyPair::from_pkcs8(der.secret_der()).unwrap();
            let public = signature::RsaPublicKeyComponents::<Vec<u8>>::from(pair.public());
            let sign = |message: &[u8]| {
                let mut tag = vec![0; 256];
                pair.sign(&signature::RSA_PKCS1_SHA256, &random, message, &mut tag).unwrap();
                tag
            };
            (
                json!({ "kty": "RSA", "n": text(&public.n), "e": text(&public.e) }),
                jwt_with_header(&header, &claims, sign),
            )
        }
        "ES256" => {
            let curve = &signature::ECDSA_P256_SHA256_FIXED_SIGNING;
            let der = signature::EcdsaKeyPair::generate_pkcs8(curve, &random).unwrap();
            let pair = signature::EcdsaKeyPair::from_pkcs8(curve, der.as_ref(), &random).unwrap();
            let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
            let sign = |message: &[u8]| pair.sign(&random, message).unwrap().as_ref().to_vec();
            (
                json!({ "kty": "EC", "crv": "P-256", "x": text(x), "y": text(y) }),
                jwt_with_header(&header, &claims, sign),
            )
        }
        _ => {
            let der = signature::Ed25519KeyPair::generate_pkcs8(&random).unwrap();
            let pair = signature::Ed25519KeyPair::from_pkcs8(der.as_ref()).unwrap();
            let sign = |message: &[u8]| pair.sign(message).as_ref().to_vec();
            (
                json!({ "kty": "OKP", "crv": "Ed25519", "x": text(pair.public_key().as_ref()) }),
                jwt_with_header(&header, &claims, sign),
            )
        }
    };
    jwk["kid"] = id.into();
    IssuerKey { jwk, token }
}

fn publish(issuer: &HttpOrigin, keys: &[&Value]) {
    issuer.set("jwks", json!({ "keys": keys }));
}

fn start(issuer: &HttpOrigin) -> Node {
    Node::start(&callers(issuer))
}

fn callers(issuer: &HttpOrigin) -> String {
    let url = issuer.url();
    format!(
        "[caller.ops]\ntoken = 'ops'\ncan = ['admin']\n[caller.users]\njwt.jwks_url = '{url}/rows/jwks?p=1'"
    )
}

fn status(node: &Node, token: &str) -> u16 {
    node.http(&bearing("GET /v1/item/1", token)).status
}

#[test]
fn published_keys_verify_tokens_but_not_if_they_are_secrets_or_for_something_else() {
    let issuer = HttpOrigin::start();
    let good = ["RS256", "ES256", "EdDSA"].map(|algorithm| key(algorithm, algorithm));
    let (mut encrypts, mut other_algorithm) = (key("ES256", "a"), key("ES256", "b"));
    encrypts.jwk["use"] = "enc".into();
    other_algorithm.jwk["alg"] = "ES384".into();
    let (secret, unknown) =
        (json!({ "kty": "oct", "k": URL_SAFE_NO_PAD.encode("open") }), json!({ "kty": "new" }));
    publish(
        &issuer,
        &[
            &unknown,
            &secret,
            &encrypts.jwk,
            &other_algorithm.jwk,
            &good[0].jwk,
            &good[1].jwk,
            &good[2].jwk,
        ],
    );
    let node = start(&issuer);
    assert_eq!(good.each_ref().map(|key| status(&node, &key.token)), [200; 3]);
    let (by_secret, impostor) =
        (signed("open", &claims("aud", Value::Null)), key("ES256", "ES256").token);
    for token in [encrypts.token, other_algorithm.token, by_secret, impostor] {
        assert_eq!(status(&node, &token), 401);
    }
}

#[test]
fn a_new_key_is_fetched_at_its_first_token_a_withdrawn_one_stops_and_junk_causes_few_fetches() {
    let (issuer, [old, kept, new]) =
        (HttpOrigin::start(), ["old", "kept", "new"].map(|id| key("EdDSA", id)));
    publish(&issuer, &[&old.jwk, &kept.jwk]);
    let node = start(&issuer);
    let mut clients = [&old, &kept].map(|key| {
        let mut client = node.resp();
        assert_eq!(client.run(&format!("AUTH {}", key.token)), "+OK");
        client
    });

    let mut renewed = kept.jwk.clone();
    renewed["x5t"] = "another certificate".into();
    publish(&issuer, &[&renewed, &new.jwk]);
    let started = Instant::now();
    assert_eq!(node.resp().run(&format!("AUTH {}", new.token)), "+OK");
    assert_starts(clients[0].run("GET item:1"), "-NOAUTH");
    assert_eq!(clients[1].run("GET item:1"), item(1));
    assert_eq!(status(&node, &old.token), 401);

    (0..50).for_each(|id| assert_eq!(status(&node, &key("EdDSA", &id.to_string()).token), 401));
    let fetches = issuer.loads("jwks") as u64;
    assert!(fetches <= 2 + started.elapsed().as_secs() / 5, "{fetches} fetches");
}

#[test]
fn the_last_keys_stay_while_the_issuer_is_down_or_its_answer_is_wrong() {
    let (issuer, key) = (HttpOrigin::start(), key("EdDSA", "only"));
    let node = start(&issuer);
    assert_eq!((status(&node, &key.token), status(&node, "ops")), (401, 403));
    let refetch_until = |failing: u8| {
        assert_eq!(node.http(&bearing("POST /admin/reload", "ops")).status, 200);
        eventually("the fetch has ended", || {
            node.http(&bearing("GET /metrics", "ops"))
                .body
                .contains(&format!("\nsnowshed_jwks_failing {failing}"))
        });
        assert_eq!(status(&node, &key.token), 200);
    };
    let too_long = json!({ "keys": [], "padding": " ".repeat(1 << 20) }).to_string();
    let too_many = json!({ "keys": vec![json!({}); 101] }).to_string();
    for answer in [None, Some("<html>"), Some("{}"), Some(&*too_long), Some(&*too_many)] {
        publish(&issuer, &[&key.jwk]);
        refetch_until(0);
        match answer {
            Some(answer) => issuer.set("jwks", answer),
            None => issuer.delete("jwks"),
        }
        refetch_until(1);
    }
}

#[test]
fn an_open_connection_keeps_its_rights_when_its_key_moves_to_another_url() {
    let ([old, new], key) = ([(); 2].map(|()| HttpOrigin::start()), key("EdDSA", "only"));
    [&old, &new].iter().for_each(|issuer| publish(issuer, &[&key.jwk]));
    new.set_delay(std::time::Duration::from_millis(200));
    let node = start(&old);
    let mut client = node.resp();
    assert_eq!(client.run(&format!("AUTH {}", key.token)), "+OK");
    node.write_config(&callers(&new));
    assert_eq!(node.http(&bearing("POST /admin/reload", "ops")).status, 200);
    assert_eq!(client.run("GET item:1"), item(1));
}

#[test]
fn keys_are_not_taken_from_another_machine_without_tls() {
    let folder = testkit::Folder::new();
    let caller = "\n[caller.a]\njwt.jwks_url = 'http://issuer.invalid/keys'";
    let file = folder.write("snowshed.toml", crate::config::MINIMAL.to_owned() + caller);
    let error = snowshed_server::Config::read(&file).err().unwrap().to_string();
    assert!(error.contains("caller.a.jwt.jwks_url: must start with https://"), "{error}");
}
