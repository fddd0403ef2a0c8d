"""`TrainerMixin` over TRL's trainers, against the plain ones on the same global batch."""

import functools

import datasets
import huggingface_hub.constants
import peft
import pytest
import trl

import shardlang as sl
from shardlang.modules.forward import Forward
from tests.hf.trainers import GRID, Run, arguments, on_real_ranks, sequences, tiny, tokenizer, trainer_class

# TRL reports each trainer that is made to the Hub.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

COMMON = {"pad_to_multiple_of": 16}


def texts(count, seed):
    return ["".join(f"w{token} " for token in ids) for ids in sequences(count, seed, longest=6)]


def table(count, *columns):
    return datasets.Dataset.from_dict({name: texts(count, count + seed) for seed, name in enumerate(columns)})


def lora():
    return peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"], task_type="CAUSAL_LM")


def sft(mesh, folder, rows, adapter=False, **changes):
    trainer = trainer_class(trl.SFTTrainer, mesh)(
        tiny(mesh),
        arguments(folder, rows, trl.SFTConfig, gradient_accumulation_steps=2, **COMMON | changes),
        train_dataset=table(11, "prompt", "completion"),
        eval_dataset=table(3, "prompt", "completion"),
        processing_class=tokenizer(),
        peft_config=lora() if adapter else None,
    )
    trainer.train()
    return Run.of(trainer)


def dpo(mesh, folder, rows, reference, pairs=8, **changes):
    # With equal models, rounding would decide which reward is greater.
    model, other = tiny(mesh), tiny(mesh if reference == "parallel" else None, initializer_range=0.1)
    if reference == "ref adapter":
        model = peft.get_peft_model(model, lora())
    trainer = trainer_class(trl.DPOTrainer, mesh)(
        model,
        other if reference in ("parallel", "plain") else None,
        arguments(folder, rows, trl.DPOConfig, **COMMON | changes),
        train_dataset=table(pairs, "prompt", "chosen", "rejected"),
        eval_dataset=table(4, "prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
        peft_config=lora() if reference == "no adapter" else None,
    )
    trainer.train()
    if mesh is not None and trainer.ref_model is not None:
        assert trainer.ref_model.lm_head.weight.type == trainer.model.lm_head.weight.type
    return Run.of(trainer)


def test_supervised_fine_tuning_matches_one_process(tmp_path):
    expected = sft(None, tmp_path, 4, eval_strategy="epoch")
    sft(sl.Mesh.simulated(GRID), tmp_path, 2, eval_strategy="epoch").assert_same(expected)


@pytest.mark.parametrize(
    ("reference", "changes"),
    [
        # This loss sorts the rows of the batch, so no average of the ranks' losses equals it.
        ("parallel", {"loss_type": ["sigmoid", "aot"], "pairs": 5}),
        ("plain", {"precompute_ref_log_probs": True, "eval_strategy": "epoch"}),
        ("ref adapter", {"save_strategy": "epoch"}),
    ],
)
def test_preference_tuning_matches_one_process(reference, changes, tmp_path):
    expected = dpo(None, tmp_path, 4, reference, **changes)
    dpo(sl.Mesh.simulated(GRID), tmp_path, 2, reference, **changes).assert_same(expected)


def both(mesh, folder, rows):
    return sft(mesh, folder, rows, adapter=True), dpo(mesh, folder, rows, "plain")


def test_real_ranks_match_one_process(ranks, tmp_path):
    expected = both(None, tmp_path, 4)
    for runs in ranks.run(on_real_ranks, both, GRID, tmp_path, 2, timeout=300):
        for run, wanted in zip(runs, expected):
            run.assert_same(wanted)


def test_later_steps_are_not_traced_and_run_the_fused_head_on_a_ranks_own_tokens(tmp_path, monkeypatch):
    expected, traces, tokens = dpo(None, tmp_path, 4, "no adapter", pairs=12), [], []
    trace, fold = Forward.run, trl.kernels.chunked_logprob._forward_tile

    def counted(tile, *args, **kwargs):
        tokens.append((len(tile), len(traces)))
        fold(tile, *args, **kwargs)

    monkeypatch.setattr(Forward, "run", lambda *args: traces.append(None) or trace(*args))
    monkeypatch.setattr(trl.kernels.chunked_logprob, "_forward_tile", counted)
    dpo(sl.Mesh.simulated({"dp": 2}), tmp_path, 2, "no adapter", pairs=12).assert_same(expected)
    # In a step, two ranks run the model and the reference, each on two chosen and two rejected rows.
    assert traces and tokens[-5:] == [(4 * 15, len(traces))] * 5


@pytest.mark.parametrize("train", [sft, functools.partial(dpo, reference="no adapter")], ids=["sft", "dpo"])
def test_the_head_scores_only_labelled_tokens_as_on_a_gpu(train, tmp_path, monkeypatch):
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True)
    expected, tokens, fold = train(None, tmp_path, 4), [], trl.kernels.chunked_logprob._forward_tile

    def counted(tile, *args, **kwargs):
        tokens.append(len(tile))
        fold(tile, *args, **kwargs)

    monkeypatch.setattr(trl.kernels.chunked_logprob, "_forward_tile", counted)
    with sl.record() as log:
        train(sl.Mesh.simulated({"dp": 2}), tmp_path, 2).assert_same(expected)
    assert max(tokens[-2:]) < 2 * 15
    assert not [c for c in log.collectives if "evening out" in c.reason]
