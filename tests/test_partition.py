import numpy as np
import pytest

from qonnx_tools.partition import Partition, connected_components


def test_sets_keep_the_order_given() -> None:
    partition = Partition[str]()
    partition.join("d", "b")
    partition.join("a", "e", "b")
    assert partition.sets("abcde") == [["a", "b", "d", "e"], ["c"]]
    assert partition.find("d") == "a"
    assert partition.find("never joined") == "never joined"


def test_a_long_chain_is_one_set() -> None:
    partition = Partition[int]()
    for item in range(20_000):
        partition.join(item + 1, item)
    assert len(partition.sets(range(20_001))) == 1


@pytest.mark.parametrize("links", [0, 1, 40, 100, 400])
def test_both_forms_find_the_same_sets(links: int) -> None:
    pairs = np.random.default_rng(links).integers(0, 100, (2, links))
    partition = Partition[int]()
    for first, second in pairs.T.tolist():
        partition.join(first, second)
    roots = connected_components(100, pairs)
    for members in partition.sets(range(100)):
        assert set(roots[members]) == {min(members)}
