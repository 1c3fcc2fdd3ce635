//! Checks JWTs. The configured key fixes the family of algorithms, so a token cannot choose one.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use ring::{hmac, signature};
use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_128;

use super::denied::Denied;

/// A fresh token's `nbf` is often its issuer's "now", on a clock slightly ahead of ours.
const NOT_BEFORE_LEEWAY_SECONDS: u64 = 2;

pub struct Jwt {
    key: DecodingKey,
    validation: Validation,
}

#[derive(Deserialize)]
struct Claims {
    exp: f64,
    #[serde(default)]
    sub: serde_json::Value,
}

impl Jwt {
    pub fn with_secret(secret: &str) -> Option<Self> {
        DecodingKey::from_secret(secret.as_bytes()).ok().map(Self::new)
    }

    pub fn with_public_key(pem: &str) -> Option<Self> {
        if !pem.contains("PUBLIC KEY-----") {
            return None;
        }
        [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem]
            .iter()
            .find_map(|parse| parse(pem.as_bytes()).ok())
            .map(Self::new)
    }

    fn new(key: DecodingKey) -> Self {
        // An error means that a provider is installed already.
        let _ = RING.install_default();
        let mut validation = Validation::new_for_family(key.family());
        validation.validate_nbf = true;
        validation.leeway = NOT_BEFORE_LEEWAY_SECONDS;
        Self { key, validation }
    }

    pub fn require_issuer(&mut self, issuer: &str) {
        self.validation.set_issuer(&[issuer]);
        self.validation.required_spec_claims.insert("iss".into());
    }

    pub fn require_audience(&mut self, audience: &str) {
        self.validation.set_audience(&[audience]);
        self.validation.required_spec_claims.insert("aud".into());
    }

    /// The token's subject, as a hash of fixed size, and its expiry in Unix seconds.
    pub fn verify(&self, token: &[u8]) -> Result<(String, u64), Denied> {
        let claims: Claims = jsonwebtoken::decode(token, &self.key, &self.validation)
            .map_err(|error| denial(error.kind()))?
            .claims;
        let subject = xxh3_128(claims.sub.to_string().as_bytes());
        Ok((format!("{subject:x}"), claims.exp as u64))
    }
}

fn denial(kind: &ErrorKind) -> Denied {
    match kind {
        ErrorKind::ExpiredSignature => Denied::Expired,
        ErrorKind::ImmatureSignature => Denied::Claim("nbf"),
        ErrorKind::InvalidIssuer => Denied::Claim("iss"),
        ErrorKind::InvalidAudience => Denied::Claim("aud"),
        ErrorKind::MissingRequiredClaim(name) => ["exp", "iss", "aud"]
            .into_iter()
            .find(|known| known == name)
            .map_or(Denied::Unknown, Denied::Claim),
        _ => Denied::Unknown,
    }
}

/// `jsonwebtoken` on `ring`, which TLS brings in anyway.
static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: |&algorithm, key| {
        Ok(Box::new(Verifier { algorithm, key: key.try_get_as_bytes()?.to_vec() }))
    },
    key_utils: KeyUtils::new_unimplemented(),
};

struct Verifier {
    algorithm: Algorithm,
    key: Vec<u8>,
}

impl JwtVerifier for Verifier {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}

impl jsonwebtoken::signature::Verifier<Vec<u8>> for Verifier {
    fn verify(&self, message: &[u8], tag: &Vec<u8>) -> Result<(), jsonwebtoken::signature::Error> {
        let secret = |algorithm| hmac::verify(&hmac::Key::new(algorithm, &self.key), message, tag);
        let public = |algorithm: &'static dyn signature::VerificationAlgorithm| {
            signature::UnparsedPublicKey::new(algorithm, &self.key).verify(message, tag)
        };
        match self.algorithm {
            Algorithm::HS256 => secret(hmac::HMAC_SHA256),
            Algorithm::HS384 => secret(hmac::HMAC_SHA384),
            Algorithm::HS512 => secret(hmac::HMAC_SHA512),
            Algorithm::ES256 => public(&signature::ECDSA_P256_SHA256_FIXED),
            Algorithm::ES384 => public(&signature::ECDSA_P384_SHA384_FIXED),
            Algorithm::RS256 => public(&signature::RSA_PKCS1_2048_8192_SHA256),
            Algorithm::RS384 => public(&signature::RSA_PKCS1_2048_8192_SHA384),
            Algorithm::RS512 => public(&signature::RSA_PKCS1_2048_8192_SHA512),
            Algorithm::PS256 => public(&signature::RSA_PSS_2048_8192_SHA256),
            Algorithm::PS384 => public(&signature::RSA_PSS_2048_8192_SHA384),
            Algorithm::PS512 => public(&signature::RSA_PSS_2048_8192_SHA512),
            Algorithm::EdDSA => public(&signature::ED25519),
            _ => Err(ring::error::Unspecified),
        }
        .map_err(|_| jsonwebtoken::signature::Error::new())
    }
}
