"""Reference counts tell which gradients have another owner, and are not trusted if they fail their test."""

import pytest
import torch

from shardlang import compat
from shardlang.communication import shared_memory

TABLE = torch.ones(2, 3)
ROW = torch.ones(2, 3)[0]
GRADIENTS = {
    "new": (lambda: torch.ones(3), False),
    "a view of a new tensor": (lambda: torch.ones(2, 3)[1], False),
    "a kept view": (lambda: ROW, True),
    "a view of a kept tensor": (lambda: TABLE[1], True),
    "an alias of a kept tensor": (lambda: TABLE[1].detach(), True),
}


def is_shared(make_gradient):
    answers = []

    class Ask(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            answers.append(shared_memory.shares_memory(gradient))

    class Give(Ask):
        @staticmethod
        def backward(ctx, gradient):
            return make_gradient()

    Give.apply(Ask.apply(torch.ones(3, requires_grad=True))).sum().backward()
    return answers[0]


@pytest.fixture(autouse=True)
def untested_counts():
    shared_memory._unshared_counts.cache_clear()
    yield
    shared_memory._unshared_counts.cache_clear()


@pytest.mark.parametrize("case", GRADIENTS)
def test_a_gradient_is_shared_only_if_something_else_holds_its_memory(case):
    make_gradient, shared = GRADIENTS[case]
    assert is_shared(make_gradient) == shared


@pytest.mark.parametrize("stuck", [0, -1], ids=["python", "storage"])
def test_every_gradient_counts_as_shared_if_one_count_misses_an_owner(stuck, monkeypatch):
    real = compat.reference_counts

    def reference_counts(tensor):
        counts = real(tensor)
        counts[stuck] = 1
        return counts

    monkeypatch.setattr(compat, "reference_counts", reference_counts)
    assert is_shared(GRADIENTS["new"][0])
