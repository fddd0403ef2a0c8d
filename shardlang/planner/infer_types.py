"""`infer_types`, which finds tensor-parallel types for a module from its traced graph."""

from __future__ import annotations

from torch import nn

from shardlang.api.values import outside_a_trace
from shardlang.errors import public, refuse
from shardlang.planner.abstract import Batch
from shardlang.planner.globs import as_globs
from shardlang.planner.module_graph import trace_module
from shardlang.planner.sequence_parallel import sequence_boundaries
from shardlang.planner.tensor_parallel import TensorParallel
from shardlang.runtime.mesh import current_mesh


class TypeInference:
    """One trace of a module, from which the types for any axis and size are read."""

    def __init__(self, module: nn.Module, batch: Batch) -> None:
        self.graph = trace_module(module, batch)
        self.tensor_parallel = TensorParallel(self.graph)

    def types(
        self, axis: str = "tp", size: int | None = None, sequence_parallel: bool = False, vocabulary: bool = True
    ) -> dict[str, str]:
        """The result of `infer_types` for an axis of `size` ranks, or of a size that is not known yet."""
        graph, blocks = self.graph, self.tensor_parallel.blocks(size if size != 1 else None, vocabulary)
        splits = {weight: placement for block in blocks for weight, placement in block.weights.items()}
        by_name = {name: f"<{axis}: {splits[w]}>" for w, names in graph.names.items() if w in splits for name in names}
        types = as_globs(by_name, [name for names in graph.names.values() for name in names])
        if sequence_parallel:
            boundaries = {
                path: " -> ".join(f"<{axis}: {'*' if dim is None else f'S({dim})'}>" for dim in dims)
                for path, dims in sequence_boundaries(graph, blocks).items()
            }
            types |= as_globs(boundaries, graph.submodules)
        return types


@public
def infer_types(
    module: nn.Module,
    batch: Batch,
    axis: str = "tp",
    *,
    sequence_parallel: bool = False,
    vocabulary: bool = True,
) -> dict[str, str]:
    """The `types` for `sl.parallelize` that split a module's weights over `axis`, found from its traced graph.

    If the mesh in force has that axis, weights whose heads its size does not divide stay whole.

    Args:
        module: Is left as it is. It may be on the meta device.
        batch: The arguments of one call: a dict of them by name, or a tuple.
        axis: The name of the mesh axis.
        sequence_parallel: Whether to split the activations between blocks along the sequence too.
        vocabulary: Whether to split the embedding and the head by tokens, as Megatron-LM does.
    """
    outside_a_trace("infer_types")
    if not isinstance(axis, str) or not axis.strip().isidentifier():
        raise refuse(f"axis must be the name of one mesh axis, but is {axis!r}.", 'It reads like axis="tp".')
    for option, value in (("sequence_parallel", sequence_parallel), ("vocabulary", vocabulary)):
        if not isinstance(value, bool):
            raise refuse(f"{option} must be True or False, but is {value!r}.")
    axis, mesh = axis.strip(), current_mesh()
    name = mesh and mesh.backend.shape.find(axis)
    size = mesh.backend.shape.size(name) if mesh and name else None
    return TypeInference(module, batch).types(axis, size, sequence_parallel, vocabulary)
