"""Other releases' forms of Megatron-LM's files, made here by rewriting the golden ones."""

import argparse
import os
import pickle
import re
import shutil

import pytest
import torch

import megafp8
from megafp8.checkpoint.architecture import reconciled
from megafp8.checkpoint.lazy import Lazy
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats import torch_file
from megafp8.formats.detect import open_checkpoint
from megafp8.optim.adamw import MOMENTS
from megafp8.parallel import Box
from tests import engines
from tests.checkpoint.models import flip_byte
from tests.formats.megatron.test_golden import flags, megatron_logits
from tests.runs import assert_identical, config, stored_state

STEP, FILE = "iter_0000004", "model_optim_rng.pt"
BEFORE_CORE = {
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
    "pre_mlp_layernorm": "post_attention_layernorm",
}
ENGINE = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def loaded(path):
    content = torch_file.load_saved(path)
    plain = {key: value for key, value in vars(content["args"]).items() if isinstance(value, int | float | str)}
    model = {key: t.read(Box.whole(t.shape)) for key, t in content["model"].items() if isinstance(t, Lazy)}
    model = {key: tensor.clone() for key, tensor in model.items() if "_extra_state" not in key}
    return {"args": argparse.Namespace(**plain), "model": model, "iteration": 4, "checkpoint_version": 3.0}


def rewritten(golden, model, folder, change):
    """The golden legacy checkpoint, with `change` applied to each rank's content."""
    for path in (golden / "ckpt" / model / "legacy" / STEP).glob(f"*/{FILE}"):
        change(content := loaded(path))
        (folder / STEP / path.parent.name).mkdir(parents=True)
        torch.save(content, folder / STEP / path.parent.name / FILE)
    return folder


def renamed(tensors, names):
    pattern = "|".join(map(re.escape, names))
    return {re.sub(pattern, lambda match: names[match[0]], key): tensor for key, tensor in tensors.items()}


def with_transformer_engine(content):
    content["model"] = renamed(content["model"], ENGINE) | {"decoder.layers.0.mlp.linear_fc1._extra_state": b"\0"}


def before_core(content):
    tensors, model = renamed(content["model"], BEFORE_CORE), {"encoder": {}, "embedding": {}}
    content["model"] = {"language_model": model}
    for key, tensor in tensors.items():
        part, _, rest = key.partition(".")
        if part == "decoder":
            model["encoder"][rest] = tensor
        elif part == "embedding":
            model["embedding"][rest.removesuffix(".weight")] = {"weight": tensor}
        else:
            content["model"]["word_embeddings_for_head"] = {"weight": tensor}
    content["args"].layernorm_epsilon = vars(content["args"]).pop("norm_epsilon", 1e-5)


def zero_centred(content):
    content["args"].layernorm_zero_centered_gamma = True
    content["model"] = {key: t - key.endswith("layernorm.weight") * 1 for key, t in content["model"].items()}


def doubling(levels):
    """A few bytes in a pickle, with 2^levels paths to its innermost value."""
    nested = {"inner": 1}
    for _ in range(levels):
        nested = {"left": nested, "right": nested}
    return nested


def assert_golden_logits(folder, golden, model):
    tokens, logits = megatron_logits(golden, f"{model}/legacy")
    assert (megafp8.load_model(folder)(tokens) - logits).abs().max() < 1e-4


@pytest.mark.parametrize("change", [with_transformer_engine, before_core, zero_centred])
def test_other_names_for_the_same_model(change, golden, tmp_path):
    assert_golden_logits(rewritten(golden, "gpt", tmp_path, change), golden, "gpt")


def test_virtual_stages_and_a_release(golden, tmp_path):
    """Four layers, of which the last two repeat the first two, so stage 0 holds layers 0 and 2."""

    def interleave(content):
        content["args"].num_layers, tensors = 4, content.pop("model")
        content["model0"] = {key: t for key, t in tensors.items() if "layers" in key or "embedding" in key}
        content["model1"] = {
            key: 2 * t if "layers" in key else t for key, t in tensors.items() if "embedding" not in key
        }

    rewritten(golden, "llama", tmp_path, interleave)
    (tmp_path / STEP).rename(tmp_path / "release")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("release")
    state = stored_state(golden / "ckpt/llama/hf")
    later = {re.sub(r"\d", lambda n: str(int(n[0]) + 2), key): 2 * t for key, t in state.items() if "layers" in key}
    assert_identical(stored_state(tmp_path), state | later)
    run = engines.build(*flags(golden, "llama/legacy", tmp_path), "--num-layers 4 --load", tmp_path)
    assert run.progress.iteration == 0


