//! Translates x86-64 code into x86-64 code that records its edges.
