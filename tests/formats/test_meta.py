"""Meta's files, made here from a `transformers` model by the inverse of its published conversion."""

import json

import pytest
import torch

import megafp8
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.detect import open_checkpoint
from tests import engines
from tests.checkpoint.models import (
    NULL,
    RUN,
    assert_same_logits,
    command,
    edit_json,
    flip_byte,
    load_with_transformers,
    random_model,
)
from tests.ranks import run_ranks
from tests.runs import layout

BLOCK = {  # Meta's name, then Hugging Face's and the axis that is split.
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
}


def write_meta(folder, files, embedding_axis=1, accessory=False, scaled=False, vocab_size=68, prepare=None):
    """Returns the `transformers` model that the files hold, which `prepare` may change first."""
    rope = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    rope = {**(rope | dict(original_max_position_embeddings=8192) if scaled else {}), "rope_theta": 5e4}
    model = random_model(
        "Llama", vocab_size=vocab_size, rms_norm_eps=1e-5, rope_parameters=rope, max_position_embeddings=2**17
    )
    if prepare:
        prepare(model)
    names = {
        "tok_embeddings": ("model.embed_tokens", embedding_axis),
        "norm": ("model.norm", None),
        "output": ("lm_head", 0),
    }
    names |= {
        f"layers.{n}.{key}": (f"model.layers.{n}.{name}", axis) for n in (0, 1) for key, (name, axis) in BLOCK.items()
    }
    folder.mkdir(exist_ok=True)
    for rank in range(files):
        tensors = {"rope.freqs": torch.ones(4)}
        for key, (name, axis) in names.items():
            tensor = model.state_dict()[f"{name}.weight"]
            if key.endswith(("wq", "wk")):
                tensor = tensor.view(-1, 2, 4, 32).transpose(1, 2).reshape(-1, 32)
            # A view, as here, is saved with its whole storage and its strides.
            tensors[f"{key}.weight"] = tensor if axis is None else tensor.chunk(files, axis)[rank]
        if accessory:
            content = {"model": {f"llma.{key}": tensor for key, tensor in tensors.items()}}
            torch.save(content, folder / f"consolidated.{rank:02d}-of-{files:02d}.model.pth")
        else:
            torch.save(tensors, folder / f"consolidated.{rank:02d}.pth")
    params = dict(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, norm_eps=1e-5, vocab_size=-1, multiple_of=16)
    params |= dict(rope_theta=5e4, use_scaled_rope=scaled)
    (folder / ("config.json" if accessory else "params.json")).write_text(json.dumps(params))
    return model


@pytest.mark.parametrize(
    "form",
    [dict(files=1), dict(files=2), dict(files=2, embedding_axis=0, scaled=True), dict(files=2, accessory=True)],
    ids=["one file", "llama 2", "llama 3.1", "accessory"],
)
def test_logits_after_import_and_after_export(form, tmp_path):
    model = write_meta(tmp_path / "meta", **form)
    assert_same_logits(tmp_path / "meta", model)
    command("convert", tmp_path / "meta", tmp_path / "hf", "--to hf")
    exported = load_with_transformers(tmp_path / "hf")
    assert exported.config.rope_parameters == model.config.rope_parameters | {
        "rope_type": model.model.rotary_emb.rope_type
    }
    assert all(torch.equal(tensor, model.state_dict()[key]) for key, tensor in exported.state_dict().items())


def first_loss(*flags):
    run = engines.build(*flags, "--global-batch-size 2")
    return engines.next_batch(run)[0], engines.step(run).loss


def test_the_count_of_files_does_not_bind_the_layout(corpus, tmp_path):
    model = write_meta(tmp_path, files=1)
    batch, loss = run_ranks(2, first_loss, RUN, NULL, corpus, layout(tp=2), "--load", tmp_path)[0]
    logits = model(torch.tensor(batch.tokens)).logits.flatten(0, 1)
    assert loss == pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels).flatten()).item(), rel=1e-5
    )


def test_a_missing_or_altered_file_and_an_unknown_setting_are_named(tmp_path):
    write_meta(tmp_path, files=2)
    second = tmp_path / "consolidated.01.pth"
    flip_byte(second, second.stat().st_size // 2)
    with pytest.raises(DamagedCheckpoint, match=r"consolidated.01.pth is altered"):
        megafp8.load_model(tmp_path)
    second.unlink()
    with pytest.raises(DamagedCheckpoint, match=r"consolidated.01.pth is missing"):
        megafp8.load_model(tmp_path)
    edit_json(tmp_path / "params.json", moe={"num_experts": 8})
    with pytest.raises(UserError, match="sets moe"):
        megafp8.load_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(vocab_size=68, ffn_dim_multiplier=1.3, max_batch_size=32, vision_chunk_size=-1, lora_args=None), None),
        (dict(causal=False), "sets causal to False"),
        (dict(vocab_size=64), "sets vocab_size to 64"),
    ],
)
def test_a_setting_that_is_not_used_gets_a_note_unless_it_is_harmless(changes, named, tmp_path):
    write_meta(tmp_path, files=2)
    edit_json(tmp_path / "params.json", **changes)
    notes = open_checkpoint(str(tmp_path)).notes
    assert [named in note for note in notes] == ([True] if named else [])


def test_the_bounds_of_rope_scaling_reach_the_export(tmp_path):
    write_meta(tmp_path / "meta", files=1, scaled=True)
    edit_json(tmp_path / "meta/params.json", rope_scaling_factor=16, rope_high_freq_factor=2)
    command("convert", tmp_path / "meta", tmp_path / "hf")
    rope = json.loads((tmp_path / "hf/config.json").read_text())["rope_scaling"]
    assert (rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"]) == (16, 1, 2)


def test_every_file_s_tensors_are_accounted_for(tmp_path):
    write_meta(tmp_path, files=2)
    path = tmp_path / "consolidated.01.pth"
    tensors = torch.load(path)
    torch.save(tensors | {"norm.weight": tensors["norm.weight"] + 0.5}, path)
    assert open_checkpoint(str(tmp_path)).notes == (
        "the files' copies of norm.weight differ by up to 0.5; the first file's is used",
    )
    torch.save(tensors | {"layers.1.attention.gate": torch.ones(2)}, path)
    with pytest.raises(UserError, match=r"consolidated.01.pth holds layers.1.attention.gate"):
        megafp8.load_model(tmp_path)


def test_a_file_that_is_no_part_of_the_model_is_named(tmp_path):
    write_meta(tmp_path, files=2)
    write_meta(tmp_path, files=1)
    (note,) = open_checkpoint(str(tmp_path)).notes
    assert "consolidated.01.pth" in note


@pytest.mark.parametrize("shape", [(), (32,), (0, 32), (2, 4, 32)])
@pytest.mark.parametrize("key", ["tok_embeddings.weight", "layers.0.attention.wq.weight"])
def test_a_tensor_that_gives_the_sizes_must_be_a_matrix(key, shape, tmp_path):
    write_meta(tmp_path, files=1)
    path = tmp_path / "consolidated.00.pth"
    torch.save(torch.load(path) | {key: torch.ones(shape)}, path)
    with pytest.raises(UserError, match=f"{key} .* should be a matrix"):
        megafp8.load_model(tmp_path)
