"""The Hugging Face benchmark's contenders are right, and do the same work."""

from tests.benchmarks import hugging_face, sizes
from tests.benchmarks.test_benchmarks import check_contenders
from tests.ranks import counting


def test_both_contenders_equal_one_device_and_share_their_groups(ranks):
    ranks.run(check_contenders, hugging_face.contenders, hugging_face.SHAPE)


def test_changing_lengths_take_two_traces_and_one_more_for_odd_ones_if_they_are_split(capsys):
    sizes.main(["--layers", "1", "--lengths", "12", "--traces", "2", "--rounds", "2", "--seconds", "0"])
    assert [row.split(" | ")[1] for row in capsys.readouterr().out.splitlines()[2:]] == ["2", "3"]


def kinds_sent_over_tp():
    kinds = {}
    for name, entry in hugging_face.contenders("cpu", 64)[0].items():
        with counting() as calls:
            entry.step()
        kinds[name] = {call.kind for call in calls if call.ranks == (0, 1)}
    return kinds


def test_neither_contender_gathers_its_logits(ranks):
    assert ranks.run(kinds_sent_over_tp)[0] == {"PyTorch": {"all_reduce"}, "shardlang": {"all_reduce"}}
