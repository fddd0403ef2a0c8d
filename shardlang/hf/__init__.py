"""What is particular to Hugging Face's libraries. Nothing here is for one model."""

from shardlang.hf.adapters import adapter_types as _adapter_types
from shardlang.hf.generation import adapt_generate as _adapt_generate
from shardlang.modules import parallel as _parallel

_parallel.ON_PARALLELIZE.append(_adapt_generate)
_parallel.TYPE_RULES.append(_adapter_types)