def test_a_legacy_resume_takes_adam_s_state_and_the_fp32_masters(golden, tmp_path):
    def train_in_bf16(content):
        masters = [[t for t in content["model"].values() if t.dim() == axes] for axes in (2, 1)]
        adam = torch.optim.AdamW([{"params": group} for group in masters])
        for master in content["model"].values():
            adam.state[master] = {"step": torch.tensor(3.0), "exp_avg": -master, "exp_avg_sq": master**2}
        content["optimizer"] = {"optimizer": adam.state_dict(), "fp32_from_fp16_params": masters}
        content["model"] = {key: tensor.bfloat16() for key, tensor in content["model"].items()}

    rewritten(golden, "llama", tmp_path, train_in_bf16)
    exact, state = stored_state(golden / "ckpt/llama/hf"), stored_state(tmp_path)
    for name, weight in exact.items():
        assert torch.equal(state[f"{MOMENTS[0]}/{name}"], -weight)
        assert torch.equal(state[f"{MOMENTS[1]}/{name}"], weight**2)
    run = engines.build(*flags(golden, "llama/legacy", tmp_path), "--bf16 --load", tmp_path)
    assert run.progress.adam_steps == 3
    assert_identical(engines.masters(run), exact)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda content: vars(content["args"]).update(num_experts=[8]), "DeepSpeed"),
        (lambda content: vars(content["args"]).update(position_embedding_type="alibi"), "position_embedding_type"),
        (lambda content: content.update(checkpoint_version=1.0), "checkpoint_version 1.0"),
        (lambda content: content.pop("args"), "without Megatron's arguments"),
        (lambda content: content["model"].update({"decoder.extra.weight": torch.ones(2)}), "decoder.extra.weight"),
        (lambda content: vars(content["args"]).update(num_layers=10**9), "at most 10,000"),
        (lambda content: vars(content["args"]).update(pipeline_model_parallel_size=10**9), "mp_rank_00_002"),
        (lambda content: vars(content["args"]).update(kv_channels="wide"), "kv_channels should be a number"),
        (lambda content: vars(content["args"]).update(rotary_base=-1), "rotary_base should be a number above 0"),
        (lambda content: vars(content["args"]).update(consumed_train_samples="all"), "not all whole numbers"),
        (lambda content: content["model"].update(extra=doubling(60)), "in two places"),
    ],
)
def test_what_cannot_be_reproduced_is_named(change, named, golden, tmp_path):
    with pytest.raises(UserError, match=named):
        megafp8.load_model(rewritten(golden, "gpt", tmp_path, change))


def test_an_optimizer_s_state_is_searched_once(golden, tmp_path):
    rewritten(golden, "gpt", tmp_path, lambda content: content.update(optimizer={"a": doubling(60), "step": 3}))
    assert open_checkpoint(str(tmp_path)).progress.adam_steps == 3


def test_what_is_not_read_is_named(golden, tmp_path):
    def drift(content):
        if "output_layer.weight" in content["model"]:
            content["model"]["output_layer.weight"][-1, -1] += 0.5

    assert open_checkpoint(str(golden / "ckpt/gpt/legacy")).notes == ()
    rewritten(golden, "gpt", tmp_path, drift)
    (tmp_path / STEP / "mp_rank_07_000").mkdir()
    copy, folder = open_checkpoint(str(tmp_path)).notes
    assert "up to 0.5 from the tied embedding" in copy and "mp_rank_07_000 was not read" in folder


def test_its_dropout_is_taken_unless_a_flag_gives_one(golden, tmp_path):
    rewritten(golden, "gpt", tmp_path, lambda content: vars(content["args"]).update(hidden_dropout=0.25))
    settled = reconciled(config("--use-checkpoint-args --attention-dropout 0.5"), open_checkpoint(str(tmp_path)))
    assert (settled.random.hidden_dropout, settled.random.attention_dropout) == (0.25, 0.5)
    assert "--attention-dropout 0.5 replaces the checkpoint's 0.0" in settled.notes


def writable_copy(golden, form, folder):
    shutil.copytree(golden / "ckpt/gpt" / form / STEP, folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for path in (folder, *folder.glob("*/")):
        path.chmod(0o755)


def test_torch_dist_with_its_arguments_in_a_file_of_their_own(golden, tmp_path):
    writable_copy(golden, "torch_dist", tmp_path)
    index = (tmp_path / ".metadata").read_bytes()
    (tmp_path / ".metadata").write_bytes(index.replace(b"common_state/", b"unused_state/"))
    common = loaded(golden / "ckpt/gpt/legacy" / STEP / "mp_rank_00_000" / FILE)
    torch.save(common | {"model": None}, tmp_path / "common.pt")
    assert_golden_logits(tmp_path, golden, "gpt")


@pytest.mark.parametrize(
    ("form", "name"),
    [("torch_dist", ".metadata"), ("torch_dist", "__1_0.distcp"), ("legacy", f"mp_rank_01_001/{FILE}")],
)
def test_a_missing_cut_or_altered_file_is_named(form, name, golden, tmp_path):
    writable_copy(golden, form, tmp_path)
    path, data = tmp_path / name, (tmp_path / name).read_bytes()
    if name != ".metadata":  # Which has no checksum.
        weight = stored_state(tmp_path)["final_norm.weight" if form == "torch_dist" else "layers.1.q.weight"]
        flip_byte(path, data.index(weight.flatten()[-8:].numpy().tobytes()))
    for damage in (lambda: None, lambda: path.write_bytes(data[: len(data) // 2]), path.unlink)[name == ".metadata" :]:
        damage()
        with pytest.raises(DamagedCheckpoint, match=re.escape(name)):
            megafp8.load_model(tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_calls_nothing(golden, tmp_path):
    trace = tmp_path / "called"
    rewritten(golden, "gpt", tmp_path, lambda content: content.update(rng_state=MakesAFolder(trace)))
    assert_golden_logits(tmp_path, golden, "gpt")
    assert not trace.exists()
    pickle.loads(pickle.dumps(MakesAFolder(trace)))
    assert trace.exists()
