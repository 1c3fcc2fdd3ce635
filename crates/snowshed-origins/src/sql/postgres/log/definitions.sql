-- A digest of all that defines each watched table or view, in their order, with spaces between.
-- A catalog row's xmin changes with each change to it, even one that is undone afterwards.
WITH shared AS MATERIALIZED (
    SELECT concat_ws(' ',
        (SELECT xmin FROM pg_publication WHERE pubname = '{publication}'),
        (SELECT sum(xmin::text::bigint) FROM pg_enum),
        -- Composite types, and tables whose rows are the type of a column or a domain.
        (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attnum > 0 AND attrelid = ANY (ARRAY(
            SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'c'
            UNION
            SELECT coalesce(element.typrelid, t.typrelid)
            FROM pg_depend JOIN pg_type t ON t.oid = refobjid LEFT JOIN pg_type element ON element.oid = t.typelem
            WHERE refclassid = 'pg_type'::regclass AND refobjid >= 16384 AND deptype = 'n'
            AND classid IN ('pg_class'::regclass, 'pg_type'::regclass)))),
        -- A function may call any other.
        (SELECT sum(xmin::text::bigint) FROM pg_proc
            WHERE {calls_functions} AND oid >= 16384 AND prorettype <> 'trigger'::regtype
            AND NOT pg_is_other_temp_schema(pronamespace))
    ) AS part
), roles AS MATERIALIZED (
    -- What decides which policies apply to whom. pg_roles is a view, and has no xmin.
    SELECT concat_ws(' ',
        -- A right that is given and taken back shows only in the statistics, which come a little later.
        pg_stat_get_tuples_inserted('pg_auth_members'::regclass), pg_stat_get_tuples_updated('pg_authid'::regclass),
        (SELECT sum(xmin::text::bigint) FROM pg_auth_members),
        (SELECT datdba FROM pg_database WHERE datname = current_database()),
        (SELECT array_agg((oid, rolsuper, rolbypassrls, rolinherit) ORDER BY oid) FROM pg_roles
            WHERE rolsuper OR rolbypassrls OR NOT rolinherit)
    ) AS part
)
SELECT coalesce(string_agg(digest::text, ' ' ORDER BY place), '')
FROM {watched}, LATERAL (
    WITH RECURSIVE named AS (
        -- A new table elsewhere on the search path may come to be the one that the name means.
        SELECT c.oid, c.relrowsecurity, n.xmin AS schema_xmin
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relname = watched.name
        AND (n.nspname = watched.schema OR n.nspname = ANY (current_schemas(false)))
    ), family (oid, link) AS (
        SELECT oid, schema_xmin FROM named
        UNION ALL
        SELECT i.inhrelid, i.xmin FROM family JOIN pg_inherits i ON i.inhparent = family.oid
    ), parts (part) AS (
        SELECT concat_ws(' ', oid, link,
            (SELECT xmin FROM pg_class WHERE oid = family.oid),
            (SELECT r.xmin FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                WHERE r.prrelid = family.oid AND p.pubname = '{publication}'))
        FROM family
        UNION ALL
        SELECT concat_ws(' ', oid,
            (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attrelid = named.oid AND attnum > 0),
            (SELECT sum(xmin::text::bigint) FROM pg_rewrite WHERE ev_class = named.oid),
            (SELECT sum(xmin::text::bigint) FROM pg_policy WHERE polrelid = named.oid),
            CASE WHEN relrowsecurity THEN (SELECT part FROM roles) END)
        FROM named
        UNION ALL
        SELECT part FROM shared
    )
    SELECT sum(hashtextextended(part, 0)) AS digest FROM parts
) definition
