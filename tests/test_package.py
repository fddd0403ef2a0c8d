"""The package as a whole: how its folders depend on each other, and what a wheel of it does."""

import ast
import graphlib
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
SOURCES = sorted((ROOT / "shardlang").rglob("*.py"))
SHARED = {"errors", "trees", "compat"}
BELOW = {"language": set()}
"""The folders that each folder may import."""


def builds_on(folder, *others):
    BELOW[folder] = set(others).union(*(BELOW[other] for other in others))


builds_on("graph", "language")
builds_on("rules", "graph")
builds_on("planning", "graph")
builds_on("passes", "planning")
builds_on("display", "graph")
builds_on("tracing", "rules", "planning")
builds_on("communication", "graph")
builds_on("codegen", "communication", "planning")
builds_on("runtime", "codegen", "display")
builds_on("dtensor", "runtime")
builds_on("checkpoint", "runtime")
builds_on("signatures", "tracing", "runtime")
builds_on("cache", "signatures", "passes", "dtensor")
builds_on("simulation", "planning", "display")
builds_on("pipelines", "cache", "simulation")
builds_on("api", "pipelines")
builds_on("eager", "api")
builds_on("optim", "runtime")
builds_on("modules", "eager", "checkpoint")
builds_on("testing", "api")
builds_on("hf", "modules")
builds_on("planner", "hf")
builds_on("examples", "hf", "testing")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", BELOW)
def test_imports_run_one_way(folder):
    paths = list((ROOT / "shardlang" / folder).rglob("*.py"))
    used = {name.split(".")[1] for path in paths for name in imported(path) if name.startswith("shardlang.")}
    assert paths and used <= BELOW[folder] | SHARED | {folder}


def test_every_folder_has_its_place_in_that_order():
    assert {path.parent.name for path in (ROOT / "shardlang").glob("*/__init__.py")} == set(BELOW)


def test_no_modules_import_each_other():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    needs = {
        module: {found for name in imported(path) for found in (name, name.rpartition(".")[0]) if found in modules}
        for module, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(SOURCES)


def test_private_pytorch_names_stand_in_one_file():
    private = re.compile(r"\b(torch|dist)(\.\w+)*\._(?!_)\w")
    users = {path.name for path in SOURCES if private.search("\n".join([path.read_text(), *imported(path)]))}
    assert users == {"compat.py"}


def test_the_main_job_runs_from_a_wheel_outside_the_checkout(tmp_path):
    def run(*args, **options):
        command = [sys.executable, "-m", *map(str, args)]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=300, **options)

    shutil.copytree(ROOT / "shardlang", tmp_path / "source" / "shardlang")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run("build", "--wheel", "--no-isolation", "--outdir", tmp_path, "source")
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert {path.relative_to(ROOT) for path in [*SOURCES, ROOT / "shardlang" / "py.typed"]} <= {
        path.relative_to(tmp_path / "site") for path in (tmp_path / "site").rglob("*")
    }
    done = run("shardlang.examples.transformer", "--steps", 2, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert "matches one device" in done.stdout
