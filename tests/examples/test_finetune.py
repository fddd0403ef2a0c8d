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
    build(make, torch.float32, vocab_size=101, tie_word_embeddings=False, **positions).save_pretrained(folder)
    return str(folder)


def in_plain_pytorch(name, steps, prompt):
    """The losses and the sample of the same run on one device."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    source = finetune.Pretrained.fetch(name)
    batches = text.batches(source.encode(text.read_text()), finetune.BATCH_SIZE, finetune.LENGTH)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=finetune.LEARNING_RATE), []
    for ids, _ in itertools.islice(batches, steps):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    tokens = source.encode(prompt)[None]
    with torch.no_grad():
        for _ in range(finetune.SAMPLE_TOKENS):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return losses, source.tokenizer.decode(tokens[0])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(gpt2, tmp_path_factory.mktemp("gpt2"))


def assert_same_run(run, expected):
    assert run[0] == pytest.approx(expected[0], abs=1e-5) and run[1] == expected[1]


@pytest.mark.parametrize("make", [gpt2, llama])
def test_it_saves_resumes_and_samples_as_plain_pytorch_does(make, tmp_path, capsys):
    name = save_tiny(make, tmp_path)
    run = finetune.main(["--model", name, "--mesh", "dp=2,tp=2", "--steps", "4", "--prompt", PROMPT])
    assert re.search(f"step 2 .*Saved .*Resumed after step 2.*step 4 .*{PROMPT}", capsys.readouterr().out, re.DOTALL)
    assert_same_run(run, in_plain_pytorch(name, 4, PROMPT))


def test_real_ranks_start_a_run_that_simulated_ones_continue(ranks, tiny, tmp_path):
    common = ["--model", tiny, "--checkpoints", str(tmp_path / "new"), "--prompt", PROMPT]
    (first, _), *others = ranks.run(finetune.main, [*common, "--steps", "2"])
    assert [losses for losses, _ in others] == [first] * 3
    second, sample = finetune.main([*common, "--steps", "5", "--mesh", "tp=3"])
    assert_same_run((first + second, sample), in_plain_pytorch(tiny, 5, PROMPT))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "{folder}"], "cannot load the model"),
        (["--model", "{folder}/no/such/folder"], "cannot load the model"),
        (["--model", "{folder}/short.txt"], "is a file; give the folder"),
        (["--text", "{folder}/short.txt"], "the text is too short"),
        (["--checkpoints", "{folder}/short.txt"], "File exists"),
        (["--prompt", " "], "the prompt has 0 tokens"),
        (["--prompt", "the " * 40], "must have from 1 to 32"),
        (["--mesh", "pp=2"], "no axis 'pp'"),
    ],
)
def test_bad_input_gets_a_message_that_names_the_cause(arguments, message, tiny, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("the class")
    with pytest.raises(SystemExit):
        finetune.main(["--model", tiny, *(argument.format(folder=tmp_path) for argument in arguments)])
    assert message in capsys.readouterr().err


def test_it_does_not_start_again_from_a_damaged_checkpoint(tiny, tmp_path, capsys):
    saved = sl.shard_module(build(gpt2), mesh=sl.Mesh.simulated({"dp": 2})).save_checkpoint(tmp_path)
    os.unlink(os.path.join(saved, "__0_0.distcp"))
    with pytest.raises(SystemExit):
        finetune.main(["--model", tiny, "--checkpoints", str(tmp_path), "--prompt", PROMPT])
    printed = capsys.readouterr()
    assert "__0_0.distcp is missing" in printed.err and "step 1" not in printed.out
