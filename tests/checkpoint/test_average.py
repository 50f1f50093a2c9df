"""`megafp8 average`, held to means that numpy takes in float64."""

import argparse
import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import megafp8
from megafp8.checkpoint import save
from megafp8.formats.detect import open_checkpoint
from megafp8.tokenizer.templates import own_template
from tests.checkpoint.models import NULL, RUN, TOKENS, assert_same_logits, command, flip_byte, random_model, refusal
from tests.checkpoint.test_later_releases import change
from tests.checkpoint.test_memory import BOUND, extra_bytes
from tests.extension.test_loading import with_extra
from tests.formats.test_meta import write_meta
from tests.runs import GPT, LLAMA, assert_identical, config, layout, rows, stored_state, train
from tests.sft.chats import CHATML, save_model

HERE = Path(__file__).parent


def mean(states, weights=None):
    """Float64 holds these sums exactly, or to 29 bits more than FP32 keeps. So a mean is expected bit for bit."""
    stacks = {name: np.stack([state[name].double().numpy() for state in states]) for name in states[0]}
    return {name: torch.from_numpy(np.average(each, axis=0, weights=weights)).float() for name, each in stacks.items()}


def weights_of(path, step=None):
    return stored_state(path, step, moments=False)


def step_of(run, step):
    return run / f"iter_{step:07d}"


