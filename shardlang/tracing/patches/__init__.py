"""The parts of PyTorch that no mode intercepts, and that are therefore replaced while a function is traced."""
