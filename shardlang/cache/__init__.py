"""The trace cache: the key of a call, the entry that holds its traces, and the guards that say when one is stale."""
