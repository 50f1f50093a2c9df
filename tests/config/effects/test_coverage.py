"""Every flag of every command has an effect that a test observes.

A new flag fails here. Add it to a table of this folder, which runs with and without it. Only if no table can see its
effect, write a test that does, and name that in `ELSEWHERE`.
"""

import ast
import re

import pytest

from megafp8.config import Config
from megafp8.config.flags import flag_fields, spelling
from tests.config.effects import test_commands, test_numbers, test_outputs, test_steps
from tests.config.effects.tables import pairs
from tests.runs import ROOT
from tools.flag_reference import parsers

CALLS, TASKS = "config/effects/test_calls.py", "inference/test_tasks.py"
SPIKES, STOPPING = "training/guards/test_spikes.py", "training/guards/test_stopping.py"
# A command and some of its flags, and the test that observes them.
ELSEWHERE = {
    "train --log-straggler --profile-ranks": (CALLS, "test_the_busiest_rank_is_logged_and_a_chosen_one_is_traced"),
    "train --use-pytorch-profiler": (CALLS, "test_under_nsight_systems_a_trace_is_written_only_on_request"),
    "train --log-memory-to-tensorboard": (CALLS, "test_the_gpu_allocator_s_figures_are_drawn_on_request"),
    "train --distributed-backend --distributed-timeout-minutes": (CALLS, "test_ranks_on_gpus_connect_as_the_flags_say"),
    "train --attention-backend --deterministic-mode": (
        "kernels/attention/test_attention_backends.py",
        "test_the_first_backend_that_honours_the_flags_is_chosen",
    ),
    "train --use-mpi": ("parallel/test_mpi.py", "test_two_processes_train_as_two_ranks"),
    "train --async-save": ("checkpoint/test_saving.py", "test_a_background_save_holds_the_step_at_which_it_began"),
    "train --exit-signal": (STOPPING, "test_the_exit_signal_flag_adds_one_and_the_old_handlers_come_back"),
    "train --trigger-path": (STOPPING, "test_trigger_files_act_as_save_and_stop"),
    "train --spike-action": (SPIKES, "test_an_outlier_is_dropped_even_just_after_a_restart"),
    "train --spike-threshold": (SPIKES, "test_a_higher_threshold_lets_that_spike_pass"),
    "train --max-rollbacks": (SPIKES, "test_each_retry_passes_over_more_until_the_limit"),
    "train --stall-timeout-seconds": ("cli/test_streams.py", "test_a_stalled_run_exits_though_it_cannot_say_why"),
    "train --check-weight-hash-across-dp-replicas-interval": (
        "training/guards/test_sick_ranks.py",
        "test_a_replica_that_differs_is_named_before_it_can_be_saved",
    ),
    "preprocess --workers": ("cli/test_text_commands.py", "test_workers_that_cannot_start_are_named_and_ended"),
    "plan --search --keep-precision": (
        "planner/search/test_search.py",
        "test_a_search_undoes_needless_settings_and_can_keep_the_precision",
    ),
    "eval --batch-size": (CALLS, "test_eval_takes_so_many_sequences_in_a_pass"),
    "eval --tasks --include-path --log-samples --seed": (TASKS, "test_answers_depend_on_neither_ranks_nor_batches"),
    "eval --num-fewshot --confirm-run-unsafe-code": (TASKS, "test_mistakes_are_explained"),
    "doctor --distributed-backend --timeout-seconds --message-megabytes": (
        CALLS,
        "test_the_doctor_checks_a_job_as_its_options_say",
    ),
}
# Megatron needs these for what megafp8 always does, as their help says.
ALWAYS_ON = "--exit-signal-handler", "--check-for-spiky-loss", "--muon-scalar-optimizer"


def tried():
    """Each command with a flag whose effect on it a test observes."""
    training = test_numbers.CHANGES, test_numbers.PERMISSIONS, test_steps.CHANGES, test_outputs.CHANGES
    others = test_commands.CHANGES, test_commands.PERMISSIONS, test_commands.ON_A_GPU
    return {
        *(("train", change.split()[0]) for table in training for _, change in pairs(table)),
        *((run.split()[0], change.split()[0]) for table in others for run, change in pairs(table)),
        *((command, flag) for command, *flags in map(str.split, ELSEWHERE) for flag in flags),
        *(("train", flag) for flag in ALWAYS_ON),
    }


def definitions(parser):
    """Each spelling of each flag, with the section that defines it and its main spelling."""
    found = {name: (parser.prog, path.option_strings[0]) for path in parser.paths for name in path.option_strings}
    for section in parser.sections:
        for field in flag_fields(section):
            negated = [spelling(f"no_{field.name}")] if field.metadata["negatable"] else []
            names = [spelling(field.name), *negated, *field.metadata["also"]]
            found |= dict.fromkeys(names, (section, names[0]))
    assert {*found, "-h", "--help"} == set(parser._option_string_actions), "define a flag in a section"
    return found


@pytest.fixture(scope="module")
def commands():
    return {name: definitions(parser) for name, parser in {"train": Config.parser(), **parsers()}.items()}


def test_every_flag_is_tried_in_some_command_that_takes_its_section(commands):
    observed = {commands[command][flag] for command, flag in tried()}
    left_out = {(command, each[1]) for command, flags in commands.items() for each in set(flags.values()) - observed}
    assert left_out == set()


def test_every_command_is_tried_with_a_flag_of_each_of_its_sections(commands):
    """A command hands on a shared section whole. To `plan` and `samples`, the training flags only describe a run."""
    taken = {(command, section) for command, flags in commands.items() for section, _ in flags.values()}
    describing = {(command, section) for command in ("plan", "samples") for section in Config.parser().sections}
    assert taken - describing - {(command, commands[command][flag][0]) for command, flag in tried()} == set()


@pytest.mark.parametrize("flags", ELSEWHERE)
def test_a_named_test_exists_gives_the_flags_and_needs_no_gpu(flags):
    path, name = ELSEWHERE[flags]
    module = ast.parse((ROOT / "tests" / path).read_text(encoding="utf-8"))
    (source,) = (ast.unparse(node) for node in module.body if getattr(node, "name", None) == name)
    assert set(flags.split()[1:]) <= set(re.findall(r"--[\w-]+", source)) and "mark.gpu" not in source


def test_the_flags_that_change_megatron_s_results_change_ours(megatron, commands):
    """Not only memory or a log. The exception adds rows that stay out of our softmax."""
    tables = test_numbers.CHANGES, test_numbers.PERMISSIONS, test_commands.CHANGES
    changing = {change.split()[0] for table in tables for _, change in pairs(table)}
    theirs = {flag for _, flag in commands["train"].values() if megatron.get(flag, {}).get("class") == "result"}
    assert theirs - changing == {"--make-vocab-size-divisible-by"}
