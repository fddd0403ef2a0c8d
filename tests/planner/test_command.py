"""`python -m shardlang.planner`."""

import argparse

import pytest
import torch
import transformers

import shardlang as sl
from shardlang.planner.__main__ import count, main, sizes
from shardlang.planner.pretrained import located
from tests.planner.models import llama

USUAL = ["--gpu", "h100", "--gpus-per-node", "2", "--batch", "4", "--length", "8", "--tries", "1"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    llama(1, 16, 2, 2, 32, 32).save_pretrained(path := tmp_path / 'my "model"')
    return path


def test_it_prints_a_table_and_code_that_trains(folder, capsys, monkeypatch):
    assert main([f"~/{folder.name}/", *USUAL]) == 0
    table, comment, code = capsys.readouterr().out.partition("\n# ")
    assert "LlamaForCausalLM, 4 rows a step, on 1 node of 2 x H100" in table and "limited by" in table
    monkeypatch.setattr(sl.Mesh, "distributed", sl.Mesh.simulated)
    exec(comment + code, scope := {})
    ids = torch.randint(32, (4, 8))
    first, *_, last = (scope["train_step"]({"input_ids": ids, "labels": ids}) for _ in range(4))
    assert last < first


def test_numbers_paths_and_sizes_are_read_as_people_type_them(folder):
    assert {count(text) for text in ("8192", "8,192", "8_192", " 8k", "8K", "8 192")} == {8192}
    assert (count("1.5k"), count("1M")) == (1536, 2**20)
    assert sizes("TP=8, pp = 1") == sizes("tp:8 pp:1") == {"tp": 8, "pp": 1}
    assert located(f"{folder}/config.json ") == str(folder / "config.json")
    assert located("https://huggingface.co/openai-community/gpt2/") == "openai-community/gpt2"
    for text in ("0", "-1", "8,19", "8.192", "1.0001k", "many", ""):
        with pytest.raises(argparse.ArgumentTypeError):
            count(text)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (".", ["--gpu", "H1000"], "The nearest are 'H100'"),
        (".", ["--optimizer", "lion"], "optimizer must be"),
        ("..", [], "has no config.json"),
        ("./missing", [], "There is no file or folder"),
        ("broken.json", [], "transformers cannot build"),
        ("vit/config.json", [], "'vit' is not one"),
        (".", ["--batch", "3", "--mesh", "dp=2"], "can split a batch of 3 rows"),
    ],
)
def test_bad_input_ends_in_a_message(folder, capsys, monkeypatch, model, options, message):
    monkeypatch.chdir(folder)
    (folder / "broken.json").write_text("{")
    transformers.ViTConfig().save_pretrained(folder / "vit")
    assert main([model, *USUAL, *options]) == 1
    assert message in capsys.readouterr().err
