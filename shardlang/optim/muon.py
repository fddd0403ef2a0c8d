"""Muon, in which each matrix is orthogonalised by one rank."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import compat
from shardlang.communication.agreement import digest
from shardlang.communication.holders import holders
from shardlang.optim.exchange import map_on_owners
from shardlang.optim.owners import Matrix
from shardlang.runtime.sharded import Sharded, wrap


@attrs.frozen(eq=False)
class _Update:
    """One parameter's part in a step."""

    place: tuple[int, int]
    """The number of its group, and its position there."""
    parameter: Any
    gradient: Any
    momentum: Any
    group: dict[str, Any]

    @property
    def settings(self) -> tuple[Any, int, float]:
        return self.group["ns_coefficients"], self.group["ns_steps"], self.group["eps"]

    def direction(self) -> Any:
        return self.gradient.lerp(self.momentum, self.group["momentum"]) if self.group["nesterov"] else self.momentum

    def apply(self, orthogonal: torch.Tensor) -> None:
        given = self.group["lr"]
        lr: Any = given.squeeze() if isinstance(given, torch.Tensor) else given
        self.parameter.mul_(1 - lr * self.group["weight_decay"])
        self.parameter.add_(orthogonal, alpha=-compat.muon_lr(lr, self.group["adjust_lr_fn"], self.parameter.shape))

    def can_have_owner(self) -> bool:
        """Whether it is one matrix on a mesh, of which every rank holds the same part in all three tensors."""
        x = self.parameter
        alike = all(isinstance(t, Sharded) and t.spec.lies_like(x.spec) for t in (x, self.gradient, self.momentum))
        return alike and not x.spec.layout.axes("RPV") and x.device.type != "meta"


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with the same arguments, state and results, for parameters on a mesh.

    Each matrix's update goes to one rank by all-to-all, is orthogonalised there, and comes back. So the ranks share
    that work, and each sends about twice its share of the matrices, in bfloat16. Every rank must call `step`, with
    gradients for the same parameters. Plain tensors and DTensors are stepped as PyTorch steps them.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Takes one step, and returns the loss if a `closure` computes it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        owned: dict[Any, list[_Update]] = collections.defaultdict(list)
        for update in self._updates():
            update.momentum.lerp_(update.gradient, 1 - update.group["momentum"])
            if update.can_have_owner():
                x, layout = update.parameter, update.parameter.spec.layout
                owned[x.mesh, x.device, layout.mesh.real(layout.axes("S")), tuple(layout.holder.items())].append(update)
            else:
                update.apply(compat.newton_schulz(update.direction().to(torch.bfloat16, copy=True), *update.settings))
        for updates in owned.values():
            _on_owners(updates)
        return loss

    def _updates(self) -> list[_Update]:
        updates = []
        for number, group in enumerate(self.param_groups):
            positions = {id(parameter): position for position, parameter in enumerate(group["params"])}
            for x, gradient, momentum in compat.muon_operands(self, group):
                if isinstance(x, Sharded) and not (isinstance(momentum, Sharded) and momentum.spec.lies_like(x.spec)):
                    # It has come from the state dict of one device, or of another layout.
                    momentum = self.state[x]["momentum_buffer"] = torch.empty_like(x).copy_(momentum)
                updates.append(_Update((number, positions[id(x)]), x, gradient, momentum, group))
            if updates and updates[-1].group is group:
                # A bad setting must raise on every rank, and not only on the owners.
                compat.newton_schulz(torch.ones(1, 1, device="cpu"), *updates[-1].settings)
        return updates


@compat.hide_from_compiler
def _on_owners(updates: Sequence[_Update]) -> None:
    matrices = []
    for update in updates:
        shape = update.parameter.spec.shapes[0]
        short, long = sorted(shape)
        work = update.group["ns_steps"] * short * short * (2 * long + short)
        matrices.append(Matrix(update.parameter.spec.layout, shape, work))
    mesh, like = updates[0].parameter.mesh, torch.empty(0, dtype=torch.bfloat16, device=updates[0].parameter.device)
    details = digest([(u.place, m.shape, str(m.layout), repr(u.settings)) for u, m in zip(updates, matrices)])
    backend, places = holders(mesh.backend, matrices[0].layout)
    if not places:
        return
    results = map_on_owners(
        backend,
        mesh.checks,
        matrices,
        lambda index: [shard for place, shard in enumerate(updates[index].direction().shards) if place in places],
        lambda index, whole: compat.newton_schulz(whole, *updates[index].settings),
        like,
        "Muon.step()",
        details,
    )
    for index, shards in results:
        own = dict(zip(places, shards))
        shards = [own.get(place, like.view(0, 0)) for place in range(len(mesh.backend.ranks))]
        updates[index].apply(wrap(mesh, updates[index].parameter.spec.with_dtype_of(like), shards))
