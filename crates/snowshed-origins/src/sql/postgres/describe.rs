//! What PostgreSQL says of a query, a column and a collation, without running the query.

use fallible_iterator::FallibleIterator;
use postgres_protocol::Oid;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use super::{Session, fields, parameters, texts, types};
use crate::Error;
use crate::KeyPart;
use crate::error::{Fault, bail};
use crate::sql::row::{Scalar, Type};
use crate::sql::template::Template;
use crate::sql::{Ignores, KeyColumn, Prepared, Slot};

/// The widest first.
const INTEGERS: [Oid; 2] = [types::INT8, types::INT4];

/// The names of a query's columns, and its slots with a type for each.
type Typed = (Vec<String>, Vec<Slot>);

/// Whether a slot has no type yet.
fn is_open(slot: &Slot) -> bool {
    slot.column.type_name.is_empty()
}

#[derive(Default)]
struct Parsed {
    /// From `$2` on.
    parameters: Vec<Oid>,
    names: Vec<String>,
    columns: Vec<Oid>,
    /// The table and column that the first column comes from. The table of an expression is 0.
    source: (Oid, i16),
}

impl Session {
    pub(super) async fn key_column(&mut self, select: &str) -> Result<KeyColumn, Error> {
        let Parsed { columns, source: (table, column), .. } = self.parse(select, &[]).await?;
        let mut key = self.column_of_type(columns[0])?;
        if key.scalar == Scalar::Int {
            // The widest integer takes every key, and still uses a narrower column's index.
            key.type_name = "int8".into();
        }
        if matches!(key.scalar, Scalar::Text | Scalar::Padded) {
            let source = [table.to_string().into(), column.to_string().into()];
            self.queue(types::COLLATION_QUERY, &[], &source)?;
            self.sync(|message| {
                if let Message::DataRow(body) = message
                    && let [case, more] = &texts(&body)?[..]
                {
                    key.caseless |= case == "t";
                    let ignores = if more == "t" { Ignores::Anything } else { Ignores::Accents };
                    key.ignores = key.ignores.max(ignores);
                }
                Ok(())
            })
            .await?;
        }
        Ok(key)
    }

    pub(super) async fn prepare(
        &mut self,
        query: &Template,
        slots: Vec<Slot>,
    ) -> Result<Prepared, Error> {
        let (names, slots) = self.type_slots(query, slots).await?;
        let repeats = !slots.is_empty()
            && match self.parse(&parameters::repeated(query, &slots), &[]).await {
                Ok(repeated) => repeated.names.starts_with(&names),
                Err(error) if error.fault == Fault::Invalid => false,
                Err(error) => return Err(error),
            };
        Ok(Prepared { names, slots, repeats })
    }

    /// An integer that no column gives a type is read as a literal would be: as the widest integer
    /// that its place takes. Left to itself, PostgreSQL makes text of the one in `list ->> :key`.
    async fn type_slots(&mut self, query: &Template, slots: Vec<Slot>) -> Result<Typed, Error> {
        let is_number =
            |at: &usize| is_open(&slots[*at]) && slots[*at].column.scalar == Scalar::Int;
        let numbers: Vec<_> = (0..slots.len()).filter(is_number).collect();
        let mut typed = None;
        for id in INTEGERS {
            if typed.is_none() && !numbers.is_empty() {
                typed = self.try_type(query, &slots, &numbers, id).await?;
            }
        }
        let mut typed = match typed {
            Some(typed) => typed,
            None => self.infer_or_follow_rules(query, slots).await?,
        };
        // One place that takes no wide integer must not decide for the others.
        for &at in numbers.iter().filter(|_| numbers.len() > 1) {
            for id in INTEGERS {
                if typed.1[at].column == self.column_of_type(id)? {
                    break;
                }
                if let Some(wider) = self.try_type(query, &typed.1, &[at], id).await? {
                    typed = wider;
                    break;
                }
            }
        }
        Ok(typed)
    }

    /// `None` if the query is refused when the slots at `places` have the type `id`.
    async fn try_type(
        &mut self,
        query: &Template,
        slots: &[Slot],
        places: &[usize],
        id: Oid,
    ) -> Result<Option<Typed>, Error> {
        let mut slots = slots.to_vec();
        for place in places {
            slots[*place].column = self.column_of_type(id)?;
        }
        match self.infer_or_follow_rules(query, slots).await {
            Err(error) if error.fault == Fault::Invalid => Ok(None),
            typed => typed.map(Some),
        }
    }

    /// Where PostgreSQL can infer no type, as in `:key IS NULL`, a slot gets its rule's.
    async fn infer_or_follow_rules(
        &mut self,
        query: &Template,
        mut slots: Vec<Slot>,
    ) -> Result<Typed, Error> {
        let refusal = match self.infer(query, slots.clone()).await {
            Err(error) if error.fault == Fault::Invalid && slots.iter().any(is_open) => error,
            inferred => return inferred,
        };
        for slot in slots.iter_mut().filter(|slot| is_open(slot)) {
            slot.column = self.column_of_type(match slot.rule {
                KeyPart::Int(_) => types::INT8,
                KeyPart::Uuid => types::UUID,
                KeyPart::Text { .. } => types::TEXT,
            })?;
        }
        let typed = self.infer(query, slots).await;
        typed.map_err(|error| if error.fault == Fault::Invalid { refusal } else { error })
    }

    async fn infer(&mut self, query: &Template, mut slots: Vec<Slot>) -> Result<Typed, Error> {
        // A slot with a type is cast, or shares another's parameter and leaves its own unused.
        let declare = |slot: &Slot| if is_open(slot) { 0 } else { types::TEXT };
        let declared: Vec<_> = slots.iter().map(declare).collect();
        let parsed = self.parse(&parameters::to_describe(query, &slots), &declared).await?;
        for (slot, id) in slots.iter_mut().zip(parsed.parameters) {
            if is_open(slot) {
                slot.column = self.column_of_type(id)?;
            }
        }
        Ok((parsed.names, slots))
    }

    async fn parse(&mut self, sql: &str, declared: &[Oid]) -> Result<Parsed, Error> {
        let declared = [&[types::TIMESTAMPTZ], declared].concat();
        frontend::parse("", sql, declared, &mut self.wire.output)?;
        frontend::describe(b'S', "", &mut self.wire.output)?;
        let mut parsed = Parsed::default();
        self.sync(|message| {
            match message {
                Message::ParameterDescription(body) => {
                    parsed.parameters = body.parameters().skip(1).collect()?;
                }
                Message::RowDescription(body) => {
                    (parsed.names, parsed.columns) = fields(&body)?;
                    let first = body.fields().next()?;
                    parsed.source = first.map_or((0, 0), |it| (it.table_oid(), it.column_id()));
                }
                _ => {}
            }
            Ok(())
        })
        .await?;
        self.learn_types(&[&parsed.parameters[..], &parsed.columns].concat()).await?;
        Ok(parsed)
    }

    fn column_of_type(&self, id: Oid) -> Result<KeyColumn, Error> {
        if id == types::RECORD {
            bail!(
                "the query compares several columns, but its key has 1 part; give the key as many `parts`"
            );
        }
        match self.server.types.read().get(id) {
            Some((Type::Scalar(scalar), name)) => Ok(KeyColumn {
                caseless: name.ends_with("citext"),
                type_name: name.into(),
                ..KeyColumn::exact(scalar)
            }),
            _ => bail!("an array can't be a key"),
        }
    }
}
