"""The passes, each a function from a graph to a graph in a file of its name. `pipeline.py` gives their order."""
