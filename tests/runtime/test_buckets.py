import pytest

from tests.support.on_each_rank import through_buckets
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("swaps", [True, False], ids=["gloo's swaps", "the collectives of an accelerator"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_uneven_and_empty_parts_travel_whole(ranks, swaps):
    for pairs in on_ranks(ranks, through_buckets, swaps):
        assert pairs and all(found == expected for found, expected in pairs)
