//! The snowshed command.
