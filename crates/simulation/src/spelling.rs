//! Key rules that differ from node to node. The application always writes the key 7 as `07`, which a node
//! with an integer rule holds as `7`, and any other as it is.

use snowshed::{KeyRule, KeySettings, KeyType};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    None,
    Int,
    /// It also refuses every key above 1.
    SmallInt,
}

impl Rule {
    pub fn build(self) -> Option<KeyRule> {
        let max = (self == Self::SmallInt).then_some(1);
        let settings = KeySettings { kind: Some(KeyType::Int), max, ..KeySettings::default() };
        (self != Self::None).then(|| KeyRule::new(&settings).expect("the rule is valid"))
    }
}

pub fn spell(keys: &[u64]) -> Vec<String> {
    keys.iter().map(|key| format!("0{key}")).collect()
}

/// The origin takes either spelling.
pub fn read(keys: &[String]) -> Vec<u64> {
    keys.iter().map(|key| key.parse().expect("a key is a number")).collect()
}
