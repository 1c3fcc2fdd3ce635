//! The RESP and HTTP server of snowshed.
