"""What is particular to Hugging Face's libraries. Nothing here is for one model."""

from shardlang.hf.adapters import adapter_types as _adapter_types
from shardlang.hf.adapters import unmerge_disabled_adapters as _unmerge_disabled_adapters
from shardlang.hf.experts import adapt_experts as _adapt_experts
from shardlang.hf.generation import adapt_generate as _adapt_generate
from shardlang.hf.loading import from_pretrained
from shardlang.hf.saving import adapt_save_pretrained as _adapt_save_pretrained
from shardlang.hf.saving import save_pretrained
from shardlang.hf.trainer import TrainerMixin
from shardlang.modules import parallel as _parallel
from shardlang.tracing import modes as _modes

__all__ = ["TrainerMixin", "from_pretrained", "save_pretrained"]

_parallel.ON_PARALLELIZE.append(_adapt_save_pretrained)
_parallel.ON_PARALLELIZE.append(_adapt_generate)
_parallel.BEFORE_TRACE.append(_unmerge_disabled_adapters)
_parallel.TYPE_RULES.append(_adapter_types)
_modes.BEFORE_RUNNING.append(_adapt_experts)
