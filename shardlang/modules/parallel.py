"""What `parallelize` leaves in a module: a `forward` that is traced, and the types of its weights.

Each submodule has its own `Part`, which refers to no other module. So a submodule can be called, copied, or moved
under a wrapper such as a LoRA layer, and keeps its types. The module's class is not changed.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
from torch import nn

from shardlang import compat
from shardlang.checkpoint.state_dicts import listed
from shardlang.eager.pieces import mark, plain_tensors_are_whole
from shardlang.errors import refuse
from shardlang.language.layout import Layout
from shardlang.language.types import Type
from shardlang.modules.forward import Forward, is_being_traced
from shardlang.modules.patterns import Boundary, type_for
from shardlang.modules.settings import Settings
from shardlang.modules.stages import Stage
from shardlang.modules.traced_call import TracedCall
from shardlang.modules.weights import Attribute, attributes, check_ties, one_type, saved_names, splits_of, tied, uses_of
from shardlang.runtime.blank import is_blank
from shardlang.runtime.sharded import Sharded
from shardlang.runtime.weight import Weight
from shardlang.tracing.builder import active

ON_PARALLELIZE: list[Callable[[nn.Module], None]] = []
"""Functions that adapt a library's modules. `parallelize` calls each on every submodule, and on its copies."""
BEFORE_TRACE: list[Callable[[nn.Module], None]] = []
"""Functions that are given a module as each trace of it begins, and may raise `Retrace`."""
TYPE_RULES: list[Callable[[nn.Module, Mapping[str, Type]], Mapping[str, Type]]] = []
"""Functions that are given a module and its weights' types by name, and derive types for others, such as adapters."""


class _Thread(threading.local):
    finish: Callable[[Any], Any] | None = None
    inputs: tuple[tuple[str, Type], ...] | None = None
    last_step: Callable[[Any], Any] | None = None


_thread = _Thread()


@contextlib.contextmanager
def called_by_a_library(
    finish: Callable[[Any], Any],
    inputs: Mapping[str, Type] | None = None,
    last_step: Callable[[Any], Any] | None = None,
) -> Iterator[None]:
    """Within this, parallel modules get arguments that `inputs` was not written for, as from `generate`.

    They take them as a submodule does, and each result passes through `finish`. If the library gives `inputs`, those
    replace the module's own, and the name "*" among them stands for every other argument. `last_step` gets each
    result before `finish`, while it is traced, and so becomes part of the call.
    """
    before = _thread.finish, _thread.inputs, _thread.last_step
    _thread.last_step = last_step
    _thread.finish, _thread.inputs = finish, None if inputs is None else tuple(inputs.items())
    try:
        with plain_tensors_are_whole(inputs is not None):
            yield
    finally:
        _thread.finish, _thread.inputs, _thread.last_step = before


