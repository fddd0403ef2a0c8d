"""A stand-in for four GPUs and NCCL, for the CPU build of PyTorch. docs/testing.md says what it can show.

Importing `tests.cuda.stand_in.installed` turns it on for the rest of the process.
"""
