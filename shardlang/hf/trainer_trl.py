"""What TRL's trainers need beyond `TrainerMixin`, above all for the fused head that they put into `forward`."""

from __future__ import annotations

import contextlib
import inspect
import sys

from shardlang.hf.patching import replaced
from shardlang.language.layout import Shape
from shardlang.rules.factoring import Call, Factoring
from shardlang.rules.registered import REGISTERED, Pattern
from shardlang.rules.table import RULES
from shardlang.tracing.inference import sharding_propagation


class _PerToken(Pattern):
    """The rule of the head's kernel, whose optional arguments and results no one pattern covers.

    The hidden states, the token ids and the results have a row for each token. The weight and the bias stay whole.
    """

    def __call__(self, call: Call) -> Factoring:
        def term(shape: Shape, has_rows: bool = True) -> tuple[str, ...]:
            return ("n" if has_rows else "_", *"_" * (len(shape) - 1))

        operands = tuple(term(x.shape, x is call.x or not x.dtype.is_floating_point) for x in call.operands)
        return Pattern(self.name, operands, tuple(term(result.shape) for result in call.results), ())(call)

    def expected_shapes(self, call: Call) -> list[Shape]:
        given = inspect.signature(call.op.function.forward).bind(None, *call.given.args)
        given.apply_defaults()
        scores = given.arguments.get("score_ids")
        return [call.x.shape[:1]] * (1 + len(given.arguments["outputs"])) + ([] if scores is None else [scores.shape])


def split_fused_head() -> None:
    """Lets each data rank run the head on its own tokens. Without a rule, each would run it on all of them."""
    function = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    if function is not None and function not in RULES:
        RULES[function] = rule = _PerToken(function.__name__, (), (), ())
        REGISTERED.append(rule)
        sharding_propagation.forget()


def keeping_checkpointing() -> contextlib.AbstractContextManager[None]:
    """Keeps DPO from turning activation checkpointing off and on around each reference pass.

    That pass has no gradient, so nothing is recomputed either way. But each switch gives the model new hooks, with
    which every step would be traced again.
    """
    dpo, name = sys.modules.get("trl.trainer.dpo_trainer"), "disable_gradient_checkpointing"
    return replaced(dpo, name, lambda *_: contextlib.nullcontext()) if hasattr(dpo, name) else contextlib.nullcontext()
