"""The ways in which a kernel may do one op of the reference otherwise."""
