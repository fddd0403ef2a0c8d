"""Lets `generate` run on a parallel model as it is.

The logits of each step are gathered, so the search runs on plain tensors, and gives what it gives on one device.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from shardlang.api.broadcast import broadcast_
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.modules.parallel import called_by_a_library, settings_of
from shardlang.modules.settings import Settings
from shardlang.runtime.random import default_generator
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.spec import Spec
from shardlang.tracing.retyping import convert
from shardlang.tracing.tracer import Tracer


def adapt_generate(module: nn.Module) -> None:
    """Wraps the `generate` of a transformers model. Any other module is left as it is."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    is_adapted = getattr(vars(module).get("get_compiled_call"), "__func__", None) is get_compiled_call
    if is_adapted or not isinstance(module, mixin):
        return
    inner = module.generate
    bound = isinstance(inner, types.MethodType) and inner.__self__ is module

    @functools.wraps(inner.__func__ if bound else type(module).generate)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _generate(model, types.MethodType(function, model) if bound else function, args, kwargs)

    function = inner.__func__ if bound else inner
    vars(module)["generate"] = types.MethodType(generate, module)
    vars(module)["get_compiled_call"] = types.MethodType(get_compiled_call, module)


def get_compiled_call(model: nn.Module, *_: Any) -> Any:
    """On a GPU, `generate` would put a model with a static cache under `torch.compile`. This one is traced already."""
    return model.__call__


def _generate(model: Any, generate: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    settings = settings_of(model)
    args = [_plain(x) for x in args]
    kwargs = {name: _plain(x) for name, x in kwargs.items()}
    grid, on_ranks = settings.mesh.backend.shape, settings.mesh.backend.kind == "distributed"
    if on_ranks and _shares_weights(model, grid.real(settings.varying_axes)):
        # A rank whose prompts are finished must still send the others its share of the weights.
        kwargs.setdefault("synced_gpus", True)
    sampling = on_ranks and _samples(model, args, kwargs)
    with (
        called_by_a_library(_with_plain_logits, last_step=_with_whole_logits),
        _one_generator(settings) if sampling else contextlib.nullcontext(),
    ):
        return generate(*args, **kwargs)


def _shares_weights(model: nn.Module, axes: Any) -> bool:
    return any(isinstance(p, Sharded) and p.spec.layout.kind(axis) == "S" for axis in axes for p in model.parameters())


def _samples(model: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config)
    answers = (kwargs.get("do_sample"), *(getattr(config, "do_sample", None) for config in configs))
    return next((answer for answer in answers if answer is not None), False) or "custom_generate" in kwargs


def _plain(x: Any) -> Any:
    """The whole of a `Sharded`, or along `V` axes this process's piece."""
    if not isinstance(x, Sharded):
        return x
    layout, backend = x.spec.layout, x.spec.backend
    if len(x.shards) > 1 and (varying := layout.mesh.real(layout.axes("V"))):
        what = f"generate cannot take a value that is {layout.type_on(varying)} on a simulated mesh."
        raise refuse(what, "Pass all the prompts as one plain tensor.")
    return backend.fan_in(x.in_layout(layout.with_kind(layout.axes("SPRA"), "I")).shards)


def _with_whole_logits(result: Any) -> Any:
    """Gathers them in the trace. Outside it, the ranks would check each other before every token's all-gather."""
    if isinstance(logits := getattr(result, "logits", None), Tracer):
        trace, layout = logits.builder, logits.sharding
        trace.source = trace.origins[logits.value]
        whole = convert(trace, logits.value, layout.with_kind(layout.axes("SPA"), "I"), "the logits for generate")
        result.logits = Tracer.of(trace, whole)
    return result


def _with_plain_logits(result: Any) -> Any:
    if isinstance(getattr(result, "logits", None), Sharded):
        result.logits = _plain(result.logits)
    return result


@contextlib.contextmanager
def _one_generator(settings: Settings) -> Iterator[None]:
    """Gives the ranks that share a batch the random state of the first of them.

    A process whose state was another gets its own back afterwards, so differently seeded processes stay different.
    """
    mesh, generator = settings.mesh, default_generator(settings.mesh.device)
    own = generator.get_state()
    state = own.to(mesh.device, copy=True)
    layout = Layout.whole(mesh.backend.shape, 1).with_kind(settings.varying_axes, "V")
    spec = Spec.of(mesh.backend, layout, [tuple(state.shape)], state.dtype, state.device)
    broadcast_(Sharded(mesh, spec, [state]), mesh=mesh)
    generator.set_state(shared := state.cpu())
    try:
        yield
    finally:
        if not shared.equal(own):
            generator.set_state(own)
