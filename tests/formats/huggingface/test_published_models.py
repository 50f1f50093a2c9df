"""Two real models, by their names on the Hugging Face Hub."""

import pytest
import torch

import megafp8
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from tests import engines
from tests.checkpoint.models import RUN, command, load_with_transformers
from tests.formats.huggingface.test_fp8 import linear_bytes
from tests.ranks import run_ranks
from tests.runs import layout, relative_error
from tests.tokenizer.test_tokenizers import PROSE

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = """The river rises in the mountains and flows south through a wide valley, where farmers have grown wheat for
thousands of years. In spring the snow melts, and the water covers the fields."""


def downloaded(name):
    try:
        return open_checkpoint(name).path
    except UserError as error:
        if "Hugging Face Hub" not in str(error):
            raise
        pytest.skip(f"needs the network: {error}")


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL])
def test_logits_and_tokens_after_import_and_after_export(name, tmp_path):
    from transformers import AutoTokenizer

    folder = downloaded(name)
    assert open_checkpoint(str(folder)).notes == ()
    ids = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    assert open_checkpoint(str(folder)).tokenizer()[1].encode(TEXT) == ids
    tokens = torch.tensor([ids])
    logits = load_with_transformers(folder)(tokens).logits
    imported = relative_error(megafp8.load_model(folder)(tokens), logits)
    command("convert", folder, tmp_path, "--to hf")
    exported = relative_error(load_with_transformers(tmp_path)(tokens).logits, logits)
    print(f"{name}: relative error {imported:.1e} after import, {exported:.1e} after export")
    assert max(imported, exported) < 1e-4
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXT)["input_ids"] == ids
    (tmp_path / "model.safetensors").unlink()


def test_smollm2_in_fp8_has_half_the_bytes_and_nearly_its_loss(tmp_path):
    """On 2,048 tokens of Python's language reference. transformers rounds the activations to FP8 too."""
    from transformers import AutoTokenizer

    folder = downloaded(SMOL)
    command("convert", folder, tmp_path, "--to hf --dtype fp8")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(tmp_path)(PROSE)["input_ids"][:2048]).view(4, 512)

    def loss(model):
        return sum(model(row, labels=row).loss.item() for row in tokens.split(1)) / len(tokens)

    ratio = linear_bytes(tmp_path) / linear_bytes(folder)
    exact, served = loss(load_with_transformers(folder)), loss(load_with_transformers(tmp_path))
    print(f"bytes: {ratio:.4f}; loss {exact:.4f}, and {served:.4f} in FP8 ({served / exact - 1:+.2%})")
    assert ratio == pytest.approx(0.5, abs=0.005)  # And 4 bytes for each row.
    assert served < 1.01 * exact
    (tmp_path / "model.safetensors").unlink()


def losses_on_one_batch(*flags):
    """Before and after a step on it."""
    run = engines.build(*flags)
    batch, before = engines.next_batch(run), engines.step(run)
    after = run.engine.evaluate(batch)
    return batch[0], before.loss, after.losses["lm_loss"] / after.tokens


@pytest.mark.parametrize(("ranks", "flags"), [(3, layout(tp=3)), (2, layout(pp=2))], ids=["TP 3", "PP 2"])
def test_smollm2_trains_on_in_fp8(ranks, flags, tmp_path):
    folder = downloaded(SMOL)
    (tmp_path / "text.txt").write_text(TEXT.replace("\n", " "))
    tokenizer = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder
    command("preprocess --workers 1 --input", tmp_path / "text.txt", "--output-prefix", tmp_path / "data", *tokenizer)
    data = "--split 1,0,0 --data-path", tmp_path / "data_text_document"
    # The weights start as BF16 values, so one step must be large to move them at all.
    sizes = "--seq-length 32 --micro-batch-size 1 --global-batch-size 1 --lr 1e-3 --bf16 --fp8-format hybrid"
    batch, before, after = run_ranks(ranks, losses_on_one_batch, RUN, sizes, flags, *data, "--load", folder)[0]
    logits = load_with_transformers(folder)(torch.tensor(batch.tokens)).logits
    exact = torch.nn.functional.cross_entropy(logits[0], torch.tensor(batch.labels[0])).item()
    print(f"loss {exact:.3f} in transformers; in FP8 {before:.3f}, and {after:.3f} after a step")
    # FP8 moves the loss of 32 tokens by a few percent. One misplaced shard takes it to about 10.
    assert before == pytest.approx(exact, rel=0.1)
    assert after < 0.9 * before
