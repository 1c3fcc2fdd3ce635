//! PostgreSQL, MySQL, SQLite and HTTP origins for snowshed.
