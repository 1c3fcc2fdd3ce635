//! What stays out of a config. A column wrongly left out is soon put back, so doubt counts as secret.

use heck::ToSnakeCase;
use percent_encoding::percent_decode_str;

/// Secret anywhere in a name, however its words are run together.
const FRAGMENTS: &str = "password passwd passphrase passcode passhash pwhash credential apikey \
    privatekey privkey accesskey secretkey clientsecret authkey sessionkey sessiondata signingkey \
    encryptionkey masterkey licensekey sshkey activationkey resetkey resetcode authtoken \
    accesstoken refreshtoken apitoken recoverycode backupcode verificationcode securityanswer \
    securitystamp cardnumber creditcard socialsecurity encrypted";
/// Secret as a word of a name, or its plural.
const WORDS: &str = "secret token pass pwd pw salt otp totp mfa pin jwt ssn cvv cvc digest";
/// As a name's last word, these say that the column only describes a secret.
const ABOUT: &str = "id at count type enabled";

pub fn is_secret(column: &str) -> bool {
    let name = column.to_snake_case();
    let words: Vec<_> =
        name.split('_').map(|word| word.trim_end_matches(char::is_numeric)).collect();
    let is_in = |list: &str, word: &str| list.split(' ').any(|listed| listed == word);
    let is_word = |word: &&str| is_in(WORDS, word) || is_in(WORDS, word.trim_end_matches('s'));
    let joined = words.concat();
    !words.last().is_some_and(|last| is_in(ABOUT, last))
        && (joined == "hash"
            || words.iter().any(is_word)
            || FRAGMENTS.split(' ').any(|fragment| joined.contains(fragment)))
}

/// Whether the URL has a password, before its host or as a parameter.
pub fn has_password(url: &str) -> bool {
    // URL parsers drop tabs and line ends.
    let url = url.replace(char::is_control, "");
    let rest = url.split_once("://").map_or(&*url, |(_, rest)| rest);
    rest.rsplit_once('@').is_some_and(|(login, _)| login.contains(':'))
        || percent_decode_str(rest).decode_utf8_lossy().contains("password=")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_columns_that_resemble_them() {
        let secret = "password PasswordHash user_pass pwd2 api_key APIKey stripe_secret tokens \
            refreshToken otp_seed ssn card_number salt hash encrypted_dob";
        let plain = "name email secretary passenger compass shipping key sort_key token_id \
            password_changed_at mfa_enabled tx_hash salty";
        assert_eq!(secret.split(' ').find(|name| !is_secret(name)), None);
        assert_eq!(plain.split(' ').find(|name| is_secret(name)), None);
    }

    #[test]
    fn a_password_is_found_wherever_a_url_can_have_one() {
        for url in ["mysql://a:b@db/x", "postgres://a:b@c@/x", "postgres://db/x?pass%77ord=b"] {
            assert!(has_password(url), "{url}");
        }
        assert!(!has_password("postgres://app@db:5432/shop?sslmode=require"));
    }
}
