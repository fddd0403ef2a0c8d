"""The typed graph: its values, ops and reshards, and simple queries on it."""
