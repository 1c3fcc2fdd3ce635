//! What stays out of a config. A column wrongly left out is soon put back, so doubt counts as secret.

use heck::ToSnakeCase;
use percent_encoding::percent_decode_str;
use snowshed_origins::Column;

/// Secret anywhere in a name, however its words are run together.
const FRAGMENTS: &str = "password passwd passphrase passcode passhash pwhash credential apikey \
    privatekey privkey accesskey secretkey clientsecret authkey sessionkey sessiondata signingkey \
    encryptionkey masterkey licensekey sshkey activationkey resetkey resetcode authtoken \
    accesstoken refreshtoken apitoken recoverycode backupcode verificationcode securityanswer \
    securitystamp cardnumber creditcard socialsecurity encrypted accountnumber routingnumber bankaccount \
    passportn taxnumber connectionstring seedphrase authcode authorizationcode \
    invitecode";
/// Secret as a word of a name, or its plural.
const WORDS: &str = "secret token pass pwd pw salt otp totp mfa pin jwt ssn cvv cvc digest \
    iban hmac mnemonic cookie dsn bearer";
/// As a name's last word, these say that the column only describes a secret.
const ABOUT: &str = "id at count type enabled";

/// These are secrets themselves, though they end in `id`.
const ID_NUMBERS: &str = "nationalid taxid";
/// A name that ends in `key` is a secret's, unless one of these comes just before.
const PLAIN_KEYS: &str = "sort partition primary foreign public cache lookup idempotency object s \
    storage file meta translation message setting config project issue natural business";
/// A table whose name ends in one of these holds secrets, as does one that is named like a secret.
const TABLES: &str = "session keystore vault";
/// In such a table, these last words of a name say that the column only describes a secret.
const LABELS: &str = "name label title description prefix scope scopes status kind by email";
/// Types that are too small for a key or token, as each database begins to write them.
const SMALL_TYPES: &str = "int tinyint smallint mediumint bigint bool date time";

pub fn is_secret(table: &str, column: &Column) -> bool {
    let (table, words) = (words(table), words(&column.name));
    let sql_type = column.sql_type.to_ascii_lowercase();
    let could_hold_one = !SMALL_TYPES.split(' ').any(|small| sql_type.starts_with(small));
    let ends_in = |words: &[String], list| words.last().is_some_and(|last| is_in(list, last));
    let holds_secrets = names_a_secret(&table) || names_a_key(&table) || ends_in(&table, TABLES);
    let is_label = ends_in(&words, ABOUT) || ends_in(&words, LABELS);
    names_a_secret(&words) || could_hold_one && (names_a_key(&words) || holds_secrets && !is_label)
}

fn names_a_secret(words: &[String]) -> bool {
    let joined = words.concat();
    let is_about = words.last().is_some_and(|last| is_in(ABOUT, last))
        && !ID_NUMBERS.split(' ').any(|number| joined.ends_with(number));
    !is_about
        && (joined == "hash"
            || words.iter().any(|word| is_in(WORDS, word))
            || FRAGMENTS.split(' ').chain(ID_NUMBERS.split(' ')).any(|part| joined.contains(part)))
}

fn names_a_key(words: &[String]) -> bool {
    matches!(words, [.., kind, last] if is_in("key", last) && !is_in(PLAIN_KEYS, kind))
}

fn words(name: &str) -> Vec<String> {
    let name = name.to_snake_case();
    name.split('_').map(|word| word.trim_end_matches(char::is_numeric).into()).collect()
}

/// Whether `list` has the word, or the word is the plural of one that it has.
fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word || Some(listed) == word.strip_suffix('s'))
}

/// Whether the URL has a password, before its host or as a parameter.
pub fn has_password(url: &str) -> bool {
    // URL parsers drop tabs and line ends.
    let url = url.replace(char::is_control, "");
    let rest = url.split_once("://").map_or(&*url, |(_, rest)| rest);
    rest.rsplit_once('@').is_some_and(|(login, _)| login.contains(':'))
        || percent_decode_str(rest)
            .decode_utf8_lossy()
            .to_ascii_lowercase()
            .replace(['_', '-'], "")
            .contains("password=")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_columns_that_resemble_them() {
        let secret = "password PasswordHash user_pass pwd2 api_key APIKey stripe_secret tokens \
            refreshToken otp_seed ssn card_number salt hash encrypted_dob hmac_key iban \
            stripe_key ssh_keys tax_id account_number";
        let plain = "name email secretary passenger compass shipping key sort_key token_id \
            password_changed_at mfa_enabled tx_hash salty public_key s3_key value";
        assert_eq!(secret.split(' ').find(|name| !hides("users", name, "text")), None);
        assert_eq!(plain.split(' ').find(|name| hides("users", name, "text")), None);
        assert!(!hides("sales", "customer_key", "INTEGER"));
    }

    #[test]
    fn a_table_of_secrets_shows_only_what_describes_them() {
        for table in ["api_keys", "auth.tokens", "WebhookSecret", "user_sessions", "deploy_keys"] {
            assert!(
                ["value", "key", "data"].iter().all(|name| hides(table, name, "text")),
                "{table}"
            );
            assert!(!["id", "name", "user_id"].iter().any(|name| hides(table, name, "text")));
            assert!(!hides(table, "expires", "timestamp with time zone"));
        }
        assert!(!hides("session_speakers", "bio", "text") && !hides("monkeys", "value", "text"));
    }

    fn hides(table: &str, name: &str, sql_type: &str) -> bool {
        is_secret(
            table,
            &Column { name: name.into(), sql_type: sql_type.into(), is_readable: true },
        )
    }

    #[test]
    fn a_password_is_found_wherever_a_url_can_have_one() {
        for url in ["mysql://a:b@db/x", "postgres://a:b@c@/x", "postgres://db/x?pass%77ord=b"] {
            assert!(has_password(url), "{url}");
        }
        assert!(!has_password("postgres://app@db:5432/shop?sslmode=require"));
    }
}
