"""Traces `flex_attention` and `create_block_mask`, whose arguments include Python functions."""
