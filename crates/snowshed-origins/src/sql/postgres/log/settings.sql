SELECT json_build_object(
    'is_logical', current_setting('wal_level') = 'logical',
    'has_generated_option', current_setting('server_version_num')::int >= 180000,
    'standbys', current_setting('synchronous_standby_names'),
    'application_name', current_setting('application_name'),
    'role', quote_ident(session_user),
    'is_rds', to_regrole('rds_replication') IS NOT NULL,
    'may_replicate', (SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = session_user)
        OR coalesce(pg_has_role(session_user, to_regrole('rds_replication')::oid, 'member'), false),
    'free_slots', current_setting('max_replication_slots')::int
        - (SELECT count(*) FROM pg_replication_slots WHERE slot_name NOT LIKE 'snowshed\_%'),
    'has_publication', EXISTS (SELECT FROM pg_publication p WHERE pubname = '{publication}' AND {complete}
        -- From PostgreSQL 18 on, a table's updates fail if its identity has generated columns that are left out.
        AND NOT (to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 'n' AND EXISTS (
            SELECT FROM pg_publication_rel JOIN pg_attribute ON attrelid = prrelid
            WHERE prpubid = p.oid AND attgenerated = 's'))))
