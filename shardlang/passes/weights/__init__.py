"""The passes that arrange how weights are gathered and their gradients are summed."""
