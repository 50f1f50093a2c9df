"""`megafp8 audit`: its figures are a run's, it blames the right layer, and its advice works."""

import contextlib
import io
import json
import os
import shlex

import numpy as np
import pytest
import torch

from megafp8.data.indexed import IndexedDataset
from megafp8.data.loader import Microbatch
from megafp8.fp8 import Fp8State
from megafp8.inference.audit.blame import blames, own_squares
from megafp8.kernels import Kernels
from megafp8.kernels.backends import discovery
from megafp8.model.outline import linear_layers
from megafp8.optim import Rates
from tests import engines
from tests.checkpoint.models import NULL, command, random_model, refusal, save
from tests.extension import zoo
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, config, relative_error, train

FP8 = "--bf16 --fp8-format hybrid"
FACTOR = 2.0**18  # A power of two, so that the model computes the same bits in BF16.


def audited(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        command("audit", *flags, "--json")
    return json.loads(output.getvalue() or "null")


@pytest.fixture(scope="module")
def data(corpus):
    return f"--data-path {corpus.split()[1]} --device cpu"


@pytest.fixture(scope="module")
def healthy(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    train(LLAMA, corpus, "--num-layers 3 --init-method-std 0.03 --train-iters 30 --save", folder)
    return folder


def planted(healthy, corpus, folder, plant):
    run = engines.build(LLAMA, corpus, "--num-layers 3 --pretrained-checkpoint", healthy)
    weights = engines.masters(run)
    plant(weights)
    engines.set_weights(run, weights)
    save(run, folder)
    return folder


def after_a_norm(weights):
    weights["layers.1.mlp_norm.weight"][5] *= FACTOR
    for name in "gate", "up":
        weights[f"layers.1.{name}.weight"][:, 5] /= FACTOR


def inside_the_mlp(weights):
    weights["layers.1.up.weight"][5] *= FACTOR
    weights["layers.1.down.weight"][:, 5] /= FACTOR


def errors_of_a_run(checkpoint, corpus, flags, tokens):
    """Of whole gradients, from the training engine with these flags against the one without FP8."""
    ids = np.array(tokens, np.int64)[None]
    shape = ids[:, 1:].shape
    batch = Microbatch(ids[:, :-1], ids[:, 1:], np.arange(shape[1])[None], np.ones(shape, bool), np.arange(1), None)
    start = LLAMA, corpus, "--num-layers 3 --bf16 --micro-batch-size 1 --pretrained-checkpoint", checkpoint
    runs = [engines.build(*start, more) for more in (flags, "")]
    if runs[0].engine.model.fp8.history:  # With one microbatch, that is also the one before.
        runs[0].engine.apply(runs[0].engine.compute_gradients([batch], 1), 1, Rates(0.0, 0.0, 0.0))
    outcomes = [run.engine.compute_gradients([batch], 1) for run in runs]
    ours, theirs = map(engines.gradients, runs, outcomes)
    layers = linear_layers(runs[0].config)
    errors = {name: relative_error(ours, {each: theirs[each] for each in layers[name]}) for name in layers}
    return outcomes[0].loss - outcomes[1].loss, errors


def first_tokens(corpus, count=17):
    return IndexedDataset(corpus.split()[1]).tokens[:count]


@pytest.mark.parametrize(
    ("recipe", "more"),
    [("tensorwise", ""), ("delayed", ""), ("blockwise", ""), ("delayed", "--fp8-margin 12 --no-fp8-wgrad")],
)
def test_the_figures_are_those_of_a_run_with_the_same_flags(recipe, more, healthy, corpus, data, tmp_path):
    def round_to_bf16(weights):  # A run breaks a tie in that rounding in another way.
        weights.update({name: weight.bfloat16().float() for name, weight in weights.items()})

    healthy = planted(healthy, corpus, tmp_path / "rounded", round_to_bf16)
    found = audited(healthy, data, "--microbatches 1 --bf16-layers 2.qkv", more)["recipes"][recipe]
    assert more in " ".join(found["flags"])
    gap, errors = errors_of_a_run(healthy, corpus, " ".join(found["flags"]), first_tokens(corpus))
    assert found["loss_gap"] == pytest.approx(gap, abs=1e-9) and found["errors"] == pytest.approx(errors, rel=1e-6)


def test_a_healthy_model_gets_no_advice(healthy, data, capsys):
    found = audited(healthy, data)
    assert (found["advice"], found["advised"], found["blamed"]) == ([], None, [])
    errors = {recipe: trial["error"] for recipe, trial in found["recipes"].items()}
    assert 0.03 < errors["blockwise"] < errors["tensorwise"] < errors["delayed"] < 0.2
    command("audit", healthy, data)
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split()[:3] == ["tensorwise", f"{found['loss_gap']:+.4f}", f"{found['error']:.3f}"]
    assert lines[-1] == "Recommended: no change."


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_nor_does_one_that_amplifies_all_rounding_alike(family, data, tmp_path):
    random_model(family).save_pretrained(tmp_path)
    found = audited(tmp_path, data, "--seq-length 16")
    assert found["advice"] == [] and found["error"] > 0.1


@pytest.mark.parametrize(
    ("plant", "culprits"),
    [(after_a_norm, {"layers.1.mlp_in"}), (inside_the_mlp, {"layers.1.mlp_in", "layers.1.down"})],
    ids=["after-a-norm", "inside-the-mlp"],
)
def test_a_planted_outlier_is_named_and_the_advice_works(plant, culprits, healthy, corpus, data, tmp_path, capsys):
    sick = planted(healthy, corpus, tmp_path / "sick", plant)
    found, sound = audited(sick, data), audited(healthy, data)
    assert found["bf16_loss"] == sound["bf16_loss"] and set(found["blamed"]) == culprits
    assert sum(error > 1.5 * sound["errors"][name] for name, error in found["errors"].items()) > 6  # It has spread.
    assert found["advice"][:5] == [*found["flags"], "--bf16-layers"] and set(found["advice"][5:]) == culprits
    print(f"error {found['error']:.3f}, advised {found['advised']['error']:.3f}, healthy {sound['error']:.3f}")
    assert found["advised"]["error"] < min(0.35 * found["error"], 1.1 * sound["error"])

    with contextlib.redirect_stdout(io.StringIO()) as output:
        command("audit", sick, data)
    advice = output.getvalue().splitlines()[-1].removeprefix("Recommended: ")
    assert shlex.split(advice) == found["advice"] and audited(sick, data, advice)["advice"] == []
    runs = (sick, FP8), (sick, advice), (healthy, FP8)
    before, after, usual = (
        sum(errors_of_a_run(at, corpus, flags, first_tokens(corpus))[1].values()) for at, flags in runs
    )
    assert before > 2 * usual and after < 1.1 * usual


def test_an_outlier_that_changes_the_model_is_found_by_what_it_amplifies(healthy, corpus, data, tmp_path):
    """Attention's scores become huge. Its layer rounds as well as any, but all rounding up to there is amplified."""

    def plant(weights):
        weights["layers.0.attention_norm.weight"][5] *= 200

    found = audited(planted(healthy, corpus, tmp_path / "sick", plant), data)
    assert max(found["layers"], key=lambda name: found["layers"][name]["outlier"]) == "layers.0.qkv"
    assert "layers.0.qkv" in found["advice"] and found["advised"]["error"] < 0.5 * found["error"]


def test_own_errors_against_float64():
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    x, weight, grad = (torch.randn(shape, generator=generator).bfloat16() for shape in ((48, 32), (64, 32), (48, 64)))
    x[:, 3] *= 40
    kernels = Kernels.select(cpu, "reference")
    recipe = Fp8State(config(GPT, FP8), {0: ["layers.0.qkv"]}, kernels, cpu).recipe(0, "qkv")
    (found,) = blames(own_squares([recipe], x, weight, grad, kernels).numpy())

    def rounded(tensor, format):
        scale = torch.finfo(format).max / tensor.float().abs().max()
        return (tensor.float() * scale).to(format).double() / scale

    def products(x, weight, grad):
        return x @ weight.T, grad @ weight, grad.T @ x

    exact = products(x.double(), weight.double(), grad.double())
    cast = products(
        rounded(x, torch.float8_e4m3fn), rounded(weight, torch.float8_e4m3fn), rounded(grad, torch.float8_e5m2)
    )
    expected = [relative_error(a * by, b * by) for a, b, by in zip(cast, exact, (grad, x, weight), strict=True)]
    assert found[:3] == pytest.approx(expected, rel=1e-4) and found.outlier == pytest.approx(40, rel=0.3)


def test_it_starts_from_the_fp8_of_the_checkpoints_run(corpus, data, tmp_path):
    train(GPT, corpus, "--bf16 --fp8-format e4m3 --fp8-margin 1 --no-fp8-wgrad --bf16-layers 0.down --save", tmp_path)
    found = audited(tmp_path, data)
    expected = "--fp8-format e4m3 --fp8-recipe delayed --fp8-margin 1 --no-fp8-wgrad --bf16-layers 0.down"
    assert " ".join(found["flags"]) == expected
    assert all(layer["output"] > layer["weight_gradient"] == 0 for layer in found["layers"].values())
    assert "layers.0.down" not in found["layers"] and "layers.0.down" in found["errors"]
    assert audited(tmp_path, data, "--fp8-recipe blockwise --fp8-wgrad --bf16-layers")["flags"][3:] == ["blockwise"]


def test_the_outer_blocks_that_the_run_kept_in_bf16_stay_so(corpus, data, tmp_path):
    train(GPT, corpus, FP8, "--num-layers 3 --train-iters 1 --first-last-layers-bf16 --save", tmp_path)
    found = audited(tmp_path, data, "--microbatches 1")
    assert list(found["layers"]) == [f"layers.1.{name}" for name in ("qkv", "attention_out", "mlp_in", "down")]


def test_text_is_packed_like_a_token_file_and_read_only_as_far_as_needed(healthy, corpus, data, tmp_path, capsys):
    """A text starts after an end-of-document token."""
    words = " ".join(map(str, range(33)))
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": words}) + "\nnot JSON\n")
    (whole := tmp_path / "whole.jsonl").write_text(json.dumps({"text": f"66 {words}"}))
    command("preprocess --workers 1 --input", whole, "--output-prefix", tmp_path / "data", NULL)
    tokens = "--data-path", tmp_path / "data_text_document", "--device cpu"
    assert audited(healthy, "--input", text, "--device cpu --microbatches 2") == audited(healthy, *tokens)
    assert "only 33 of the 64 tokens" in capsys.readouterr().err
    short = audited(healthy, *tokens, "--seq-length 16 --micro-batch-size 8")
    assert (short["microbatches"], short["micro_batch_size"], short["seq_length"]) == (1, 2, 16)
    assert audited(healthy, *tokens, "--seq-length 100")["seq_length"] == 33


def test_a_model_of_an_extension(corpus, data, tmp_path, capsys):
    train(LLAMA, corpus, zoo.FLAG, "--train-iters 1 --save", tmp_path)
    found = audited(tmp_path, data, zoo.FLAG, "--microbatches 1")
    assert list(found["errors"]) == list(linear_layers(config(LLAMA, zoo.FLAG))) and 0 < found["error"] < 0.5
    assert "--extension" in refusal(capsys, "audit", tmp_path, data)


@pytest.mark.slow
def test_ranks_share_the_microbatches_and_give_the_same_figures(healthy, corpus, data, tmp_path):
    flags = planted(healthy, corpus, tmp_path / "sick", after_a_norm), data, "--microbatches 2"
    assert run_ranks(3, audited, *flags) == [audited(*flags), None, None]


def test_refusals(healthy, corpus, data, tmp_path, capsys, monkeypatch):
    assert "one of --input and --data-path" in refusal(capsys, "audit", healthy)
    assert "matches no linear layer" in refusal(capsys, "audit", healthy, data, "--bf16-layers layers.7")
    assert "would be in FP8" in refusal(capsys, "audit", healthy, data, "--bf16-layers layers")
    diverged = random_model("GPT2")
    diverged.transformer.ln_f.weight[0] = torch.nan
    diverged.save_pretrained(tmp_path)
    assert "not finite even in BF16" in refusal(capsys, "audit", tmp_path, data)
    assert "16 positions" in refusal(capsys, "audit", tmp_path, data, "--seq-length 17")
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": "1 2 3"}))
    assert "has no tokenizer" in refusal(capsys, "audit", tmp_path, "--input", text, "--device cpu")
    monkeypatch.setattr(discovery, "has_fp8_gemm", lambda device: False)
    assert "no FP8 GEMMs to audit" in refusal(capsys, "audit", healthy, data)


def refused_pipe(healthy, pipe):
    with contextlib.redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit):
        command("audit", healthy, "--input", pipe, "--device cpu")
    return errors.getvalue()


@pytest.mark.slow
def test_ranks_refuse_a_pipe(healthy, tmp_path):
    os.mkfifo(pipe := tmp_path / "text.jsonl")
    assert "cannot be a pipe" in run_ranks(2, refused_pipe, healthy, pipe)[0]
