"""`nn.Module`s on a mesh: matching types to their names, placing their weights, and tracing `forward`."""
