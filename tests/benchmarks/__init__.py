"""Speed and memory beside other ways to do the same work. `python -m tests.benchmarks` runs them all."""
