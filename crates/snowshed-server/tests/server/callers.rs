use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::get_current_timestamp as now;
use ring::rand::SystemRandom;
use ring::{hmac, signature};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use testkit::{Folder, eventually};

use crate::client::assert_starts;
use crate::node::{Node, item};

pub const SECRET: &str = "a secret of thirty-two bytes, at least";
const CALLERS: &str = "
[caller.web]
token = 'web-token'
caches = ['item']

[caller.ops]
token = 'ops-token'
can = ['read', 'invalidate', 'admin']

[caller.users]
jwt = { secret = 'a secret of thirty-two bytes, at least', issuer = 'login', audience = 'shop' }
misses_per_second = 5
";

fn jwt(algorithm: &str, claims: &Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    jwt_with_header(&json!({"alg": algorithm}), claims, sign)
}

pub fn jwt_with_header(header: &Value, claims: &Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let parts = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    let message = parts.join(".");
    format!("{message}.{}", URL_SAFE_NO_PAD.encode(sign(message.as_bytes())))
}

pub fn signed(secret: &str, claims: &Value) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    jwt("HS256", claims, |message| hmac::sign(&key, message).as_ref().to_vec())
}

/// Good claims, with one of them changed, or left out if `value` is null.
pub fn claims(name: &str, value: Value) -> Value {
    let mut claims = json!({"sub": "ann", "iss": "login", "aud": "shop", "exp": now() + 3600});
    claims[name] = value;
    claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    claims
}

pub fn bearing(request: &str, token: &str) -> String {
    format!("{request}\nauthorization: Bearer {token}")
}

#[test]
fn resp_needs_a_token_and_keeps_to_its_permissions() {
    let node = Node::start(CALLERS);
    let mut client = node.resp();
    for (command, start) in [
        ("GET item:1", "-NOAUTH"),
        ("INFO", "-NOAUTH"),
        ("HELLO 3", "-NOAUTH"),
        ("AUTH web-toke", "-WRONGPASS"),
        ("AUTH ops web-token", "-WRONGPASS"),
        ("GET item:1", "-NOAUTH"),
        ("AUTH web-token", "+OK"),
        ("GET item:1", &item(1)),
        ("GET row:a", "-NOPERM"),
        ("MGET item:1 row:a", "-NOPERM"),
        ("EXISTS row:a", "-NOPERM"),
        ("DEL item:1", "-NOPERM"),
        ("SHED.WARM item:1", "-NOPERM"),
        ("SHED.CUTOVER item", "-NOPERM"),
        ("AUTH ops ops-token", "+OK"),
        ("DEL item:1", ":1"),
        ("HELLO 3 AUTH default web-token", "{server"),
        ("DEL item:1", "-NOPERM"),
    ] {
        assert_starts(client.run(command), start);
    }
    assert_eq!(node.api.calls(), 0);
}

#[test]
fn http_needs_a_token_and_shows_a_caller_only_its_own_caches() {
    let node = Node::start(CALLERS);
    for path in ["/v1/item/1", "/v1/nothing/1", "/v1/item?key=1", "/metrics", "/status", "/"] {
        let reply = node.http(&format!("GET {path}"));
        assert_eq!(reply.problem(), "401 unauthorized");
        assert_starts(reply.header("www-authenticate"), "Bearer");
    }
    let page = node.http("GET /\naccept: text/html");
    assert!(page.status == 401 && page.body.contains("id=\"login\""));
    assert_eq!(node.http("GET /healthz\nhost: cache.example").status, 200);

    let web = |request| node.http(&bearing(request, "web-token"));
    assert_eq!(web("GET /v1/item/1").body, item(1));
    for request in ["GET /v1/row/a", "DELETE /v1/item/1", "POST /admin/item/cutover"] {
        assert_eq!(web(request).problem(), "403 forbidden");
    }
    assert!(!web("GET /metrics").body.contains("\"row\""));
    let status = web("GET /status").json();
    assert_eq!((status["caches"].as_array().unwrap().len(), &status["hot_keys"]), (1, &json!({})));
    eventually("an admin sees the hot key", || {
        web("GET /v1/item/1");
        node.http(&bearing("GET /status", "ops-token")).json()["hot_keys"]["item"] == json!(["1"])
    });
}

#[test]
fn a_jwt_must_have_the_right_signature_times_issuer_and_audience() {
    let node = Node::start(CALLERS);
    let status = |token: &str| node.http(&bearing("GET /v1/item/1", token)).status;
    let good = claims("nbf", json!(now()));
    assert_eq!([status(&signed(SECRET, &good)), status(&signed(SECRET, &good))], [200, 200]);
    assert_eq!(status(&signed("another secret", &good)), 401);
    assert_eq!(status(&jwt("none", &good, |_| Vec::new())), 401);
    for (name, value) in [
        ("exp", json!(now() - 1)),
        ("exp", Value::Null),
        ("nbf", json!(now() + 600)),
        ("iss", json!("other")),
        ("iss", Value::Null),
        ("aud", json!(["other"])),
        ("aud", Value::Null),
    ] {
        assert_eq!(status(&signed(SECRET, &claims(name, value.clone()))), 401, "{name} {value}");
    }
}

