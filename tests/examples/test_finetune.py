"""The fine-tuning command, on tiny random models in local folders."""

import itertools
import os
import re

import pytest
import tokenizers
import torch
import transformers

import shardlang as sl
from shardlang.examples import finetune, text
from tests.modules.models import build, gpt2, llama

PROMPT = "the class of"


def save_tiny(make, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=101, special_tokens=["?"], show_progress=False)
    words.train_from_iterator([text.read_text()], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    positions = {"n_positions": 64} if make is gpt2 else {}
    build(
        make, torch.float32, vocab_size=101, tie_word_embeddings=False, num_hidden_layers=1, **positions
    ).save_pretrained(folder)
    return str(folder)


def steps_of(model, name, start, until, rate):
    """Trains in plain PyTorch, and returns the losses."""
    batches = text.batches(
        finetune.Pretrained.fetch(name).encode(text.read_text()), finetune.BATCH_SIZE, finetune.LENGTH
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0), []
    for ids, _ in itertools.islice(batches, start, until):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def in_plain_pytorch(name, steps, model=None, start=0):
    """The losses, the sample and the merged model of the same run on one device."""
    model = finetune.with_adapter(model or transformers.AutoModelForCausalLM.from_pretrained(name))
    losses, source = steps_of(model, name, start, steps, finetune.LEARNING_RATE), finetune.Pretrained.fetch(name)
    tokens = model.generate(
        input_ids=source.encode(PROMPT)[None], max_new_tokens=finetune.SAMPLE_TOKENS, no_repeat_ngram_size=2
    )
    return losses, source.tokenizer.decode(tokens[0]), model.merge_and_unload()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(gpt2, tmp_path_factory.mktemp("gpt2"))


def assert_same_run(run, expected):
    assert run[0] == pytest.approx(expected[0], abs=1e-5) and run[1] == expected[1]


def test_it_saves_resumes_exports_and_samples_as_plain_pytorch_does(tmp_path, capsys):
    name, export = save_tiny(llama, tmp_path / "base"), str(tmp_path / "merged")
    run = finetune.main(
        ["--model", name, "--mesh", "dp=2,tp=2", "--steps", "4", "--prompt", PROMPT, "--export", export]
    )
    assert re.search(f"step 2 .*Saved .*Resumed after step 2.*step 4 .*{PROMPT}", capsys.readouterr().out, re.DOTALL)
    assert_same_run(run, expected := in_plain_pytorch(name, 4))
    merged = transformers.AutoModelForCausalLM.from_pretrained(export)
    torch.testing.assert_close(merged.state_dict(), expected[2].state_dict())
    assert transformers.AutoTokenizer.from_pretrained(export)(PROMPT).input_ids


def test_real_ranks_start_a_run_that_simulated_ones_continue(ranks, tiny, tmp_path):
    common = ["--model", tiny, "--checkpoints", str(tmp_path / "new"), "--prompt", PROMPT]
    (first, early), *others = ranks.run(finetune.main, [*common, "--steps", "1"], timeout=300)
    assert others == [(first, early)] * 3
    # An interrupted save.
    (tmp_path / "new" / "checkpoint-9").mkdir()
    second, sample = finetune.main([*common, "--steps", "2", "--mesh", "tp=3"])
    assert_same_run((first + second, sample), in_plain_pytorch(tiny, 2))


def test_an_adapter_continues_from_the_weights_that_the_first_release_saved(tiny, tmp_path, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    steps_of(model, tiny, 0, 2, 1e-2)
    sharded = sl.shard_module(model, finetune.GPT2_TYPES, fsdp="dp", mesh=sl.Mesh.simulated({"dp": 2, "tp": 2}))
    saved = sharded.save_checkpoint(tmp_path, torch.optim.AdamW(sharded.parameters()), extra={"step": 2}, keep=1)
    common = ["--model", tiny, "--checkpoints", str(tmp_path), "--prompt", PROMPT, "--mesh", "dp=2"]
    assert_same_run(finetune.main([*common, "--steps", "4"]), in_plain_pytorch(tiny, 4, model, start=2))
    assert "Resumed after step 2" in capsys.readouterr().out and os.path.isdir(saved)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "{folder}"], "cannot load the model"),
        (["--model", "{folder}/no/such/folder"], "cannot load the model"),
        (["--model", "{folder}/short.txt"], "is a file; give the folder"),
        (["--text", "{folder}/short.txt"], "the text is too short"),
        (["--checkpoints", "{folder}/short.txt"], "File exists"),
        (["--export", "{folder}/short.txt"], "File exists"),
        (["--export", "{model}"], "would overwrite the pretrained model"),
        (["--prompt", " "], "the prompt has 0 tokens"),
        (["--prompt", "the " * 40], "must have from 1 to 32"),
        (["--mesh", "pp=2"], "no axis 'pp'"),
    ],
)
def test_bad_input_gets_a_message_that_names_the_cause(arguments, message, tiny, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("the class")
    with pytest.raises(SystemExit):
        finetune.main(["--model", tiny, *(argument.format(folder=tmp_path, model=tiny) for argument in arguments)])
    assert message in capsys.readouterr().err


def test_it_does_not_start_again_from_a_damaged_checkpoint(tiny, tmp_path, capsys):
    saved = sl.shard_module(build(gpt2), mesh=sl.Mesh.simulated({"dp": 2})).save_checkpoint(tmp_path)
    os.unlink(os.path.join(saved, "__0_0.distcp"))
    with pytest.raises(SystemExit):
        finetune.main(["--model", tiny, "--checkpoints", str(tmp_path), "--prompt", PROMPT])
    printed = capsys.readouterr()
    assert "__0_0.distcp is missing" in printed.err and "step 1" not in printed.out
