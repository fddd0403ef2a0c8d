"""Recurrent layers. They split by batch; time, features and weights stay whole."""

from __future__ import annotations

from shardlang.rules.factoring import Call, Factor, Factoring
from shardlang.rules.table import aten, rule_for


@rule_for(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrence(call: Call) -> Factoring:
    a = call.args
    state: list[Factor] = [None, "n", None]
    sequence: list[Factor] = ["n", None, None] if a.batch_first else state
    states = a.hx if isinstance(a.hx, list | tuple) else [a.hx]
    return Factoring({a.input: sequence, **dict.fromkeys(states, state)}, [sequence, *[state] * len(states)])
