"""Runnable programs, such as `python -m shardlang.examples.transformer`."""
