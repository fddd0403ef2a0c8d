"""What happens in front of each collective of a program: `record` lists it, and the ranks check that they agree."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.communication.agreement import Intent, Schedule, Step, Whole, digest, is_capturing
from shardlang.communication.backend import Backend
from shardlang.communication.call_stacks import Frame, innermost, users_stack
from shardlang.communication.checksums import sketch, tolerances
from shardlang.communication.distributed import Distributed
from shardlang.communication.process_groups import Group
from shardlang.communication.recording import add_record, logs
from shardlang.errors import Source
from shardlang.graph.eager_ops import EagerOp
from shardlang.graph.nodes import Graph
from shardlang.graph.provenance import Provenance, inputs_read
from shardlang.graph.transfers import Transfer, bytes_sent
from shardlang.language.sizes import Template, Values, at_sizes
from shardlang.planning.schedule import Scheduled, schedule


@attrs.frozen
class _Call:
    """What a check needs to know about one call of a program."""

    stack: Sequence[Frame] = ()
    wholes: dict[tuple[tuple[str, ...], int], dict[str, Whole]] = attrs.field(factory=dict)
    """The inputs that a group takes as whole, by its axes and by the `Schedule.runs` of the check that is due.

    Ranks with ragged pieces run different programs, so notes that are left from an earlier check may be of other steps.
    """


class Monitor:
    """Watches the collectives of the first local rank's `graph`. `labels` names the graph's inputs.

    A user's function is checked on a schedule that thins out. A `builtin` program is one op outside any function,
    which a rank may run by mistake at any time, so each of its collectives is checked.

    The schedule is the same at all sizes. Between its checks, collectives of new shapes have only those compared.
    """

    def __init__(self, backend: Backend, graph: Graph, name: str, labels: Sequence[str], builtin: bool) -> None:
        self.graph, self.name, self.labels, self.builtin = graph, name, labels, builtin
        calls = [call for call in schedule(graph, examples=False) if call.transfer.communicates]
        self.communicates = bool(calls) or any(isinstance(node, EagerOp) and node.axes for node in graph.nodes)
        self._in_backward = any(call.phase == "backward" for call in calls)
        self.checks, self.call = True, _Call()
        self._sequences: dict[tuple[str, ...], _Sequence] = {}
        for axes in dict.fromkeys(call.transfer.group for call in calls):
            if isinstance(backend, Distributed) and backend.groups[axes].agreement:
                own = [call for call in calls if call.transfer.group == axes]
                self._sequences[axes] = _Sequence(backend.groups[axes], graph, labels, own, builtin)
        self._schedules = [sequence.schedule for sequence in self._sequences.values()]
        self._values: Values = ()
        self._unseen = set(self._sequences.values())
        """The sequences that may not have run with their present shapes yet."""

    def at(self, values: Values) -> Monitor:
        """The monitor of the calls in which the graph's symbols have `values`."""
        sized = copy.copy(self)
        sized._values, sized._unseen, sized.call = values, set(self._sequences.values()), _Call()
        return sized

    def hook(self, call: Scheduled) -> Any:
        """Returns the function that runs in front of one collective. An uneven one tells it the bytes that it sends."""
        sequence = self._sequences.get(call.transfer.group)
        if sequence is None:
            return lambda sent=None: self._record(call, sent) if logs else None
        agreement, due, always, unseen = sequence.agreement, sequence.schedule, self.builtin, self._unseen

        def before(sent: int | None = None) -> None:
            if (always or due.unchecked <= 0 or sequence in unseen) and self.checks:
                self._check(sequence, call)
            due.unchecked -= 1
            agreement.position += 1
            if logs:
                self._record(call, sent)

        return before

    def begin(self, inputs: Sequence[torch.Tensor], checks: bool) -> bool:
        """Starts a call. Returns whether it noted anything for its backward, which `attach` must then be given."""
        self.checks = checks
        for due in self._schedules:
            if due.unchecked < due.length and checks:
                break
        else:
            if not self.builtin:
                return False
        wholes = {
            (axes, sequence.schedule.runs): sequence.wholes(inputs)
            for axes, sequence in self._sequences.items()
            if checks and sequence.schedule.unchecked < sequence.schedule.length and not is_capturing(sequence.device)
        }
        self.call = _Call(users_stack() if self.builtin else (), wholes)
        return self._in_backward

    def attach(self, outputs: Sequence[Sequence[torch.Tensor]]) -> None:
        """Has the backward of these outputs use this call's notes, even if the program is called again before it."""
        resume, self.call = functools.partial(self._resume, self.call), _Call(self.call.stack)
        for output in outputs[0]:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(resume)

    def _resume(self, call: _Call, _: Any) -> None:
        self.call = call

    def _line(self, call: Scheduled) -> Source:
        return innermost(self.call.stack) or call.node.source

    def _record(self, call: Scheduled, sent: int | None) -> None:
        if call.node.region and not call.occasion and compat.in_backward():
            call = attrs.evolve(call, occasion="checkpoint repeats")
        sent = bytes_sent(at_sizes(call.transfers, self._values)) if sent is None else sent
        add_record(call.transfer.action, call.transfer.group, sent, call.reason, self._line(call))

    def _check(self, sequence: _Sequence, call: Scheduled) -> None:
        if is_capturing(sequence.device):
            return
        is_due = sequence.schedule.unchecked <= 0
        wholes = self.call.wholes.get((sequence.group.axes, sequence.schedule.runs), {}) if is_due else {}
        if self.builtin:
            step = Step(_describe(at_sizes(call.transfers, self._values), call), origin=f", at {self._line(call)}")
            sequence.group.check(Intent(step.what, [step], wholes, self.call.stack), self._line(call))
        else:
            shapes = sequence.shapes(self._values)
            if is_due or shapes not in sequence.agreement.shapes:
                sequence.group.check(Intent(f"{self.name}()", sequence.steps(self._values, is_due), wholes))
            sequence.agreement.shapes.add(shapes)
        self._unseen.discard(sequence)
        if is_due:
            sequence.schedule.passed()