class Part:
    """One submodule's share of a `parallelize`. It is stored as the method that `module(...)` runs."""

    __slots__ = ("_calls", "_filled", "_forward", "boundary", "module", "path", "remat", "settings", "stage", "types")

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        path: str,
        types: dict[str, Type],
        boundary: Boundary | None,
        remat: Any = None,
        stage: Stage | None = None,
    ) -> None:
        self.module, self.settings, self.boundary = module, settings, boundary
        self.remat = remat
        """Its policy, if it is checkpointed."""
        self.stage = stage
        """The stage that runs it, if it is a layer of a pipeline."""
        self.path = path
        """Its name in the module that `parallelize` was given."""
        self.types = types
        """The types of its own parameters and buffers, without the splits of `fsdp`."""
        self._forward: Any = None
        self._calls: dict[Any, TracedCall] = {}
        self._filled = False

    def install(self) -> None:
        earlier = part_of(self.module)
        self._forward = earlier and earlier._forward
        own = vars(self.module)
        own[compat.CALL] = self
        own["__reduce_ex__"] = types.MethodType(_reduce, self.module)
        own[compat.REPLICATE] = _refuse_data_parallel
        mark([*own[compat.PARAMETERS].values(), *own[compat.BUFFERS].values()], self.settings.piece_axes)
        # A container, such as a ModuleList, is never called.
        if type(self.module).forward is not nn.Module.forward or "forward" in vars(self.module):
            self._trace_forward()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.trace is None:
            self._trace_forward()
        return getattr(type(self.module), compat.CALL)(self.module, *args, **kwargs)

    def _trace_forward(self) -> None:
        """Wraps the module's `forward`, unless that has been done and no other has been assigned since."""
        module = self.module
        if self._forward is not None and vars(module).get("forward") is self._forward:
            return
        forward = module.forward
        if not isinstance(forward, types.MethodType) or forward.__self__ is not module:
            self._forward = functools.update_wrapper(functools.partial(_run, module, forward), forward, updated=())
        else:
            # Libraries wrap `forward.__func__`, and `deepcopy` binds that to the copy, so it must not hold the module.
            function = forward.__func__ if "forward" in vars(module) else _forward_of_class(forward.__func__)
            self._forward = types.MethodType(_traced(function), module)
        vars(module)["forward"] = self._forward

    def traced(self, forward: Callable[..., Any]) -> TracedCall:
        strict, inputs = not self.path and _thread.finish is None, _thread.inputs
        key = forward, strict, inputs, _thread.last_step
        if key not in self._calls:
            settings = self.settings if inputs is None else attrs.evolve(self.settings, inputs=dict(inputs))
            describe = functools.partial(_describe, self, settings)
            self._calls[key] = TracedCall(self.module, forward, describe, settings, True, strict, _thread.last_step)
        return self._calls[key]

    def untraced_forward(self) -> Callable[..., Any]:
        self._trace_forward()
        wrapped = self._forward.__wrapped__
        return types.MethodType(wrapped, self.module) if isinstance(self._forward, types.MethodType) else wrapped

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._filled and (names := unfilled(self.module)):
            advice = "Load it, with load_state_dict, sl.load_safetensors or sl.load_checkpoint, or initialise it."
            raise refuse(f"Nothing has been written into {listed(names)}, which came from the meta device.", advice)
        self._filled = True
        result = self.traced(forward)(args, kwargs)
        return result if _thread.finish is None or active.trace is not None else _thread.finish(result)

    def __getstate__(self) -> Any:
        return self.module, self.settings, self.path, self.types, self.boundary, self.remat, self.stage

    def __setstate__(self, state: Any) -> None:
        Part.__init__(self, *state)


