"""`nn.Module`s on a mesh: their types, state dicts, optimiser state and checkpoints."""
