-- The columns of every table, in the form that schema.rs describes.
SELECT CASE WHEN NOT pg_table_is_visible(c.oid) THEN n.nspname END, c.relname, a.attname,
  format_type(a.atttypid, a.atttypmod),
  (SELECT array_position(k.conkey, a.attnum) FROM pg_constraint k
   WHERE k.conrelid = c.oid AND k.contype = 'p'),
  CASE
    WHEN b.typname IN ('int2', 'int4', 'int8') THEN 'int'
    WHEN b.typname = 'numeric' AND a.atttypmod > 0 AND (a.atttypmod - 4) & 65535 = 0 THEN 'int'
    WHEN b.typname = 'uuid' THEN 'uuid'
    WHEN b.typname = 'citext' THEN 'caseless'
    WHEN NOT l.collisdeterministic AND to_jsonb(l)::text ~* 'level[12]|primary|secondary' THEN 'caseless'
    WHEN b.typcategory IN ('S', 'E', 'I') OR b.typname IN ('date', 'numeric') THEN 'text'
  END,
  has_column_privilege(c.oid, a.attnum, 'SELECT')::int, (c.relkind IN ('v', 'm'))::int
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN pg_attribute a
  ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND c.relkind NOT IN ('v', 'm')
LEFT JOIN pg_type t ON t.oid = a.atttypid
LEFT JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
LEFT JOIN pg_collation l ON l.oid = a.attcollation
WHERE c.relkind IN ('r', 'p', 'f', 'v', 'm') AND NOT c.relispartition
  AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_'
  -- An extension's views are not the application's.
  AND (c.relkind <> 'v' OR c.oid NOT IN (
    SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e'))
ORDER BY 1 NULLS FIRST, 2, a.attnum
