"""The Hugging Face benchmark's contenders are right."""

from tests.benchmarks import hugging_face
from tests.benchmarks.work import check


def check_contenders():
    check(*hugging_face.contenders(64, "cpu"))


def test_both_contenders_equal_one_device(ranks):
    ranks.run(check_contenders)
