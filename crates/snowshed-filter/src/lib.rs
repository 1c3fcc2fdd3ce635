//! Bloom, counting Bloom and cuckoo filters that never lose a member.
