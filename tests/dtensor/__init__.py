"""DTensor, FSDP2 and distributed checkpoints, on real ranks."""
