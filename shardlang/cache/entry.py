"""One entry of a `shard_fn`'s cache: the traces for one kind of call, and the code that runs them."""

from __future__ import annotations

import copy
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat, trees
from shardlang.cache.call_sizes import Symbols
from shardlang.cache.compare_traces import check_traces
from shardlang.cache.guards.snapshot import Snapshot
from shardlang.cache.inference import can_skip_autograd
from shardlang.cache.input_labels import input_labels
from shardlang.cache.keys import leaf_key, leaf_keys
from shardlang.cache.reads.call import ReadingCall
from shardlang.cache.reads.tracing import Reader, ReadTracing
from shardlang.cache.trace_call import RankTrace, Slot, local_shapes, name_arguments, shards_of, trace_rank
from shardlang.cache.unsynced import Unsynced, leaves_among, unsynced
from shardlang.cache.updates import Updates, check_copies
from shardlang.errors import Source, refuse
from shardlang.graph.flow import draws
from shardlang.language.layout import Shape
from shardlang.language.sizes import SizeEnv, SizeGuard, Template, Values, hinted, is_symbolic, pinned, structure
from shardlang.planning.stages import stage_axes
from shardlang.runtime.mesh import Mesh
from shardlang.runtime.pending_gradients import Reducer, in_use, reducer_for
from shardlang.runtime.program import Program
from shardlang.runtime.sharded import Sharded, wrap
from shardlang.runtime.spec import Spec
from shardlang.signatures.body import Body
from shardlang.tracing.data_dependent.reads import NeedsReader
from shardlang.tracing.patches.is_compiling import as_compiling, retry_as_compiling