def publish(folder, seed, dtype=torch.float32, family="Llama", **settings):
    """A Hugging Face model with weights of its own. Returns them under that library's names."""
    model, generator = random_model(family, **settings), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.to(dtype).save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def add_tokenizer(folder, words, **settings):
    vocabulary = {word: index for index, word in enumerate(["<end>", *words])}
    Tokenizer(models.WordLevel(vocabulary, unk_token="<end>")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", **settings}))


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """Four steps in BF16, whose masters have bits that the weights lack."""
    folder = tmp_path_factory.mktemp("average") / "run"
    train(LLAMA, corpus, "--bf16 --hidden-dropout 0.25 --save-interval 1 --save", folder)
    return folder


@pytest.mark.parametrize("weights", [None, [1, 5, 3], [0, 2, 1], [2.0**-1070, 2.0**-1069, 2.0**-1070]])
def test_the_last_steps_of_a_run(weights, run, tmp_path):
    command("average", run, "--last 3 --output", tmp_path, *(["--weights", *weights] if weights else []))
    shares = weights and np.array(weights) / min(filter(None, weights))
    assert_identical(stored_state(tmp_path), mean([weights_of(run, step) for step in (2, 3, 4)], shares))


def test_the_sum_is_rounded_only_once(tmp_path):
    """In FP32 the small term would be lost between the two that cancel."""
    state = publish(tmp_path / "0", seed=0)
    for number, value in enumerate([2.0**30, 3.0, -(2.0**30)]):
        if number:
            shutil.copytree(tmp_path / "0", tmp_path / f"{number}")
        save_file(
            {key: torch.full_like(t, value) for key, t in state.items()}, tmp_path / f"{number}/model.safetensors"
        )
    command("average", *(tmp_path / name for name in "012"), "-o", tmp_path / "mean")
    assert all((tensor == 1).all() for tensor in weights_of(tmp_path / "mean").values())


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_layouts_and_formats_mix(order, run, corpus, tmp_path):
    train(LLAMA, corpus, layout(tp=2, sharded=True), "--seed 5 --train-iters 1 --save", tmp_path / "split", ranks=4)
    command("convert", step_of(run, 1), tmp_path / "hf", "--dtype bf16")
    sources = [tmp_path / "split", tmp_path / "hf", run][::order]
    command("average", *sources, "-o", tmp_path / "mean", "--weights 0.25 1 0.5")
    assert_identical(weights_of(tmp_path / "mean"), mean(list(map(weights_of, sources)), [0.25, 1, 0.5]))


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Qwen3"])
def test_published_models_give_the_logits_of_transformers_with_the_mean(family, tmp_path, capsys):
    types = {"a": torch.bfloat16, "b": torch.float16, "c": torch.float32}
    states = [publish(tmp_path / name, seed, dtype, family) for seed, (name, dtype) in enumerate(types.items())]
    command("average", *(tmp_path / name for name in types), "-o", tmp_path / "mean")
    assert "it has no tokenizer" in capsys.readouterr().out
    expected = random_model(family)
    assert not expected.load_state_dict(mean(states), strict=False).unexpected_keys
    assert_same_logits(tmp_path / "mean", expected)
    command("convert", tmp_path / "mean", tmp_path / "hf")
    assert_identical(load_file(tmp_path / "hf/model.safetensors"), mean(states))
    assert "has no tokenizer" in refusal(capsys, "generate", tmp_path / "mean", "--prompt 1")


def test_meta_s_files_and_their_order_of_rows(tmp_path, capsys):
    model = write_meta(tmp_path / "one", files=1)
    write_meta(tmp_path / "two", files=2)
    command("average", tmp_path / "one", tmp_path / "two", "-o", tmp_path / "mean")
    assert_same_logits(tmp_path / "mean", model)
    model.save_pretrained(tmp_path / "hf")
    message = refusal(capsys, "average", tmp_path / "one", tmp_path / "hf", "-o", tmp_path / "mixed")
    assert "--rotary-interleaved is True in the first and False" in message and "megafp8 convert" in message


def test_megatron_s_masters_are_taken_and_not_its_rounded_weights(tmp_path):
    shapes = {"embedding.word_embeddings": (16, 8), "decoder.final_layernorm": (8,)}
    block = {"input_layernorm": (8,), "self_attention.linear_qkv": (24, 8), "self_attention.linear_proj": (8, 8)}
    block |= {"pre_mlp_layernorm": (8,), "mlp.linear_fc1": (32, 8), "mlp.linear_fc2": (8, 32)}
    shapes |= {f"decoder.layers.0.{name}": shape for name, shape in block.items()}
    args = argparse.Namespace(num_layers=1, hidden_size=8, num_attention_heads=2, max_position_embeddings=4, bf16=True)
    vars(args).update(normalization="RMSNorm", add_bias_linear=False, position_embedding_type="rope")
    vars(args).update(tensor_model_parallel_size=1, pipeline_model_parallel_size=1)
    generator, saved = torch.Generator().manual_seed(0), []
    for step in 1, 2:
        masters = {f"{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        groups = [[tensor for tensor in masters.values() if tensor.dim() == axes] for axes in (2, 1)]
        adam = torch.optim.AdamW([{"params": group} for group in groups])
        for master in masters.values():
            adam.state[master] = {"step": torch.tensor(1.0), "exp_avg": -master, "exp_avg_sq": master**2}
        content = dict(args=args, iteration=step, checkpoint_version=3.0)
        content["model"] = {name: master.bfloat16() for name, master in masters.items()}
        content["optimizer"] = {"optimizer": adam.state_dict(), "fp32_from_fp16_params": groups}
        (folder := step_of(tmp_path / "megatron", step) / "mp_rank_00").mkdir(parents=True)
        torch.save(content, folder / "model_optim_rng.pt")
        saved.append(masters)
    command("average", tmp_path / "megatron", "--last 2 -o", tmp_path / "mean")
    ours, expected = weights_of(tmp_path / "mean"), mean(saved)
    assert torch.equal(ours["embedding.weight"], expected["embedding.word_embeddings.weight"])
    assert torch.equal(ours["layers.0.down.weight"], expected["decoder.layers.0.mlp.linear_fc2.weight"])


@pytest.mark.parametrize("model", ["gpt", "llama"])
def test_megatron_s_three_forms_of_a_model_are_one_model(model, golden, tmp_path):
    sources = [golden / "ckpt" / model / form for form in ("torch_dist", "legacy", "hf")]
    command("average", *sources, "-o", tmp_path)
    assert_identical(weights_of(tmp_path), mean(list(map(weights_of, sources))))


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_a_checkpoint_of_an_earlier_release_is_its_own_mean(version, tmp_path, capsys):
    command("average", *[HERE / version] * 3, "--weights 0.1 0.7 0.3 -o", tmp_path)
    assert "is named 3 times" in capsys.readouterr().out
    assert_identical(stored_state(tmp_path), weights_of(HERE / version))
    assert (
        open_checkpoint(str(tmp_path)).tokenizer_checksums == open_checkpoint(str(HERE / version)).tokenizer_checksums
    )


@pytest.mark.parametrize("order", [1, -1])
def test_gains_take_the_form_of_the_first_source(order, corpus, tmp_path):
    flags = GPT, corpus, "--qk-layernorm --train-iters 1 --save"
    train(*flags, tmp_path / "plain")
    train(*flags, tmp_path / "centred", "--apply-layernorm-1p --seed 7")
    command("average", *[tmp_path / "plain", tmp_path / "centred"][::order], "-o", tmp_path / "mean")
    plain, centred = weights_of(tmp_path / "plain"), weights_of(tmp_path / "centred")
    gains = [name for name, tensor in plain.items() if tensor.mean() > 0.9]
    assert len(gains) == 9 and open_checkpoint(str(tmp_path / "mean")).model.apply_layernorm_1p == (order == -1)
    moved = centred if order == 1 else plain
    moved |= {name: moved[name].double() + order for name in gains}
    assert_identical(weights_of(tmp_path / "mean"), mean([plain, centred]))


def test_the_other_commands_take_it(run, tmp_path, capsys):
    command("average", step_of(run, 1), run, "--weights 1 3 -o", tmp_path / "mean")
    assert f"0.7500  {step_of(run, 4)} (megafp8)" in capsys.readouterr().out
    command("inspect", tmp_path / "mean", "--verify --json")
    facts = json.loads(capsys.readouterr().out)
    assert facts["mean_of"] == {str(step_of(run, 1)): 0.25, str(step_of(run, 4)): 0.75}
    assert facts["verified"] == "every checksum" and facts["weights"] == ["float32"] and "exp_avg" not in facts
    command("convert", tmp_path / "mean", tmp_path / "hf")
    assert torch.equal(megafp8.load_model(tmp_path / "mean")(TOKENS), megafp8.load_model(tmp_path / "hf")(TOKENS))
    capsys.readouterr()
    command("generate", tmp_path / "mean", "--prompt 5")
    assert len(capsys.readouterr().out.split()) > 1
    ours, theirs = (json.loads((each / "manifest.json").read_text()) for each in (tmp_path / "mean", step_of(run, 4)))
    assert list(ours) == list(theirs) and ours["version"] == theirs["version"]
    assert open_checkpoint(str(tmp_path / "mean")).dropouts.hidden_dropout == 0.25


@pytest.mark.slow
def test_it_is_scored_at_the_length_of_its_sources(run, corpus, tmp_path, capsys):
    command("average", run, "--last 1 --output", tmp_path / "mean")
    losses = []
    for checkpoint in run, tmp_path / "mean":
        capsys.readouterr()
        command("eval", checkpoint, "--limit 20 --json", *corpus.split()[:2])
        losses.append(json.loads(capsys.readouterr().out)["lm_loss"])
    assert losses[0] == losses[1] and open_checkpoint(str(tmp_path / "mean")).flags["seq_length"] == 16


def test_its_export_in_fp8_leaves_out_the_layers_that_its_run_did(run, tmp_path):
    step = shutil.copytree(step_of(run, 4), tmp_path / "step")
    change(step, "flags", bf16_layers=["layers.0.down"])
    command("average", step, "-o", tmp_path / "mean")
    command("convert --dtype fp8", tmp_path / "mean", tmp_path / "hf")
    exported = load_file(tmp_path / "hf" / "model.safetensors")
    types = [exported[f"model.layers.0.mlp.{name}_proj.weight"].dtype for name in ("up", "down")]
    assert types == [torch.float8_e4m3fn, torch.bfloat16]


def test_the_tokenizer_with_a_chat_template_is_kept(tmp_path):
    for name, template in ("base", None), ("tuned", CHATML):
        save_model(tmp_path / name, template)
    command("average", tmp_path / "base", tmp_path / "tuned", "--output", tmp_path / "mean")
    assert own_template(open_checkpoint(str(tmp_path / "mean")).tokenizer()[1]) == CHATML


def test_a_run_starts_from_it_as_from_published_weights(run, corpus, tmp_path):
    start = tmp_path / "mean"
    command("average", run, "--last 2 -o", start)
    command("convert", start, tmp_path / "hf")

    def losses(*flags):
        (tmp_path / "metrics").unlink(missing_ok=True)
        train(RUN, corpus, *flags, "--metrics-file", tmp_path / "metrics")
        return {row["iteration"]: row["lm_loss"] for row in rows(tmp_path / "metrics")}

    expected = losses(NULL, "--pretrained-checkpoint", tmp_path / "hf")
    assert list(expected) == [1, 2]
    for flags in "--pretrained-checkpoint", "--load", "--finetune --load":
        assert losses(flags, start) == expected
    in_place = "--load", start, "--save", start, "--save-interval 1"
    assert losses(*in_place, "--exit-interval 1") | losses(*in_place) == expected


@pytest.mark.slow
def test_extensions_must_build_the_same_layers(corpus, tmp_path, capsys):
    runs = {"a": (8, ""), "b": (8, "--seed 2"), "wider": (16, ""), "centred": (8, "--apply-layernorm-1p")}
    for name, (width, flags) in runs.items():
        megafp8.train(config(GPT, corpus, flags, "--train-iters 1 --save", tmp_path / name), with_extra(width))
    train(GPT, corpus, "--train-iters 1 --save", tmp_path / "plain")
    flags = "average", "-o", tmp_path / "mean", tmp_path / "a"
    assert "with no extension, and their layers differ" in refusal(capsys, *flags, tmp_path / "plain")
    assert "first in layers.0.extra.0.weight" in refusal(capsys, *flags, tmp_path / "wider")
    assert "differ in --apply-layernorm-1p" in refusal(capsys, *flags, tmp_path / "centred")
    command(*flags, tmp_path / "b")
    assert_identical(weights_of(tmp_path / "mean"), mean([weights_of(tmp_path / name) for name in "ab"]))
    assert megafp8.load_model(tmp_path / "mean", extension=with_extra())(TOKENS).isfinite().all()
    assert "has layers from the extension" in refusal(capsys, "generate", tmp_path / "mean")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(num_hidden_layers=1), "--num-layers is 2 in the first and 1 in the second"),
        (dict(vocab_size=68), "the vocabulary is 67 in the first and 68"),
        (dict(rms_norm_eps=0.5), "--norm-epsilon is 1e-06 in the first and 0.5"),
        (dict(rope_parameters=dict(rope_type="default", rope_theta=5.0)), "--rotary-base is 10000"),
        (dict(num_attention_heads=2, num_key_value_heads=1), "--num-attention-heads is 4"),  # No shape differs.
        (dict(tie_word_embeddings=True), "--untie-embeddings-and-output-weights is True"),
    ],
)
def test_another_model_is_refused_by_name(settings, message, tmp_path, capsys):
    publish(tmp_path / "a", seed=0)
    publish(tmp_path / "b", seed=0, **settings)
    assert message in refusal(capsys, "average", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "mean")
    assert not (tmp_path / "mean").exists()


