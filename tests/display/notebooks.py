"""Runs notebooks in a real kernel. `python -m tests.display.notebooks` stores fresh outputs in notebooks/."""

import os
import pathlib
import tempfile

import nbformat
from nbclient import NotebookClient

from tests.ranks import LOOPBACK

ROOT = pathlib.Path(__file__).parent.parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def executed(notebook, **options):
    """The notebook with fresh outputs. A cell that raises fails it, unless it is tagged `raises-exception`."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "OMP_NUM_THREADS": "1",
            "IPYTHONDIR": folder,
            "PYTHONPATH": str(ROOT),
        }
        client = NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True, **options)
        return client.execute(cwd=folder, env={**os.environ, **settings})


if __name__ == "__main__":
    for path in NOTEBOOKS:
        nbformat.write(executed(nbformat.read(path, as_version=4)), path)
        print(path.name)
