"""Runs `sl.local`: the user's function on one rank's pieces, or in a thread for each simulated rank of a group.

The call is one autograd node. Its backward runs every all-to-all that carried a gradient, in reverse order and on every
rank, whatever each rank's branches did with the rows.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.communication.bucket_buffer import Tensors
from shardlang.communication.eager_calls import EagerCall
from shardlang.communication.lockstep_threads import Turns
from shardlang.communication.recording import add_record
from shardlang.communication.regather import version_of
from shardlang.communication.selective import as_one_node
from shardlang.communication.uneven import Watcher, all_to_all, attach
from shardlang.errors import Source, refuse
from shardlang.graph.eager_ops import LocalCall

_INPUT = "shardlang.local"
"""Marks the inputs' autograd nodes. Through an all-to-all, a rank's graph reaches other simulated ranks' inputs too."""


@attrs.define(eq=False)
class Peers:
    """The handle through which one rank's function communicates with the other ranks."""

    call: LocalRun
    turns: Turns | None
    token: torch.Tensor | None = None
    """An empty tensor that chains the all-to-alls and the results in autograd, so that backward runs all of them."""

    @property
    def coords(self) -> Any:
        return self.call.coords

    @property
    def axes(self) -> tuple[str, ...]:
        return self.call.axes

    def all_to_all(self, x: torch.Tensor, axes: tuple[str, ...], counts: list[int] | None) -> tuple[Any, list[int]]:
        """`counts` has the rows to send to each rank of the group, in mesh order. None means invalid user counts."""
        own, mesh = (self, x, counts, Source.here()), self.call.backend.shape
        if self.turns is None:
            return _exchange(axes, [own])[0]
        rank, group = mesh.rank(self.coords), tuple(map(mesh.rank, mesh.members(self.coords, axes)))
        posted = self.turns.swap(rank, group, own)
        return self.turns.swap(rank, group, _exchange(axes, posted) if rank == group[0] else None)[0][group.index(rank)]


def _exchange(axes: tuple[str, ...], members: Sequence[Any]) -> list[tuple[torch.Tensor, list[int]]]:
    peers, tensors, sent, (source, *_) = zip(*members)
    call = peers[0].call
    wire, ways, headers = call.wire(axes), call.backend.shape.size(*axes), []

    def watcher(what: str, occasion: str = "") -> Watcher | None:
        def before(size: int) -> None:
            repeats = "checkpoint repeats: " * bool(call.node.region and compat.in_backward())
            add_record("all_to_all", axes, size, f"{occasion or repeats}sl.local: {what}", source)

        label = f"all_to_all over {','.join(axes)}: {occasion}sl.local: {what}"
        return None if call.watchers is None else Watcher(before, label)

    # First exchange headers: the row count, a hash of the row shape and dtype, and whether the rows need a gradient.
    for x, counts in zip(tensors, sent):
        form = zlib.crc32(f"{x.dtype}{list(x.shape[1:])}".encode())
        flows = x.requires_grad and torch.is_grad_enabled()
        headers.append(torch.tensor([[n, form, flows] for n in counts or [-1] * ways], device=x.device))
    received = []
    for header in wire.swap(headers, watcher("counts")):
        sizes, forms, flags = header.T.tolist()
        if min(sizes) < 0:
            what = f"The counts of sl.all_to_all on rank {sizes.index(-1)} along {', '.join(axes)} are invalid."
            raise refuse(what, f"They must be {ways} integers of 0 or more, whose sum is the number of rows.", source)
        if len(set(forms)) > 1:
            what = f"The ranks along {', '.join(axes)} give sl.all_to_all rows of different shapes or dtypes."
            raise refuse(what, "Only the number of rows may differ.", source)
        received.append(sizes)
    if not any(flags) or peers[0].token is None:
        return list(zip(wire.send([x.detach() for x in tensors], sent, received, watcher("rows")), received))
    watchers = watcher("rows"), watcher("rows", "gradient: ")
    with torch.enable_grad():
        moved = all_to_all(wire, sent, received, watchers, *tensors, *(peer.token for peer in peers))
    for peer, token in zip(peers, moved[len(peers) :]):
        peer.token = token
    return list(zip(moved, received))


