"""What a trace cannot honour is refused by name, at the user's line, and leaves PyTorch as it was."""

import dataclasses
import functools
import random

import numpy
import pytest
import torch
import torch.autograd.forward_ad as forward_ad

import shardlang as sl
from shardlang import compat
from tests.reference import agrees, randn

MESH = sl.Mesh.simulated({"tp": 2})


def hooked(register):
    layer = torch.nn.Tanh()
    getattr(layer, register)(lambda *_: None)
    return lambda x: layer(x)


def within(context):
    def function(x):
        with context():
            return x * 2

    return function


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.make_dual(x, x)


@pytest.mark.parametrize(
    "function, name",
    [
        (lambda x: (x * 2).register_hook(print), "tensor hook"),
        (lambda x: x.register_post_accumulate_grad_hook(print), "tensor hook"),
        (lambda x: (x * 2).grad_fn.register_prehook(print), "backward hook"),
        (hooked("register_full_backward_hook"), "backward hook"),
        (hooked("register_full_backward_pre_hook"), "backward hook"),
        (hooked("register_backward_hook"), "backward hook"),
        (lambda x: (x * 2).retain_grad(), "retain_grad"),
        (lambda x: x.sum().backward(), "backward"),
        (lambda x: torch.autograd.grad(x.sum(), x), "torch.autograd.grad"),
        (lambda x: x.grad, r"\.grad"),
        (lambda x: setattr(x, "grad", x), r"\.grad"),
        (lambda x: setattr(x * 2, "data", x), r"\.data"),
        (lambda x: (x * 2).requires_grad_(False), "requires_grad"),
        (lambda x: x.is_leaf, "is_leaf"),
        (lambda x: torch.func.vmap(torch.func.grad(torch.sin))(x), "torch.func"),
        (lambda x: torch.func.grad(torch.sum)(x), "torch.func"),
        (lambda x: torch.func.jacrev(torch.sin)(x), "torch.func"),
        (lambda x: torch.func.jvp(torch.sin, (x,), (x,)), "torch.func"),
        (dual, "Forward-mode"),
        (within(torch.autograd.graph.save_on_cpu), "save_on_cpu"),
        (within(torch.random.fork_rng), "set_rng_state"),
        (lambda x: torch.manual_seed(0), "mesh.manual_seed"),
        (lambda x: torch.set_default_dtype(torch.float64), "set_default_dtype"),
        (lambda x: x * random.random(), r"random\.random\(\)"),
        (lambda x: x * numpy.random.rand(), r"numpy\.random\.rand\(\)"),
        (lambda x: x.as_strided((2,), (2,)), "as_strided"),
        (lambda x: x.data_ptr(), "address"),
        (lambda x: x.untyped_storage(), "storage"),
        (lambda x: torch.eye(2).to_sparse(), "parse"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(function, name):
    with pytest.raises(sl.ShardTypeError, match=name) as caught:
        sl.shard_fn(function)(sl.shard(randn(4), "<tp: S(0)>", MESH))
    assert "test_refusals.py" in str(caught.value)
    x = torch.ones(2, requires_grad=True)
    torch.utils.checkpoint.checkpoint(torch.exp, x, use_reentrant=True).sum().backward()
    assert x.grad.dtype == torch.float32 and type(random.random).__name__ == "builtin_function_or_method"


def test_a_compiled_function_is_traced_as_the_plain_one():
    compiled = torch.compile(lambda x: x.sin() * x.sum(), backend="eager")
    agrees(lambda x: compiled(x), MESH, (randn(5), "<tp: S(0)>"))


def test_a_function_may_be_the_first_to_load_the_compiler(monkeypatch):
    real, compiled_graphs = compat.stance_class, []
    monkeypatch.setattr(compat, "stance_class", lambda: None)

    def function(x):
        compat.stance_class = real
        return torch.compile(torch.sin, backend=lambda graph, _: compiled_graphs.append(graph) or graph)(x)

    x = randn(4)
    torch.testing.assert_close(sl.shard_fn(function)(sl.shard(x, "<tp: S(0)>", MESH)).full(), x.sin())
    assert not compiled_graphs


def test_a_tensor_operator_does_not_swallow_a_refusal():
    with pytest.raises(sl.ShardTypeError, match="mixes"):
        sl.shard_fn(lambda x: x + sl.axis_index("tp"))(sl.shard(randn(4), "<tp: S(0)>", MESH))


def test_hooks_on_arguments_and_results_and_forward_hooks_work():
    layer, x = torch.nn.Tanh(), randn(4)
    layer.register_forward_hook(lambda module, args, out: out * 2)
    x.register_hook(lambda gradient: gradient + 1)
    with MESH:
        result = sl.shard_fn(lambda x: layer(x), in_types=("<tp: S(0)>",))(x).full()
    result.register_hook(lambda gradient: gradient * 3)
    result.sum().backward()
    torch.testing.assert_close(x.grad, 6 * (1 - x.tanh() ** 2) + 1)


@pytest.mark.parametrize("function", [lambda x: x.sin().sum(), lambda x: x.softmax(0)[0]])
def test_double_backward_through_a_collective_is_refused(function):
    x = sl.shard(randn(4), "<tp: S(0)>", MESH)
    with pytest.raises(sl.ShardTypeError, match="Double backward"):
        torch.autograd.grad(sl.shard_fn(function)(x).shards, x.shards, create_graph=True)


def test_double_backward_without_a_collective_is_right():
    x = sl.shard(randn(4), "<tp: S(0)>", MESH)
    total = sum(shard.sum() for shard in sl.shard_fn(lambda x: x**3)(x).shards)
    sum(gradient.sum() for gradient in torch.autograd.grad(total, x.shards, create_graph=True)).backward()
    torch.testing.assert_close(x.grad.full(), 6 * randn(4))


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_a_transform_around_a_call_is_refused(transform):
    with MESH, pytest.raises(sl.ShardTypeError, match=r"torch\.func"):
        transform(sl.shard_fn(lambda x: x.sum()))(torch.ones(2, 2))


def test_a_tracer_that_a_lazy_cache_keeps_is_refused_wherever_it_is_used():
    table = functools.cache(torch.arange)
    fn = sl.shard_fn(lambda x: x * table(4))
    fn(sl.shard(randn(4), "<tp: S(0)>", MESH))
    for use in (lambda: table(4) + 1, table(4).tolist, lambda: fn(sl.shard(randn(4), "<>", MESH))):
        with pytest.raises(sl.ShardTypeError, match="outlived"):
            use()


@pytest.mark.filterwarnings("error:.*Later calls will not notice")
def test_a_result_that_hides_tracers_is_refused_but_a_dataclass_is_not():
    class Cache:
        def __init__(self, keys):
            self.keys = [keys]

    x = sl.shard(randn(4), "<tp: S(0)>", MESH)
    with pytest.raises(sl.ShardTypeError, match="Cache"):
        sl.shard_fn(lambda x: Cache(x * 2))(x)
    result = sl.shard_fn(lambda x: dataclasses.make_dataclass("Output", ["keys"])(x * 2))(x)
    torch.testing.assert_close(result.keys.full(), 2 * randn(4))


def test_state_that_the_function_reads_and_rebinds_is_refused():
    state = {"mean": torch.zeros((), dtype=torch.float64)}

    def running_mean(x):
        state["mean"] = 0.9 * state["mean"] + 0.1 * x.mean()
        return x - state["mean"]

    with pytest.raises(sl.ShardTypeError, match="pure"):
        sl.shard_fn(running_mean)(sl.shard(randn(4), "<tp: S(0)>", MESH))


@pytest.mark.parametrize("generator", [random.Random(0), numpy.random.default_rng(0)])
def test_drawing_from_a_python_generator_object_is_refused(generator):
    with pytest.raises(sl.ShardTypeError, match="draws from"):
        sl.shard_fn(lambda x: x * generator.random())(sl.shard(randn(4), "<tp: S(0)>", MESH))


def test_traced_sizes_and_views_are_rewritten_for_each_rank():
    def sizes(x):
        y = (x.T * 2).T.view(5, 2, 2) + torch.arange(5).view(5, 1, 1).expand(5, 2, 2) + torch.zeros(5, 2, 2)
        return y.transpose(1, 2).contiguous().view(5, 4) + x[:, :1].expand(5, 4)

    for type in ("<tp: S(0)>", "<tp: S(1)>"):
        agrees(sizes, MESH, (randn(5, 4), type))
