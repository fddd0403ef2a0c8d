"""`TrainerMixin` over `transformers.Trainer`, against the plain trainer on the same global batch."""

import os

import attrs
import numpy as np
import peft
import pytest
import torch
import transformers

import shardlang as sl
from shardlang.modules.forward import Forward
from tests.hf import architectures
from tests.hf.trainers import GRID, Run, arguments, on_real_ranks, sequences, tiny, tokenizer, trainer_class
from tests.modules.models import TENSOR_PARALLEL, bert, build, llama, mlp

EVERYTHING = {
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_strategy": "steps",
    "save_steps": 1,
    "include_num_input_tokens_seen": "non_padding",
}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "early", "save_total_limit": 2}


def examples(count, seed=0):
    return [{"input_ids": ids, "labels": ids} for ids in sequences(count, seed)]


def make_trainer(mesh, folder, rows, model=None, options=None, **changes):
    def metrics(result):
        guesses, labels = result.predictions[:, :-1], result.label_ids[:, 1:]
        # "early" makes the second checkpoint the best one.
        return {"mean_logit": guesses[labels != -100].mean(), "early": -abs(trainer.state.global_step - 2)}

    settings = {
        # The last batch of each has one row, so a data rank has none.
        "train_dataset": examples(9),
        "eval_dataset": examples(5, seed=1),
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=8),
        "compute_metrics": metrics,
    }
    kind = trainer_class(transformers.Trainer, mesh)
    trainer = kind(model or tiny(mesh), arguments(folder, rows, **changes), **settings | (options or {}))
    return trainer


def train(*args, resume=None, **changes):
    trainer = make_trainer(*args, **changes)
    trainer.train(resume and os.fspath(resume))
    return Run.of(trainer)


def train_and_predict(mesh, folder, rows):
    trainer = make_trainer(mesh, folder, rows, **EVERYTHING, **BEST)
    trainer.train()
    assert trainer.model_wrapped is trainer.model
    return Run.of(trainer), trainer.predict(examples(5, seed=2)), sorted(os.listdir(folder))


def assert_same_results(got, expected):
    got[0].assert_same(expected[0])
    np.testing.assert_allclose(got[1].predictions, expected[1].predictions, atol=2e-5)
    np.testing.assert_array_equal(got[1].label_ids, expected[1].label_ids)
    assert got[1].metrics["test_loss"] == pytest.approx(expected[1].metrics["test_loss"], abs=2e-5)
    assert got[2] == expected[2] == ["checkpoint-2", "checkpoint-4"]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train_and_predict(None, tmp_path_factory.mktemp("one"), 4)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, train(None, folder, 4, num_train_epochs=2, save_strategy="steps", save_steps=2)


def assert_continues(run, expected):
    # The last entry averages over the steps since the start or the resume.
    attrs.evolve(run, logs=run.logs[:-1]).assert_same(attrs.evolve(expected, logs=expected.logs[:-1]))


def test_a_simulated_mesh_trains_evaluates_and_keeps_the_best_as_one_process(one_process, tmp_path):
    assert_same_results(train_and_predict(sl.Mesh.simulated(GRID), tmp_path, 2), one_process)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(dict(saved.named_parameters()), one_process[0].weights, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(("each_batch", "rounds"), [(False, 1), (True, 3)])
def test_accumulated_gradients_are_summed_once_a_step(tmp_path, each_batch, rounds):
    config = {"gradient_accumulation_kwargs": {"sync_each_batch": each_batch}}
    options = {"gradient_accumulation_steps": 3, "max_steps": 1, "accelerator_config": config}
    trainer = make_trainer(sl.Mesh.simulated({"dp": 2}), tmp_path, 1, **options)
    with sl.record() as log:
        trainer.train()
    shards = sum(weight.shards[0].nbytes for weight in trainer.model.parameters())
    assert sum(c.bytes for c in log.collectives if c.kind == "reduce_scatter") == rounds * shards


def test_real_ranks_train_evaluate_and_keep_the_best_as_one_process(ranks, one_process, tmp_path):
    for results in ranks.run(on_real_ranks, train_and_predict, GRID, tmp_path, 2, timeout=300):
        assert_same_results(results, one_process)


def test_a_run_moves_from_one_process_to_real_ranks_to_another_mesh(ranks, uninterrupted, tmp_path):
    folder, expected = uninterrupted
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2}
    for run in ranks.run(on_real_ranks, train, GRID, tmp_path, 2, resume=folder / "checkpoint-2", **options):
        assert_continues(run, expected)
    mesh = sl.Mesh.simulated({"dp": 4})
    assert_continues(train(mesh, tmp_path / "more", 1, resume=tmp_path / "checkpoint-4", **options), expected)


