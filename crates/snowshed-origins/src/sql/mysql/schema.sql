-- The columns of every table, in the form that schema.rs describes.
SELECT NULL, t.TABLE_NAME, c.COLUMN_NAME, c.COLUMN_TYPE, k.ORDINAL_POSITION,
  CASE
    WHEN c.DATA_TYPE IN ('tinyint', 'smallint', 'mediumint', 'int', 'bigint', 'year') THEN 'int'
    WHEN c.DATA_TYPE = 'decimal' AND c.NUMERIC_SCALE = 0 THEN 'int'
    WHEN c.DATA_TYPE = 'uuid' OR c.COLUMN_TYPE = 'binary(16)' THEN 'uuid'
    WHEN RIGHT(c.COLLATION_NAME, 3) = '_ci' THEN 'caseless'
    WHEN c.COLLATION_NAME IS NOT NULL OR c.DATA_TYPE IN ('date', 'decimal', 'inet4', 'inet6') THEN 'text'
  END,
  c.PRIVILEGES LIKE '%select%', t.TABLE_TYPE = 'VIEW'
FROM information_schema.TABLES t
LEFT JOIN information_schema.COLUMNS c
  ON c.TABLE_SCHEMA = DATABASE() AND CAST(t.TABLE_NAME AS BINARY) = CAST(c.TABLE_NAME AS BINARY)
  AND t.TABLE_TYPE <> 'VIEW'
LEFT JOIN information_schema.KEY_COLUMN_USAGE k
  ON k.TABLE_SCHEMA = DATABASE() AND CAST(k.TABLE_NAME AS BINARY) = CAST(c.TABLE_NAME AS BINARY)
  AND k.COLUMN_NAME = c.COLUMN_NAME AND k.CONSTRAINT_NAME = 'PRIMARY'
WHERE t.TABLE_SCHEMA = DATABASE() AND t.TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED', 'VIEW')
ORDER BY CAST(t.TABLE_NAME AS BINARY), c.ORDINAL_POSITION