class CacheEntry:
    values: Sequence[Values] = ()
    """Each local rank's values for the symbols. An entry that has `symbols` runs only as a `SizedEntry`, with these."""

    def __init__(
        self, body: Body, mesh: Mesh, args: Any, kwargs: Any, reads: ReadTracing, symbols: Symbols | None = None
    ) -> None:
        self.symbols, call = symbols, reads.call
        self.name, self.backend, self._body = body.signature.name, mesh.backend, body
        slots, arguments, statics = name_arguments(body, args, kwargs)
        self.paths = [argument.path for argument in arguments]
        self.keys = {a.path: leaf_key(a.value) for a in arguments} | {path: leaf_key(s) for path, s in statics}
        """What the cache key says of each argument."""
        random, values = mesh.random, [argument.value for argument in arguments]
        snapshot = None if body.builtin else Snapshot(body.function, statics, (args, kwargs))
        observed = attrs.evolve(body, function=snapshot.observation.run) if snapshot else body
        self._repeats: list[int] | None = None
        """For each tensor, the first place at which it was passed, if the function can tell."""

        def attempt(index: int, reader: Reader | None) -> RankTrace:
            if snapshot is None:
                return trace_rank(body, mesh, index, slots, arguments, None)
            snapshot.rewind()
            try:
                try:
                    traced = trace_rank(observed, mesh, index, slots, arguments, self._repeats, reader, symbols)
                finally:
                    snapshot.compare()
                if traced.sizes.symbols:
                    snapshot.check_sizes()
                return traced
            except BaseException:
                if symbols or reads.symbols:
                    # The function will be traced with plain numbers.
                    snapshot.rewind()
                raise

        def learns_of_repeats(writes: bool = False) -> bool:
            """Whether one tensor was passed twice, and the function has turned out to use `is` or write arguments."""
            if snapshot is None or self._repeats is not None or not (writes or snapshot.observation.compares_identity):
                return False
            self._repeats = _repeats(values)
            return len(set(self._repeats)) < len(values)

        def trace(index: int, reader: Reader | None = None) -> RankTrace:
            # If this called itself, the reference cycle would keep the arguments alive after the call.
            while True:
                try:
                    once = functools.partial(attempt, index, reader)
                    traced = as_compiling(once, lambda: bool(call.rounds)) if reader else retry_as_compiling(once)
                except Exception:
                    if not learns_of_repeats():
                        raise
                else:
                    if not learns_of_repeats(any(update.index < len(arguments) for update in traced.updates)):
                        return traced

        def without_reads() -> list[RankTrace] | None:
            traces, by_shapes = list[RankTrace](), dict[Any, list[RankTrace]]()
            for index, coords in enumerate(self.backend.coords):
                known = by_shapes.setdefault(local_shapes(values, index), [])
                fitting = (
                    traced
                    for traced in known
                    if all(extent.at(coords) == size for extent, size in traced.size_guards.items())
                    and local_shapes(traced.closed_over, index)
                    == local_shapes(traced.closed_over, traces.index(traced))
                )
                if (traced := next(fitting, None)) is None:
                    try:
                        known.append(traced := trace(index))
                    except NeedsReader:
                        if snapshot:
                            snapshot.rewind(reads=True)
                        return None
                    if index == 0 and snapshot:
                        snapshot.check_pure(self.name, functools.partial(trace, 0))
                traces.append(traced)
            return traces

        def with_reads() -> list[RankTrace]:
            call.begin(self)
            traces = reads.trace_ranks(trace)
            if snapshot:
                snapshot.check_pure(self.name, functools.partial(trace, 0, Reader(reads, [0])))
            return traces

        grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            self.traces = (not call.rounds and without_reads()) or with_reads()
            """For each local rank. Ranks whose pieces have the same shapes, and that read equal values, share one."""
        self.rounds = call.rounds_of(self.traces)
        """The reads that lead to this entry. Their stages have the answers for which it is right."""
        self.taken = [list(traced.taken) for traced in self.traces]
        self.draws = any(draws(traced.graph) for traced in set(self.traces))
        if draws(self.traces[0].checked) and ((snapshot and snapshot.seeds()) or mesh.random is not random):
            what = f"{self.name}() seeds a generator, which would happen only once, when it is traced."
            raise refuse(what, "Call mesh.manual_seed(n) outside the shard_fn.", body.signature.source)
        self.closed_over = list({id(t): t for traced in set(self.traces) for t in traced.closed_over}.values())
        self._closed_over_keys = leaf_keys(self.closed_over)
        places = {id(tensor): index for index, tensor in enumerate(self.closed_over, len(arguments))}
        picks = [[*range(len(arguments)), *(places[id(t)] for t in traced.closed_over)] for traced in self.traces]
        self._picks = None if all(own == list(range(len(arguments) + len(places))) for own in picks) else picks
        """Which of the arguments and closed-over tensors each rank takes, unless each takes them all in order."""
        self._places = picks
        self._unsynced: dict[tuple[int, ...], Unsynced | None] = {}
        self._unsynced_programs: dict[Unsynced, Program] = {}
        self.guards = snapshot.guards(self.closed_over) if snapshot else None
        self.unguarded = snapshot.unguarded() if snapshot else []
        self._advanced = snapshot.advanced() if snapshot else []
        self._single_use = snapshot.single_use() if snapshot else None
        """Only tracing runs the function's Python, so a trace that advanced what it reads serves one call."""
        first = self.traces[0]
        if len(set(self.traces)) > 1 and not (symbols or reads.symbols):
            with call.explaining_differences():
                check_traces(self.name, self.backend.shape, self.traces)
        self.specs: list[Spec] = []
        alike: dict[Any, tuple[list[Shape], list[int]]] = {}
        for index, value in enumerate(first.graph.outputs[: len(first.graph.outputs) - len(first.updates)]):
            shapes = [traced.graph.outputs[index].shape for traced in self.traces]
            layout = pinned(value.layout) if any(traced.sizes.symbols for traced in self.traces) else value.layout
            if any(map(is_symbolic, shapes)):
                form = structure(shapes), layout, value.dtype, value.device
                alike.setdefault(form, (shapes, []))[1].append(index)
                shapes = hinted(shapes)
            self.specs.append(Spec.of(self.backend, layout, shapes, value.dtype, value.device))
        self.symbolic_outputs = list(alike.values())
        """Each local rank's symbolic shape of a result, with the numbers of all the results that are like it."""
        self.build = _builder(first.results)
        plain = {leaf.index for leaf in trees.leaves(first.results) if isinstance(leaf, Slot) and leaf.plain}
        self._plain = [index in plain for index in range(len(self.specs))]
        self._updates = Updates(self.traces, picks[0], self.paths) if first.updates else None
        self._copies = [(picks[0][place], copy) for place, copy in first.copies]
        self._skips_autograd = all(can_skip_autograd(t.graph, len(t.updates)) for t in set(self.traces))
        self._moved = {
            i: value.device
            for i, (argument, value) in enumerate(zip(arguments, first.graph.inputs))
            if not isinstance(argument.value, Sharded)
            and argument.value.device != value.device
            and not argument.value.is_meta
        }
        """The mesh's device, for each plain argument that is on another."""
        self.builtin, self.plain_results, self.piece_axes = body.builtin, body.plain_results, body.piece_axes
        self.differentiable = [value.requires_grad for value in first.graph.outputs]
        self.updated = [picks[0][update.index] for update in first.updates]
        """The places of the tensors that it writes into."""
        whole_draws = any(getattr(node, "random", "") == "whole" for node in first.checked.nodes)
        self.has_stages = not whole_draws and bool(first.graph.mesh.real(list(stage_axes(first.checked))))
        """Whether a schedule can run it. Under `rng="whole"`, all stages follow one generator, and so run in turn."""
        self.pipelines: dict[Any, Any] = {}
        """What `sl.accumulate` has cut from the microbatches that begin with this call."""
        self.dropped = tuple(name for name in first.named_axes if name not in self.backend.shape.axes)
        self._warn_of_dropped_axes(body.signature.source)

    def _warn_of_dropped_axes(self, source: Source) -> None:
        named = self.traces[0].named_axes
        varying = [name for name in self.dropped if "V" in named[name]]
        unnamed = [axis for axis in self.backend.shape.axes if axis not in named]
        if varying and unnamed:
            message = (
                f"{self.name}() says <{varying[0]}: V>, but the mesh has no axis {varying[0]!r}, and has "
                f"{unnamed[0]!r}, which the signature never names. If they are one axis, give them one name."
            )
            warnings.warn_explicit(message, UserWarning, source.file, source.line)

    @functools.cached_property
    def labels(self) -> list[str]:
        return input_labels(self._body.function, self.name, self.paths, self.traces)

    @functools.cached_property
    def program(self) -> Program:
        return Program(self.backend, [traced.graph for traced in self.traces], self.name, self.labels, self.builtin)

    def on_their_devices(self, tensors: Sequence[Any]) -> list[Any]:
        """The arguments, with the plain ones on the mesh's device."""
        return [x.to(self._moved[i]) if i in self._moved else x for i, x in enumerate(tensors)]

    def picked(self, rank: int, operands: Sequence[Any]) -> tuple[Any, ...]:
        """A rank's inputs, out of the arguments, the closed-over tensors, and then what the reads hand on."""
        handed = operands[len(self.paths) + len(self.closed_over) :]
        return (*(operands[place] for place in self._places[rank]), *handed[: len(self.taken[rank])])

    def unsynced(self, tensors: Sequence[Any]) -> Unsynced | None:
        """The form of this call that leaves its weights' gradients pending, if it has any weights."""
        # A checkpoint around the call needs the same saved tensors when it runs again, perhaps outside `no_sync`.
        if self._body.tuning.compile and compat.saved_tensors_are_hooked():
            return None
        return self.unsynced_form(leaves_among([*tensors, *self.closed_over]))

    def unsynced_form(self, leaves: tuple[int, ...]) -> Unsynced | None:
        if leaves not in self._unsynced:
            self._unsynced[leaves] = self._make_unsynced(leaves) if leaves else None
        return self._unsynced[leaves]

    def _make_unsynced(self, leaves: tuple[int, ...]) -> Unsynced | None:
        return unsynced(self.backend, self.traces, self._places, leaves)

    def unsynced_program(self, form: Unsynced) -> Program:
        if form not in self._unsynced_programs:
            labels = list(self.labels)
            # Where simulated ranks differ in their last inputs, the labels end early.
            if len(labels) + len(form.routes) == len(form.graphs[0].inputs):
                labels += [f"gradient sink {index}" for index in range(len(form.routes))]
            self._unsynced_programs[form] = Program(self.backend, form.graphs, self.name, labels, self._body.builtin)
        return self._unsynced_programs[form]

    def _with_sinks(self, reducer: Reducer, tensors: Sequence[Any], inputs: Sequence[Any]) -> tuple[Program, Any]:
        if (form := self.unsynced(tensors)) is None:
            return self.program, inputs
        tensors = [*tensors, *self.closed_over]
        sinks = zip(*[reducer.sink(tensors[place], route) for place, route in form.routes])
        return self.unsynced_program(form), [[*own, *more] for own, more in zip(inputs, sinks)]

    def close(self) -> None:
        """Generates the code of a symbolic entry, which is the last step that may add guards on its sizes."""
        self.program  # noqa: B018
        for part in self.rounds:
            part.program  # noqa: B018
        for traced in self.traces:
            traced.sizes.closed = True

    def broken_size_guard(self, values: Sequence[Values]) -> tuple[SizeEnv, SizeGuard] | None:
        """A guard that does not hold when each local rank's symbols have `values`, with those symbols."""
        for traced, own in dict.fromkeys(zip(self.traces, values)):
            if guard := traced.sizes.broken(own):
                return traced.sizes, guard
        return None

    def symbolic_sizes(self, rank: int) -> dict[str, int]:
        """What each symbol of a local rank's trace stands for, and its value."""
        return {}

    def stale(self, tensors: Sequence[Any]) -> str | None:
        """The name of something that the trace read and that has changed since."""
        if self._repeats is not None and _repeats(tensors) != self._repeats:
            return "which of its arguments are one tensor"
        if self.closed_over and leaf_keys(self.closed_over) != self._closed_over_keys:
            return "a tensor from outside the function"
        return self._single_use or (None if self.guards is None else self.guards.broken())

    def rewind(self) -> None:
        """Undoes what tracing did to the state that the function reads, since a plan is no call."""
        for guard in self._advanced:
            guard.restore()

    def results(self, mesh: Mesh, outputs: Sequence[Sequence[torch.Tensor]]) -> Any:
        """What a call would return, given the shards of each output. It updates no buffer."""
        each = zip(self.specs, self._plain, outputs)
        return self.build([self.backend.fan_in(own) if plain else wrap(mesh, spec, own) for spec, plain, own in each])

    def enter(self, mesh: Any, tensors: list[Any]) -> tuple[Mesh, list[Any]]:
        """Returns the call's mesh, and its tensors as values on that mesh."""
        return mesh, tensors

    def run(self, mesh: Mesh, tensors: list[Any], call: ReadingCall | None = None) -> Any:
        if compat.functorch_is_active():
            raise refuse(f"{self.name}() cannot run under a torch.func transform.", "Use sl.value_and_grad.")
        if self._copies:
            check_copies(self._copies, [*tensors, *self.closed_over], self.paths)
        if updates := self._updates:
            given = [*tensors, *self.closed_over]
        if self._moved:
            tensors = self.on_their_devices(tensors)
        # Before Python 3.12 a comprehension is a call, which is a noticeable part of a small function's time.
        columns: list[Any] = []
        values: list[Any] = []
        for tensor in tensors:
            columns.append(tensor.shards if type(tensor) is Sharded else self.backend.fan_out(tensor))
        if self.closed_over:
            for tensor in self.closed_over:
                columns.append(tensor.shards if type(tensor) is Sharded else shards_of(tensor, mesh))
        if updates:
            updates.prepare(given, columns)
        inputs: Sequence[Any] = [*zip(*columns)] or [()] * len(self.traces)
        if self._picks:
            inputs = [[own[place] for place in picks] for own, picks in zip(inputs, self._picks)]
        if call:
            inputs = [[*own, *call.hand_over(rank, self.taken[rank])] for rank, own in enumerate(inputs)]
        if in_use and (reducer := reducer_for(self.backend, [*tensors, *self.closed_over])):
            program, inputs = self._with_sinks(reducer, tensors, inputs)
        else:
            program = self.program
        random, checks = call.random if call else mesh.random, mesh.check_ranks is None or mesh.checks
        if self._skips_autograd:
            with compat.skipping_autograd():
                outputs = program.run(inputs, random, checks)
        else:
            outputs = program.run(inputs, random, checks)
        for spec, plain, shards in zip(self.specs, self._plain, zip(*outputs)):
            values.append(self.backend.fan_in(shards) if plain else wrap(mesh, spec, shards))
        if updates:
            updates.finish(given, outputs)
        return self.build(values)


def _repeats(tensors: Sequence[Any]) -> list[int]:
    firsts: dict[int, int] = {}
    return [firsts.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]


def _builder(tree: Any) -> Callable[[list[Any]], Any]:
    """A function that fills a tree's slots, without looking at the tree again."""
    if isinstance(tree, Slot):
        return operator.itemgetter(tree.index)
    level = trees.branch(tree)
    if level is None and (template := Template(tree)).sizes:
        # A `SizedEntry` puts the symbols' values after the tensors.
        return lambda values: template.at(values[-1])
    if level is None:
        # The caller may change such a result, and the next call must not return what was changed.
        is_mutable = isinstance(tree, set | bytearray) or hasattr(tree, "__array_interface__")
        return (lambda values: copy.copy(tree)) if is_mutable else (lambda values: tree)
    children = [_builder(child) for child in level.children]
    return lambda values: level.rebuild([child(values) for child in children])
