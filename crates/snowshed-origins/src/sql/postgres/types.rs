//! What PostgreSQL's type ids mean. The common ones are fixed; the rest come from its catalog.

use foldhash::HashMap;
use postgres_protocol::Oid;

use crate::sql::row::{Scalar, Type};

pub(super) const INT8: Oid = 20;
pub(super) const INT4: Oid = 23;
pub(super) const TEXT: Oid = 25;
pub(super) const UUID: Oid = 2950;
pub(super) const TIMESTAMPTZ: Oid = 1184;
pub(super) const RECORD: Oid = 2249;

/// Columns: the id, the name, the kind, the base type of a domain, the element type of an array,
/// and the delimiter. It returns the wanted types and all that they are made of.
pub(super) const CATALOG_QUERY: &str = "
    WITH RECURSIVE wanted(id) AS (
        SELECT unnest($1::oid[])
        UNION SELECT greatest(typbasetype, typelem) FROM pg_type JOIN wanted ON oid = id
    )
    SELECT oid, format_type(oid, -1), typtype, typbasetype,
        CASE WHEN typoutput = 'array_out'::regproc THEN typelem ELSE 0 END, typdelim
    FROM pg_type JOIN wanted ON oid = id";

/// A row for the nondeterministic collation of a table's column, or for each that an expression
/// (table 0) could have. Columns: whether it ignores case, and whether it ignores punctuation or
/// leading zeros. The locale's column differs by version.
pub(super) const COLLATION_QUERY: &str = "
    SELECT to_jsonb(l)::text ~* 'level[12]|primary|secondary', to_jsonb(l)::text ~* 'shifted|-kn|numeric'
    FROM pg_collation l WHERE NOT collisdeterministic AND ($1::oid = 0
        OR oid = (SELECT attcollation FROM pg_attribute WHERE attrelid = $1 AND attnum = $2))";

#[derive(Default)]
pub(super) struct Types(HashMap<Oid, Entry>);

struct Entry {
    name: String,
    is_enum: bool,
    base: Oid,
    element: Oid,
    delimiter: u8,
}

impl Types {
    /// Takes a row of [`CATALOG_QUERY`].
    pub(super) fn learn(&mut self, row: &[String]) {
        let [id, name, kind, base, element, delimiter] = row else { return };
        let [id, base, element] = [id, base, element].map(|id| id.parse().unwrap_or(0));
        let delimiter = delimiter.bytes().next().unwrap_or(b',');
        self.0.insert(
            id,
            Entry { name: name.clone(), is_enum: kind == "e", base, element, delimiter },
        );
    }

    /// How to read a type's values, and its name in SQL. A domain is its base type.
    pub(super) fn get(&self, id: Oid) -> Option<(Type, &str)> {
        if let Some((scalar, name)) = built_in(id) {
            return Some((scalar.into(), name));
        }
        let entry = self.0.get(&id)?;
        let kind = match entry {
            Entry { base: 1.., .. } => return self.get(entry.base),
            Entry { element: 1.., .. } => match self.get(entry.element)? {
                (Type::Scalar(scalar), _) => Type::Array(scalar, entry.delimiter),
                (Type::Array(..), _) => Type::Array(Scalar::Other, entry.delimiter),
            },
            Entry { is_enum: true, .. } => Scalar::Label.into(),
            _ if entry.name.ends_with("citext") => Scalar::Text.into(),
            _ => Scalar::Other.into(),
        };
        Some((kind, &entry.name))
    }
}

fn built_in(id: Oid) -> Option<(Scalar, &'static str)> {
    Some(match id {
        16 => (Scalar::Bool, "bool"),
        17 => (Scalar::Hex, "bytea"),
        19 | TEXT | 1043 => (Scalar::Text, "text"),
        INT8 => (Scalar::Int, "int8"),
        21 => (Scalar::Int, "int2"),
        INT4 => (Scalar::Int, "int4"),
        114 => (Scalar::Json, "json"),
        650 | 869 => (Scalar::Inet, "inet"),
        700 => (Scalar::Float, "float4"),
        701 => (Scalar::Float, "float8"),
        1042 => (Scalar::Padded, "bpchar"),
        1082 => (Scalar::Date, "date"),
        1114 => (Scalar::Time, "timestamp"),
        TIMESTAMPTZ => (Scalar::Time, "timestamptz"),
        1700 => (Scalar::Decimal, "numeric"),
        UUID => (Scalar::Uuid, "uuid"),
        3802 => (Scalar::Json, "jsonb"),
        _ => return None,
    })
}