class _Sequence:
    """The collectives that one call runs on one group, forward and backward."""

    def __init__(
        self, group: Group, graph: Graph, labels: Sequence[str], calls: Sequence[Scheduled], builtin: bool
    ) -> None:
        assert group.agreement
        self.group, self.agreement, self.device = group, group.agreement, group.device
        self._graph, self._labels, self._calls = graph, labels, calls
        self._transfers = Template([call.transfers for call in calls])
        self._shapes = Template([transfer.shape for call in calls for transfer in call.transfers])
        self._carried = _carried(graph, labels, group.axes, calls, integers=False)
        # An op outside a function has a program for each shape, and its inputs are compared anew for each.
        kinds = [_describe(call.transfers, call, shapes=builtin) for call in calls]
        self._key = digest(builtin, kinds, [carries for carries, _ in self._carried])
        self.schedule = self.agreement.schedules.setdefault(self._key, Schedule(len(calls)))
        read = inputs_read(graph)
        self._wholes = [
            (index, label, axes)
            for index, (label, value) in enumerate(zip(labels, graph.inputs))
            if value in read and (axes := [axis for axis in group.axes if value.layout.kind(axis) in "IR"])
        ]

    def shapes(self, values: Values) -> int:
        """A hash of the sequence and its shapes. Python hashes integers alike in all processes."""
        return hash((self._key, *self._shapes.at(values)))

    def steps(self, values: Values, in_full: bool) -> list[Step]:
        """The collectives at these sizes. Only `in_full` do they cover the integers behind their operands."""
        carried = self._carried
        if in_full:
            graph, calls = at_sizes((self._graph, self._calls), values) if values else (self._graph, self._calls)
            carried = _carried(graph, self._labels, self.group.axes, calls, integers=True)
        return [
            Step(_describe(transfers, call), *hashes, f" ({call.reason}), at {call.node.source}")
            for transfers, call, hashes in zip(self._transfers.at(values), self._calls, carried)
        ]

    def wholes(self, inputs: Sequence[torch.Tensor]) -> dict[str, Whole]:
        """Summaries of the inputs that some ranks of the group must have equal."""
        return {
            label: Whole(axes, _form(x.dtype, x.shape), sketch(x), tolerances(x, self.schedule.runs))
            for index, label, axes in self._wholes
            for x in [inputs[index]]
        }


def _carried(
    graph: Graph, labels: Sequence[str], axes: Sequence[str], calls: Sequence[Scheduled], integers: bool
) -> list[tuple[int, int]]:
    """For each call, the hashes `Step.carries` and `Step.inputs`."""
    provenance = Provenance(graph, labels, axes, integers)
    operands = [[part.inputs[0] for part in call.parts] for call in calls]
    return [(digest(*map(provenance.of, own)), digest(*map(provenance.inputs_of, own))) for own in operands]


def _form(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _describe(transfers: Sequence[Transfer], call: Scheduled, shapes: bool = True) -> str:
    """Such as "the all_gather of float32[8, 4] from <tp: S(0)>". It has all that the ranks must have in common."""
    first = transfers[0]
    forms = [f"{_form(t.wire_dtype, t.shape if shapes else ())} from {t.source.type_on(t.group)}" for t in transfers]
    splits = [f"to {t.target.type_on(t.group)}" for t in transfers if t.target.kind(t.group[0]) == "S"]
    details = [first.combine] * (first.combine != "sum") + [str(list(first.pairs))] * bool(first.pairs)
    more = f" and {len(forms) - 2} more (hash {digest(forms, splits) % 10**8})" if len(forms) > 2 else ""
    text = f"the {first.action}{' of gradients' * (call.occasion == 'gradient')} of {' and '.join(forms[:2])}"
    return " ".join([text, *dict.fromkeys(splits[:2]), *details]) + more
