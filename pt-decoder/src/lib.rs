//! Intel PT bytes and code in, edge counts out.
