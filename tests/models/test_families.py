import json

import numpy as np
import pytest

import ftrain as ft
from tests.support import on_each_rank
from tests.support.outside import hub_model, shared_file
from tests.support.ranks import on_ranks

PUBLISHED = {
    "gpt2": 124_439_808,
    "d24": 354_823_168,
    "gpt2-large": 774_030_080,
    "d48": 1_557_611_200,
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-30b-a3b": 30_532_122_624,
    "deepseek-v3": 671_026_419_200,
    "gemma3-1b": 999_885_952,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_presets_have_their_published_parameter_counts(name):
    assert sum(param.numel for param in ft.tree.leaves(ft.models.preset(name).params)) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 5}, "must divide width"),
        ({"kv_heads": 3}, "must divide heads"),
        ({"width": 12}, "even head size"),
        ({"layers": 0}, "above 0"),
        ({"width": 8.5}, "width is 8.5.*integer"),
        ({"qk_norm": "perhaps"}, "qk_norm.*boolean"),
        ({"layers": 2, "experts": 4, "dense_layers": [2]}, "from 0 to 1"),
        ({"global_layers": [0]}, "Set `window`"),
        ({"layers": 10**9}, "limit"),
        ({"layer": 2}, "Did you mean 'layers'"),
        ({"context": 2}, "Unknown Llama setting"),
    ],
)
def test_impossible_sizes_are_refused(settings, message):
    with pytest.raises(ft.UserError, match=message):
        ft.models.llama(**settings)


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [1, 2])
def test_pretrained_gpt2_gives_the_losses_that_llm_c_publishes(ranks):
    data = shared_file("llmc_gpt2_losses.json")
    found = on_ranks(ranks, on_each_rank.llmc_losses, hub_model("openai-community/gpt2"), data, {"fsdp": ranks})
    np.testing.assert_allclose(found[0], json.loads(data.read_text())["losses"], rtol=0, atol=1e-3)


def test_settings_get_their_types_and_a_shortened_preset_keeps_its_own_layers():
    config = ft.models.preset("deepseek-v3", layers=2, rope_interleave="False", gate_scale=2).config
    assert (config.rope_interleave, repr(config.gate_scale), config.dense_layers) == (False, "2.0", (0, 1))
