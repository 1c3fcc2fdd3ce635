use snowshed_server::Config;
use testkit::Folder;

/// Five lines, which end inside the table of cache `item`.
pub const MINIMAL: &str = r#"[origin.shop]
url = "sqlite://shop.db"
[cache.item]
origin = "shop"
query = "SELECT id FROM items WHERE id IN (:keys)"
"#;

fn read(text: &str) -> Result<Config, String> {
    let folder = Folder::new();
    let env = |name: &str| match name {
        "TWO" => Some("2".into()),
        "SECRET" => Some("hunter2${NOT_EXPANDED}".into()),
        "DATABASE_URL" => Some("postgres://app@localhost/shop".into()),
        "WEB_TOKEN" => Some("token\n".into()),
        _ => None,
    };
    let prefix = format!("{}/", folder.path().display());
    let config = Config::read_with(&folder.write("a.toml", text), &env);
    config.map_err(|error| error.to_string().replace(&prefix, ""))
}

#[test]
fn a_wrong_config_is_refused_with_its_file_line_and_cause_and_no_secret() {
    for (added, line, cause) in [
        ("tll = '5m'", 6, "cache.item.tll: unknown setting; did you mean `ttl`?"),
        ("\n[sever]", 7, "sever: unknown setting; did you mean `server`?"),
        ("key = { typ = 'int' }", 6, "did you mean `type`?"),
        ("key.type = 'integer'", 6, "unknown type; did you mean `int`?"),
        ("[cache.item.key]\ntype = 'text'\npattern = '('", 8, "cache.item.key.pattern: "),
        ("key = { type = 'int', min = 5, max = 1 }", 6, "cache.item.key: "),
        ("ttl =\u{a0}'5m'", 6, "no-break"),
        ("ttl = “5m”", 6, "curly quotes"),
        ("ttl = 300", 6, "expected a duration with its unit"),
        ("ttl = '0s'", 6, "must be 1ms or more"),
        ("ttl = '9999y'", 6, "is over ten years"),
        ("jitter = 10", 6, "expected a number from 0 to 1"),
        ("jitter = nan", 6, "expected a number from 0 to 1"),
        ("path = '/{key}'", 6, "does not apply to a SQL origin"),
        ("tags = ['a:{id']", 6, "cache.item.tags: the tag `a:{id` has a brace without its pair"),
        ("[origin.app]\nurl = 'client://app'", 7, "write `client://`, with nothing after it"),
        (
            "[origin.app]\nurl = 'client://'\n[cache.b]\norigin = 'app'\ntags = ['{id}']",
            10,
            "but this cache has {key}",
        ),
        (
            "[origin.app]\nurl = 'client://'\n[cache.b]\norigin = 'app'\nquery = 'SELECT 1'",
            10,
            "does not apply to a client:// origin",
        ),
        (
            "[origin.app]\nurl = 'client://'\n[cache.b]\norigin = 'app'\nfilter.keys = '/k'",
            10,
            "does not apply to a client:// origin",
        ),
        ("filter = { kind = 'bloom' }", 6, "`keys` is missing"),
        ("changes.query = 'SELECT 1'", 6, ":since"),
        ("cutover = { schedule = '0 0 * * *' }", 6, "needs a `timezone`"),
        (
            "[cache.item.cutover]\nschedule = '0 0 * * *'\ntimezone = 'Asia/Nowhere'",
            8,
            "unknown time zone",
        ),
        (
            "[cache.item.cutover]\ntimezone = 'UTC'\nschedule = '0 25 * * *'",
            8,
            "cutover.schedule: ",
        ),
        ("cutover.ready = 'SELECT 1'", 6, "needs a `schedule`"),
        ("[cache.b]\norigin = 'shpo'", 7, "unknown origin; did you mean `shop`?"),
        ("[cache.b]\norigin = 'shop'", 6, "`query` is missing"),
        ("[cache.b]\norigin = 'shop'\nquery = 'SELECT 1'", 8, "must use its key"),
        (
            "[cache.'a/b']\norigin = 'shop'\nquery = 'SELECT 1 WHERE 1 IN (:keys)'",
            6,
            "with no slash",
        ),
        ("[server]\nresp = '0.0.0.0:6380'", 7, "listens only on loopback"),
        ("[server]\nmemory = 256", 7, "a bare number counts bytes"),
        ("[server]\ntls = { cert = 'none.pem', key = 'none.pem' }", 7, "cannot read the file"),
        ("[store]\nnamespace = 'shop'", 6, "`url` is missing"),
        ("[caller.a]\ntoken = '${UNSET}'", 7, "the environment variable UNSET is not set"),
        ("[caller.a]\ntoken = ' '", 7, "is empty"),
        ("[caller.a]\ntoken = 't'\ncaches = [\n'items']", 9, "did you mean `item`?"),
        ("[caller.a]\ncan = ['read']", 6, "needs either `token` or `jwt`"),
        // Each of these lines holds a secret.
        ("[caller.a]\ntoken = hunter2", 7, ""),
        ("[caller.a]\ntoken = \"hunter2", 7, ""),
        ("[caller.a]\ntoken = '${hunter2'", 7, "`${` must begin"),
        ("[caller.a]\ntokne = 'hunter2'", 7, "did you mean `token`?"),
        ("[caller.a]\njwt = 'hunter2'", 7, "expected a table"),
        ("[caller.a]\njwt.public_key = 'hunter2'", 7, "cannot read the file"),
        ("[caller.a]\ntoken = 'hunter2'\n[caller.b]\ntoken = 'hunter2'", 9, "has the same token"),
        ("[caller.a]\ntoken = 't'\ncan = ['${SECRET}']", 8, "unknown permission"),
        ("[origin.b]\nurl = 'postgre://app:hunter2@db/shop'", 7, "origin.b.url: "),
        ("[origin.b]\nurl = 'mysql://app:hunter2@db:port/shop'", 7, "origin.b.url: "),
        ("[origin.b]\nurl = 'http://localhost'\nheaders.a = \"hunter2\\u0001\"", 8, "headers.a: "),
        ("[cache.b]\norigin = 'postgres://app:hunter2@db'", 7, "unknown origin"),
    ] {
        let error = read(&format!("{MINIMAL}{added}\n")).err().expect(added);
        assert!(error.starts_with(&format!("a.toml, line {line}: ")), "{added}\n{error}");
        assert!(error.contains(cause) && !error.contains("hunter2"), "{added}\n{error}");
    }
    assert!(read("").err().unwrap().contains("no [cache.NAME] table"));
}

