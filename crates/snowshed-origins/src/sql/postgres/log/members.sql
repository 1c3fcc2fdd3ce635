-- Each watched table, and all its partitions and heirs. to_jsonb reads columns that older servers lack.
WITH RECURSIVE family (place, oid, is_named) AS (
    SELECT place, c.oid, true FROM {watched}
    LEFT JOIN pg_namespace n ON n.nspname = watched.schema
    LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = watched.name
    UNION
    SELECT place, inhrelid, false FROM family JOIN pg_inherits ON inhparent = family.oid
)
SELECT json_build_object(
    'place', place,
    'oid', c.oid::bigint,
    'name', quote_ident(n.nspname) || '.' || quote_ident(c.relname),
    'kind', CASE
        WHEN c.oid IS NULL THEN 'missing'
        WHEN c.oid < 16384 THEN 'system'
        WHEN c.relkind IN ('m', 'v') THEN 'view'
        WHEN c.relkind NOT IN ('r', 'p') THEN 'foreign'
        WHEN c.relpersistence <> 'p' THEN 'unlogged'
        WHEN c.relkind = 'p' THEN 'partitioned'
        ELSE 'table' END,
    'is_parent', (c.relkind = 'p' OR c.relhassubclass) IS TRUE,
    'is_published_by_parent', NOT is_named AND c.relispartition IS TRUE,
    'is_published', EXISTS (
        SELECT FROM pg_publication p WHERE pubname = '{publication}' AND (puballtables OR EXISTS (
            SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = c.oid))),
    'is_narrowed', EXISTS (
        SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE pubname = '{publication}' AND prrelid = c.oid
        AND coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL),
    'identity', CASE
        WHEN c.relreplident = 'f' AND c.relkind <> 'p' THEN 'full'
        WHEN EXISTS (
            SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND indisvalid AND CASE
                WHEN c.relkind = 'p' OR c.relreplident = 'd' THEN indisprimary
                ELSE c.relreplident = 'i' AND indisreplident END) THEN 'key'
        ELSE 'none' END,
    'identity_clause', CASE c.relreplident WHEN 'f' THEN NULL WHEN 'd' THEN 'DEFAULT' ELSE coalesce(
        (SELECT 'USING INDEX ' || quote_ident(i.relname) FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = c.oid AND indisreplident),
        'NOTHING') END,
    'obstacle', coalesce(
        (SELECT format('the publication %I lists its columns', pubname)
            FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
            WHERE (prrelid = c.oid OR prrelid IN (SELECT relid FROM pg_partition_ancestors(c.oid)))
            AND (pubupdate OR pubdelete) AND to_jsonb(r) ->> 'prattrs' IS NOT NULL LIMIT 1),
        (SELECT format('its column %I is virtual', attname) FROM pg_attribute
            WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped LIMIT 1),
        (SELECT format('the publication %I leaves out its generated column %I', pubname, attname)
            FROM pg_attribute, pg_publication p
            WHERE attrelid = c.oid AND attgenerated = 's' AND NOT attisdropped
            AND pubname <> '{publication}' AND (pubupdate OR pubdelete) AND to_jsonb(p) ->> 'pubgencols' = 'n'
            AND EXISTS (SELECT FROM pg_get_publication_tables(pubname::text) t
                WHERE t.relid = c.oid OR t.relid IN (SELECT relid FROM pg_partition_ancestors(c.oid)))
            LIMIT 1)))
FROM family LEFT JOIN pg_class c ON c.oid = family.oid LEFT JOIN pg_namespace n ON n.oid = c.relnamespace
ORDER BY place, is_named DESC, c.relname
