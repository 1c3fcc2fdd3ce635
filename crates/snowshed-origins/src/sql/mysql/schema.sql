-- The columns of every table, in the form that schema.rs describes.
SELECT NULL, c.TABLE_NAME, c.COLUMN_NAME, c.COLUMN_TYPE, k.ORDINAL_POSITION,
  CASE
    WHEN c.DATA_TYPE IN ('tinyint', 'smallint', 'mediumint', 'int', 'bigint', 'year') THEN 'int'
    WHEN c.DATA_TYPE = 'decimal' AND c.NUMERIC_SCALE = 0 THEN 'int'
    WHEN c.DATA_TYPE = 'uuid' OR c.COLUMN_TYPE = 'binary(16)' THEN 'uuid'
    WHEN RIGHT(c.COLLATION_NAME, 3) = '_ci' THEN 'caseless'
    WHEN c.COLLATION_NAME IS NOT NULL OR c.DATA_TYPE IN ('date', 'decimal', 'inet4', 'inet6') THEN 'text'
  END
FROM information_schema.COLUMNS c
JOIN information_schema.TABLES t
  ON t.TABLE_SCHEMA = DATABASE() AND CAST(t.TABLE_NAME AS BINARY) = CAST(c.TABLE_NAME AS BINARY)
LEFT JOIN information_schema.KEY_COLUMN_USAGE k
  ON k.TABLE_SCHEMA = DATABASE() AND CAST(k.TABLE_NAME AS BINARY) = CAST(c.TABLE_NAME AS BINARY)
  AND k.COLUMN_NAME = c.COLUMN_NAME AND k.CONSTRAINT_NAME = 'PRIMARY'
WHERE c.TABLE_SCHEMA = DATABASE() AND t.TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')
ORDER BY CAST(c.TABLE_NAME AS BINARY), c.ORDINAL_POSITION
