//! The SQL of a query, a view or a policy, and the names in it. They are found by its tokens where
//! that is enough, so that they are known even if it can't be parsed.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::LazyLock;

use regex::Regex;
use sqlparser::ast::{self, Expr, Ident, ObjectName, TableFactor, Visit, Visitor};

use crate::Kind;
use crate::sql::following::parse_plain;
use crate::sql::template::tokens;

/// PostgreSQL cuts a longer name short, at a place that depends on the database's encoding.
const MAX_POSTGRES_NAME: usize = 63;

/// A table or view as some SQL names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Name {
    pub(super) schema: Option<String>,
    pub(super) name: String,
}

impl Name {
    pub(super) fn of(name: &ObjectName, kind: Kind) -> Option<Self> {
        let mut parts = name.0.iter().rev().map(|part| part.as_ident().map(|it| spelt(it, kind)));
        Some(Self { name: parts.next()??, schema: parts.next().flatten() })
    }
}

/// A name as the catalog would have it.
pub(super) fn spelt(name: &Ident, kind: Kind) -> String {
    match (kind, name.quote_style) {
        (Kind::Postgres, None) => name.value.to_ascii_lowercase(),
        _ => name.value.clone(),
    }
}

/// A column's name in the form in which it is compared: MySQL ignores its case.
pub(super) fn column_name(name: &str, kind: Kind) -> String {
    if kind == Kind::Mysql { name.to_lowercase() } else { name.into() }
}

#[derive(Debug, PartialEq)]
pub(super) enum Token {
    /// A keyword, or a name without quotes.
    Word(String),
    Quoted(String),
    Sign(char),
    /// A string, or the `::` of a cast.
    Value,
}

impl Token {
    pub(super) fn name(&self) -> Option<&str> {
        match self {
            Self::Word(name) | Self::Quoted(name) => Some(name),
            _ => None,
        }
    }

    pub(super) fn is(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }
}

pub(super) fn tokenize(sql: &str, kind: Kind) -> Vec<Token> {
    static RUN_BY_MYSQL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"/\*M?![0-9]*").expect("a valid pattern"));
    let sql = if kind == Kind::Mysql { RUN_BY_MYSQL.replace_all(sql, " ") } else { sql.into() };
    let token = |text: &str| {
        let first = text.chars().next().filter(|first| !first.is_whitespace())?;
        Some(match first {
            '"' | '`' if text.len() > 1 => {
                let mark = &text[..1];
                Token::Quoted(text[1..text.len() - 1].replace(&mark.repeat(2), mark))
            }
            '-' | '/' | '#' if text.len() > 1 => return None,
            '$' if kind == Kind::Postgres && text.ends_with('$') => Token::Value,
            _ if text.ends_with('\'') || text == "::" => Token::Value,
            // It may be no parameter, but the column that ends a slice, as in `list[1:n]`.
            ':' if text.len() > 1 => Token::Word(spelt(&Ident::new(&text[1..]), kind)),
            _ if first.is_alphanumeric() || first == '_' || text.len() > 1 => {
                Token::Word(spelt(&Ident::new(text), kind))
            }
            _ => Token::Sign(first),
        })
    };
    tokens(&sql, kind).map_while(Result::ok).filter_map(token).collect()
}

pub(super) struct Text {
    pub(super) sql: String,
    pub(super) tokens: Vec<Token>,
    pub(super) syntax: Option<ast::Query>,
}

impl Text {
    pub(super) fn new(sql: String, syntax: Option<ast::Query>, kind: Kind) -> Self {
        let tokens = tokenize(&sql, kind);
        // The syntax of `TABLE name` doesn't show it as a table.
        let syntax = syntax.filter(|_| !tokens.iter().any(|token| token.is("table")));
        let syntax = syntax.filter(|_| kind != Kind::Postgres || !respells_a_name(&tokens));
        Self { sql, tokens, syntax }
    }

    pub(super) fn plain(sql: String, kind: Kind) -> Self {
        let syntax = parse_plain(&sql, kind);
        Self::new(sql, syntax, kind)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.tokens.iter().filter_map(Token::name)
    }

    /// Whatever may be the name of a table or view in it. Without its syntax, that is every name.
    pub(super) fn relations(&self, kind: Kind) -> BTreeSet<Name> {
        let Some(syntax) = &self.syntax else {
            let alone = self.names().map(|name| Name { schema: None, name: name.into() });
            let qualified = self.qualified().filter_map(|(schema, name)| {
                Some(Name { schema: Some(schema.into()), name: name.name()?.into() })
            });
            return alone.chain(qualified).collect();
        };
        let mut names = BTreeSet::new();
        each_table(syntax, |table| {
            if let TableFactor::Table { name, args: None, .. } = table {
                names.extend(Name::of(name, kind));
            }
        });
        names
    }

    /// Each name that a dot follows, with what comes after the dot.
    pub(super) fn qualified(&self) -> impl Iterator<Item = (&str, &Token)> {
        self.tokens.windows(3).filter_map(|tokens| match tokens {
            [first, Token::Sign('.'), second] => Some((first.name()?, second)),
            _ => None,
        })
    }

    /// Each name that a bracket follows.
    pub(super) fn calls(&self) -> impl Iterator<Item = &str> {
        let calls = self.tokens.windows(2).filter(|tokens| tokens[1] == Token::Sign('('));
        calls.filter_map(|tokens| tokens[0].name())
    }
}

/// Whether PostgreSQL takes a name for another: one that is too long, or has escapes as in `U&"\0061"`.
fn respells_a_name(tokens: &[Token]) -> bool {
    let has_escapes =
        |it: &[Token]| matches!(it, [first, Token::Sign('&'), Token::Quoted(_)] if first.is("u"));
    tokens.iter().filter_map(Token::name).any(|name| name.len() > MAX_POSTGRES_NAME)
        || tokens.windows(3).any(has_escapes)
}

/// Visits each item of each `FROM`, at any depth.
pub(super) fn each_table(syntax: &impl Visit, visit: impl FnMut(&TableFactor)) {
    struct Tables<F>(F);
    impl<F: FnMut(&TableFactor)> Visitor for Tables<F> {
        type Break = ();
        fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
            (self.0)(table);
            ControlFlow::Continue(())
        }
    }
    let _ = syntax.visit(&mut Tables(visit));
}

/// Whether any expression, at any depth, meets `test`.
pub(super) fn any_expr(syntax: &impl Visit, test: impl Fn(&Expr) -> bool) -> bool {
    any_expr_by_depth(syntax, |expr, _| test(expr))
}

/// The same, where `test` is also told how many queries of `syntax` are around the expression.
pub(super) fn any_expr_by_depth(syntax: &impl Visit, test: impl Fn(&Expr, usize) -> bool) -> bool {
    struct Search<F>(usize, F);
    impl<F: Fn(&Expr, usize) -> bool> Visitor for Search<F> {
        type Break = ();
        fn pre_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
            self.0 += 1;
            ControlFlow::Continue(())
        }
        fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }
        fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            if (self.1)(expr, self.0) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
    syntax.visit(&mut Search(0, test)).is_break()
}
