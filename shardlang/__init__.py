"""A typed sharding language for PyTorch. Only the names in `__all__`, and `shardlang.hf`, are public."""

from shardlang import debug, optim, testing
from shardlang import old_pickles as _old_pickles  # noqa: F401
from shardlang.api.accumulate import accumulate
from shardlang.api.broadcast import broadcast_
from shardlang.api.clipping import clip_grad_norm_
from shardlang.api.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    axis_index,
    axis_size,
    ppermute,
    reduce_scatter,
)
from shardlang.api.dtensors import from_dtensor, to_dtensor, to_placements
from shardlang.api.from_local import from_local
from shardlang.api.gradients import value_and_grad
from shardlang.api.local import local
from shardlang.api.local_tensors import local_tensors
from shardlang.api.no_sync import no_sync
from shardlang.api.plan import Plan
from shardlang.api.register_rule import register_rule
from shardlang.api.reshard import reinterpret, reshard, typeof
from shardlang.api.route import grouped_matmul, route
from shardlang.api.shard_fn import shard_fn
from shardlang.api.values import shard
from shardlang.communication.recording import record
from shardlang.eager import dispatch as _dispatch  # noqa: F401  (gives Sharded its tensor ops)
from shardlang.errors import ShardTypeError
from shardlang.hf.tp_plan import types_from_tp_plan
from shardlang.language.types import Type
from shardlang.modules.checkpoints import load_checkpoint, load_safetensors, save_checkpoint
from shardlang.modules.parallelize import parallelize, plan
from shardlang.modules.shard_module import shard_module
from shardlang.modules.sharded_module import ShardedModule
from shardlang.optim import Muon
from shardlang.planner.infer_types import infer_types
from shardlang.planner.search import search
from shardlang.runtime.mesh import Mesh, current_mesh, set_mesh
from shardlang.runtime.sharded import Sharded
from shardlang.simulation.cluster import Cluster

__all__ = [
    "Cluster",
    "Mesh",
    "Muon",
    "Plan",
    "ShardTypeError",
    "Sharded",
    "ShardedModule",
    "Type",
    "accumulate",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "axis_size",
    "broadcast_",
    "clip_grad_norm_",
    "current_mesh",
    "debug",
    "from_dtensor",
    "from_local",
    "grouped_matmul",
    "infer_types",
    "load_checkpoint",
    "load_safetensors",
    "local",
    "local_tensors",
    "no_sync",
    "optim",
    "parallelize",
    "plan",
    "ppermute",
    "record",
    "reduce_scatter",
    "register_rule",
    "reinterpret",
    "reshard",
    "route",
    "save_checkpoint",
    "search",
    "set_mesh",
    "shard",
    "shard_fn",
    "shard_module",
    "testing",
    "to_dtensor",
    "to_placements",
    "typeof",
    "types_from_tp_plan",
    "value_and_grad",
]