@attrs.frozen(eq=False, slots=False)
class LocalRun(EagerCall[LocalCall]):
    @property
    def generator(self) -> torch.Generator:
        device = self.node.outputs[0].device
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

    @classmethod
    def run(cls, calls: Sequence[LocalRun], streams: Any, inputs: Sequence[Tensors]) -> Tensors:
        flat = [tensor for own in inputs for tensor in own]
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in flat)):
            return cls._run_members(calls, streams, *flat)
        return as_one_node(functools.partial(cls._run_members, calls, streams), flat)

    @staticmethod
    def _run_members(calls: Sequence[LocalRun], streams: Any, *tensors: torch.Tensor) -> Tensors:
        rest = iter(tensors)
        inputs = [[next(rest) for _ in call.node.inputs] for call in calls]
        if len(calls) == 1:
            with calls[0].as_traced(streams):
                return calls[0]._run_own(Peers(calls[0], None), inputs[0])
        device, generator, states = calls[0].node.outputs[0].device, calls[0].generator, []
        for call in calls:
            with call.as_traced(streams):
                states.append(generator.get_state())
        turns, inherited = Turns(generator, states[0]), _thread_state(device)

        def member(index: int) -> Tensors:
            generator.set_state(states[index])
            with inherited(), calls[index].as_traced(None):
                return calls[index]._run_own(Peers(calls[index], turns), inputs[index])

        indices = {call.backend.shape.rank(call.coords): index for index, call in enumerate(calls)}
        # Leaving this context restores the generator's state.
        with calls[0].as_traced(streams):
            return [out for own in turns.run(lambda rank: member(indices[rank]), list(indices)) for out in own]

    def _run_own(self, peers: Peers, inputs: Tensors) -> Tensors:
        node = self.node
        with torch.set_grad_enabled(node.grad_enabled and torch.is_grad_enabled()):
            inputs = [attach(x) if x.requires_grad else x for x in inputs]
            if flowing := [x for x in inputs if x.requires_grad]:
                for x in flowing:
                    x.grad_fn.metadata[_INPUT] = True  # type: ignore[union-attr,index]
                peers.token = attach(flowing[0].new_empty(0), *flowing)
            versions = list(map(version_of, inputs))
            state = None if node.may_draw else self.generator.get_state()
            results = node.target(peers, *inputs)
            if state is not None and not torch.equal(state, self.generator.get_state()):
                what = 'The function of sl.local draws for a V value, which has no whole to draw for with rng="whole".'
                raise refuse(what, 'Use rng="local", or draw outside sl.local.', node.source)
            if versions != list(map(version_of, inputs)):
                what = "The function of sl.local writes into an argument, or into a tensor that it closes over."
                raise refuse(what, "Write into a clone(), and return that.", node.source)
            self._check_results(results)
            if _reaches_other_leaves(results):
                what = "The function of sl.local uses a tensor that requires a gradient, and that it was not given."
                raise refuse(what, "Pass that tensor as an argument, so that ranks can sum its gradient.", node.source)
            results = [out.clone() if any(compat.same_storage(out, x) for x in inputs) else out for out in results]
            if peers.token is None:
                return results
            return [attach(out, peers.token) if v.requires_grad else out for out, v in zip(results, node.outputs)]

    def _check_results(self, results: Tensors) -> None:
        wanted = [(v.dtype, list(shape), v.device.type) for v, shape in zip(self.node.outputs, self.shapes)]
        if (got := [(out.dtype, list(out.shape), out.device.type) for out in results]) != wanted:
            text = [", ".join(f"{dtype} {shape} on {device}" for dtype, shape, device in own) for own in (got, wanted)]
            what = f"The function of sl.local returns {text[0]}, but out_like says {text[1]}."
            raise refuse(what, "Shapes may follow values only inside the function.", self.node.source)


def _reaches_other_leaves(results: Tensors) -> bool:
    if any(out.requires_grad and out.is_leaf for out in results):
        return True
    seen: set[Any] = {None}
    todo: list[Any] = [out.grad_fn for out in results]
    while todo:
        if (node := todo.pop()) not in seen and _INPUT not in node.metadata:
            if hasattr(node, "variable"):
                return True
            seen.add(node)
            todo += [child for child, _ in node.next_functions]
    return False


def _thread_state(device: torch.device) -> Callable[[], Any]:
    """A context that gives another thread this one's grad mode, saved-tensor hooks and stream."""
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    hooks = compat.saved_tensors_hooks_in_force()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def inherited() -> Iterator[None]:
        with (
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
            torch.autograd.graph.saved_tensors_hooks(*hooks) if hooks else contextlib.nullcontext(),
            torch.cuda.stream(stream) if stream else contextlib.nullcontext(),
        ):
            yield

    return inherited