def test_a_resumed_run_draws_the_dropout_masks_of_an_uninterrupted_one(tmp_path):
    def run(seed=0, **options):
        mesh = sl.Mesh.simulated({"dp": 2})
        model = tiny(mesh, attention_dropout=0.5)
        changes = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "seed": seed, "data_seed": 0}
        return train(mesh, tmp_path / str(seed), 2, model, **changes, **options)

    whole = run()
    assert_continues(run(resume=tmp_path / "0" / "checkpoint-1"), whole)
    assert run(seed=1).logs[0]["loss"] != pytest.approx(whole.logs[0]["loss"], abs=1e-3)


def with_lora(mesh, folder, rows, **options):
    model = tiny(mesh)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    data = {"train_dataset": examples(16), "eval_dataset": examples(4)}
    return train(mesh, folder, rows, model, data, **EVERYTHING, **BEST | {"save_total_limit": None}, **options)


def test_an_adapter_is_saved_without_its_base_and_resumes(tmp_path):
    expected = with_lora(None, tmp_path / "one", 4)
    with_lora(sl.Mesh.simulated(GRID), tmp_path, 2).assert_same(expected)
    files = os.listdir(tmp_path / "checkpoint-3")
    assert "adapter_model.safetensors" in files and "model.safetensors" not in files
    assert_continues(with_lora(sl.Mesh.simulated({"tp": 2}), tmp_path, 4, resume=tmp_path / "checkpoint-3"), expected)


class Regression(torch.nn.Sequential):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).abs().mean()}


def test_a_module_of_the_users_own_trains_saves_and_resumes(tmp_path):
    def run(mesh, rows, **options):
        model = build(lambda: Regression(*mlp()), torch.float32)
        model = sl.parallelize(model, {"0.*": "<tp: S(0)>"}, fsdp="dp", mesh=mesh) if mesh else model
        data = {"train_dataset": [{"x": x, "labels": x.sum()} for x in torch.randn(7, 6)], "data_collator": None}
        return train(mesh, tmp_path, rows, model, data, save_strategy="steps", save_steps=1, **options)

    expected = run(None, 4)
    run(sl.Mesh.simulated(GRID), 2).assert_same(expected)
    assert_continues(run(sl.Mesh.simulated({"tp": 3}), 4, resume=tmp_path / "checkpoint-1"), expected)


def test_the_best_model_loads_although_its_files_name_and_join_weights_otherwise(tmp_path):
    mesh, best = sl.Mesh.simulated({"dp": 2}), architectures.make("mixtral", seed=1)
    best.save_pretrained(tmp_path / "best")
    trainer = make_trainer(mesh, tmp_path, 1, sl.parallelize(architectures.make("mixtral"), fsdp="dp", mesh=mesh))
    trainer.state.best_model_checkpoint = os.fspath(tmp_path / "best")
    trainer._load_best_model()
    torch.testing.assert_close(Run.of(trainer).weights, {n: p.cpu() for n, p in best.named_parameters()})


def test_a_batch_of_one_row_is_right_and_warns_that_ranks_are_idle(tmp_path):
    options = {"data_collator": transformers.DataCollatorWithFlattening()}
    with pytest.warns(UserWarning, match="one data rank computes all of it"):
        run = train(sl.Mesh.simulated({"dp": 2}), tmp_path, 2, options=options, max_steps=1)
    run.assert_same(train(None, tmp_path, 4, options=options, max_steps=1))


def masked_lm(mesh, folder, rows):
    """The collator is random, and the loss is a mean over tokens of which each rank has another number."""
    words = tokenizer()
    words.mask_token = "<s>"
    options = {
        "train_dataset": [{"input_ids": ids} for ids in sequences(7)],
        "data_collator": transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.6),
    }
    model = tiny(mesh, bert, {"input_ids": "<dp: V>", "labels": "<dp: V>"}, None)
    return train(mesh, folder, rows, model, options)


def test_a_mean_over_randomly_masked_tokens_is_that_of_the_global_batch(ranks, tmp_path):
    expected = masked_lm(None, tmp_path, 4)
    for run in ranks.run(on_real_ranks, masked_lm, GRID, tmp_path, 2):
        run.assert_same(expected)


