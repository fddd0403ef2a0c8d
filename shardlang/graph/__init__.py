"""The typed graph: values, ops, reshards, and what can be read off them."""
