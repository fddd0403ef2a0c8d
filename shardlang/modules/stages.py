"""Implements `pipeline=`: assigns a module's layers to stages, and adds hooks that send activations to them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from shardlang.errors import nearest_names, refuse
from shardlang.language.placement import Placement
from shardlang.language.types import Type
from shardlang.modules.patterns import called_submodules
from shardlang.modules.weights import attributes, tied
from shardlang.runtime.mesh import Mesh
from shardlang.tracing.builder import Trace
from shardlang.tracing.retyping import note_axes
from shardlang.tracing.tracer import Tracer

_EXAMPLE = 'It reads like pipeline="pp", pipeline={"pp": 8} or pipeline={"pp": ["model.layers.5", "model.layers.11"]}.'
_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@attrs.frozen
class Stage:
    """A stage of the pipeline along `axis`, which has `ways` ranks."""

    axis: str
    number: int
    ways: int

    @property
    def type(self) -> Type:
        return Type([(self.axis, Placement.at(self.number, self.ways))])


def place_on_stages(module: nn.Module, pipeline: Any, mesh: Mesh) -> tuple[dict[str, Stage], dict[nn.Module, Stage]]:
    """The stage that stores each weight, by its name, and the stage that runs each layer.

    Submodules are taken in the order in which they were registered. A tied weight is stored at its first stage.
    A buffer that belongs to no layer and to no parameter, such as a rotary table, stays on every stage.
    """
    if pipeline is None:
        return {}, {}
    axis, cuts = _parsed(pipeline)
    ways = mesh.shape.get(mesh.backend.shape.find(axis) or "", 1)
    paths = [path for path, _ in module.named_modules(remove_duplicate=False)]
    count = ways if cuts is None else cuts if isinstance(cuts, int) else len(cuts) + 1
    if count % ways or count < 1:
        what = (
            f"This makes {count} stage{'s' * (count != 1)}, and each of the {ways} ranks along {axis!r} needs as many."
        )
        raise refuse(
            what, f"Name the first submodule of each stage but the first: {ways - 1}, or {2 * ways - 1}, and so on."
        )
    layers = _layers(module, count if not isinstance(cuts, list) and ways > 1 else 0)
    starts = (
        _checked(module, cuts, paths) if isinstance(cuts, list) else _balanced(module, layers, count if ways > 1 else 1)
    )
    numbers = itertools.accumulate(path in starts and ways > 1 for path in paths)
    stages = {path: Stage(axis, int(number), ways) for path, number in zip(paths, numbers)}
    # If a stage begins inside a layer, hook the submodule at which it begins, and not the layer.
    anchors = [path for path in layers if not any(start.startswith(f"{path}.") for start in starts)] + starts
    inside = tuple(f"{path}." for path in layers + starts)
    stored: dict[str, Stage] = {}
    for group in tied(attributes(module)):
        first = group[0]
        if not first.is_buffer or first.name.startswith(inside) or any(True for _ in first.owner.parameters(False)):
            stored |= dict.fromkeys((a.name for a in group), stages[first.name.rpartition(".")[0]])
    return stored, {module.get_submodule(path): stages[path] for path in reversed(anchors)}


def _parsed(pipeline: Any) -> tuple[str, int | list[str] | None]:
    single = isinstance(pipeline, Mapping) and len(pipeline) == 1
    axis, cuts = next(iter(pipeline.items())) if single else (pipeline, None)
    cuts = cuts.replace(",", " ").split() if isinstance(cuts, str) else cuts
    is_names = isinstance(cuts, list | tuple) and all(isinstance(name, str) for name in cuts)
    if not (isinstance(axis, str) and axis.strip().isidentifier() and (is_names or type(cuts) in (int, type(None)))):
        raise refuse(f"pipeline names one mesh axis, but is {pipeline!r}.", _EXAMPLE)
    return axis.strip(), [name.strip() for name in cuts] if is_names else cuts  # type: ignore[union-attr]


def _checked(module: nn.Module, starts: list[str], paths: Sequence[str]) -> list[str]:
    """Validates the names at which stages begin. A container is never called, so its first element replaces it."""
    called, found = set(called_submodules(module)), list[str]()
    for name in starts:
        first = next((p for p in paths if name and p in called and f"{p}.".startswith(f"{name}.")), None)
        if first is None:
            what = f"pipeline names {name!r}, which is no submodule of {type(module).__name__}."
            raise refuse(what, nearest_names(name, filter(None, paths)))
        if found and paths.index(first) <= paths.index(found[-1]):
            what = f"pipeline names {name!r} after {found[-1]!r}, but it does not come later in the module."
            raise refuse(what, "Name each submodule once, in the order of module.named_modules().")
        found.append(first)
    return found


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _layers(module: nn.Module, fewest: int) -> list[str]:
    """The paths of the layers: the elements of the outermost module lists.

    While there are fewer than `fewest`, the largest layer is replaced by its children.
    """

    def parts(path: str) -> list[str]:
        children = module.get_submodule(path).named_children()
        return [f"{path}.{name}".lstrip(".") for name, child in children if _size(child)]

    def elements(path: str) -> list[str]:
        is_list = isinstance(module.get_submodule(path), _LISTS)
        return [each for part in parts(path) for each in ([part] if is_list and part in called else elements(part))]

    called = set(called_submodules(module))
    layers = elements("")
    if len(layers) < fewest:
        layers = [""]
    while len(layers) < fewest or not called.issuperset(filter(None, layers)):
        if not (whole := [path for path in layers if parts(path)]):
            what = f"{type(module).__name__} has only {len(layers)} submodules with parameters, for {fewest} stages."
            raise refuse(what, "Use fewer stages.")
        largest = max(whole, key=lambda path: (path not in called, _size(module.get_submodule(path))))
        layers[layers.index(largest) : layers.index(largest) + 1] = parts(largest)
    return layers


def _balanced(module: nn.Module, layers: Sequence[str], count: int) -> list[str]:
    """The first layer of each stage but the first, balancing parameter counts. A tied weight counts at each use."""
    total, before = 0, {}
    for path, submodule in module.named_modules(remove_duplicate=False):
        before[path], total = total, total + sum(p.numel() for p in submodule.parameters(recurse=False))
    marks = [0, *(before[path] for path in layers[1:]), total]
    # Dynamic programming. Maps the end of the stages so far to their least sum of squared sizes, and their ends.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for stage in range(count):
        best = {
            end: min(
                (cost + (marks[end] - marks[at]) ** 2, (*ends, end)) for at, (cost, ends) in best.items() if at < end
            )
            for end in range(stage + 1, len(marks))
        }
    return [layers[end] for end in best[len(marks) - 1][1][:-1]]


class StageInForce:
    """Tracks the current stage while a module is traced: the latest stage of any layer entered so far."""

    def __init__(self, trace: Trace, layers: Mapping[nn.Module, Stage], typed: Callable[..., Tracer]) -> None:
        self._trace, self._layers, self._typed = trace, layers, typed
        self._stage = min(layers.values(), key=lambda stage: stage.number, default=None)
        self._in_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}

    def weight(self, x: Tracer, stored: Any, name: str) -> Tracer:
        """Sends a weight to the current stage, before it is gathered. A layer's weight never goes to an earlier one."""
        return self._moved(x, f"the weight {name}", backward=id(stored) not in self._in_layers)

    def _moved(self, x: Any, subject: str, backward: bool = False) -> Any:
        """Sends a tensor, or a tuple of them, to the current stage.

        Lists and dicts are left alone, because the layer may mutate them. The ops that read their tensors send those.
        """
        if type(x) is tuple:
            return tuple(self._moved(each, subject) for each in x)
        stage = self._stage
        if stage is None or not isinstance(x, Tracer):
            return x
        at = x.sharding.stages.get(self._trace.mesh.find(stage.axis) or "", stage.number)
        return (
            self._typed(self._trace, x, stage.type, subject)
            if at < stage.number or (backward and at > stage.number)
            else x
        )

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        self._stage = max(self._layers[layer], self._stage or self._layers[layer], key=lambda stage: stage.number)
        note_axes(self._trace, self._stage.type)
        # Send a repeated argument once, because attention modules test `query is key`.
        moved: dict[int, Any] = {}
        for x in (*args, *kwargs.values()):
            moved[id(x)] = moved[id(x)] if id(x) in moved else self._moved(x, f"the input of {name}")
        return tuple(moved[id(x)] for x in args), {key: moved[id(x)] for key, x in kwargs.items()}

    @contextlib.contextmanager
    def hooked(self, module: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, layer in module.named_modules() if self._layers else ():
                if layer in self._layers:
                    hook = functools.partial(self._enter, name)
                    hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            yield
