CREATE TABLE IF NOT EXISTS product (
    id integer PRIMARY KEY,
    name text NOT NULL,
    price numeric(8, 2) NOT NULL,
    stock integer NOT NULL
);
INSERT INTO product VALUES (1, 'Kettle', 25, 3), (2, 'Teapot', 18, 5) ON CONFLICT DO NOTHING;
