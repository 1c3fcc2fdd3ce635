-- The columns of every table, in the form that schema.rs describes.
SELECT NULL, t.name, c.name, c.type, nullif(c.pk, 0),
  CASE
    WHEN c.type LIKE '%INT%' THEN 'int'
    -- A column with no type can hold both 1 and '1', which no one kind of key finds.
    WHEN c.type = '' THEN NULL
    WHEN c.type LIKE '%BLOB%' OR c.type LIKE '%REAL%' OR c.type LIKE '%FLOA%' OR c.type LIKE '%DOUB%'
      OR c.type LIKE '%TIME%' THEN NULL
    WHEN EXISTS (
      SELECT 1 FROM pragma_index_list(t.name) i, pragma_index_xinfo(i.name) x
      WHERE i.origin = 'pk' AND x.name = c.name AND x.coll LIKE 'NOCASE'
    ) THEN 'caseless'
    ELSE 'text'
  END,
  1, t.type = 'view'
FROM pragma_table_list t
-- Asking for the columns of a broken view, or of a missing module's table, would fail.
LEFT JOIN pragma_table_xinfo(iif(t.type = 'table', t.name, '')) c
WHERE t.schema = 'main' AND t.type <> 'shadow' AND t.name NOT LIKE 'sqlite\_%' ESCAPE '\'
ORDER BY t.name, c.cid
