//! Tools that examine iWARP implementations on the wire.
