"""Builds a tiny random model of an architecture, with batches on which it runs.

tiny = build("llava")
batch = tiny.batch(4)  # or tiny.batch(rows, length)
loss_of(tiny.model(**batch)).backward()
"""

import collections
import contextlib
import inspect
import traceback

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

import shardlang as sl
from tests.architectures.batches import MEDIA, ROWS, recipes
from tests.architectures.configs import tiny_configs

_TASKS = """
    IMAGE_TEXT_TO_TEXT MULTIMODAL_LM SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM CTC
    ZERO_SHOT_IMAGE_CLASSIFICATION IMAGE_CLASSIFICATION VIDEO_CLASSIFICATION AUDIO_CLASSIFICATION
"""
"""An architecture is built with the head for the first of these that it has, which computes a loss from labels."""
MOST_WEIGHTS = 8_000_000

Tiny = collections.namedtuple("Tiny", "model batch left_out")
"""`left_out` says why a model that also takes images or sound is given text alone."""


class NotBuilt(Exception):
    """The plain model does not run."""


def _classes():
    tables = {name: table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")}
    tasks = {f"MODEL_FOR_{task}_MAPPING_NAMES": task for task in _TASKS.split()}
    found = {}
    for table in dict.fromkeys([*tasks, "MODEL_MAPPING_NAMES", *(name for name in tables if name.startswith("MODEL"))]):
        for name, classes in tables.get(table, {}).items():
            found.setdefault(name, (classes if isinstance(classes, str) else classes[0], tasks.get(table, "")))
    # A model type such as clip_text_model is a part of the architecture in whose folder it lives.
    folders = {name: configuration_auto.model_type_to_module_name(name) for name in found}
    main = {folder for name, folder in folders.items() if name.replace("-", "_") == folder}
    return {n: found[n] for n in sorted(found) if n.replace("-", "_") in main or folders[n] not in main}


ARCHITECTURES = _classes()
"""The name of each architecture's model class, and its task."""


def build(name, layers=2, **changes):
    """A model in training mode, or in eval mode if training is random. `changes` are fields of its config."""
    class_name, task = ARCHITECTURES[name]
    errors = []
    for make_config in tiny_configs(name, layers, changes):
        with _noting(errors):
            model = _initialised(getattr(transformers, class_name), make_config())
            failed = []
            for batch in recipes(model, task, failed):
                with _noting(failed):
                    _choose_mode(model, batch(ROWS))
                    return Tiny(model, batch, _left_out(model, batch(1), failed))
            errors += failed or ["No batch is known for its arguments."]
    raise NotBuilt("\n".join(dict.fromkeys(errors)))


def _left_out(model, batch, errors):
    if MEDIA.isdisjoint(inspect.signature(model.forward).parameters) or not MEDIA.isdisjoint(batch):
        return ""
    return "\n".join(dict.fromkeys(errors)) or "No layout is known."


@contextlib.contextmanager
def _noting(errors):
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((f for f in reversed(frames) if "/models/" in f.filename), frames[-1])
        errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:200]} (at {frame.line})")


def _initialised(cls, config):
    sizes = []

    def count(module, name, parameter):
        sizes.append(parameter.numel())
        if sum(sizes) > MOST_WEIGHTS:
            raise NotBuilt(f"It is too large: {name} of a {type(module).__name__} is {list(parameter.shape)}.")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        model = cls(config)
    # A gate or a scale that starts at zero would hide the gradients behind it.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def _choose_mode(model, batch):
    if not _repeats(model.train(), batch) and not _repeats(model.eval(), batch):
        raise NotBuilt("Its results are random, also in eval mode.")


def _repeats(model, batch):
    """Whether the model gives the same loss twice. Its buffers are left as they were."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with torch.no_grad():
        state = torch.get_rng_state()
        first = loss_of(model(**batch))
        if not first.isfinite():
            raise NotBuilt(f"Its loss is {first}.")
        same = torch.get_rng_state().equal(state) or loss_of(model(**batch)).equal(first)
        for name, buffer in model.named_buffers():
            if name in before and before[name].shape == buffer.shape:
                buffer.copy_(before[name])
    return same


def results_of(output):
    """The whole floating-point tensors in a model's output, without its cache."""
    if isinstance(output, torch.Tensor):
        return [output.full() if isinstance(output, sl.Sharded) else output] if output.is_floating_point() else []
    items = output.values() if isinstance(output, dict) else output if isinstance(output, list | tuple) else ()
    return [tensor for item in items for tensor in results_of(item)]


def loss_of(output):
    """The model's own loss if it has one, and otherwise a weighted mean of all its results."""
    if (loss := getattr(output, "loss", None)) is not None:
        return results_of(loss)[0].mean()
    return sum((x.tanh().flatten() * torch.arange(x.numel()).cos()).mean() for x in results_of(output) if x.numel())