#[test]
fn a_jwt_that_was_accepted_stops_working_when_it_expires() {
    let node = Node::start(CALLERS);
    let (mut client, mut token) = (node.resp(), String::new());
    eventually("a short-lived token is accepted", || {
        token = signed(SECRET, &claims("exp", json!(now() + 2)));
        client.pipeline(&[&format!("AUTH {token}"), "GET item:1"]) == ["+OK", &item(1)]
    });
    eventually("it expires", || client.run("GET item:1").starts_with("-NOAUTH"));
    assert_eq!(node.http(&bearing("GET /v1/item/1", &token)).status, 401);
    let fresh = signed(SECRET, &claims("sub", json!("ann")));
    assert_eq!(client.pipeline(&[&format!("AUTH {fresh}"), "GET item:1"]), ["+OK", &item(1)]);
}

#[test]
fn public_keys_verify_their_own_algorithms_and_are_never_taken_for_secrets() {
    let (folder, random) = (Folder::new(), SystemRandom::new());
    let openssl = |args: &str| {
        let run = Command::new("openssl").args(args.split(' ')).current_dir(folder.path()).output();
        String::from_utf8(run.unwrap().stdout).unwrap()
    };
    for (algorithm, kind) in
        [("RS256", "RSA"), ("ES256", "EC -pkeyopt ec_paramgen_curve:P-256"), ("EdDSA", "ED25519")]
    {
        let private = folder.write("key", openssl(&format!("genpkey -algorithm {kind}")));
        let public = openssl("pkey -in key -pubout");
        let saved = folder.write("key.pub", format!("\u{feff}{}", public.replace('\n', " \r\n")));
        let private = PrivateKeyDer::from_pem_file(private).unwrap();
        let (der, claims) = (private.secret_der(), claims("aud", Value::Null));
        let token = jwt(algorithm, &claims, |message| match algorithm {
            "RS256" => {
                let (pair, mut tag) =
                    (signature::RsaKeyPair::from_pkcs8(der).unwrap(), vec![0; 256]);
                pair.sign(&signature::RSA_PKCS1_SHA256, &random, message, &mut tag).unwrap();
                tag
            }
            "ES256" => {
                let curve = &signature::ECDSA_P256_SHA256_FIXED_SIGNING;
                let pair = signature::EcdsaKeyPair::from_pkcs8(curve, der, &random).unwrap();
                pair.sign(&random, message).unwrap().as_ref().to_vec()
            }
            _ => {
                let pair = signature::Ed25519KeyPair::from_pkcs8_maybe_unchecked(der).unwrap();
                pair.sign(message).as_ref().to_vec()
            }
        });
        let node = Node::start(&format!("[caller.users]\njwt.public_key = '{}'", saved.display()));
        let auth = |token: &str| node.resp().run(&format!("AUTH {token}"));
        assert_eq!(auth(&token), "+OK", "{algorithm}");
        assert_starts(auth(&jwt(algorithm, &claims, |_| vec![1; 64])), "-WRONGPASS");
        assert_starts(auth(&signed(&public, &claims)), "-WRONGPASS");
    }
}

#[test]
fn a_caller_that_floods_misses_is_throttled_and_harms_nobody_else() {
    let node = Node::start(CALLERS);
    let [ann, bob] = ["ann", "bob"].map(|name| signed(SECRET, &claims("sub", json!(name))));
    let mut flooder = node.resp();
    assert_eq!(flooder.pipeline(&[&format!("AUTH {ann}"), "GET item:1"]), ["+OK", &item(1)]);
    let flood: Vec<_> = (10_000..12_000).map(|id| format!("GET item:{id}")).collect();

    let mut other = node.resp();
    other.run("AUTH web-token");
    let replies = std::thread::scope(|scope| {
        let flooding = scope.spawn(|| flooder.pipeline(&flood));
        (2..100).for_each(|id| assert_eq!(other.run(&format!("GET item:{id}")), item(id)));
        flooding.join().unwrap()
    });
    let admitted = replies.iter().filter(|reply| !reply.starts_with("-THROTTLED")).count();
    assert!(admitted < 200, "{admitted} misses got through");
    assert_eq!(node.cache("item")["keys_loaded"], 99 + admitted);

    assert_eq!(flooder.pipeline(&["GET item:1"; 100]), vec![item(1); 100], "hits are free");
    assert_eq!(node.http(&bearing("GET /v1/item/500", &bob)).status, 200);
    let keys: String = (20_000..20_100).map(|id| format!("key={id}&")).collect();
    let throttled = node.http(&bearing(&format!("GET /v1/item?{keys}"), &ann));
    assert_eq!((&*throttled.problem(), throttled.header("retry-after")), ("429 throttled", "1"));
}
