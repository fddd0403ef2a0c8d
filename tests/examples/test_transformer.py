"""The training command, as people run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardlang as sl
from shardlang.examples import llama, options, transformer
from tests.ranks import LOOPBACK


def test_the_default_run_prints_the_plan_matches_one_device_and_learns(capsys):
    losses = transformer.main(["--steps", "20"])
    output = capsys.readouterr().out
    assert "simulated ranks (dp=2, tp=2)" in output
    assert "reduce_scatter" in output.replace("-", "_")
    assert "matches one device" in output
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 1.5


@pytest.fixture(scope="module")
def one_rank_losses():
    return transformer.main(["--steps", "3", "--mesh", "dp=1"])


@pytest.mark.parametrize("mesh", ["dp=4", "tp=4", "TP = 2, dp = 3"])
def test_every_mesh_trains_alike(mesh, one_rank_losses):
    losses = transformer.main(["--steps", "3", "--mesh", *mesh.split()])
    assert losses == pytest.approx(one_rank_losses, abs=1e-3)


def test_torchrun_trains_alike_and_only_one_rank_prints(one_rank_losses):
    launch = ["torch.distributed.run", "--nproc-per-node=4", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    job = ["--rdzv-endpoint=127.0.0.1:0", "-m", "shardlang.examples.transformer", "--steps", "3"]
    run = subprocess.run(
        [sys.executable, "-m", *launch, *job],
        cwd=Path(sl.__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    assert "real ranks (dp=2, tp=2)" in run.stdout
    assert run.stdout.count("matches one device") == 1
    losses = [float(loss) for loss in re.findall(r"step \d/3  loss (\S+)", run.stdout)]
    assert losses == pytest.approx(one_rank_losses, abs=1e-3)


@pytest.mark.parametrize("factor", [2.0, torch.nan])
def test_a_wrong_gradient_stops_the_run(monkeypatch, factor):
    init = llama.init

    def init_with_a_skewed_reference(*args, **kwargs):
        whole = init(*args, **kwargs)
        whole["norm"].register_hook(lambda grad: grad * factor)
        return whole

    monkeypatch.setattr(llama, "init", init_with_a_skewed_reference)
    with pytest.raises(SystemExit, match="differs from one device"):
        transformer.main(["--steps", "1", "--mesh", "dp=1"])


@pytest.mark.parametrize(
    "typed",
    ["dp=2,tp=4", " DP = 2 ,\nTP = 4, ", "dp=2 tp=4", "dp:2;tp:4", '{"dp": 2, "tp": 4}', "<dp: 2, tp: 4>"],
)
def test_a_mesh_may_be_typed_in_many_ways(typed):
    assert list(options.parse_mesh(typed).items()) == [("dp", 2), ("tp", 4)]


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        transformer.main(argv)
    assert stop.value.code == 2
    return capsys.readouterr().err.partition("error:")[2]


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--mesh", "", "write it like dp=2,tp=2"),
        ("--mesh", "2x2", "write it like dp=2,tp=2"),
        ("--mesh", "dp=two", "write it like dp=2,tp=2"),
        ("--mesh", "dp=1.5", "write it like dp=2,tp=2"),
        ("--mesh", "pp=2", "no axis 'pp'"),
        ("--mesh", "dp=2,DP=2", "names dp twice"),
        ("--mesh", "tp=0", "size of tp must be at least 1"),
        ("--mesh", "dp=-1", "needs torchrun"),
        ("--mesh", "dp=1000000", "ranks"),
        ("--steps", "0", "whole number from 1"),
        ("--steps", "-3", "whole number from 1"),
        ("--steps", "many", "whole number from 1"),
        ("--text", "no such file.txt", "cannot read 'no such file.txt': No such file"),
        ("--text", ".", "cannot read '.'"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(capsys, option, value, message):
    assert message in refusal(capsys, option, value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"hello", "it has 5 tokens, and needs 65"),
        (bytes(range(256)), "is binary"),
        ("words".encode("utf-16-le"), "binary, or UTF-16"),
        ("café au lait".encode("latin-1"), "not UTF-8 (at byte 3)"),
    ],
)
def test_a_file_without_usable_text_is_refused_with_its_cause(capsys, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    assert message in refusal(capsys, "--text", str(tmp_path / "text"))


def test_a_mesh_that_does_not_fit_the_processes_is_refused_before_they_connect(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "has 6 ranks, but torchrun started 4" in refusal(capsys, "--mesh", "dp=3,tp=2")
