"""Tests of the CUDA code: `python -m tests.cuda`, or without a GPU `python -m tests.cuda --stand-in`."""
