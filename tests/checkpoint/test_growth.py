"""A checkpoint's vocabulary grows for a tokenizer with added tokens, in the same way at every layout."""

import json
import math

import pytest
import torch

import megafp8
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.optim.adamw import MOMENTS
from tests import engines
from tests.checkpoint.models import RUN, command, flip_byte, load_with_transformers, random_model
from tests.checkpoint.test_resharding import TYPES, of_kind, on_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, layout, relative_error, stored_state, train
from tests.tokenizer import folders
from tests.tokenizer.folders import SIZE

GROWN = "--padded-vocab-size 150"  # From 67. At TP 2 one rank holds old and new rows, and the other only new ones.
MATRICES = ("embedding.weight", "output.weight")


def grown(state, count=150):
    """What the rule says, in float64."""
    expected = dict(state)
    for name, tensor in state.items():
        if name.endswith(MATRICES):
            row = tensor.double().mean(dim=0).float() if name in MATRICES else torch.zeros(tensor.shape[1])
            expected[name] = torch.cat([tensor, row.expand(count - len(tensor), -1)])
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["tied", "untied"])
def test_every_layout_has_the_same_new_rows_and_takes_the_same_step(model, corpus, tmp_path):
    flags = model, corpus, "--kernels reference"
    ((state, _, _),) = on_ranks(1, (flags, 2, tmp_path))
    ((start, loss, after),) = on_ranks(1, ((*flags, GROWN, "--load", tmp_path), 0, None))
    assert_identical(start, grown(state))
    layouts = layout(tp=2, sp=True), layout(pp=2), layout(sharded=True)
    for ours in on_ranks(2, *(((*flags, GROWN, each, "--load", tmp_path), 0, None) for each in layouts)):
        assert_identical(ours[0], start)
        assert ours[1] == pytest.approx(loss, rel=1e-6)
        assert all(relative_error(of_kind(ours[2], kind), of_kind(after, kind)) < 1e-4 for kind in ("", *MOMENTS))


@pytest.mark.slow
def test_fp8_moments_follow_their_rows_to_another_rank(corpus, tmp_path):
    wide = "--hidden-size 128 --num-layers 1"  # A narrower embedding's moments would be in BF16.
    flags = LLAMA, wide, corpus, "--bf16 --fp8-format hybrid", TYPES.format("fp8"), layout(tp=2)
    (state, _, _), (start, loss, _) = on_ranks(2, (flags, 2, tmp_path), ((*flags, GROWN, "--load", tmp_path), 0, None))
    assert math.isfinite(loss)
    for name, tensor in grown(state).items():
        if "/" in name and name.endswith(MATRICES):  # They are cast anew, which moves one byte by some percent.
            assert relative_error(start[name], tensor) < 0.05
            assert not start[name][67:].any()
        else:
            assert torch.equal(start[name], tensor), name


@pytest.mark.slow
def test_sharded_and_offloaded_weights_grow_to_the_same_bits(corpus, tmp_path):
    flags = GPT, corpus, layout(sharded=True), "--load", tmp_path / "old"
    train(GPT, corpus, "--exit-interval 2 --save", tmp_path / "old")
    train(*flags, GROWN, "--save", tmp_path / "plain", ranks=2)
    train(*flags, GROWN, EVERYTHING, "--save", tmp_path / "offloaded", ranks=2)
    assert_identical(stored_state(tmp_path / "offloaded"), stored_state(tmp_path / "plain"))


