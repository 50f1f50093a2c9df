"""Each command of the README, the install page and docs/tasks runs, at smaller sizes, and does what its page says.

The recipes share one folder, as a reader's do. `torchrun`, `sbatch` and the first training start real processes.
"""

import contextlib
import json
import math
import re
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.pages import PYTHON, blocks, follow, in_shell, in_this_process
from tests.runs import ROOT, assert_identical, relative_error, rows, stored_state
from tests.sft.chats import CHATML
from tests.training.test_slurm import Cluster

pytestmark = pytest.mark.slow

SMALL_YAML = {
    "num-layers: 4": "num-layers: 2",
    "seq-length: 64": "seq-length: 16",
    "micro-batch-size: 16": "micro-batch-size: 8",
    "train-iters: 400": "train-iters: 20",
    "-interval: 100": "-interval: 5",
    "eval-iters: 10": "eval-iters: 1",
}


def make_checkout(folder):
    for name in ("Makefile", "pyproject.toml", "csrc", "examples", "pretrain_gpt.py", "tests"):
        (folder / name).symlink_to(ROOT / name)
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / ".venv/bin/activate").touch()
    return folder


def publish_tiny_llamas():
    """Folders take the place of the Hub's models of the same names."""
    texts = [json.loads(line)["text"] for line in Path("data/held_out.jsonl").read_text().splitlines()]
    trained, special = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trained.train_from_iterator(texts, 500, show_progress=False, special_tokens=special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token=special[0])
    sizes = dict(hidden_size=48, intermediate_size=64, num_attention_heads=3, num_key_value_heads=1)
    torch.manual_seed(0)
    settings = transformers.LlamaConfig(vocab_size=500, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(settings).to(torch.bfloat16)
    for name, template in (("SmolLM2-135M", None), ("SmolLM2-135M-Instruct", CHATML)):
        tokenizer.chat_template = template
        for part in (model, tokenizer):
            part.save_pretrained(f"HuggingFaceTB/{name}")


def plant_an_outlier(source, folder):
    """Copy a model, with one channel of an MLP far larger and the next matrix's column as much smaller."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight[0] *= 2**18
        mlp.down_proj.weight[:, 0] /= 2**18
    for part in (model, transformers.AutoTokenizer.from_pretrained(source)):
        part.save_pretrained(folder)


def training_in_shell(command):
    return in_shell(command) if command.startswith("megafp8 train ") else in_this_process(command)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A checkout in which the install page and the first recipe were followed, and what that recipe printed."""
    with contextlib.chdir(make_checkout(tmp_path_factory.mktemp("checkout"))):
        follow("docs/install.md")
        publish_tiny_llamas()
        return Path.cwd(), follow("docs/tasks/pretrain.md", SMALL_YAML, training_in_shell)


@pytest.fixture
def checkout(pretrained, monkeypatch):
    monkeypatch.chdir(pretrained[0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(pretrained[0] / "cache"))


def figure(label, printed):
    """The number after the label's last mention."""
    return float(re.findall(rf"{label} +([-+.\dE]+)", printed)[-1])


def losses(run):
    return [row["lm_loss"] for row in rows(f"{run}/metrics.jsonl")]


def test_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(make_checkout(tmp_path))
    demo, tests = follow("README.md")
    first, last = map(float, re.search(r"The loss fell from (\S+) to (\S+) on", demo).groups())
    assert last < first - 0.5 and "native (" in demo and "1 passed" in tests


def test_each_recipe_has_a_test_here_and_a_row_in_the_readme():
    pages = [page.stem for page in (ROOT / "docs/tasks").glob("*.md")]
    assert set(re.findall(r"docs/tasks/([\w-]+)\.md\)", (ROOT / "README.md").read_text())) == set(pages)
    assert set(re.findall(r'follow\("docs/tasks/([\w-]+)\.md', Path(__file__).read_text())) == set(pages)


def test_pretraining_starts_at_a_blind_guess_and_learns(pretrained, checkout):
    *_, training, page, scores, sample = pretrained[1]
    assert losses("runs/mine")[0] == pytest.approx(math.log(2048), abs=0.1) and len(losses("runs/mine")) == 20
    validations = [row["lm_loss"] for row in rows("runs/mine/metrics.jsonl", "valid")]
    assert validations == sorted(validations, reverse=True) and validations[-1] < math.log(2048) - 0.5
    assert figure("lm loss", scores) == pytest.approx(figure("lm loss value:", training), abs=0.3)
    assert "<svg" in Path(page.strip()).read_text() and sample.startswith("Return the")


def test_a_continued_model_scores_better_and_its_export_has_its_logits(checkout):
    before, _, training, after, _ = follow("docs/tasks/continue.md", {"--lr 1e-4": "--lr 3e-3"})
    assert figure("lm loss", after) < figure("lm loss", before) - 0.3
    assert float(re.search(r"lm loss: (\S+)", training)[1]) == pytest.approx(figure("lm loss", before), abs=0.1)


def test_fine_tuning_learns_the_answers_and_their_end(checkout, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    smaller = {"lr: 1e-4": "lr: 3e-3"}
    samples, before, training, *_ = follow("docs/tasks/fine-tune.md", smaller)
    chats = [json.loads(line)["messages"] for line in Path("data/chats.jsonl").read_text().splitlines()]
    shown = [answer for line in samples.splitlines() for answer in json.loads("{" + line)["answers"]]
    assert shown and set(shown) <= {answer["content"] + "<|im_end|>" for _, answer in chats}
    assert figure("lm loss value:", training) < figure("lm loss value:", before) - 0.3

    tokenizer = transformers.AutoTokenizer.from_pretrained("runs/chat-hf")
    (example,) = blocks("docs/tasks/fine-tune.md", "json")
    ids = tokenizer.apply_chat_template(json.loads(example)["messages"], return_tensors="pt")["input_ids"]
    base, tuned = map(
        transformers.AutoModelForCausalLM.from_pretrained, ("HuggingFaceTB/SmolLM2-135M-Instruct", "runs/chat-hf")
    )
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert ids[0, -2] == end and tuned(ids).logits[0, -3].softmax(0)[end] > base(ids).logits[0, -3].softmax(0)[end]
    assert end in tuned.generation_config.eos_token_id


def test_the_plans_are_as_shown_and_a_run_has_its_planned_peak(checkout):
    smaller = {"--search": "--search --num-layers 2"}
    *_, search, plan, training = follow("docs/tasks/fit.md", smaller, same_numbers=True)
    assert "Layouts that fit" in search and figure("peak", training) == figure("peak", plan)


def test_the_audit_tells_a_sound_model_from_one_with_an_outlier_and_fp8_costs_less_than_a_seed(checkout):
    plant_an_outlier("HuggingFaceTB/SmolLM2-135M", "outlier")
    sound, with_outlier, _, _, *scores, page = follow("docs/tasks/fp8.md", {"HuggingFaceTB/SmolLM2-135M": "outlier"})
    assert 0.01 < figure(r"\ntensorwise +\S+", sound) < 0.2 < figure(r"\ntensorwise +\S+", with_outlier)
    fp8, twin, other_seed = (figure("lm loss", each) for each in scores)
    assert 0 < abs(fp8 - twin) < abs(other_seed - twin)
    assert "fp8_format" in Path(page.strip()).read_text()


def test_a_run_goes_on_from_megatrons_format_and_returns_to_it_whole(checkout):
    smaller = {"--ckpt-step 200": "--ckpt-step 10", "--exit-interval 300": "--exit-interval 15"}
    *_, training, _ = follow("docs/tasks/megatron.md", smaller)
    (unbroken,) = (row["lm_loss"] for row in rows("runs/mine/metrics.jsonl", "valid") if row["iteration"] == 15)
    assert figure("lm loss value:", training) == pytest.approx(unbroken, abs=1e-3)
    assert relative_error(stored_state("runs/moved"), stored_state("runs/mine", 15)) < 0.01
    assert_identical(stored_state("runs/back"), stored_state("runs/moved"))


def test_a_chain_of_jobs_ends_with_the_weights_of_one_run(checkout, tmp_path):
    cluster = Cluster(tmp_path, f'exec "{PYTHON}" -m torch.distributed.run "$@"')
    jobs = []

    def submit_and_wait(command):
        if not command.startswith("sbatch "):
            return in_this_process(command)
        in_shell(command, env=cluster.environment | {"SLURM_JOB_ID": "0"})
        gpus, first = 2 if "doctor" in command else 1, len(jobs)
        while queued := min(cluster.queue.iterdir(), default=None):
            script = [word for word in queued.read_text().split() if not re.match("--parsable|--dependency", word)]
            queued.unlink()
            slurm = {"SLURM_JOB_ID": queued.name, "SLURM_GPUS_ON_NODE": str(gpus)}
            jobs.append(in_shell(" ".join(["exec bash", *script]), env=cluster.environment | slurm))
        return "".join(jobs[first:])

    follow("docs/tasks/slurm.md", {"--exit-interval 200": "--exit-interval 10"}, submit_and_wait)
    assert len(jobs) == 3 and "FAILED" not in jobs[0] and Path("runs/slurm/DONE").exists()
    assert_identical(stored_state("runs/slurm"), stored_state("runs/mine"))


def test_an_added_layer_starts_as_the_baseline_and_trains(checkout):
    follow("docs/tasks/extend.md")
    assert losses("runs/shift")[0] == losses("runs/mine")[0] and losses("runs/shift")[1:] != losses("runs/mine")[1:]
    assert stored_state("runs/shift")["layers.1.shift.mix"].abs().min() > 0