def test_tokenizers_must_agree_on_every_id(tmp_path, capsys):
    for name in "none", "a", "set", "swapped", "longer":
        publish(tmp_path / name, seed=0)
    add_tokenizer(tmp_path / "a", "xyz")
    add_tokenizer(tmp_path / "set", "xyz", pad_token="x")
    add_tokenizer(tmp_path / "swapped", "xzy")
    add_tokenizer(tmp_path / "longer", "xyzw")
    command("average", tmp_path / "none", tmp_path / "a", tmp_path / "set", "-o", tmp_path / "mean")
    assert f"the tokenizer is that of {tmp_path / 'a'}" in capsys.readouterr().out
    ours, theirs = (open_checkpoint(str(tmp_path / name)).tokenizer()[1] for name in ("mean", "a"))
    assert ours.files() == theirs.files()
    flags = "average", "-o", tmp_path / "chosen", tmp_path / "a"
    assert "id 2 is 'y' in one, and 'z'" in refusal(capsys, *flags, tmp_path / "swapped")
    assert "one has 4 tokens, and the other 5" in refusal(capsys, *flags, tmp_path / "longer")
    assert "has only 67" in refusal(capsys, *flags, NULL, "--vocab-size 68")
    command(
        *flags, tmp_path / "swapped", "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "longer"
    )
    assert open_checkpoint(str(tmp_path / "chosen")).tokenizer()[1].vocab_size == 5


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_a_source_that_is_not_finite_is_named(value, tmp_path, capsys):
    publish(tmp_path / "good", seed=0)
    state = publish(tmp_path / "bad", seed=1)
    state["lm_head.weight"][60, 3] = float(value)
    save_file(state, tmp_path / "bad/model.safetensors")
    message = refusal(capsys, "average", tmp_path / "good", tmp_path / "bad", "-o", tmp_path / "new/mean")
    assert f"output.weight in {tmp_path / 'bad'} holds {value}." in message and not (tmp_path / "new").exists()


