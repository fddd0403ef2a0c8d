"""Loading a Hugging Face model onto GPUs, and saving it from them."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import shardlang as sl
from shardlang.hf import from_pretrained, save_pretrained
from tests.hf.architectures import assert_same_model, make, tensors, whole


def load_and_save(device, root):
    mesh, cls = sl.Mesh.distributed({"tp": 2}, check_ranks=True), AutoModelForSequenceClassification
    with torch.device(mesh.device):
        model = from_pretrained(cls, root / "mixtral", mesh, fsdp="tp", dtype=torch.bfloat16)
    assert {tensor.device.type for tensor in tensors(model).values()} == {device}
    assert whole(model.score.weight).isfinite().all()
    save_pretrained(model, root / "classifier")
    with torch.device("cpu"):
        assert_same_model(model, cls.from_pretrained(root / "mixtral", dtype=torch.bfloat16), but=["score.weight"])
        assert_same_model(model, cls.from_pretrained(root / "classifier"))

    # Saving sets fields of the config on the first rank alone, which must not part it from the others.
    model, ids = from_pretrained(AutoModelForCausalLM, root / "gemma2", mesh), torch.arange(6, device=mesh.device)[None]
    before = model(input_ids=ids, labels=ids).loss
    save_pretrained(model, root / "saved")
    assert model(input_ids=ids, labels=ids).loss.equal(before)
    return before.item()


def test_a_model_is_loaded_onto_the_meshs_device_and_saved_from_it(device, pair, tmp_path):
    models, ids = {kind: make(kind) for kind in ("mixtral", "gemma2")}, torch.arange(6)[None]
    for kind, model in models.items():
        model.save_pretrained(tmp_path / kind)
    expected = models["gemma2"](input_ids=ids, labels=ids).loss.detach()
    torch.testing.assert_close(torch.tensor(pair.run(load_and_save, device, tmp_path)), expected.expand(2))
