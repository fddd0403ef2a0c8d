"""Unmodified transformers models in pipelines: steps, `generate`, files and trainers."""

import peft
import pytest
import torch
import transformers

import shardlang as sl
import shardlang.hf
from shardlang.pipelines import step
from tests.hf import architectures, test_trainer, test_trainer_trl
from tests.hf.trainers import on_real_ranks
from tests.pipelines import models
from tests.pipelines.models import assert_same_step, on, pair, tokens, transformer

ROWS = dict.fromkeys(("input_ids", "attention_mask", "labels"), "<dp: S(0)>")


def padded(*shapes):
    batches = []
    for ids in tokens(*shapes):
        mask = torch.ones_like(ids)
        mask[0, -2:] = 0
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return batches


def loss(model, batch):
    return model(**batch).loss


def check_model(mesh, kind):
    shape, more = ({"pp": 4}, {}) if kind == "t5" else ({"pp": 2, "dp": 2}, {"fsdp": "dp", "inputs": ROWS})
    reference, model = pair(transformer(kind), on(mesh, shape), pipeline="pp", **more)
    if kind == "llama":
        model.train().gradient_checkpointing_enable()
    # transformers computes some norms and losses in float32.
    assert_same_step(
        model, reference, loss, padded((2, 6), (2, 6), (2, 8)), "zero-bubble" if kind == "gpt2" else "1f1b", 2e-5
    )
    if kind != "bert":
        prompts = {
            "input_ids": tokens((2, 4))[0].to(mesh.device),
            "max_new_tokens": 4,
            "num_beams": 1 + (kind == "gpt2"),
        }
        assert model.eval().generate(**prompts).equal(reference.generate(**prompts))


@pytest.mark.parametrize("kind", ["gpt2", "bert", "marian"])
def test_a_model_trains_and_generates_as_on_one_device(kind):
    check_model(sl.Mesh.simulated({"dp": 4}), kind)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_so_it_does_on_real_ranks(ranks, kind):
    ranks.run(models.on_ranks, check_model, kind)


def test_the_encoders_output_goes_straight_to_each_stage_of_the_decoder():
    _, model = pair(transformer("t5"), sl.Mesh.simulated({"pp": 4}), pipeline="pp")
    plan = sl.accumulate(lambda batch: loss(model, batch)).plan(padded((2, 6)))
    assert "what stage 1 hands to stage 3" in {c.reason for c in plan.collectives}


def test_adapters_that_are_added_later_train_at_their_stages():
    both = pair(transformer("llama"), sl.Mesh.simulated({"pp": 2}), pipeline="pp")
    config = {"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False}
    reference, model = (
        (torch.manual_seed(0), peft.get_peft_model(each, peft.LoraConfig(**config)))[1] for each in both
    )
    sl.accumulate(lambda batch: loss(model, batch))(batches := padded((2, 6), (2, 6)))
    models.one_device(lambda batch: loss(reference, batch), batches)
    found, expected = (
        [architectures.whole(p.grad) for p in each.parameters() if p.requires_grad] for each in (model, reference)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def check_files(mesh, folder):
    model = shardlang.hf.from_pretrained(
        transformers.AutoModelForCausalLM, folder / "in", on(mesh, {"pp": 2, "tp": 2}), pipeline="pp"
    )
    assert model.model.layers[3].mlp.up_proj.weight.type == sl.Type("<pp: At(1), tp: S(0)>")
    shardlang.hf.save_pretrained(model, folder / "out")


def test_stages_load_and_save_a_pretrained_folder(on_four, tmp_path):
    (reference := transformer("gemma2").float()).save_pretrained(tmp_path / "in")
    on_four(check_files, tmp_path)
    architectures.assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), reference)


def staged(mesh):
    model = transformer("llama", 2, vocab_size=37).float()
    return model if mesh is None else sl.parallelize(model, fsdp="dp", mesh=mesh, pipeline="pp")


def train(mesh, folder, rows):
    counts, real = [], step.check_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "check_step", lambda *args: (counts.append(len(args[0])), real(*args)))
        changes = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
        return test_trainer.train(mesh, folder, rows, model=staged(mesh), **changes), counts


def test_the_trainer_runs_each_step_as_one_pipeline(ranks, tmp_path):
    expected, _ = train(None, tmp_path / "one", 2)
    for run, counts in ranks.run(on_real_ranks, train, {"pp": 2, "dp": 2}, tmp_path / "four", 1):
        run.assert_same(expected)
        assert counts == [2, 2, 1]


def test_a_trainer_that_reads_its_results_runs_the_stages_in_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(test_trainer_trl, "tiny", staged)
    expected = test_trainer_trl.sft(None, tmp_path / "one", 4)
    with pytest.warns(UserWarning, match="stages will run in turn"):
        test_trainer_trl.sft(sl.Mesh.simulated({"pp": 2, "dp": 2}), tmp_path / "four", 2).assert_same(expected)


class EndsTheEpoch(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 1 and state.epoch < 1


class Interrupts(transformers.TrainerCallback):
    done = False

    def on_substep_end(self, *_, **__):
        if not self.done:
            self.done = True
            raise KeyboardInterrupt


@pytest.mark.parametrize("callback", [EndsTheEpoch, Interrupts])
def test_a_trainer_that_stops_within_a_step_goes_on_as_one_process_does(tmp_path, callback):
    def run(mesh, rows):
        changes = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "options": {"callbacks": [callback()]}}
        trainer = test_trainer.make_trainer(mesh, tmp_path / str(rows), rows, model=staged(mesh), **changes)
        if callback is Interrupts:
            with pytest.raises(KeyboardInterrupt):
                trainer.train()
        trainer.train()
        return test_trainer.Run.of(trainer)

    run(sl.Mesh.simulated({"pp": 2, "dp": 2}), 1).assert_same(run(None, 2))
