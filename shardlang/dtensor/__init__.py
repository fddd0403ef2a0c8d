"""Conversions between `Sharded` values and DTensors."""