def _reduce(module: nn.Module, protocol: int) -> Any:
    """The class's own reduction, with a step that binds a shallow copy's methods to the copy."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    make, arguments, state, *rest = reduced
    return _blank_copy, (make, arguments), {k: v for k, v in state.items() if k != "__reduce_ex__"}, *rest


def _blank_copy(make: Callable[..., nn.Module], arguments: Any) -> nn.Module:
    copied = make(*arguments)
    own = vars(copied)

    def set_state(state: Any) -> None:
        del own["__setstate__"]
        copied.__setstate__(state)
        own["__reduce_ex__"] = types.MethodType(_reduce, copied)
        # In a deep copy the part is the copy's own already, or is still being made.
        if (part := part_of(copied)) and (original := getattr(part, "module", copied)) is not copied:
            own[compat.CALL] = new = Part(copied, *part.__getstate__()[1:])
            for name, method in list(own.items()):
                if isinstance(method, types.MethodType) and method.__self__ is original:
                    own[name] = types.MethodType(method.__func__, copied)
                if name == "forward" and method is part._forward:
                    new._forward = own[name]
        # Pickling turns a method that was replaced into the class's own again.
        for adapt in ON_PARALLELIZE:
            adapt(copied)

    own["__setstate__"] = set_state
    return copied


def _refuse_data_parallel() -> None:
    advice = 'Take nn.DataParallel away, and split the batch with inputs= in sl.parallelize, as "<dp: S(0)>".'
    raise refuse("nn.DataParallel cannot replicate a parallel module.", advice)


def _forward_of_class(function: Callable[..., Any]) -> Callable[..., Any]:
    """Looks `forward` up in each trace, since the class may be patched, or exchanged by a parametrisation."""

    @functools.wraps(function, updated=())
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)

    return forward


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(module, types.MethodType(function, module), *args, **kwargs)

    return forward


def _run(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    part = part_of(module)
    if part is None or (active.trace is not None and is_being_traced(module)):
        return forward(*args, **kwargs)
    # `torch.compile` must not look into the tracer. `compile=True` compiles each rank's code instead.
    return (_run_uncompiled if compat.compiler_is_loaded() else Part.run)(part, forward, args, kwargs)


_run_uncompiled = compat.hide_from_compiler(Part.run)


def part_of(module: nn.Module) -> Part | None:
    part = vars(module).get(compat.CALL)
    return part if type(part) is Part else None


def is_parallel(module: nn.Module) -> bool:
    """Whether `parallelize` has been given this module, or a module inside it."""
    return any(map(part_of, module.modules()))


def settings_of(module: nn.Module) -> Settings:
    """The mesh, `types`, `inputs` and `fsdp` axes of a parallel module, or of the one that a wrapper holds."""
    part = next(filter(None, map(part_of, module.modules())), None) if isinstance(module, nn.Module) else None
    if part is None:
        raise refuse(f"This {type(module).__name__} is not a parallel module.", "Pass it to sl.parallelize first.")
    return part.settings


def unfilled(module: nn.Module) -> list[str]:
    """The names of the weights that came from the meta device, and have been neither loaded nor initialised."""
    return [group[0].name for group in tied(attributes(module)) if is_blank(group[0].tensor)]


def weights_of(module: nn.Module) -> list[Weight]:
    """Each parameter and buffer once, with its keys in the state dict. One that was added later is a plain tensor."""
    saved, weights = saved_names(module), []
    for group in tied(attributes(module)):
        value, saved_as = group[0].tensor, saved.get(id(group[0].tensor), [])
        names = tuple(dict.fromkeys([*(a.name for a in group), *saved_as]))
        weights.append(Weight(names, value, (), group[0].is_buffer, tuple(saved_as), is_blank(value)))
    return weights


def recorded_type(attribute: Attribute) -> Type | None:
    """The type that an earlier `parallelize` gave to this attribute."""
    part = part_of(attribute.owner)
    return part.types.get(attribute.key) if part else None


def derived_types(module: nn.Module, known: Mapping[str, Type]) -> dict[str, Type]:
    return {name: wanted for rule in TYPE_RULES for name, wanted in rule(module, known).items()}


def _describe(part: Part, settings: Settings) -> Forward:
    """The module as it is now, with any weights and submodules that have been added or replaced."""
    module = part.module
    for check in BEFORE_TRACE:
        check(module)
    found, weights = list(attributes(module)), []
    check_ties(found)
    recorded = {a.name: wanted for a in found if (wanted := recorded_type(a)) is not None}
    added = {a.name: f"{part.path}.{a.name}".lstrip(".") for a in found if a.name not in recorded}
    matched = {name: wanted for name, path in added.items() if (wanted := type_for(path, settings.types)) is not None}
    # A pattern such as "*.q_proj.*" was written for the layer, and not for the adapters that it has gained since.
    known = matched | derived_types(module, matched | recorded) | recorded
    for group in tied(found):
        first, names = group[0], tuple(a.name for a in group)
        value, wanted = first.tensor, one_type(names, {n: known[n] for n in names if known.get(n)})
        layout = (
            value.spec.layout if isinstance(value, Sharded) else Layout.whole(settings.mesh.backend.shape, value.ndim)
        )
        if not any(name in known for name in names):
            # The user has sharded this one.
            wanted = Type(e for e in splits_of(layout.type).entries if e[0].casefold() not in settings.fsdp)
        uses = () if first.is_buffer else uses_of(layout, wanted or Type(), settings.fsdp, settings.batch_axes)
        weights.append(Weight(names, value, uses, first.is_buffer, (), False))
    parts = {path: each for path, submodule in module.named_modules() if (each := part_of(submodule))}
    boundaries = {path: each.boundary for path, each in parts.items() if each.boundary}
    remat = {each.module: each.remat for each in parts.values() if each.remat is not None}
    stages = {each.module: each.stage for each in parts.values() if each.stage}
    return Forward(module, weights, boundaries, settings.param_dtype, remat, stages)
