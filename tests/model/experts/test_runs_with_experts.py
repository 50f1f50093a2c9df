"""Whole runs and commands on a mixture: two ranks that exchange tokens, fine-tuning, scoring and generation."""

import json
from unittest.mock import patch

import pytest
import torch

import megafp8
from megafp8.engine.shelves import Shelves
from megafp8.fp8 import grouped_gemm
from megafp8.parallel import HostLink, Traffic
from tests import engines
from tests.cli.test_eval import evaluated, nats, nearly
from tests.inference.test_cache import PROMPTS, decode
from tests.model.experts.mixtures import GATED, SHARED, experts
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close, reference_logits
from tests.runs import assert_identical, relative_error, rows, stored_state, train
from tests.sft.chats import CHATML, conversations, save_tokenizer, write

MODEL = f"{GATED} --moe-layer-freq [0,1] --init-method-std 0.3"
TOKENS = [(7 * place * place + 3) % 66 for place in range(40)]
# Five samples are left for validation, so in its last batch one rank has none.
UNEVEN = "--split 98,1,1 --seq-length 18 --full-validation --eval-iters 2 --skip-train"
DELAYED = "--bf16 --fp8-format hybrid --fp8-amax-history-len 2 --hidden-dropout 0.1 --offload activations"


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    """It has a trained model, a text, and conversations with their tokenizer."""
    folder = tmp_path_factory.mktemp("mixture")
    train(MODEL, corpus, "--train-iters 1 --save", folder / "model")
    (folder / "text.jsonl").write_text(json.dumps({"text": " ".join(map(str, TOKENS))}))
    save_tokenizer(folder / "tokenizer", CHATML)
    write(folder / "chats.jsonl", conversations(10))
    return folder


def fine_tuning(folder):
    model = MODEL.replace("--tokenizer-type NullTokenizer --vocab-size 67", "--tokenizer-type HuggingFaceTokenizer")
    data = "--tokenizer-model", folder / "tokenizer", "--train-data-path", folder / "chats.jsonl"
    return model, "--sft --seq-length 128 --micro-batch-size 1", *data


def scored(folder):
    return evaluated(folder / "model", "--seq-length 8 --input", folder / "text.jsonl")


def on_two_ranks(folder, corpus):
    train(MODEL, corpus, experts(2), UNEVEN, "--metrics-file", folder / "two")
    for name, stops in ("whole", ""), ("parts", "--exit-interval 2"), ("parts", ""):
        train(MODEL, corpus, experts(2), DELAYED, stops, "--save", folder / name, "--load", folder / name)
    return engines.trajectory(*fine_tuning(folder), experts(2), steps=2), scored(folder)


@pytest.fixture(scope="module")
def on_ranks(folder, corpus):
    return run_ranks(2, on_two_ranks, folder, corpus)[0]


@pytest.mark.slow
def test_ranks_that_exchange_tokens_may_run_out_of_samples_unevenly(on_ranks, folder, corpus):
    assert engines.build(MODEL, corpus, UNEVEN).streams.valid.pass_length == 5
    train(MODEL, corpus, UNEVEN, "--metrics-file", folder / "one")
    (one,), (two,) = (rows(folder / name, "valid") for name in ("one", "two"))
    assert two["lm_loss"] == pytest.approx(one["lm_loss"], rel=1e-6)


@pytest.mark.slow
def test_they_resume_exactly_with_delayed_scaling_and_offloaded_activations(on_ranks, folder):
    assert_identical(stored_state(folder / "parts", 4), stored_state(folder / "whole", 4))


@pytest.mark.slow
def test_they_fine_tune_and_score_as_one_process_does(on_ranks, folder):
    (ours, scores), alone = on_ranks, engines.trajectory(*fine_tuning(folder), steps=2)
    assert ours.losses == pytest.approx(alone.losses, rel=1e-5)
    assert_tensors_close(ours.gradients, alone.gradients)
    assert scores == nearly(scored(folder), rel=1e-6)


def test_a_loaded_model_has_the_equations_logits_and_eval_their_loss(folder, corpus):
    run, model = engines.build(MODEL, corpus), megafp8.load_model(folder / "model")
    weights = {name: x.double() for name, x in stored_state(folder / "model", moments=False).items()}
    microbatch = engines.next_batch(run)[0]
    expected = reference_logits(run.config.model, weights, microbatch)
    assert relative_error(model(torch.tensor(microbatch.tokens)), expected) < 1e-5
    scores = scored(folder)
    assert scores["lm_loss"] == pytest.approx(nats(model, [66, *TOKENS], 8) / scores["tokens"], rel=1e-5)


def test_generation_gives_the_logits_of_a_whole_pass_and_reads_only_the_chosen_experts(folder, monkeypatch):
    model = megafp8.load_model(folder / "model")
    assert 1 in decode(model, PROMPTS["ragged"], monkeypatch)
    with patch.object(grouped_gemm, "multiply", side_effect=grouped_gemm.multiply) as products:
        model(torch.tensor([[5]]))
    assert products.call_count == 2 * 2


def test_a_loaded_model_s_expert_bias_stays_fp32_in_any_type(corpus, tmp_path):
    """BF16 does not hold these steps of 0.001."""
    train(SHARED, corpus, "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --save", tmp_path)
    name, model = "layers.0.router.expert_bias", megafp8.load_model(tmp_path).to(torch.bfloat16)
    (bias,) = (each.data for each in model.network().parameters if each.name == name)
    assert torch.equal(bias, stored_state(tmp_path, moments=False)[name]) and bias.any()
    assert model(torch.tensor([TOKENS[:9]])).dtype == torch.bfloat16


def test_offloading_a_changing_load_keeps_one_buffer_for_each_tensor():
    link = HostLink(torch.device("cpu"), Traffic())
    shelves, generator = Shelves(link), torch.Generator().manual_seed(0)
    with patch.object(link, "zeros", side_effect=link.zeros) as pinned:
        for count in torch.randint(500, 1000, (200,), generator=generator).tolist():
            saved = [torch.randn(100, generator=generator), torch.randn(count, generator=generator)]
            expected = torch.cat(saved)
            shelf = shelves.store(saved)
            shelf.vacate()
            shelf.fetch()
            shelf.wait()
            assert torch.equal(torch.cat(saved), expected)
    assert pinned.call_count < 8 and link.host_bytes < 4 * (100 + 1125)
