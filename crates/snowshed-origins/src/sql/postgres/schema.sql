-- The columns of every readable table, in the form that schema.rs describes.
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
  END
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
JOIN pg_type t ON t.oid = a.atttypid
JOIN pg_type b ON b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
LEFT JOIN pg_collation l ON l.oid = a.attcollation
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
  AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_'
  AND has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, a.attnum, 'SELECT')
ORDER BY 1 NULLS FIRST, 2, a.attnum
