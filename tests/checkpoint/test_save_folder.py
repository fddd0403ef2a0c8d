"""A folder of checkpoints: pruning removes only what we wrote, and a damaged save is never taken for none."""

import os
import pathlib
import shutil
import struct
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardlang as sl
from tests.modules.models import build, mlp
from tests.releases.v1.write import shard_net

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
RELEASED = pathlib.Path(__file__).parent.parent / "releases" / "v1" / "stored" / "checkpoint_whole"
DATA = "__0_0.distcp"


def small(mesh=None):
    return sl.shard_module(build(mlp), {}, fsdp="dp", mesh=mesh or sl.Mesh.simulated({"dp": 2}))


@pytest.fixture
def model():
    return small()


def names(folder):
    return sorted(os.listdir(folder))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_the_newest_saves_stay(model, tmp_path):
    paths = [model.save_checkpoint(tmp_path, extra=number) for number in range(4)]
    assert names(tmp_path) == ["save-000003", "save-000004"]
    assert [model.load_checkpoint(path) for path in (tmp_path, paths[2])] == [3, 2]


def users_folder(path, ours):
    path.mkdir()
    (path / "model.pt").write_text("a year of work")


def users_link(path, ours):
    path.symlink_to(shutil.copytree(ours, path.parent.parent / "archive" / path.name))


USERS = {
    "a folder": users_folder,
    "a file": lambda path, ours: path.write_text("notes"),
    "a copy of our save": lambda path, ours: shutil.copytree(ours, path),
    "a copy of a released save": lambda path, ours: shutil.copytree(RELEASED / "save-000001", path),
    "a checkpoint of PyTorch's": lambda path, ours: dcp.save({"w": torch.ones(2)}, checkpoint_id=path),
    "a link to a save": users_link,
}


@pytest.mark.parametrize("name", ["save-000002", "save-20261225"])
@pytest.mark.parametrize("kind", USERS)
def test_what_the_user_put_beside_our_saves_survives_pruning(kind, name, model, tmp_path):
    run = tmp_path / "run"
    USERS[kind](run / name, model.save_checkpoint(run))
    theirs = contents(run / name) or (run / name).read_bytes()
    last = [model.save_checkpoint(run, extra=number, keep=1) for number in range(2)][-1]
    assert names(run) == sorted([name, os.path.basename(last)])
    assert (contents(run / name) or (run / name).read_bytes()) == theirs
    assert model.load_checkpoint(run) == 1


def test_a_checkpoint_that_the_user_wrote_with_our_state_dicts_survives_pruning(model, tmp_path):
    state = {"model": model.state_dict(), "random": model.random_state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "save-000100", no_dist=True)
    model.save_checkpoint(tmp_path, keep=1)
    assert names(tmp_path) == ["save-000100", "save-000101"]


def test_a_save_that_was_moved_and_linked_back_survives_pruning(model, tmp_path):
    first = pathlib.Path(model.save_checkpoint(tmp_path / "run", extra="archived"))
    first.symlink_to(shutil.move(first, tmp_path / first.name))
    model.save_checkpoint(tmp_path / "run", keep=1)
    assert model.load_checkpoint(first) == "archived"


def test_what_the_user_put_inside_a_save_survives_pruning(model, tmp_path):
    first = pathlib.Path(model.save_checkpoint(tmp_path / "run"))
    users_folder(first / "export", None)
    (first / "tokenizer.json").write_text("{}")
    (first / DATA).symlink_to(shutil.move(first / DATA, tmp_path / "elsewhere"))
    model.save_checkpoint(tmp_path / "run", extra=2, keep=1)
    assert names(first) == ["export", "tokenizer.json"] and (tmp_path / "elsewhere").stat().st_size > 0
    assert model.load_checkpoint(tmp_path / "run") == 2


def test_a_released_save_counts_towards_keep_and_is_then_pruned(tmp_path):
    run, model = shutil.copytree(RELEASED, tmp_path / "run"), shard_net(sl.Mesh.simulated({"dp": 2}), "whole")
    model.save_checkpoint(run)
    assert names(run) == ["save-000001", "save-000002"]
    model.save_checkpoint(run)
    assert names(run) == ["save-000002", "save-000003"]


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


