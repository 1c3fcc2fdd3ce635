//! Checks JWTs. The configured key fixes the family of algorithms, so a token cannot choose one.

use std::sync::{Arc, Weak};

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, Validation};
use ring::{hmac, signature};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::denied::Denied;
use super::key_set::{KeySet, PublishedKey};

/// A fresh token's `nbf` is often its issuer's "now", on a clock slightly ahead of ours.
const NOT_BEFORE_LEEWAY_SECONDS: u64 = 2;

/// What a caller's tokens are signed with.
pub enum SigningKeys {
    Fixed(DecodingKey),
    Published(Arc<KeySet>),
}

impl SigningKeys {
    pub fn secret(secret: &str) -> Option<Self> {
        DecodingKey::from_secret(secret.as_bytes()).ok().map(Self::Fixed)
    }

    pub fn public_key(pem: &str) -> Option<Self> {
        if !pem.contains("PUBLIC KEY-----") {
            return None;
        }
        [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem]
            .iter()
            .find_map(|parse| parse(pem.as_bytes()).ok())
            .map(Self::Fixed)
    }
}

pub struct Jwt {
    pub keys: SigningKeys,
    pub issuer: Option<String>,
    pub audience: Option<String>,
    /// The name of each bound key part, and of the claim that has its value.
    pub bind: Vec<(String, String)>,
}

/// What a verified token says.
#[derive(Default)]
pub struct Grant {
    /// A hash of fixed size.
    pub subject: String,
    /// In Unix seconds.
    pub expires: Option<u64>,
    /// The name of each bound key part, and its value.
    pub parts: Vec<(String, String)>,
    pub signed_by: Option<Weak<PublishedKey>>,
}

impl Jwt {
    pub fn verify(&self, token: &[u8]) -> Result<Grant, Denied> {
        let published = match &self.keys {
            SigningKeys::Fixed(key) => return self.verify_with(key, None, token),
            SigningKeys::Published(keys) => keys,
        };
        let header = jsonwebtoken::decode_header(token).map_err(|_| Denied::Unknown)?;
        for key in published.named(header.kid.as_deref()) {
            match self.verify_with(&key.key, key.algorithm, token) {
                Ok(grant) => return Ok(Grant { signed_by: Some(Arc::downgrade(&key)), ..grant }),
                Err(Denied::Unknown) => {}
                denied => return denied,
            }
        }
        Err(Denied::Unknown)
    }

    fn verify_with(
        &self,
        key: &DecodingKey,
        only: Option<Algorithm>,
        token: &[u8],
    ) -> Result<Grant, Denied> {
        // An error means that a provider is installed already.
        let _ = RING.install_default();
        let mut validation = Validation::new_for_family(key.family());
        validation.algorithms.retain(|algorithm| only.is_none_or(|only| only == *algorithm));
        validation.validate_nbf = true;
        validation.leeway = NOT_BEFORE_LEEWAY_SECONDS;
        if let Some(issuer) = &self.issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".into());
        }
        if let Some(audience) = &self.audience {
            validation.set_audience(&[audience]);
            validation.required_spec_claims.insert("aud".into());
        }
        let claims: Value = jsonwebtoken::decode(token, key, &validation)
            .map_err(|error| denial(error.kind()))?
            .claims;
        let part = |(part, claim): &(String, String)| match &claims[claim] {
            Value::String(text) if !text.is_empty() => Ok((part.clone(), text.clone())),
            Value::Number(number) if number.as_i128().is_some() => {
                Ok((part.clone(), number.to_string()))
            }
            _ => Err(Denied::Claim(claim.clone())),
        };
        let parts = self.bind.iter().map(part).collect::<Result<Vec<_>, _>>()?;
        // Two tenants may each have a user of one name.
        let subject = xxh3_128(format!("{} {parts:?}", claims["sub"]).as_bytes());
        let expires = claims["exp"].as_f64().ok_or_else(|| Denied::Claim("exp".into()))?;
        Ok(Grant {
            subject: format!("{subject:x}"),
            expires: Some(expires as u64),
            parts,
            signed_by: None,
        })
    }
}

fn denial(kind: &ErrorKind) -> Denied {
    match kind {
        ErrorKind::ExpiredSignature => Denied::Expired,
        ErrorKind::ImmatureSignature => Denied::Claim("nbf".into()),
        ErrorKind::InvalidIssuer => Denied::Claim("iss".into()),
        ErrorKind::InvalidAudience => Denied::Claim("aud".into()),
        ErrorKind::MissingRequiredClaim(name) => Denied::Claim(name.clone()),
        _ => Denied::Unknown,
    }
}

/// `jsonwebtoken` on `ring`, which TLS brings in anyway.
static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: |&algorithm, key| Ok(Box::new(Verifier { algorithm, key: key.clone() })),
    key_utils: KeyUtils::new_unimplemented(),
};

struct Verifier {
    algorithm: Algorithm,
    key: DecodingKey,
}

impl JwtVerifier for Verifier {
    fn algorithm(&self) -> Algorithm {
        self.algorithm
    }
}

impl jsonwebtoken::signature::Verifier<Vec<u8>> for Verifier {
    fn verify(&self, message: &[u8], tag: &Vec<u8>) -> Result<(), jsonwebtoken::signature::Error> {
        let bytes = || self.key.try_get_as_bytes().map_err(|_| ring::error::Unspecified);
        let secret = |algorithm| hmac::verify(&hmac::Key::new(algorithm, bytes()?), message, tag);
        let public = |algorithm: &'static dyn signature::VerificationAlgorithm| {
            signature::UnparsedPublicKey::new(algorithm, bytes()?).verify(message, tag)
        };
        let rsa = |algorithm: &'static signature::RsaParameters| match self.key.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => {
                // Some issuers write a zero in front, as for a signed number.
                let n = n.strip_prefix(&[0]).unwrap_or(n);
                signature::RsaPublicKeyComponents { n, e: &e[..] }.verify(algorithm, message, tag)
            }
            DecodingKeyKind::SecretOrDer(_) => public(algorithm),
        };
        match self.algorithm {
            Algorithm::HS256 => secret(hmac::HMAC_SHA256),
            Algorithm::HS384 => secret(hmac::HMAC_SHA384),
            Algorithm::HS512 => secret(hmac::HMAC_SHA512),
            Algorithm::ES256 => public(&signature::ECDSA_P256_SHA256_FIXED),
            Algorithm::ES384 => public(&signature::ECDSA_P384_SHA384_FIXED),
            Algorithm::RS256 => rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
            Algorithm::RS384 => rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
            Algorithm::RS512 => rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
            Algorithm::PS256 => rsa(&signature::RSA_PSS_2048_8192_SHA256),
            Algorithm::PS384 => rsa(&signature::RSA_PSS_2048_8192_SHA384),
            Algorithm::PS512 => rsa(&signature::RSA_PSS_2048_8192_SHA512),
            Algorithm::EdDSA => public(&signature::ED25519),
            _ => Err(ring::error::Unspecified),
        }
        .map_err(|_| jsonwebtoken::signature::Error::new())
    }
}
