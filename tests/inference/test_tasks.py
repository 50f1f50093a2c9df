"""`megafp8 eval --tasks` on local tasks of each kind of request, against the harness's own `hf` model."""

import json
from unittest import mock

import pytest
import torch
import yaml

from tests.checkpoint.models import command, refusal
from tests.cli.test_eval import each_evaluated, evaluated, nearly
from tests.formats.huggingface.test_published_models import SMOL, downloaded
from tests.inference.text_model import STORY, save_text_model
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"text": "The river rises in the", "choices": ["mountains", "café by the bridge", "sea"], "answer": 0},
    {"text": "Is snow cold? A. yes B. no\nAnswer:", "choices": ["A", "B"], "answer": 0},  # They share a pass.
    {"text": "In spring the snow ", "choices": ["falls", "melts"], "answer": 1},  # Its space moves.
    {"text": "", "choices": ["The water", "Water the"], "answer": 0},
    {"text": STORY, "choices": ["It opens in summer.", "Wheat."], "answer": 0},  # Longer than the context.
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "roll": {
        "num_fewshot": 0,
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}} So it goes.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{text}}",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": [".", "he"], "max_gen_toks": 10, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
OTHERS = {
    "draw": TASKS["write"] | {"generation_kwargs": {"max_gen_toks": 6, "temperature": 1.0, "num_beams": 2}},
    "unsafe": TASKS["write"] | {"unsafe_code": True},
    "broken": TASKS["write"] | {"doc_to_text": "{{absent}}"},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(tmp_path_factory.mktemp("cache"))}
    for name, settings in (TASKS | OTHERS).items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({**common, "doc_to_text": "{{text}}", **settings}))
    return folder


@pytest.fixture(autouse=True)
def no_download_counts(monkeypatch):
    """`datasets` reports each load to its makers, even that of a local file."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_text_model(folder := tmp_path_factory.mktemp("model"), adds_bos=True)
    return folder


def responses(results, task):
    return [answer for sample in results["samples"][task] for (answer,) in sample["resps"]]


def compare(folder, tasks, seq_length, fewshot=0):
    """Returns the largest difference between two log-likelihoods, and which of the choices were greedy."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    peer = HFLM(str(folder), device="cpu", dtype="float32", max_length=seq_length)
    with mock.patch("lm_eval.evaluator.add_env_info"):  # It takes seconds to list the installed packages.
        theirs = simple_evaluate(model=peer, tasks=list(TASKS), task_manager=manager, num_fewshot=fewshot)
    flags = "--tasks choose,roll write --log-samples --include-path", tasks, "--num-fewshot", fewshot
    ours = evaluated(folder, *flags, "--seq-length", seq_length)

    assert responses(ours, "write") == responses(theirs, "write")
    assert len(set(responses(ours, "write"))) > 2
    (our_sums, our_greedy), (sums, greedy) = (zip(*responses(each, "choose"), strict=True) for each in (ours, theirs))
    assert our_greedy == greedy
    pairs = zip([*our_sums, *responses(ours, "roll")], [*sums, *responses(theirs, "roll")], strict=True)
    difference = max(abs(a - b) for a, b in pairs)
    assert difference < 1e-3
    for name in TASKS:
        assert ours["tasks"][name] == nearly(theirs["results"][name], rel=1e-5)
    return difference, greedy


@pytest.mark.parametrize(("adds_bos", "fewshot"), [(True, 0), (False, 1)])
def test_a_small_model_scores_as_the_hf_model_does(adds_bos, fewshot, tasks, tmp_path, capsys):
    save_text_model(tmp_path, adds_bos)
    compare(tmp_path, tasks, seq_length=48, fewshot=fewshot)
    assert ("--num-fewshot (the task roll takes no examples)" in capsys.readouterr().err) == bool(fewshot)


def test_smollm2_scores_as_the_hf_model_does(tasks):
    difference, greedy = compare(downloaded(SMOL), tasks, seq_length=32)
    print(f"{SMOL}: log-likelihoods differ by at most {difference:.1e}")
    assert any(greedy) and not all(greedy)


def without_download_counts(commands):
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return each_evaluated(commands)


def test_answers_depend_on_neither_ranks_nor_batches(model, tasks, capsys):
    flags = model, "--tasks choose roll write draw --log-samples --include-path", tasks
    alone = evaluated(*flags, "--batch-size 1")
    assert "have no effect here: num_beams" in capsys.readouterr().err
    (shared,), (nothing,) = run_ranks(2, without_download_counts, [flags])
    assert nothing is None
    for name in ("write", "draw"):
        assert responses(shared, name) == responses(alone, name)
    for name in ("choose", "roll"):
        torch.testing.assert_close(responses(shared, name), responses(alone, name), rtol=1e-6, atol=0)
    assert responses(evaluated(*flags, "--seed 1"), "draw") != responses(alone, "draw")


def test_the_table_has_a_row_for_each_metric(model, tasks, capsys):
    flags = model, "--tasks choose --limit 3 --include-path", tasks
    found = evaluated(*flags)["tasks"]["choose"]
    assert found["sample_len"] == 3
    command("eval", *flags)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [
        ["choose", "0", name, f"{found[f'{name},none']:.4f}", f"{found[f'{name}_stderr,none']:.4f}"]
        for name in ("acc", "acc_norm")
    ]


def test_mistakes_are_explained(model, tasks, capsys, monkeypatch):
    def refused(*flags):
        return refusal(capsys, "eval", model, "--include-path", tasks, *flags)

    assert "is no folder" in refused("--tasks choose --include-path", tasks / "data.jsonl")
    assert "cannot load --tasks broken: UndefinedError: 'absent'" in refused("--tasks broken")
    assert "--confirm-run-unsafe-code" in refused("--tasks unsafe")
    assert evaluated(model, "--tasks unsafe --confirm-run-unsafe-code --limit 1 --include-path", tasks)["tasks"]
    assert "error: A task asks for the likelihood" in refused("--tasks choose --seq-length 2")
    assert "cannot run --tasks choose" in refused("--tasks choose --num-fewshot 9")
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(model / "manager.py"))  # Its own take long to index.
    assert "Did you mean choose?" in refused("--tasks chose")
