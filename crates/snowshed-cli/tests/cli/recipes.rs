//! The page of recipes: its tables, its config and its sessions, run as they are written.

use testkit::{Folder, Postgres};

use crate::binary::*;

const PAGE: &str = include_str!("../../../../docs/recipes.md");

/// The page's blocks of code in one language, joined.
fn blocks(language: &str) -> String {
    let blocks = PAGE.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)).collect()
}

#[test]
fn every_recipe_gives_what_the_page_shows() {
    let (database, folder) = (Postgres::shared().database(), Folder::new());
    database.execute(&blocks("sql"));
    let (config, url) = (folder.write("snowshed.toml", blocks("toml")), database.url());
    let checked = run(snowshed(&["check", "--config"]).arg(&config).env("DATABASE_URL", &url));
    assert!(!checked.succeeds().contains("warning"), "{}", checked.stdout);

    let node = Node::serve(&config, &[("DATABASE_URL", &url)]);
    let sessions = blocks("text");
    let reads: Vec<_> = sessions.split("> GET ").skip(1).collect();
    assert!(reads.len() >= blocks("toml").matches("[cache.").count());
    for read in reads {
        let (key, shown) = read.split_once('\n').unwrap();
        assert_eq!(node.get(key), shown.trim().replace("(nil)", ""), "{key}");
    }

    // A cache with no key needs only its name on the command line too.
    database.execute("UPDATE film SET rentals = 999 WHERE id = 3");
    assert!(!node.get("top").contains("999"));
    assert_eq!(
        run(&mut node.command(&["invalidate", "top"])).succeeds(),
        "top: 1 key invalidated\n"
    );
    assert!(node.get("top").contains("999"));
}
