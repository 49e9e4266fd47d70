import gc
import os
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

_cache = tempfile.TemporaryDirectory()
os.environ.update(FTRAIN_CACHE=_cache.name, HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
# Two workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this when it is imported.
if find_spec("triton") and not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"
# A full collection walks all of torch and transformers.
gc.set_threshold(50_000)

# These too wait for --thorough, which keeps CI short. Each has a close neighbour that always runs.
_SLOW = (
    r"test_an_examples_sharded_run_equals_its_one_process_run\[vision",
    r"test_a_pages_commands_run_in_miniature\[inspecting",
    r"test_layout_equals_one_process\[.* x .*gpt2",
    r"test_layout_equals_one_process\[dp x fsdp x tp",
    r"test_a_stuck_rank_is_a_timeout",
    r"test_a_dead_rank_restarts",
    r"test_two_torchrun_agents_train",
    r"test_a_divergence_is_not_restarted",
    r"test_ranks_resume_from_a_store",
    r"test_the_readmes_library_example",
    r"test_a_terminal_gets_a_live_display",
    r"test_the_trainer_peft_and_the_merged_model_agree\[rank 16",
    r"test_a_replayed_run_is_the_ordinary_one_to_the_bit\[bf16-True",
    r"test_a_sharded_resume_with_dropout_and_rounding_is_exact\[fp16",
    r"test_a_run_moves_between_meshes.*meshes1",
    r"test_a_plan_ranks_only_what_fits",
    r"test_the_listed_collectives.*reshard=true",
    r"test_two_runs_files_compare.*False",
    r"test_the_shipped_models_pass\[model.name=gpt2",
    r"test_validation_counts_every_token_once.*fsdp=4",
    r"test_rows_that_do_not_divide_among_ranks_validate_as_on_one\[[17]",
    r"test_a_step_in_halves_is_the_step.*'cp'",
    r"test_a_copied_or_moved_run.*(copytree-today|move-as the)",
    r"test_an_adapter_as_peft_writes_it.*untied",
    r"test_a_folder_gives_the_files_that_datasets_picks\[[12]\d",
    r"test_no_setting_is_parsed_and_ignored\[(model|optimizer)-[a-l]",
    r"test_transformers_gives_an_export_the_runs_validation\[(roberta|bert-AutoModelForMasked)",
    r"test_random_layout_equals_one_process\[[34]\]",
    r"test_inductor_compiles_the_route",
    r"test_the_nanochat_example_trains_resumes",
    r"test_a_placed_batch_equals_the_global_one",
    r"test_budget_and_rate_go_by_the_rows.*epochs",
    r"test_masks_heads_and_adapters_in_fp16.*lora x tp",
    r"test_ranks_meet_again_when_only_one_agent",
    r"test_layout_in_bf16_follows_one_process\[(tp past|accumulation)",
    r"test_replicas_stay_identical_under_sequence",
    r"test_a_cool_down_from_a_branch.*partly frozen",
    r"test_a_hook_that_raises_ends_the_run_saved\[step-2",
    r"test_the_listed_collectives.*qk_norm",
    r"test_twenty_updates_follow_the_truth\[adamw-.*tp",
    r"test_a_users_rules_change_no_result\[sharding[12]",
    r"test_the_same_command_carries_on_after_it_has_gone_back\[2",
    r"test_real_weights_give_transformers_logits\[openai",
    r"test_a_random_piece_equals_one_process\[1[0-4]\]",
    r"test_a_mesh_equals_one_process\[(fused|BERT)",
    r"test_a_replayed_run_is_the_ordinary_one_to_the_bit\[bf16-pure-True",
    r"test_a_users_transform_sees_whole_tensors_on_any_mesh\[mesh0",
    r"test_the_grpo_example_is_the_same_run_on_fsdp",
    r"test_a_run_with_muon_moves_through_ep",
    r"test_a_tied_embedding_spans_stages_under_zero1",
    r"test_layout_equals_one_process\[tp past the kv heads-gpt2",
)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="add the slow tests, and run the property tests in full")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        slow = re.compile("|".join(_SLOW)).match
        items[:] = [item for item in items if not (item.get_closest_marker("thorough") or slow(item.name))]