DAMAGE = {
    "data missing": (DATA, os.unlink),
    "data cut short": (DATA, halve),
    "data empty": (DATA, lambda file: os.truncate(file, 0)),
    "data a dead link": (DATA, lambda file: (file.unlink(), file.symlink_to("gone"))),
    "metadata missing": (".metadata", os.unlink),
    "metadata cut short": (".metadata", halve),
    "metadata empty": (".metadata", lambda file: os.truncate(file, 0)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_save_gives_way_to_the_older_one_with_a_warning_or_is_refused(damage, model, tmp_path):
    older, newer = (pathlib.Path(model.save_checkpoint(tmp_path, extra=number)) for number in (1, 2))
    file, harm = DAMAGE[damage]
    harm(newer / file)
    with pytest.warns(UserWarning, match=f"save-000002' is damaged: {file}.*older .*save-000001") as caught:
        assert model.load_checkpoint(tmp_path) == 1
    assert caught[0].filename == __file__
    shutil.rmtree(older)
    for folder in (tmp_path, newer):
        with pytest.raises(sl.ShardTypeError, match=f"save-000002' is damaged: {file}"):
            model.load_checkpoint(folder)


def test_a_damaged_save_does_not_push_a_good_one_out(model, tmp_path):
    paths = [pathlib.Path(model.save_checkpoint(tmp_path, extra=number)) for number in (1, 2)]
    halve(paths[1] / DATA)
    model.save_checkpoint(tmp_path)
    assert model.load_checkpoint(paths[0]) == 1
    model.save_checkpoint(tmp_path)
    assert names(tmp_path) == ["save-000003", "save-000004"]


def test_a_file_of_the_right_length_that_cannot_be_read_is_refused(model, tmp_path):
    file = pathlib.Path(model.save_checkpoint(tmp_path), DATA)
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(sl.ShardTypeError, match=r"Cannot read the checkpoint .*save-000001"):
        model.load_checkpoint(tmp_path)


def test_one_changed_number_is_refused_unless_there_are_no_checksums(model, tmp_path):
    file = pathlib.Path(model.save_checkpoint(tmp_path), DATA)
    number = struct.pack("d", model.full_state_dict()["0.weight"][1, 2].item())
    file.write_bytes(file.read_bytes().replace(number, bytes(8)))
    with pytest.raises(sl.ShardTypeError, match=f"{DATA} fails its checksum"):
        small().load_checkpoint(tmp_path)
    torch.serialization.set_crc32_options(False)
    try:
        model.save_checkpoint(tmp_path, extra="unchecked")
    finally:
        torch.serialization.set_crc32_options(True)
    assert model.load_checkpoint(tmp_path) == "unchecked"


def test_a_link_to_a_disk_that_is_not_there_is_not_taken_for_no_checkpoint(model, tmp_path):
    (tmp_path / "save-000004").symlink_to(tmp_path / "unmounted")
    for folder in (tmp_path, tmp_path / "save-000004"):
        with pytest.raises(sl.ShardTypeError, match=r"a link to .*unmounted"):
            model.load_checkpoint(folder)


def test_a_released_save_without_metadata_is_damaged_unless_it_may_be_the_first(model, tmp_path):
    first = shutil.copytree(RELEASED / "save-000001", tmp_path / "save-000001", ignore=lambda *_: [".metadata"])
    with pytest.raises(FileNotFoundError):
        model.load_checkpoint(tmp_path)
    first.rename(tmp_path / "save-000007")
    with pytest.raises(sl.ShardTypeError, match=r"\.metadata is missing"):
        model.load_checkpoint(tmp_path)


def test_there_is_no_checkpoint_until_a_save_has_finished(model, tmp_path):
    users_folder(tmp_path / "save-20261225", None)
    disk_is_full = mock.patch.object(dcp.FileSystemWriter, "finish", side_effect=OSError("No space left"))
    with disk_is_full, pytest.raises(OSError, match="No space left"):
        model.save_checkpoint(tmp_path)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
            model.load_checkpoint(folder)
    model.save_checkpoint(tmp_path, extra=1)
    assert names(tmp_path) == ["save-000002", "save-20261225"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The checkpoint")
        assert model.load_checkpoint(tmp_path) == 1


def test_a_save_that_lost_a_file_while_it_was_written_fails_and_prunes_nothing(model, tmp_path, monkeypatch):
    model.save_checkpoint(tmp_path, extra=1)
    finish = dcp.FileSystemWriter.finish
    monkeypatch.setattr(dcp.FileSystemWriter, "finish", lambda w, **k: (halve(w.path / DATA), finish(w, **k)))
    with pytest.raises(sl.ShardTypeError, match=f"failed: {DATA} has only"):
        model.save_checkpoint(tmp_path, keep=1)
    assert model.load_checkpoint(tmp_path / "save-000001") == 1


def meet_trouble(folder):
    model, rank = small(sl.Mesh.distributed({"dp": 4})), dist.get_rank()
    shared, own = folder / "node0", folder / f"node{rank // 2}"
    model.save_checkpoint(shared, extra="good")
    with pytest.raises(sl.ShardTypeError, match="Rank 2 does not see the folder"):
        model.save_checkpoint(own, extra="bad", keep=1)
    with pytest.raises(sl.ShardTypeError, match="ranks see different checkpoints"):
        model.load_checkpoint(own)
    assert names(folder) == ["node0"] and names(shared) == ["save-000001"]

    with pytest.raises(NotADirectoryError):
        model.save_checkpoint(shared / "save-000001" / DATA / "below a file")

    newer = pathlib.Path(model.save_checkpoint(shared, extra="damaged"))
    if rank == 0:
        halve(newer / "__3_0.distcp")
        dcp.save(model.state_dict(), checkpoint_id=folder / "one rank", no_dist=True)
    dist.barrier()
    with pytest.warns(UserWarning, match="__3_0.distcp has only"):
        assert model.load_checkpoint(shared) == "good"
    with pytest.raises(sl.ShardTypeError, match="only some ranks' shards"):
        model.load_checkpoint(folder / "one rank")


def test_real_ranks_agree_on_unshared_folders_failed_saves_and_damage(ranks, tmp_path):
    ranks.run(meet_trouble, tmp_path)


def save_an_extra(folder):
    mesh = sl.Mesh.distributed({"dp": 4})
    model, split = small(mesh), sl.shard(torch.arange(8.0), "<dp: S(0)>", mesh)
    model.save_checkpoint(folder, extra={"step": 7} if mesh.rank == 0 else None)
    for part in (split, sl.to_dtensor(split)):
        with pytest.raises(sl.ShardTypeError, match="one rank's part"):
            model.save_checkpoint(folder, extra=[{"average": part}], keep=1)
    return model.load_checkpoint(folder)


def test_extra_is_the_first_ranks_and_never_one_shard_of_a_value(ranks, tmp_path):
    assert ranks.run(save_an_extra, tmp_path) == [{"step": 7}] * 4
