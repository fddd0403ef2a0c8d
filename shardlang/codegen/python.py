"""Writes one rank's program as straight-line Python on plain local tensors.

The source contains only numbers and generated names. Any other object, including a user's string, is passed in as a
global variable.
"""

from __future__ import annotations

import collections
import functools
import keyword
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch

from shardlang import compat
from shardlang.codegen.bindings import binding
from shardlang.codegen.call_binding import CallBinding, EagerCallMaker, Maker, Phase, SizedBucket, StepMaker
from shardlang.codegen.profiler_ranges import open_ranges, range_changes
from shardlang.communication import autograd_functions
from shardlang.communication.backend import Backend
from shardlang.communication.local_transfer import LocalTransfer
from shardlang.communication.regather import RELEASES, Tape
from shardlang.communication.remat import Checkpoint
from shardlang.communication.selective import keeping
from shardlang.errors import Source
from shardlang.graph import source_map
from shardlang.graph.eager_ops import EagerOp
from shardlang.graph.flow import gradient_sources
from shardlang.graph.linears import DeferredLinear, WeightGradient
from shardlang.graph.nodes import Finish, Graph, Node, Op, Ref, Regather, Release, Reshard, ReshardGroup, Start, Value
from shardlang.graph.per_rank import Extent, HeldRanges, PerRank, Position
from shardlang.graph.profiler_ranges import ranges_of
from shardlang.graph.regions import Entry, Region, is_kept, with_regions
from shardlang.language.mesh_shape import Coords
from shardlang.language.sizes import Size, Template, resolved, sizes_in
from shardlang.planning.alias_analysis import is_opaque
from shardlang.planning.ordering import relabels, stored_values
from shardlang.planning.schedule import Scheduled, starts_regathers
from shardlang.planning.selective import needed_again

if TYPE_CHECKING:
    from shardlang.codegen.opaque_calls import OpaqueCalls

_FROM = "  # from "
"""Until the source is complete, a line ends in this and its index in `_Writer.origins`."""


