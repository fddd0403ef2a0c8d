"""An AdamW step on 300 `Sharded` parameters, beside the same step on their local tensors and on DTensors."""

import torch
from torch.distributed.tensor import Shard, distribute_tensor

import shardlang as sl
from tests.benchmarks import harness

PARAMETERS = 300
FORMS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def optimizers(mesh, width, options, count=PARAMETERS):
    """An optimiser for each contender, over parameters of [width, width] that have gradients."""
    whole = torch.randn(width, width, device=mesh.device)
    makers = {
        "plain": lambda x: x[: width // 2].clone(),
        "shardlang": lambda x: sl.shard(x, "<tp: S(0)>", mesh),
        "DTensor": lambda x: distribute_tensor(x, mesh.device_mesh, [Shard(0)], src_data_rank=None).clone(),
    }
    found = {}
    for name, make in makers.items():
        parameters = [torch.nn.Parameter(make(whole)) for _ in range(count)]
        for parameter in parameters:
            parameter.grad = make(whole.cos())
        found[name] = torch.optim.AdamW(parameters, **options)
        found[name].step()
    plain, ours, theirs = (optimizer.param_groups[0]["params"][0] for optimizer in found.values())
    torch.testing.assert_close([ours.local, theirs.to_local()], [plain, plain])
    assert not torch.equal(plain, whole[: width // 2])
    return found


def main(argv=None):
    # At width 1,024 the contenders hold 7 GiB.
    options = harness.parser(__doc__, widths=[64, 256])
    options.set_defaults(seconds=2)
    args = harness.parse(options, argv)
    rows = []
    with harness.fake_ranks(2):
        mesh = sl.Mesh.distributed({"tp": 2}, device=args.device)
        for width in args.widths:
            for form, settings in FORMS.items():
                steps = {name: optimizer.step for name, optimizer in optimizers(mesh, width, settings).items()}
                figures = harness.Figures(harness.interleave(steps, args))
                del steps
                ratios = figures.time("shardlang", "plain"), figures.time("DTensor", "plain")
                rows.append([width, form, figures.duration("plain"), *ratios])
    print(harness.table(["width", "form", "local tensors", "shardlang", "DTensor"], rows))


if __name__ == "__main__":
    main()
