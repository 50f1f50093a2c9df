"""FP8 exports load in `transformers`, and FP8 checkpoints of any writer are read as their values times their scales."""

import json

import pytest
import safetensors.torch
import torch

import megafp8
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.formats.huggingface import fp8
from megafp8.parallel import Box
from tests.checkpoint.models import (
    NULL,
    RUN,
    TOKENS,
    assert_same_logits,
    command,
    edit_json,
    load_with_transformers,
    random_model,
    refusal,
)
from tests.formats.huggingface.test_export import saved_with_random_weights
from tests.formats.test_meta import first_loss
from tests.ranks import run_ranks
from tests.runs import LLAMA, layout, relative_error

E4M3 = torch.float8_e4m3fn
DIVISIBLE = dict(hidden_size=256, intermediate_size=384, num_hidden_layers=1, num_attention_heads=4)
FLOAT8 = dict(num_bits=8, type="float", symmetric=True)


def stored_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: tensor for file in files for key, tensor in safetensors.torch.load_file(file).items()}


def linear_bytes(folder):
    return sum(tensor.nbytes for key, tensor in stored_tensors(folder).items() if "_proj.weight" in key)


def decoded_by_transformers(folder):
    """With FP32 weights, and activations that are not rounded."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and all(key.endswith("input_scale") for key in report["unexpected_keys"])
    return model.requires_grad_(False)


def spread(scales, block, shape):
    return torch.kron(scales.double(), torch.ones(block, dtype=torch.float64))[: shape[0], : shape[1]]


def uneven(model):
    """Rows and columns get sizes far apart, so that a scale in the wrong place shows."""
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight *= torch.logspace(-1, 0, len(weight))[:, None] * torch.logspace(0, -1, weight.shape[1])
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "method"),
    [
        ("Llama", DIVISIBLE, "fp8"),
        ("Qwen2", DIVISIBLE | dict(tie_word_embeddings=True), "fp8"),
        ("Llama", DIVISIBLE | dict(num_key_value_heads=1), "compressed-tensors"),  # K and V have only 64 rows.
        ("Qwen3", dict(head_dim=16, tie_word_embeddings=True), "compressed-tensors"),
        ("Mistral", dict(hidden_size=33, intermediate_size=47, head_dim=8, sliding_window=5), "compressed-tensors"),
    ],
)
def test_transformers_loads_the_export(family, settings, method, tmp_path):
    model = uneven(random_model(family, **settings))
    model.save_pretrained(tmp_path / "in")
    out = tmp_path / "out"
    command("convert", tmp_path / "in", out, "--dtype fp8 --max-shard-gb 1e-5")
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == method
    assert json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].keys() == {*stored_tensors(out)}
    theirs = decoded_by_transformers(out)
    for name, weight in theirs.named_parameters():  # E4M3 has 3 bits after the point, and BF16 has 7.
        assert relative_error(weight, model.get_parameter(name)) < (0.03 if "proj.weight" in name else 0.004), name
    assert_same_logits(out, theirs)
    # As it is served, with activations in FP8 too. A misplaced scale gives an error of about 1.
    assert relative_error(load_with_transformers(out)(TOKENS).logits, model(TOKENS).logits) < 0.1


@pytest.mark.parametrize(("settings", "suffix"), [(DIVISIBLE, "_scale_inv"), ({}, "_scale")])
def test_each_value_is_the_nearest_under_its_block_s_scale(settings, suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(fp8, "CHUNK", 200)
    model = uneven(random_model("Llama", **settings))
    up = model.model.layers[0].mlp.up_proj.weight
    up[: len(up) // 3] = 0
    up[len(up) // 3 : 2 * len(up) // 3] *= 1e-42  # Its amax over 448 is below FP32's range.
    model.save_pretrained(tmp_path / "in")
    command("convert", tmp_path / "in", tmp_path / "out", "--dtype fp8")
    written = stored_tensors(tmp_path / "out")
    levels = torch.arange(127, dtype=torch.uint8).view(E4M3).double()
    for key, weight in model.state_dict().items():
        if "_proj" not in key:
            assert torch.equal(written[key], weight.bfloat16())
            continue
        block = (128, 128) if settings else (1, weight.shape[1])
        amax = torch.nn.functional.max_pool2d(weight.double().abs()[None], block)[0]
        scales = written[key + suffix]
        ideal = torch.where(amax > 0, (amax / 448).clamp(min=2**-126), 1)
        assert torch.allclose(scales.double(), ideal, rtol=2**-23 if settings else 2**-8, atol=0)
        assert settings or torch.equal(scales, scales.bfloat16().float())  # As transformers loads those of rows.
        exact = weight.double() / spread(scales, block, weight.shape)
        nearest = levels[torch.bucketize(exact.abs(), (levels[1:] + levels[:-1]) / 2)] * exact.sign()
        assert written[key].dtype == E4M3  # The quotient is rounded to FP32 first, which can turn a near tie.
        assert ((written[key].double() - exact).abs() <= (nearest - exact).abs() + 2e-7 * exact.abs()).all()


def test_linear_layers_take_half_the_bytes_and_a_second_export_changes_no_value(tmp_path):
    random_model("Llama", **DIVISIBLE).bfloat16().save_pretrained(tmp_path / "in")
    command("convert", tmp_path / "in", tmp_path / "out", "--dtype fp8")
    ratio = linear_bytes(tmp_path / "out") / linear_bytes(tmp_path / "in")
    print(f"the linear layers take {ratio:.4f} of their bytes in BF16")
    assert ratio == pytest.approx(0.5, abs=2e-4)  # And 4 bytes for each 16,384 values.
    command("convert", tmp_path / "out", tmp_path / "again", "--dtype fp8")
    first, second = stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "again")
    assert all(torch.allclose(first[key].float(), second[key].float(), rtol=2e-7, atol=0) for key in first)


@pytest.mark.slow
def test_our_own_checkpoint_is_rearranged_before_it_is_rounded(corpus, tmp_path):
    sizes = "--hidden-size 128 --ffn-hidden-size 128 --kv-channels 64 --num-layers 1"
    saved_with_random_weights(tmp_path / "ours", LLAMA, sizes, "--rotary-interleaved --apply-layernorm-1p", corpus)
    command("convert", tmp_path / "ours", tmp_path / "exact")
    command("convert", tmp_path / "ours", tmp_path / "direct", "--dtype fp8")
    command("convert", tmp_path / "exact", tmp_path / "later", "--dtype fp8")
    assert (tmp_path / "direct/model.safetensors").read_bytes() == (tmp_path / "later/model.safetensors").read_bytes()


def test_gpt2_and_weights_that_are_not_finite_are_refused(tmp_path, capsys):
    random_model("GPT2").save_pretrained(tmp_path / "gpt2")
    assert "Conv1D" in refusal(capsys, "convert", tmp_path / "gpt2", tmp_path / "out", "--dtype fp8")
    model = random_model("Llama")
    model.model.layers[1].mlp.down_proj.weight[3, 4] = torch.inf
    model.save_pretrained(tmp_path / "llama")
    message = refusal(capsys, "convert", tmp_path / "llama", tmp_path / "out", "--dtype fp8 --max-shard-gb 1e-6")
    assert "layers.1.mlp.down_proj.weight holds inf" in message
    assert not (tmp_path / "out").exists()


def compressed(*weights, **changes):
    groups = {f"group_{n}": dict(targets=["Linear"], weights=FLOAT8 | each) for n, each in enumerate(weights)}
    return dict(quant_method="compressed-tensors", format="float-quantized", config_groups=groups) | changes


def write_quantised(folder, quantization, block, suffix="_scale", axes=2, dtype=torch.float32):
    """With scales at random, and one layer left out. Returns the model that the files mean."""
    model = random_model("Llama")
    tensors = model.state_dict()
    for key, weight in model.state_dict().items():
        if "_proj" in key and "layers.0.mlp.down" not in key:
            size = (block[0] or weight.shape[0], block[1] or weight.shape[1])
            grid = -(-weight.shape[0] // size[0]), -(-weight.shape[1] // size[1])
            scales = (torch.rand(grid, generator=torch.Generator().manual_seed(len(tensors))) + 0.1).div(100).to(dtype)
            tensors[key] = (100 * weight).to(E4M3)
            tensors[key + suffix] = scales.reshape(grid[:axes])
            tensors[key.replace(".weight", ".input_scale")] = torch.ones(1)
            weight.copy_(tensors[key].double() * spread(scales, size, weight.shape))
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=quantization)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return model


BLOCKS = dict(quant_method="fp8", weight_block_size=[12, 20]), (12, 20), "_scale_inv"
WRITERS = {
    "blocks that are cut short": BLOCKS,
    "blocks with BF16 scales": (*BLOCKS, 2, torch.bfloat16),
    "one scale, as for vLLM": (dict(quant_method="fp8", activation_scheme="static"), (None, None), "_scale", 0),
    "one scale, as in transformers": (dict(quant_method="fp8", weight_block_size=None), (None, None), "_scale_inv", 0),
    "compressed, one scale": (compressed(dict(strategy="tensor"), format="naive-quantized"), (None, None), "_scale", 1),
    "compressed, by row": (compressed(dict(strategy="channel")), (1, None), "_scale", 2, torch.float16),
    "compressed, in blocks": (
        compressed(dict(strategy="channel"), dict(strategy="block", block_structure=[12, 20]), transform_config={}),
        (12, 20),
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_another_writer_s_checkpoint_is_read(writer, tmp_path):
    model = write_quantised(tmp_path, *WRITERS[writer])
    assert_same_logits(tmp_path, model)
    checkpoint = open_checkpoint(str(tmp_path))
    part = checkpoint.read("layers.1.up.weight", Box((11, 19), (26, 5)))  # A rank's share can start within a block.
    assert torch.equal(part, model.model.layers[1].mlp.up_proj.weight[11:37, 19:24])
    (note,) = checkpoint.notes
    assert "FP8" in note


@pytest.mark.slow
def test_a_run_starts_from_fp8_weights_that_its_ranks_split_within_blocks(corpus, tmp_path):
    model = write_quantised(tmp_path, *BLOCKS)
    batch, loss = run_ranks(2, first_loss, RUN, NULL, corpus, layout(tp=2), "--load", tmp_path)[0]
    logits = model(torch.tensor(batch.tokens)).logits.flatten(0, 1)
    exact = torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels).flatten())
    assert loss == pytest.approx(exact.item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_saves_is_read(preset, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = random_model("Llama", **DIVISIBLE)
    ignored = ["lm_head", "re:.*down_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignored))
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "zero_point")):
            parameter.data = torch.linspace(0.01, 0.03, parameter.numel()).view_as(parameter) * name.endswith("_scale")
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert stored_tensors(tmp_path)["model.layers.0.mlp.up_proj.weight"].dtype == E4M3
    assert_same_logits(tmp_path, decoded_by_transformers(tmp_path))


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        (None, "q_proj.weight .* is quantised"),
        (dict(quant_method="gptq", bits=4), "quant_method to 'gptq'"),
        (dict(load_in_8bit=True), "quantization_config to .*load_in_8bit"),
        (dict(quant_method="fp8", fmt="e5m2"), "fmt to 'e5m2'"),
        (dict(quant_method="fp8", weight_block_size=[0, 128]), "weight_block_size"),
        (dict(quant_method="fp8", weight_block_size=[20, 12]), "weight_scale_inv .* does not tell the blocks"),
        (compressed(dict(strategy="channel", type="int")), "type to 'int'"),
        (compressed(dict(strategy="channel", num_bits=4)), "num_bits to 4"),
        (compressed(dict(strategy="channel", symmetric=False)), "symmetric"),
        (compressed(dict(strategy="group", group_size=32)), "strategy to 'group'"),
        (compressed({}, format="pack-quantized"), "format to 'pack-quantized'"),
        (compressed({}, sparsity_config=dict(format="sparse-24-bitmask")), "sparsity_config sets format"),
        (compressed({}, transform_config=dict(config_groups={})), "transform_config"),
        (compressed(), "config_groups"),
    ],
)
def test_another_quantization_is_refused_by_name(quantization, named, tmp_path):
    write_quantised(tmp_path, quantization, *BLOCKS[1:])
    with pytest.raises(UserError, match=named):
        megafp8.load_model(tmp_path)


@pytest.mark.parametrize(
    ("key", "tensor", "named"),
    [
        ("layers.1.mlp.up_proj.weight_scale_inv", None, "up_proj.weight .* has no scales"),
        ("layers.1.mlp.up_proj.weight_scale_inv", torch.ones(4, 2, dtype=torch.uint8), "not in FP32, BF16 or FP16"),
        ("layers.1.mlp.up_proj.weight_zero_point", torch.ones(4, 2), "holds .*weight_zero_point"),
        ("layers.0.mlp.down_proj.weight_scale_inv", torch.ones(3, 3), "holds .*down_proj.weight_scale_inv"),
    ],
)
def test_scales_that_are_missing_or_have_no_place_are_named(key, tensor, named, tmp_path):
    write_quantised(tmp_path, *BLOCKS)
    tensors = stored_tensors(tmp_path) | {f"model.{key}": tensor}
    kept = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=named):
        megafp8.load_model(tmp_path)
