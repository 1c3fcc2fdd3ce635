//! Why a token was refused.

/// It says more than `Unknown` only if the signature was right.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Denied {
    #[error("the token matches no caller")]
    Unknown,
    #[error("the token has expired")]
    Expired,
    #[error("the token's `{0}` claim is missing or not accepted")]
    Claim(String),
}
