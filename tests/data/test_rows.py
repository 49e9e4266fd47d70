import random
from collections import Counter

import numpy as np
import pytest

from ftrain.data.mixture import Mixture, real_tokens
from ftrain.data.order import row_number
from ftrain.data.rows import ExampleRows, StreamRows
from ftrain.data.stream import Stream
from tests.support.sources import opened, write_records


def examples_of(folder, lengths, prompt=1):
    """Example n is all the id n + 1."""
    records = [
        {"input_ids": [n + 1] * (length + 1), "labels": [-100] * prompt + [n + 1] * (length + 1 - prompt)}
        for n, length in enumerate(lengths)
    ]
    return opened(write_records(folder / "a.jsonl", records))


def test_rows_overlap_by_one_token_and_cross_files():
    (batch,) = Mixture([StreamRows(Stream([np.arange(4), np.arange(4, 9)]), 3, keep_tail=True)], 3).once(3)
    assert batch["tokens"].tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 0]]
    assert batch["targets"].tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, -100]]


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_takes_every_row_once_in_its_own_order(count):
    epochs = [
        [row_number(n * count + i, count, seed, True) for i in range(count)] for seed, n in ((0, 0), (0, 1), (1, 0))
    ]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert count < 16 or len({tuple(each) for each in (*epochs, range(count))}) == 4


@pytest.mark.parametrize(("packed", "shuffle"), [(True, True), (True, False), (False, True)])
def test_an_epoch_has_each_example_once_whole_and_as_a_document_of_its_own(tmp_path, packed, shuffle):
    lengths = random.Random(0).choices(range(1, 33), k=200)
    data = Mixture([ExampleRows(examples_of(tmp_path, lengths), 32, packed, not shuffle)], 32)
    batch = data.batch(range(data.count, 2 * data.count), 0, shuffle)
    rows = (
        zip(tokens.tolist(), documents.tolist(), strict=True)
        for tokens, documents in zip(batch["tokens"], batch["documents"], strict=True)
    )
    runs = [(id, count) for row in rows for (id, document), count in Counter(row).items() if document >= 0]
    assert (runs if not shuffle else sorted(runs)) == list(enumerate(lengths, 1))
    assert real_tokens(batch) == (batch["targets"] != -100).sum() == sum(lengths)
    assert real_tokens(batch) / batch["tokens"].numel() > 0.95 or not (packed and shuffle)


@pytest.mark.parametrize(("prompt", "count", "targets"), [(1, 3, 10), (3, 1, 2), (9, 0, 0)])
def test_an_overlong_example_keeps_its_prompt_or_is_cut_in_parts_if_all_is_learned(tmp_path, prompt, count, targets):
    rows = ExampleRows(examples_of(tmp_path, [10], prompt), 4, True, False)
    learned = sum((batch["targets"] == 1).sum() for batch in Mixture([rows], 4).once(3))
    assert (rows.overlong, rows.count, rows.unanswered, learned) == (1, count, not count, targets)


@pytest.mark.parametrize("seed", range(4))
def test_a_mix_follows_its_weights_in_tokens_and_its_epoch_passes_through_every_part(tmp_path, seed):
    r = random.Random(seed)
    weights = [r.uniform(0.5, 3) for _ in range(3)]
    streams = [StreamRows(Stream([np.full(8 * r.randrange(1, 30) + 1, id)]), 8) for id in (100, 200)]
    data = Mixture([ExampleRows(examples_of(tmp_path, [2] * 40), 8, False, False), *streams], 8, weights)
    targets = data.batch(range(10**12, 10**12 + 1000), seed, True)["targets"]
    found = np.array([((targets > 0) & (targets < 100)).sum(), (targets == 100).sum(), (targets == 200).sum()])
    np.testing.assert_allclose(found / found.sum(), np.array(weights) / sum(weights), atol=0.01)
    for end, is_whole in ((data.count, True), (data.count - 1, False)):
        seen = Counter(data.batch(range(end), seed, True)["tokens"][:, 0].tolist())
        assert (len(seen) == 42 and seen[100] >= streams[0].count and seen[200] >= streams[1].count) == is_whole