def test_a_resume_that_grows_is_a_change_and_is_exact_afterwards(corpus, tmp_path):
    flags = LLAMA, corpus, "--save-interval 1"
    train(*flags, "--exit-interval 2 --save", tmp_path / "old")
    run = engines.build(*flags, GROWN, "--load", tmp_path / "old")
    assert "the vocabulary's rows: 67 -> 150" in [change.text for change in run.changes] and run.line.boundary == 2
    assert any("grows from 67 to 150 rows" in note for note in run.config.notes)
    train(*flags, GROWN, "--load", tmp_path / "old", "--save", tmp_path / "whole")
    train(*flags, "--load", tmp_path / "whole", "--ckpt-step 3 --save", tmp_path / "resumed")
    assert_identical(stored_state(tmp_path / "resumed"), stored_state(tmp_path / "whole"))
    with pytest.raises(UserError, match="is 100, but the checkpoint has 150 rows"):
        engines.build(*flags, "--padded-vocab-size 100 --load", tmp_path / "whole")


def test_falling_back_to_before_the_growth_keeps_the_rows(corpus, tmp_path):
    flags = LLAMA, corpus, "--load", tmp_path, "--save", tmp_path
    train(*flags, "--exit-interval 2")
    train(*flags, GROWN, "--exit-interval 3")
    flip_byte(tmp_path / "iter_0000003/rank_00000.safetensors", -1)
    train(*flags)
    assert stored_state(tmp_path)["embedding.weight"].shape == (150, 32)


def test_an_extension_s_model_grows_too(corpus, tmp_path):
    def block(site):
        return [site.attention(), site.per_token("extra", lambda: torch.nn.Linear(32, 32))]

    extension = megafp8.Extension(block=block)
    settings = megafp8.Config.from_args([*f"{LLAMA} {corpus} --exit-interval 2".split(), "--save", str(tmp_path)])
    megafp8.train(settings, extension)
    for start in ("--load", "--pretrained-checkpoint"):
        run = engines.build(LLAMA, corpus, GROWN, start, tmp_path, extension=extension)
        assert_identical(engines.masters(run), grown(stored_state(tmp_path, moments=False)))


@pytest.fixture
def published(tmp_path):
    """A model's folder, and the flags that name its tokenizer with one more token."""
    random_model("Llama", vocab_size=SIZE, hidden_size=128).save_pretrained(tmp_path / "source")
    folders.write_tokenizer_json(tmp_path / "source", {})
    folders.write_tokenizer_json(tmp_path / "wider", folders.TURN)
    start = RUN, "--mock-data --pretrained-checkpoint", tmp_path / "source"
    return *start, "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "wider"


def test_added_tokens_get_rows_that_leave_the_predictions_as_they_were(published, tmp_path):
    train(*published, "--lr 0 --save", tmp_path / "run")
    command("convert", tmp_path / "run", tmp_path / "export")
    tokens = torch.arange(16).view(1, -1)
    before, after = (load_with_transformers(tmp_path / name)(tokens).logits for name in ("source", "export"))
    assert after.shape[-1] == SIZE + 1 and relative_error(after[..., :SIZE], before) < 1e-6
    assert after.softmax(dim=-1)[..., SIZE].max() <= 1 / SIZE
    assert open_checkpoint(str(tmp_path / "export")).tokenizer()[1].encode("<turn>") == [SIZE]


def test_another_vocabulary_gets_rows_only_if_they_are_asked_for(published, tmp_path):
    (tmp_path / "wider/tokenizer.json").unlink()
    folders.write_sentencepiece(tmp_path / "wider", folders.TURN)
    with pytest.raises(UserError, match=f"another vocabulary: id .* --padded-vocab-size {SIZE + 1}"):
        engines.build(*published)
    assert engines.build(*published, "--padded-vocab-size", SIZE + 1).config.model.vocabulary == SIZE + 1


def test_the_plan_counts_the_new_rows(published, capsys):
    def parameters(*flags):
        capsys.readouterr()
        command("plan --json --make-vocab-size-divisible-by 1", *flags)
        return json.loads(capsys.readouterr().out)["parameter_bytes"]

    stored, row_bytes = parameters(*published[:3]), 4 * 128
    assert parameters(*published) == stored + 2 * row_bytes
    assert parameters(*published, "--padded-vocab-size", SIZE + 5) == stored + 5 * 2 * row_bytes