#[test]
fn a_bad_store_url_is_refused_at_its_line_without_its_password() {
    let config = read(&format!("{MINIMAL}[store]\nurl = 'reddis://:hunter2@localhost'")).unwrap();
    let opened = crate::node::runtime().block_on(async { config.store.open() });
    let error = opened.err().unwrap().to_string();
    assert!(error.contains("a.toml, line 7: store.url: ") && !error.contains("hunter2"), "{error}");
}

#[test]
fn settings_have_defaults_and_can_come_from_the_environment() {
    let config = read(MINIMAL).unwrap();
    assert_eq!(config.server.resp.to_string(), "127.0.0.1:6380");
    assert_eq!(config.server.http.to_string(), "127.0.0.1:8380");
    assert!(config.store.is_embedded());
    let more = "# ${UNSET}\n[server]\nthreads = '${TWO}'\nresp = '0.0.0.0:${TWO}'\n\
        [caller.a]\ntoken = '${SECRET}$${'";
    let server = read(&format!("{MINIMAL}{more}")).unwrap().server;
    assert_eq!((server.threads, server.resp.to_string()), (2, "0.0.0.0:2".into()));
}

#[test]
fn a_file_saved_on_windows_means_the_same() {
    let clean = MINIMAL.replace("\"SELECT id ", "\"\"\"SELECT id\n").replace(")\"", ")\"\"\"");
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let version = |text| read(text).unwrap().caches[0].source.as_ref().unwrap().version();
    assert_eq!(version(&saved), version(&clean));
}

#[test]
fn the_manuals_example_is_a_valid_config() {
    let manual = include_str!("../../../../docs/config.md");
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let config = read(example).unwrap();
    assert!(config.caches[0].filter.is_some() && config.caches[1].cutover.is_some());
    assert_eq!(config.callers().collect::<Vec<_>>(), ["web"]);
}