@attrs.frozen
class Code:
    """One rank's generated source, with the objects that it refers to."""

    source: str
    entry: str
    names: Mapping[str, Any]
    """The global variables of the source that are the same at all sizes."""
    makers: Mapping[str, Maker]
    """How to make the others: symbols, steps, and what else depends on sizes."""
    regions: Mapping[str, tuple[str, tuple[bool, ...], bool]]
    """By name, each checkpoint's function, which of its outputs have a gradient, and whether it is selective."""
    opaque: Mapping[str, tuple[Value, ...]]
    """Maps each function that `torch.compile` must not trace to its results."""
    hoisted: tuple[str, ...]
    """The names of the values that the function `constants` returns."""
    hoisted_by_size: tuple[str, ...]
    """The same for `constants_by_size`, which runs once for each set of sizes."""
    lines: tuple[tuple[int, Source], ...]
    """The user's line behind each line of the source that has one, by its number."""

    def constants(self) -> dict[str, torch.Tensor]:
        """The tensors that the source refers to, some of which are computed now."""
        given = {name: value for name, value in self.names.items() if isinstance(value, torch.Tensor)}
        return given | dict(zip(self.hoisted, self.executed({})["constants"]() if self.hoisted else ()))

    def bound(self, binding: CallBinding, constants: Mapping[str, Any]) -> dict[str, Any]:
        """`constants`, with the global variables that the source needs to run at one set of sizes."""
        made = {**constants, **{name: make(binding) for name, make in self.makers.items()}}
        if self.hoisted_by_size:
            with compat.plain_eager():
                made.update(zip(self.hoisted_by_size, self.executed(made)["constants_by_size"]()))
        return made

    def function(
        self, backend: Backend, constants: Mapping[str, Any], hidden: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """Builds the rank's function, which maps `(rng, *local_inputs)` to the local outputs.

        `constants` are the `bound` ones. Under `torch.compile`, `hidden` replaces the `opaque` functions.
        """
        scope = self.executed(constants)
        scope |= hidden or {}
        for name, (region, flags, selective) in self.regions.items():
            scope[name] = Checkpoint(backend, scope[region], flags, selective)
        return scope[self.entry]

    @functools.cached_property
    def _compiled(self) -> source_map.SourceMap:
        return source_map.compiled(self.source, self.lines)

    def executed(self, constants: Mapping[str, Any]) -> dict[str, Any]:
        """The global variables of the source, with its functions among them."""
        scope = {**self.names, **constants, "__source_map__": self._compiled}
        exec(self._compiled.code, scope)
        return scope


class _EmptyShardOp(torch.autograd.Function):
    """Replaces an op on an empty shard, which a kernel may reject. It keeps the autograd graph connected."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in inputs]
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.inputs)


def generate(
    graph: Graph,
    backend: Backend,
    coords: Coords,
    name: str = "program",
    opaque_calls: OpaqueCalls | None = None,
    hooked: bool = False,
) -> Code:
    """Generates the code of the rank at `coords`. With `opaque_calls`, the code is meant for `torch.compile`.

    If it is `hooked`, each place that communicates gets a step of its own.
    """
    writer = _Writer(backend, coords, gradient_sources(graph), hooked and coords is backend.coords[0])
    fixed, sized = _by_dependence_on_sizes(graph.constants)
    if opaque_calls:
        graph, sized = attrs.evolve(graph, nodes=(*sized, *graph.nodes)), []
    names = writer.hoisted("constants", fixed, (), [*sized, *graph.nodes])
    sized_names = writer.hoisted("constants_by_size", sized, names, graph.nodes)
    writer.opaque_calls = opaque_calls
    # The compiler fuses ops across ranges, and simulated ranks take turns, so only the first one's could nest.
    if not opaque_calls and coords is backend.coords[0] and any(ranges_of(node.source) for node in graph.nodes):
        writer.stored = stored_values(graph)
    entry = writer.function(name, graph.inputs, with_regions(graph), graph.outputs, names + sized_names)
    parts = [line.partition(_FROM) for line in "\n".join(writer.functions).split("\n")]
    lines = tuple((number, writer.origins[int(origin)]) for number, (*_, origin) in enumerate(parts, 1) if origin)
    source = "\n".join(code for code, _, _ in parts)
    return Code(
        source, entry, writer.constants, writer.makers, writer.regions, writer.opaque, names, sized_names, lines
    )


def _by_dependence_on_sizes(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes whose results are the same at all sizes, and the others."""
    fixed, sized, varying = list[Node](), list[Node](), set[Value]()
    for node in nodes:
        if varying.isdisjoint(node.inputs) and not any(type(resolved(n)) is Size for n in sizes_in(node)):
            fixed.append(node)
        else:
            sized.append(node)
            varying.update(node.outputs)
    return fixed, sized


def _at_sizes(make: Callable[..., Any], args: Template[Any], binding: CallBinding) -> Any:
    return make(*args.at(binding.values))


def _on_rank(coords: Coords, device: torch.device, arg: PerRank) -> Any:
    with compat.plain_eager():
        found = arg.at(coords)
        return found.to(device) if isinstance(found, torch.Tensor) else found


def _tuple(names: Sequence[str]) -> str:
    return ", ".join(names) + "," * (len(names) == 1)


class _Writer:
    def __init__(self, backend: Backend, coords: Coords, sources: Mapping[Value, int], hooked: bool) -> None:
        self.backend, self.coords, self.sources, self.hooked = backend, coords, sources, hooked
        self.bucket = functools.cache(lambda transfers, spare: SizedBucket(transfers, coords, spare))
        self.constants: dict[str, Any] = {}
        self.makers: dict[str, Maker] = {}
        self.functions: list[str] = []
        self.regions: dict[str, tuple[str, tuple[bool, ...], bool]] = {}
        self.needed: set[Value] | None = None
        """Within a selective checkpoint, the values that its recomputation reads."""
        self.slots = 0
        self.opaque_calls: OpaqueCalls | None = None
        self.opaque: dict[str, tuple[Value, ...]] = {}
        self.names: dict[Value, str] = {}
        self.known: dict[Any, str] = {}
        self.arguments: list[Any] = []
        """Kept alive, since keys of `known` hold their `id`s."""
        self.counts: dict[str, int] = {}
        self.draws: collections.Counter[tuple[str, ...]] = collections.Counter()
        self.origins: list[Source] = []
        self.stored: set[Value] | None = None
        """The graph's `stored_values`, if the code is to open the user's profiler ranges."""

    def located(self, line: str, entry: Entry) -> str:
        """Notes the user's line behind a line of the source. A checkpoint's own lines have theirs."""
        if isinstance(entry, Region):
            return line
        self.origins.append(entry.source)
        return f"{line}{_FROM}{len(self.origins) - 1}"

    def range_lines(self, entries: Sequence[Entry]) -> dict[int, list[str]]:
        """The lines that open and close profiler ranges, by the index of the entry that they precede."""
        in_region = any(not isinstance(entry, Region) and entry.region for entry in entries)
        changes = {} if self.stored is None else range_changes(entries, self.stored, in_region)
        lines = {i: [f"if ranges: ranges.become({self.held('names', ranges)})"] for i, ranges in changes.items()}
        if lines:
            lines[min(lines)].insert(0, f"ranges = {self.held('open_ranges', open_ranges)}()")
        return lines

    def fresh(self, hint: str) -> str:
        """An unused Python identifier that resembles `hint`."""
        hint = re.sub(r"[^a-zA-Z0-9]+", "_", hint).strip("_")
        if (
            keyword.iskeyword(hint)
            or not re.fullmatch(r"[a-zA-Z]\w*", hint)
            or re.fullmatch(r"v\d*|[sc]\d+|rng|tape|ranges|kept|constants(_by_size)?|.*_\d+", hint)
        ):
            hint = f"fn_{hint}_"
        self.counts[hint] = self.counts.get(hint, 0) + 1
        return hint if self.counts[hint] == 1 else f"{hint}_{self.counts[hint]}"

    def constant(self, hint: str, key: Any, make: Callable[..., Any], *args: Any) -> str:
        """The name of a global variable that holds `make(*args)`, with a number for each symbolic size in `args`."""
        if key not in self.known:
            name = self.known[key] = self.fresh(hint)
            self.arguments.append(args)
            template = Template(Template(args).map(resolved))
            if template.sizes:
                self.makers[name] = functools.partial(_at_sizes, make, template)
            else:
                self.constants[name] = make(*template.thing)
        return self.known[key]

    def size(self, size: Size) -> str:
        """A symbolic size as an expression. Its symbols are global variables."""
        for name, value in size.env.names_in(size.polynomial).items():
            self.makers[name] = lambda binding, value=value: value(binding.values)  # type: ignore[misc]
        return size.text

    def held(self, hint: str, value: Any) -> str:
        """The name of a global variable of the source that holds `value`."""
        return self.constant(hint, id(value), lambda value: value, value)

    def bind(self, values: Sequence[Value]) -> list[str]:
        """The variable names of `values`. Those that have none yet are given one."""
        for value in values:
            self.names.setdefault(value, f"v{len(self.names)}")
        return [self.names[value] for value in values]

    def hoisted(
        self, name: str, nodes: Sequence[Node], given: Sequence[str], readers: Sequence[Node]
    ) -> tuple[str, ...]:
        """Writes a function that runs `nodes`, if `readers` need any result. Returns the names of those results."""
        read = {value for node in readers for value in node.inputs}
        if not (outputs := [value for node in nodes for value in node.outputs if value in read]):
            return ()
        lines = self.body(nodes, given, outputs)
        names = tuple(dict.fromkeys(self.bind(outputs)))
        self.functions.append("\n".join([f"def {name}():", *lines, f"    return ({_tuple(names)})", ""]))
        return names

    def function(
        self,
        name: str,
        inputs: Sequence[Value],
        entries: Sequence[Entry],
        outputs: Sequence[Value],
        hoisted: Sequence[str] = (),
        first: Sequence[str] = (),
    ) -> str:
        name = self.fresh(name)
        parameters = ["rng", *["kept"] * (self.needed is not None), *self.bind(inputs)]
        lines = [f"def {name}({', '.join(parameters)}):"]
        # A rank's code is a generator even if it has nothing to yield.
        lines += ["    yield from ()"] * self.backend.lock_step
        lines += [f"    {line}" for line in first]
        lines += self.body(entries, [*self.bind(inputs), *hoisted], outputs)
        self.functions.append("\n".join([*lines, f"    return ({_tuple(self.bind(outputs))})", ""]))
        return name

    def body(self, entries: Sequence[Entry], given: Sequence[str], outputs: Sequence[Value]) -> list[str]:
        """The lines that run `entries`. Each intermediate value is deleted after its last use."""
        taped = any(isinstance(entry, Release) for entry in entries)
        statements = [(self.statement(entry), entry) for entry in entries]
        last_use = {
            self.names[v]: i for i, (s, entry) in enumerate(statements) if s for v in entry.outputs + entry.inputs
        }
        dead: dict[int, list[str]] = {}
        for variable in last_use.keys() - {*given, *self.bind(outputs)}:
            dead.setdefault(last_use[variable], []).append(variable)
        lines = [f"tape = {self.held('Tape', Tape)}()"] if taped else []
        range_lines = self.range_lines(entries)
        for index, (statement, entry) in enumerate(statements):
            lines += range_lines.get(index, ())
            if not statement:
                continue
            if taped and starts_regathers(entry):
                marked = [value for value in entry.outputs if value.requires_grad]
                statement += f"; tape.mark({', '.join(self.bind(marked if isinstance(entry, Op) else marked[:1]))})"
            if index in dead:
                statement += f"; del {', '.join(sorted(dead[index]))}"
            contexts = ["tape.reading"] * entry.rereads * taped
            if statement.startswith("with "):
                context, _, statement = statement.removeprefix("with ").partition(": ")
                contexts.append(context)
            lines.append(self.located(f"with {', '.join(contexts)}: {statement}" if contexts else statement, entry))
        return [f"    {line}" for line in (*lines, *range_lines.get(len(entries), ()))]

    def statement(self, entry: Entry) -> str:
        if isinstance(entry, Region):
            return self.region(entry)
        if isinstance(entry, Regather):
            return f"tape.gather_here({self.names[entry.inputs[0]]})"
        if isinstance(entry, Release):
            return f"{self.step(entry)}; tape.free_here({self.names[entry.outputs[0]]})"
        if relabels(entry):
            self.names[entry.outputs[0]] = self.names[entry.inputs[0]]
            return ""
        if isinstance(entry, Reshard | ReshardGroup):
            return self.step(entry)
        if isinstance(entry, EagerOp):
            return self.eager_op(entry)
        assert isinstance(entry, Op)
        user_defined = is_opaque(entry) and not isinstance(entry.target, compat.OpOverload)
        hidden = entry.random or user_defined or getattr(entry.target, "runs_eagerly", False)
        if self.opaque_calls and hidden:
            return self.opaque_op(entry)
        if self.opaque_calls and type(entry) is WeightGradient:
            return self.op(entry, self.held("opaque_calls", self.opaque_calls))
        if self.needed is None or not is_kept(entry):
            return self.op(entry)
        # `kept_op` cuts an op off from the nodes around it, and this one hands its factors to one of those.
        return (
            self.op(entry, f"slot={self.slot(entry.outputs)}") if type(entry) is DeferredLinear else self.kept_op(entry)
        )

    def call(self, step: str, arguments: str) -> str:
        return f"yield {step}, {arguments}" if self.backend.lock_step else f"{step}({arguments})"

    def connected(self, inputs: Sequence[Value], reached: Sequence[Value]) -> list[str]:
        """The argument names for one autograd node, with `.detach()` on those that get no gradient.

        Without it, backward would still visit the nodes that produced them.
        """
        cut = [value.requires_grad and not (self.sources[value] and value in reached) for value in inputs]
        return [name + ".detach()" * flag for name, flag in zip(self.bind(inputs), cut)]

    def region(self, region: Region) -> str:
        # Two inputs may share one variable in the caller, but each needs its own parameter in the region's function.
        arguments, outer = self.connected(region.inputs, region.inputs), dict(self.names)
        self.names = {value: f"v{index}" for index, value in enumerate(region.inputs)}
        own = _tuple(self.bind(region.inputs))
        first = [f"{own} = {self.held('fresh', self.opaque_calls.fresh)}({own})"] if self.opaque_calls else []
        selective = any(map(is_kept, region.nodes))
        self.needed = needed_again(region) if selective else None
        function = self.function("region", region.inputs, region.nodes, region.outputs, first=first)
        self.names, self.needed = outer, None
        constant = self.fresh("checkpoint")
        self.regions[constant] = (function, tuple(value.requires_grad for value in region.outputs), selective)
        return f"{_tuple(self.bind(region.outputs))} = {self.call(constant, '(' + _tuple(['rng', *arguments]) + ')')}"

    def step(self, node: Reshard | ReshardGroup) -> str:
        transfers, spare = tuple(part.transfer for part in node.parts), node.parts[0].spare
        # torch.compile assumes that a custom op does not mutate its inputs, so never reduce in place.
        spare = (False, False) if self.opaque_calls else spare
        first, differentiable = transfers[0], node.outputs[0].requires_grad
        hint = f"{first.action if first.action != 'none' else 'backward_' + first.dual.action}_{'_'.join(first.group)}"
        arguments, results = ", ".join(self.bind(node.inputs)), _tuple(self.bind(node.outputs))
        if isinstance(node, Reshard) and not (differentiable or first.communicates or self.opaque_calls):
            local = self.constant(hint, first, lambda transfer: LocalTransfer(transfer, self.coords).local, first)
            return f"{self.names[node.outputs[0]]} = {local}({arguments})"
        function = autograd_functions.whole if differentiable else autograd_functions.forward_only
        if isinstance(node, Start | Finish):
            function = autograd_functions.start if isinstance(node, Start) else autograd_functions.finish
            hint = f"{function.__name__}_{hint}"
        if isinstance(node, Release):
            function, hint = RELEASES[node.once], "release"
        if self.needed is not None and is_kept(node) and not isinstance(node, Finish):
            function, arguments = keeping(function), f"{self.slot([p.outputs[0] for p in node.parts])}, {arguments}"

        def phase(spare: bool, *when: str) -> Phase:
            call = Scheduled(node.parts, *when)
            return Phase(call, self.bucket(tuple(call.transfers), spare))

        place = self.hooked and (node.parts[0].source, node.parts[0].reason, node.parts[0].region)
        if (key := (function, transfers, differentiable, spare, place)) not in self.known:
            forward = phase(spare[0], *(("backward", "gathered again") if isinstance(node, Release) else ("forward",)))
            backward = phase(spare[1], "backward", "gradient") if differentiable else None
            self.known[key] = self.fresh(hint)
            self.makers[self.known[key]] = StepMaker(self.backend, self.hidden(function), forward, backward)
        return f"{results} = {self.call(self.known[key], arguments)}"

    def hidden(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.opaque_calls.step(function) if self.opaque_calls else function

    def slot(self, results: Sequence[Value]) -> str:
        """The place where a selective checkpoint keeps a node's results."""
        self.slots += 1
        return f"kept.slot({self.slots}, {', '.join(str(value in (self.needed or ())) for value in results)})"

    def kept_op(self, node: Op) -> str:
        name, arguments = self.op_function(node, "kept")
        flags = tuple(value.requires_grad for value in dict.fromkeys(node.inputs))
        return f"{_tuple(self.bind(node.outputs))} = {self.slot(node.outputs)}.op({name}, {flags}, {arguments})"

    def op_function(self, node: Op, prefix: str) -> tuple[str, str]:
        """Writes a function that runs one op. Returns its name, and the arguments of a call."""
        name, inputs = self.fresh(f"{prefix}_{node.name}"), list(dict.fromkeys(node.inputs))
        arguments = self.connected(inputs, [node.inputs[index] for own in node.reaches for index in own])
        outer, self.names = self.names, {value: f"v{index}" for index, value in enumerate(inputs)}
        header = f"def {name}({', '.join(['rng', *self.bind(inputs)])}):"
        line = self.located(self.op(node), node)
        self.functions.append(f"{header}\n    {line}\n    return ({_tuple(self.bind(node.outputs))})\n")
        self.names = outer
        return name, ", ".join(["rng", *arguments])

    def eager_op(self, node: EagerOp) -> str:
        name, draw = self.fresh(node.name), None
        if node.random:
            self.draws[node.outputs[0].layout.axes("V")] += 1
            method, arguments = self.stream(node)
            draw = operator.methodcaller(method, *arguments, node.outputs[0].device)
        maker = self.makers[name] = EagerCallMaker(node, self.backend, self.coords, draw)
        if self.opaque_calls:
            hidden = self.opaque_calls.eager_op(maker, self.backend.coords.index(dict(self.coords)), name)
            self.makers[name := self.fresh(f"opaque_{name}")] = hidden
        slot = self.slot(node.outputs) if self.needed is not None and is_kept(node) else "None"
        reached = {index for own in node.reaches for index in own if any(self.sources[v] for v in node.outputs)}
        cuts = (".detach()" * (value.requires_grad and i not in reached) for i, value in enumerate(node.inputs))
        tensors = map(operator.add, self.bind(node.inputs), cuts)
        return f"{_tuple(self.bind(node.outputs))} = {self.call(name, ', '.join(['rng', slot, *tensors]))}"

    def opaque_op(self, node: Op) -> str:
        name, arguments = self.op_function(node, "opaque")
        self.opaque[name] = node.outputs
        return f"{_tuple(self.bind(node.outputs))} = {name}({arguments})"

    def op(self, node: Op, *extra: str) -> str:
        inputs, outputs = self.bind(node.inputs), self.bind(node.outputs)
        shapes = [value.layout.local_shape(value.shape, self.coords) for value in node.outputs]
        if node.random:
            self.draws[node.outputs[0].layout.axes("V")] += 1
        split = node.contracted or any("S" in value.layout.kinds for value in node.inputs)
        if split and (all(0 in shape for shape in shapes) or any(not e.at(self.coords) for e in node.contracted)):
            return "; ".join(self.skip_empty_shard(node, i, shape, inputs) for i, shape in enumerate(shapes))
        device = node.outputs[0].device
        arguments = [self.argument(arg, inputs, device) for arg in node.args]
        arguments += [f"{key}={self.argument(arg, inputs, device)}" for key, arg in node.kwargs]
        function = binding(node)
        label = node.name if node.target is not function else getattr(function, "__name__", node.name)
        label = {WeightGradient: "weight_gradient", DeferredLinear: f"deferred_{label}"}.get(type(node), label)
        call = f"{self.held(node.name if label == 'apply' else label, function)}({', '.join([*arguments, *extra])})"
        if node.picks is not None and node.picks != tuple(range(len(outputs))):
            targets = ["_"] * (node.picks[-1] + 1)
            for pick, output in zip(node.picks, outputs):
                targets[pick] = output
            outputs = targets
        # Python allows at most 255 names in front of a starred one.
        line = f"{outputs[0]} = {call}" if node.picks is None else f"{_tuple(outputs)} = {call}[:{len(outputs)}]"
        return f"with {self.draw(node)}: {line}" if node.random else line

    def draw(self, node: Op) -> str:
        """The context manager that selects the random stream for a random op."""
        method, arguments = self.stream(node)
        device = self.constant("device", node.outputs[0].device, lambda: node.outputs[0].device)
        return f"rng.{method}({', '.join(map(str, arguments))}, {device})"

    def stream(self, node: Op) -> tuple[str, tuple[Any, ...]]:
        """The method of `Streams` for a random op, and its arguments in front of the device."""
        axes = [a for a in self.backend.shape.axes if any(v.layout.kind(a) in "SV" for v in node.inputs + node.outputs)]
        # Ranks with ragged pieces may run different numbers of random ops on V values. Count those separately, so that
        # they do not shift the streams that the ranks share.
        varying = node.outputs[0].layout.axes("V")
        number = (self.draws[varying], *map(self.backend.shape.axes.index, varying))
        if node.random == "whole":
            return "draw_whole", (number,)
        return "draw", (number, self.backend.shape.rank(self.coords, axes))

    def skip_empty_shard(self, node: Op, index: int, shape: Sequence[int], inputs: Sequence[str]) -> str:
        value = node.outputs[index]
        make = functools.partial(torch.full, shape, node.identity, dtype=value.dtype, device=value.device)
        skip = self.held("empty_shard", functools.partial(_EmptyShardOp.apply, make))
        return f"{self.names[value]} = {skip}({', '.join(inputs[i] for i in node.reaches[index])})"

    def argument(self, arg: Any, inputs: Sequence[str], device: torch.device) -> str:
        kind = type(arg)
        if kind is Ref:
            return inputs[arg.index]
        if kind is list or kind is tuple:
            items = [self.argument(item, inputs, device) for item in arg]
            return f"[{', '.join(items)}]" if kind is list else f"({_tuple(items)})"
        if arg is None or kind is bool or kind is int or (kind is float and math.isfinite(arg)):
            return repr(arg)
        if kind is Size:
            return self.size(arg)
        if isinstance(arg, PerRank):
            has_formula = kind in (Extent, HeldRanges, Position) or not sizes_in(arg)
            if has_formula and not isinstance(found := arg.at(self.coords), torch.Tensor):
                return self.argument(found, inputs, device)
            return self.constant("indices", (arg, device), functools.partial(_on_rank, self.coords, device), arg)
        return self.held(str(arg).removeprefix("torch.") if kind is torch.dtype else kind.__name__.lower(), arg)