def smoothed(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1) / num_items_in_batch


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(examples(8))


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"compute_loss_func": smoothed, "train_dataset": Stream()}, {"max_grad_norm": 0}),
        ({}, {"label_smoothing_factor": 0.1, "train_sampling_strategy": "group_by_length"}),
    ],
    ids=["own loss on a stream", "smoothing by length"],
)
def test_a_loss_from_split_logits_is_that_of_one_process(options, changes, tmp_path):
    expected = train(None, tmp_path, 4, options=options, max_steps=2, **changes)
    train(sl.Mesh.simulated(GRID), tmp_path, 2, options=options, max_steps=2, **changes).assert_same(expected)


@pytest.mark.parametrize(
    ("inputs", "fsdp", "changes", "rows"),
    [
        (None, None, {}, 6),
        (None, "tp", {}, 12),
        ({"input_ids": "<dp: V>"}, None, {}, 3),
        ({"input_ids": "<DP: S(0), cp: S(1), absent: S(0)>"}, "cp", {}, 3),
        (None, None, {"accelerator_config": {"split_batches": True}}, 1),
    ],
)
def test_the_global_batch_has_a_share_for_each_data_rank(inputs, fsdp, changes, rows, tmp_path):
    mesh = sl.Mesh.simulated({"dp": 3, "cp": 2, "tp": 2})
    model = tiny(mesh, llama, inputs, fsdp)
    trainer = make_trainer(mesh, tmp_path, 1, model, {"train_dataset": examples(12)}, **changes)
    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == rows


def test_a_rank_computes_only_its_own_rows(tmp_path):
    mesh, logits = sl.Mesh.simulated(GRID), []
    trainer = make_trainer(mesh, tmp_path, 2, max_steps=1)
    trainer.model.register_forward_hook(lambda module, args, result: logits.append(result.logits))
    trainer.train()
    assert logits[0].type == sl.Type("<dp: S(0), tp: S(2)>") and logits[0].shards[0].shape == (2, 8, 19)
    # The model is as it was made, and does not split the rows of a call by the user.
    assert trainer.model(input_ids=torch.ones(4, 8, dtype=torch.long)).logits.shards[0].shape == (4, 8, 19)


def test_later_steps_evaluations_and_saves_trace_nothing(tmp_path, monkeypatch):
    mesh, steps, trace = sl.Mesh.simulated({"dp": 2}), [], Forward.run
    data = {"train_dataset": examples(32), "eval_dataset": examples(4)}
    trainer = make_trainer(mesh, tmp_path, 2, options=data, **EVERYTHING, max_steps=4)
    monkeypatch.setattr(Forward, "run", lambda *args: steps.append(trainer.state.global_step) or trace(*args))
    trainer.train()
    # The first save adds to the model's config.
    assert set(steps) == {0, 1, 2}


def with_its_own_data(mesh, folder):
    with pytest.raises(sl.ShardTypeError, match="Ranks 0 and 1 loaded different batches"):
        train(mesh, folder, 2, options={"train_dataset": examples(8, seed=mesh.rank)})
    with pytest.raises(sl.ShardTypeError, match=r"runs in 4 processes, but the model's mesh, .*simulated.* runs in 1"):
        make_trainer(sl.Mesh.simulated(GRID, mesh.device), folder, 2)


def test_ranks_that_do_not_run_one_program_are_refused(ranks, tmp_path):
    ranks.run(on_real_ranks, with_its_own_data, GRID, tmp_path)


@pytest.mark.parametrize(
    "name", ["deepspeed", "fsdp", "torch_compile", "use_liger_kernel", "auto_find_batch_size", "save_on_each_node"]
)
def test_an_option_that_cannot_work_is_refused(name, tmp_path):
    mesh, args = sl.Mesh.simulated(GRID), arguments(tmp_path, 1)
    # DeepSpeed's own checks need it installed.
    setattr(args, name, True)
    with pytest.raises(sl.ShardTypeError, match=f"(?s)cannot be used with {name}: .*test_trainer.py.*Leave {name} out"):
        trainer_class(transformers.Trainer, mesh)(tiny(mesh), args)


def test_a_model_that_is_not_on_a_mesh_with_data_is_refused(tmp_path):
    kind, args = trainer_class(transformers.Trainer, sl.Mesh.simulated(GRID)), arguments(tmp_path, 1)
    with pytest.raises(sl.ShardTypeError, match="needs a parallel model"):
        kind(build(llama), args)
    with pytest.raises(sl.ShardTypeError, match="not a name or model_init"):
        kind(args=args, model_init=llama)
    with pytest.raises(sl.ShardTypeError, match="abstract mesh"):
        kind(sl.parallelize(llama(), TENSOR_PARALLEL[llama], mesh=sl.Mesh.abstract(GRID)), args)
