"""Saving and loading: state dicts, optimiser state, distributed checkpoints and safetensors files."""
