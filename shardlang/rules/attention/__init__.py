"""Attention, split by batch, by head or by query. Each rank's queries see all keys, which are gathered."""

from shardlang.rules.attention import flex, scaled_dot_product, varlen  # noqa: F401
