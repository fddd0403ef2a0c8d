"""A parallel module is the module: the same object, class, methods and state dict, with one device's results."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardlang as sl
from shardlang import compat
from shardlang.modules.parallel import settings_of
from tests.modules.models import (
    INPUTS,
    MLP,
    TENSOR_PARALLEL,
    assert_same_weights,
    batch,
    build,
    checkpointed,
    grid,
    llama,
    mlp,
    pair,
    step_both,
    traces,
    whole,
)
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})
ROWS = {"input": "<dp: S(0)>"}
X = randn(4, 6).detach()


def test_the_module_keeps_its_identity_class_signature_names_and_ties():
    model = build(llama)
    signature, names = inspect.signature(model.forward), list(model.state_dict())
    assert sl.parallelize(model, TENSOR_PARALLEL[llama], INPUTS, "dp", MESH) is model
    assert type(model) is type(build(llama)) and inspect.signature(model.forward) == signature
    assert list(model.state_dict()) == names and model.lm_head.weight is model.model.embed_tokens.weight
    assert all(isinstance(p, sl.Sharded) and isinstance(p, nn.Parameter) for p in model.parameters())
    assert model.model.layers[0].mlp.down_proj.weight.type == sl.Type("<dp: S(0), tp: S(1)>")


def trains_like_one_device(mesh, reentrant):
    reference, model = pair(llama, TENSOR_PARALLEL[llama], INPUTS, "dp", grid(mesh))
    for module in (reference, model):
        if reentrant is not None:
            checkpointed(module, reentrant)
        optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9)
        for seed in range(2):
            loss = module(**batch(module, seed=seed)).loss
            assert type(loss) is torch.Tensor
            loss.backward()
            assert nn.utils.clip_grad_norm_(module.parameters(), 0.5) > 0.5
            optimizer.step()
            module.zero_grad()
    assert_same_weights(model, reference, 1e-5)


def test_an_ordinary_loop_trains_as_on_one_device(on_four):
    on_four(trains_like_one_device, None)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_may_be_switched_on_afterwards(reentrant):
    trains_like_one_device(MESH, reentrant)


def whole_results_are_plain(mesh):
    reference, model = pair(mlp, MLP, None, "dp", grid(mesh))
    assert type(model(X)) is torch.Tensor
    step_both(model, reference, lambda module: module(X))
    reference, model = pair(mlp, MLP, ROWS, "dp", grid(mesh))
    assert model(X).type == sl.Type("<dp: S(0), tp: I>") and list(settings_of(model).inputs) == ["input"]
    step_both(model, reference, lambda module: module(X))


def test_a_whole_result_is_a_plain_tensor_and_a_split_one_is_sharded(on_four):
    on_four(whole_results_are_plain)


def own_pieces_are_plain():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    reference, model = pair(mlp, MLP, {"input": "<dp: V>"}, "dp", mesh)
    pieces = randn(5, 6).detach().split(3)
    for call in (lambda module, x: module(x), lambda module, x: module[2](module[1](module[0](x)))):
        result = call(model, pieces[mesh.rank // 2])
        assert type(result) is torch.Tensor
        torch.testing.assert_close(result, call(reference, pieces[mesh.rank // 2]))
        result.square().sum().backward()
        call(reference, torch.cat(pieces)).square().sum().backward()
        assert_same_weights(model, reference)
    reference, model = pair(mlp, MLP, ROWS, "dp", mesh)
    rows = sl.from_local(X.chunk(2)[mesh.rank // 2], "<dp: S(0)>", mesh=mesh)
    torch.testing.assert_close(model(rows).full(), reference(X))
    torch.testing.assert_close(model(sl.to_dtensor(rows)).full_tensor(), reference(X))
    model.forward = lambda input: model[0](input).sum()
    torch.testing.assert_close(model(sl.to_dtensor(rows)), reference[0](X).sum())


def test_a_process_passes_and_gets_its_own_piece_as_a_plain_tensor(ranks):
    ranks.run(own_pieces_are_plain)


def test_a_submodule_that_is_called_directly_is_one_trace_with_the_types_of_the_inputs():
    reference, model = pair(llama, TENSOR_PARALLEL[llama], INPUTS, "dp", MESH)
    ids = batch(model)["input_ids"]
    with traces() as made:
        hidden = model.model(input_ids=ids).last_hidden_state
        model.model.forward(input_ids=ids)
    assert len(made) == 1 and hidden.type == sl.Type("<dp: S(0), tp: I>")
    step_both(model, reference, lambda module: module.lm_head(module.model(ids).last_hidden_state), 1e-5)
    assert sl.plan(model.model.layers[0].mlp, randn(2, 3, 16)).collectives


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.scale = mlp(), nn.Parameter(torch.ones(6))

    def encode(self, x):
        return self.tower(x) * self.scale


def test_a_method_other_than_forward_is_right():
    reference, model = pair(TwoTowers, {"tower.0.*": "<tp: S(0)>"}, None, "dp", MESH)
    step_both(model, reference, lambda module: module.encode(X))


@pytest.mark.parametrize("inputs", [None, ROWS])
def test_a_submodule_that_works_in_place_overwrites_its_argument(inputs):
    reference, model = pair(lambda: nn.Sequential(nn.Linear(6, 4), nn.SiLU(inplace=True)), {}, inputs, "dp", MESH)

    def call(module):
        hidden = module[0](X)
        assert module[1](hidden) is hidden
        return hidden

    for _ in range(2):
        step_both(model, reference, call)


def wrapped_as_a_function(module):
    earlier = module.forward
    module.forward = lambda *args: earlier(*args).sin()


def wrapped_as_a_method(module):
    earlier = module.forward.__func__
    module.forward = types.MethodType(functools.wraps(earlier)(lambda self, x: earlier(self, x).sin()), module)


def replaced(module):
    module.forward = types.MethodType(lambda self, input: self[2](self[0](input).sin()), module)


@pytest.mark.parametrize("assign", [wrapped_as_a_function, wrapped_as_a_method, replaced])
def test_a_forward_that_is_assigned_later_is_traced_whole(assign):
    reference, model = pair(mlp, MLP, ROWS, "dp", MESH)
    model(X)
    for module in (reference, model):
        assign(module)
    assert "sin" in sl.plan(model, X).code and model(X).type == sl.Type("<dp: S(0), tp: I>")
    step_both(model, reference, lambda module: module(X))
    del model.forward, reference.forward
    step_both(model, reference, lambda module: module(X))


def test_a_deep_copy_has_weights_and_an_assigned_forward_of_its_own():
    reference, model = pair(mlp, MLP, ROWS, "dp", MESH)
    for module in (reference, model):
        wrapped_as_a_method(module)
    model(X)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    step_both(twin, reference, lambda module: module(X))
    assert twin[0].weight.type == model[0].weight.type and not whole(model(X)).any()
    step_both(copy.deepcopy(twin[0]), copy.deepcopy(reference[0]), lambda module: module.zero_grad() or module(X))


def test_a_shallow_copy_shares_the_weights_and_runs_with_its_own_attributes():
    reference, model = pair(lambda: nn.Sequential(nn.Linear(6, 4), nn.LeakyReLU(0.5)), {}, ROWS, "dp", MESH)
    model(X)
    for module in (reference, model):
        module[0], original = copy.copy(module[0]), module[1]
        module[1] = copy.copy(original)
        module[1].negative_slope = 0.25
    step_both(copy.copy(model), reference, lambda module: module(X))
    assert whole(model[1](X)).equal(reference[1](X)) and whole(original(X)).equal(nn.LeakyReLU(0.5)(X))
    with pytest.raises(sl.ShardTypeError, match="DataParallel cannot replicate"):
        getattr(model, compat.REPLICATE)()


def test_a_simulated_module_survives_pickling():
    reference, model = pair(mlp, MLP, ROWS, "dp", MESH)
    model(X)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    step_both(loaded, reference, lambda module: module(X))


def test_generate_stays_wrapped_after_pickling():
    model = sl.parallelize(build(llama, num_hidden_layers=1), TENSOR_PARALLEL[llama], mesh=MESH)
    loaded, options = pickle.loads(pickle.dumps(model)), {"output_scores": True, "return_dict_in_generate": True}
    result = loaded.generate(torch.tensor([[3, 4]]), max_new_tokens=1, **options)
    assert type(result.scores[0]) is torch.Tensor


def changes_are_seen(mesh):
    reference, model = pair(mlp, {"[03].*": "<tp: S(0)>", "2.weight": "<tp: S(1)>"}, ROWS, "dp", grid(mesh))
    changes = [
        lambda module: module[0].requires_grad_(False),
        lambda module: module.append(build(lambda: nn.Linear(6, 4))),
        lambda module: module.append(nn.BatchNorm1d(4).double()),
        lambda module: setattr(module[2], "weight", nn.Parameter(randn(6, 9).detach())),
        lambda module: module.eval(),
    ]
    for change in changes:
        for module in (reference, model):
            change(module)
            module.zero_grad()
        step_both(model, reference, lambda module: module(X))
    assert type(model[3].weight) is nn.Parameter and model(X).type == sl.Type("<dp: S(0), tp: S(1)>")


def test_freezing_adding_and_replacing_later_are_seen_by_the_next_call(on_four):
    on_four(changes_are_seen)


def adds_a_layer_with_another_seed():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2}, check_ranks=True)
    model = sl.parallelize(build(mlp), MLP, ROWS, "dp", mesh)
    model(X)
    torch.manual_seed(mesh.rank)
    with pytest.raises(sl.ShardTypeError, match="differ"):
        model.append(nn.Linear(6, 4).double())(X)


def test_the_check_between_ranks_finds_a_later_parameter_that_differs(ranks):
    ranks.run(adds_a_layer_with_another_seed)


def steps_a_head_with_another_seed(inputs):
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    model = sl.parallelize(build(mlp), MLP, inputs, "dp", mesh)
    torch.manual_seed(mesh.rank % 2)
    model[2].head = nn.Linear(6, 4).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(sl.ShardTypeError, match=r"(?s)2\.head\.weight was added.*ranks 0 and 1.*broadcast_"):
        optimizer.step()
    sl.broadcast_(model)
    optimizer.step()


@pytest.mark.parametrize("inputs", [None, {"input": "<dp: V>"}])
def test_a_later_parameter_that_no_trace_sees_is_compared_before_its_first_step(ranks, inputs):
    ranks.run(steps_a_head_with_another_seed, inputs)


def passes_its_own_batch_without_inputs():
    mesh = sl.Mesh.distributed({"dp": 2, "tp": 2})
    model = sl.parallelize(build(lambda: nn.Linear(6, 14)), fsdp="dp", mesh=mesh)
    with pytest.raises(sl.ShardTypeError, match=r"(?s)taken as whole along 'dp'.*inputs="):
        model(X + mesh.rank // 2).sum().backward()


def test_a_batch_of_each_ranks_own_is_refused_unless_inputs_says_so(ranks):
    ranks.run(passes_its_own_batch_without_inputs)


def loads_plain_tensors(mesh, assign):
    reference, model = pair(mlp, MLP, ROWS, "dp", grid(mesh))
    model(X)
    reference.load_state_dict({name: 2 * tensor for name, tensor in reference.state_dict().items()})
    model.load_state_dict(copy.deepcopy(reference.state_dict()), assign=assign)
    assert model[2].weight.type == sl.Type("<dp: S(0), tp: S(1)>")
    step_both(model, reference, lambda module: module(X))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_of_plain_tensors_loads_into_the_shards(on_four, assign):
    on_four(loads_plain_tensors, assign)


def test_hooks_of_the_called_module_run_in_every_call_and_a_submodules_change_its_result():
    reference, model = pair(mlp, MLP, None, "dp", MESH)
    seen = []
    model.register_forward_hook(lambda module, args, result: seen.append(result.sum().item()))
    for module in (reference, model):
        module[0].register_forward_hook(lambda module, args, result: 2 * result)
    step_both(model, reference, lambda module: module(X))
    model(X)
    assert seen == pytest.approx([reference(X).sum().item()] * 2)


def test_the_types_of_submodules_and_of_the_module_itself_apply():
    reference, model = pair(mlp, {"": "<dp: S(0)> -> <dp: I>", "1": "<tp: S(1)> -> <tp: I>"}, mesh=MESH)
    assert {c.axes for c in sl.plan(model, X).collectives if c.kind == "all_gather"} == {("dp",), ("tp",)}
    step_both(model, reference, lambda module: module(X))


def wrapped_mlp():
    return nn.Sequential(checkpoint_wrapper(mlp()))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = mlp()

    def forward(self, x):
        halved = {name: parameter / 2 for name, parameter in self.block.named_parameters()}
        return self.block(torch.func.functional_call(self.block, halved, (x,)))


class Converting(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = mlp()

    def forward(self, x):
        return self.block.to(x.dtype)(x)


@pytest.mark.parametrize("make", [wrapped_mlp, Functional, Converting])
def test_state_dict_hooks_functional_call_and_a_conversion_in_forward_are_right(make):
    reference, model = pair(make, {"*.0.weight": "<tp: S(0)>"}, None, "dp", MESH)
    sharded = sl.shard_module(copy.deepcopy(reference), {"*.0.weight": "<tp: S(0)>"}, fsdp="dp", mesh=MESH)
    step_both(model, reference, lambda module: module(X))
    sharded.load_state_dict(reference.state_dict())
    torch.testing.assert_close(sharded.full_state_dict(), dict(reference.state_dict()))
    torch.testing.assert_close(sharded(X).full(), reference(X))


def test_a_conversion_in_forward_converts_the_weights_for_good():
    reference, model = pair(Converting, {"*.0.weight": "<tp: S(0)>"}, None, "dp", MESH)
    step_both(model, reference, lambda module: module(X.float()), 1e-5)
    assert model.block[0].weight.dtype == torch.float32
    model.forward = lambda x: model.block.double().float()(x)
    with pytest.raises(sl.ShardTypeError, match="changes the dtype or the device"):
        model(X.float())


@pytest.mark.parametrize(
    ("shape", "wanted", "stored"),
    [
        ((4, 7168, 2048), "<tp: I>", "<dp: S(1), tp: I>"),
        ((50_257, 768), "<tp: I>", "<dp: S(0), tp: I>"),
        ((64, 4096), "<tp: S(0)>", "<dp: S(1), tp: S(0)>"),
    ],
)
def test_fsdp_takes_a_dimension_that_it_can_split_evenly(shape, wanted, stored):
    module, mesh = nn.ParameterList([torch.empty(shape, device="meta")]), sl.Mesh.abstract({"dp": 32, "tp": 8})
    assert sl.shard_module(module, {"0": wanted}, fsdp="dp", mesh=mesh).params["0"].type["dp"].dim == 0
    assert sl.parallelize(module, {"0": wanted}, fsdp="dp", mesh=mesh)[0].type == sl.Type(stored)


def split_along_a_later_dimension(mesh):
    reference, model = pair(lambda: nn.Linear(8, 1), {}, ROWS, "dp", mesh)
    assert model.weight.type == sl.Type("<dp: S(1)>")
    step_both(model, reference, lambda module: module(randn(4, 8).detach()))


def test_a_weight_that_fsdp_splits_along_a_later_dimension_is_right(on_four):
    on_four(split_along_a_later_dimension)


def test_a_large_model_has_the_plan_that_shard_module_gives_it():
    with torch.device("meta"):
        model = llama(
            hidden_size=8192,
            intermediate_size=28_672,
            num_attention_heads=64,
            num_key_value_heads=8,
            vocab_size=128_256,
        )
    options = TENSOR_PARALLEL[llama], INPUTS, "dp", sl.Mesh.abstract({"dp": 128, "tp": 8})
    ids = torch.empty(128, 4096, dtype=torch.long, device="meta")
    expected = sl.plan(sl.shard_module(copy.deepcopy(model), *options), input_ids=ids, labels=ids, use_cache=False)
    plan = sl.plan(sl.parallelize(model, *options), input_ids=ids, labels=ids, use_cache=False)
    assert [(c.kind, c.bytes) for c in plan.collectives] == [(c.kind, c.bytes) for c in expected.collectives]
    assert plan.peak_bytes == expected.peak_bytes


def moves(mesh):
    reference, model = pair(mlp, {}, ROWS, "dp", mesh)
    model(X)
    sl.parallelize(model, MLP, mesh=grid(mesh))
    assert model[0].weight.type == sl.Type("<dp: I, tp: S(0)>")
    step_both(model, reference, lambda module: module(X))


def test_parallelizing_again_moves_the_module_to_the_new_layout(on_four):
    on_four(moves)


def test_a_submodule_that_was_parallelized_first_keeps_its_types():
    reference, model = build(mlp), build(mlp)
    weight = sl.parallelize(model[0], {"*": "<tp: S(0)>"}, fsdp="dp", mesh=MESH).weight
    assert sl.parallelize(model, inputs=ROWS, mesh=MESH)[0].weight is weight
    step_both(model, reference, lambda module: module(X))


def test_a_tie_that_parallelizing_a_submodule_would_break_is_refused():
    model = build(llama)
    sl.parallelize(model.lm_head, mesh=MESH)
    with pytest.raises(sl.ShardTypeError, match=r"embed_tokens\.weight was tied to lm_head\.weight"):
        sl.parallelize(model, mesh=MESH)
    model.model.embed_tokens.weight = model.lm_head.weight
    assert sl.parallelize(model, fsdp="dp", mesh=MESH).lm_head.weight is model.model.embed_tokens.weight


def test_a_parallel_module_runs_under_torch_compile():
    reference, model = pair(mlp, MLP, None, "dp", MESH)
    compiled = torch.compile(model, backend="eager")
    step_both(model, reference, lambda module: (compiled if module is model else reference)(X))


def test_functional_call_and_a_parametrisation_work_on_a_parallel_module():
    reference, model = pair(mlp, MLP, None, "dp", MESH)

    def doubled(module):
        return torch.func.functional_call(module, {name: 2 * p for name, p in module.named_parameters()}, (X,))

    step_both(model, reference, doubled)
    for module in (reference, model):
        nn.utils.parametrizations.weight_norm(module[0])
    step_both(model, reference, lambda module: module(X))


def test_a_shard_fn_may_call_a_parallel_module_and_sees_its_changes():
    reference, model = pair(mlp, MLP, ROWS, "dp", MESH)
    outer = sl.shard_fn(lambda x: model(x).sin())
    with MESH:
        for activation in (nn.Tanh(), nn.Sigmoid()):
            model[1] = reference[1] = activation
            step_both(model, reference, lambda module: outer(X) if module is model else reference(X).sin())


def test_a_recurrent_layer_which_lists_its_own_weights_is_right():
    reference, model = pair(lambda: nn.GRU(6, 4), {}, None, "dp", MESH)
    for _ in range(3):
        step_both(model, reference, lambda module: module(X)[0])


def test_the_whole_weights_are_freed():
    model = build(mlp)
    old = weakref.ref(model[0].weight)
    sl.parallelize(model, MLP, mesh=MESH)
    gc.collect()
    assert old() is None


def test_an_optimiser_that_was_made_before_is_refused():
    model = build(mlp)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sl.parallelize(model, MLP, mesh=MESH)(X).sum().backward()
    with pytest.raises(sl.ShardTypeError, match=r"(?s)holds the 0\.weight.*after sl\.parallelize"):
        optimizer.step()


def test_a_reference_to_a_replaced_weight_is_refused():
    model = build(mlp)
    old = model[0].weight
    model.forward = lambda x: x @ old.T
    with pytest.raises(sl.ShardTypeError, match=r"reaches 0\.weight through a reference of its own"):
        sl.parallelize(model, mesh=MESH)(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": 2}, "names one mesh axis"),
        ({"types": {"2.bias": "<tp: S(1)>"}}, "no dimension 1"),
        ({"types": {"2.wieght": "<tp: S(1)>"}}, "matches no parameter"),
        ({"rng": "global"}, "rng must be"),
    ],
)
def test_a_refused_call_leaves_the_module_as_it_was(options, message):
    model = build(mlp)
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.parallelize(model, mesh=MESH, **options)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_plan_takes_a_shard_fn_and_refuses_what_is_not_parallel():
    assert sl.plan(sl.shard_fn(torch.sum), sl.shard(X, "<dp: S(0)>", MESH)).collectives[0].kind == "all_reduce"
    with pytest.raises(sl.ShardTypeError, match="not a parallel module"):
        sl.plan(mlp(), X)
    with pytest.raises(sl.ShardTypeError, match="takes a parallel module or a shard_fn"):
        sl.plan(len, X)
