PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
BEGIN;

CREATE TABLE products (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    price REAL NOT NULL,
    stock INTEGER NOT NULL
);

WITH RECURSIVE
    ids (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 100000),
    colours (n, word) AS (VALUES (0, 'Red'), (1, 'Slate'), (2, 'Moss'), (3, 'Ochre'), (4, 'Navy')),
    goods (n, word) AS (
        VALUES (0, 'kettle'), (1, 'lantern'), (2, 'blanket'), (3, 'sledge'), (4, 'shovel'),
            (5, 'parka'), (6, 'flask')
    )
INSERT INTO products
SELECT id, colours.word || ' ' || goods.word || ' ' || id, (199 + id * 7919 % 19800) / 100.0, id * 31 % 250
FROM ids CROSS JOIN colours ON colours.n = id % 5 CROSS JOIN goods ON goods.n = id % 7;

-- One rate for each account and minute of the hour.
CREATE TABLE rates (
    account INTEGER NOT NULL,
    minute INTEGER NOT NULL,
    percent REAL NOT NULL,
    PRIMARY KEY (account, minute)
) WITHOUT ROWID;

WITH RECURSIVE minutes (minute) AS (SELECT 0 UNION ALL SELECT minute + 1 FROM minutes WHERE minute < 59)
INSERT INTO rates
SELECT id, minute, (200 + id % 4 * 25 + minute * 5) / 100.0
FROM products CROSS JOIN minutes
WHERE id <= 1000;

COMMIT;