def test_a_damaged_step_is_named_and_never_passed_over(run, tmp_path, capsys):
    shutil.copytree(run, tmp_path / "run")
    step = step_of(tmp_path / "run", 4)
    file, offset, *_ = json.loads((step / "manifest.json").read_text())["tensors"]["output.weight"]["boxes"][0]
    flip_byte(step / file, offset)
    assert f"{step / file} is altered" in refusal(capsys, "average", step.parent, "--last 2 -o", tmp_path / "mean")
    assert not (tmp_path / "mean").exists()


def test_a_full_disk_leaves_nothing_and_a_kill_s_remains_are_cleared(run, tmp_path, capsys, monkeypatch):
    def full(folder, *_):
        shutil.copytree(folder.parent, tmp_path / "killed")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(save, "_seal", full)
        assert "No space left" in refusal(capsys, "average", run, "-o", tmp_path / "mean")
    assert not (tmp_path / "mean").exists() and "holds no checkpoint" in refusal(capsys, "inspect", tmp_path / "killed")
    command("average", run, "-o", tmp_path / "killed")
    assert not list((tmp_path / "killed").glob(".*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "--output"),
        ("absent -o mean", "absent does not exist"),
        ("absent --last 2 -o mean", "absent does not exist"),
        ("run --last 5 -o mean", "has kept only 4"),
        ("run/iter_0000001 --last 1 -o mean", "is no --save folder"),
        ("run --last 2 --weights 1 -o mean", "1 number(s) for 2 checkpoint(s)"),
        ("run run --weights 0 0 -o mean", "are all 0"),
        ("run run --weights 2 -1 -o mean", "must be at least 0"),
        ("run run --weights 1 nan -o mean", "not a finite number"),
        ("run -o mean --weights", "--weights has an empty value"),
        ("run -o run", "never overwritten"),
        ("run -o run/iter_0000001", "never overwritten"),
        ("run -o run/latest_checkpointed_iteration.txt", "never overwritten"),
        ("run -o run/iter_0000004/mean", "lies in the checkpoint"),
        ("run -o run/iter_0000009", "the name of a run's step"),
    ],
)
def test_a_mistake_gives_status_2_and_changes_no_file(arguments, message, run, monkeypatch, capsys):
    monkeypatch.chdir(run.parent)
    before = {path: path.is_file() and path.read_bytes() for path in run.parent.rglob("*")}
    assert message in refusal(capsys, "average", arguments)
    assert {path: path.is_file() and path.read_bytes() for path in run.parent.rglob("*")} == before


@pytest.mark.slow
def test_memory_grows_neither_with_the_model_nor_with_the_sources(tmp_path):
    """The larger embedding alone is 72 MB in FP32, and twelve sources' chunks would be more."""
    for rows_of_embedding, count in (4096, 2), (4096, 12), (35200, 2):
        folder = tmp_path / f"{rows_of_embedding}-{count}"
        sizes = dict(vocab_size=rows_of_embedding, hidden_size=512, num_hidden_layers=1, tie_word_embeddings=True)
        random_model("Llama", **sizes).save_pretrained(folder / "hf")
        command("average", folder / "hf", "-o", folder / "ours")
        flags = "average", folder / "hf", *[folder / "ours"] * count, "-o", folder / "mean"
        extra = extra_bytes(lambda: command(*flags))  # noqa: B023
        shutil.rmtree(folder)
        print(f"{rows_of_embedding} rows, {count + 1} sources: {extra / 1e6:.0f} MB")
        assert extra < BOUND
