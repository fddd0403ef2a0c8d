"""Saving and loading: state dicts, optimiser state, distributed checkpoints and safetensors files."""

from shardlang.checkpoint import dcp_patches

dcp_patches.install()
