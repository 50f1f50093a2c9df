"""The distributed optimizer's buckets are given their names at any layout, and a wrong decoding stops the run."""

import argparse
import itertools
import json
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.optim.adamw import MOMENTS
from megafp8.parallel import Box
from tests import engines
from tests.checkpoint.models import command, refusal
from tests.formats.megatron.test_golden import flags
from tests.runs import assert_identical, stored_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")  # Torch warns when it saves in one process.

LAYERS, HIDDEN, FFN, ROWS = 4, 24, 20, 50
ARGS = dict(
    num_layers=LAYERS,
    hidden_size=HIDDEN,
    ffn_hidden_size=FFN,
    num_attention_heads=4,
    max_position_embeddings=16,
    swiglu=True,
    qk_layernorm=True,
    use_distributed_optimizer=True,
    global_batch_size=4,
)
# Each module's weight, and the axis along which tensor parallelism splits it.
MODULES = {
    "norm": ("self_attention.linear_qkv.layer_norm_", (HIDDEN,), None),
    "proj": ("self_attention.linear_proj.", (HIDDEN, HIDDEN), 1),
    "qkv": ("self_attention.linear_qkv.", (3 * HIDDEN, HIDDEN), 0),
    "q": ("self_attention.q_layernorm.", (6,), None),
    "k": ("self_attention.k_layernorm.", (6,), None),
    "mlp_norm": ("mlp.linear_fc1.layer_norm_", (HIDDEN,), None),
    "fc1": ("mlp.linear_fc1.", (2 * FFN, HIDDEN), 0),
    "fc2": ("mlp.linear_fc2.", (HIDDEN, FFN), 1),
}
LOCAL, ENGINE = "norm proj qkv q k mlp_norm fc1 fc2", "proj norm qkv q k mlp_norm fc1 fc2"
WORDS = "embedding.word_embeddings.weight"
RUN = "--use-checkpoint-args --seq-length 16 --micro-batch-size 2 --global-batch-size 4 --train-iters 9 --lr 1e-3"
RUN += " --tokenizer-type NullTokenizer --vocab-size 50 --mock-data --eval-iters 0 --bf16 --device cpu"


def layer_parameters(layer, order):
    for key, shape, axis in map(MODULES.get, order.split()):
        yield f"decoder.layers.{layer}.{key}weight", shape, axis
        yield f"decoder.layers.{layer}.{key}bias", shape[:1], 0 if axis == 0 else None


def stage_parameters(stages, order):
    """For each stage, given as its number of layers: key, shape and axis, as Megatron lists them. The model is tied."""
    layers = iter(range(LAYERS))
    found = [[each for _ in range(count) for each in layer_parameters(next(layers), order)] for count in stages]
    found[0][:0] = [(WORDS, (ROWS, HIDDEN), 0), ("embedding.position_embeddings.weight", (16, HIDDEN), None)]
    found[-1] += [(f"decoder.final_layernorm.{kind}", (HIDDEN,), None) for kind in ("weight", "bias")]
    return found if len(stages) == 1 else [*found[:-1], [*found[-1], (WORDS, (ROWS, HIDDEN), 0)]]


def shard(key, whole, axis, rank, tp):
    if re.search(r"fc1\.(weight|bias)", key):
        return torch.cat([half.chunk(tp)[rank] for half in whole.chunk(2)])
    return whole if axis is None else whole.chunk(tp, axis)[rank]


def filled(parameters, masters, rank, tp, bucket_size, has_pipeline):
    """The masters' buckets. Gaps hold NaN."""

    def padded(flat):
        return torch.cat([flat, torch.full((-len(flat) % 64,), torch.nan)])

    buckets, flat = [], torch.zeros(0)
    for key, _, axis in reversed(parameters):
        is_alone = key == WORDS and has_pipeline
        if is_alone and len(flat):
            buckets.append(padded(flat))
            flat = flat[:0]
        flat = torch.cat([padded(flat), shard(key, masters[key], axis, rank, tp).flatten()])
        if is_alone or len(flat) >= bucket_size:
            buckets.append(flat)
            flat = flat[:0]
    return [*buckets, flat] if len(flat) else buckets


def write(folder, order=LOCAL, tp=1, pp=1, stages=(LAYERS,), bucket_size=10**9, fp8=(), change=None, **args):
    """A BF16 run at step 5, whose moments are functions of its masters. Returns those, as a checkpoint of their own."""
    torch.manual_seed(0)
    by_stage = stage_parameters(stages, order)
    masters = {key: torch.randn(shape) for key, shape, _ in itertools.chain(*by_stage)}
    in_fp8 = {key for key in masters if re.search(r"(proj|qkv|fc\d)\.weight", key) and int(key.split(".")[2]) in fp8}
    tensors = {key: master.bfloat16() for key, master in masters.items()}
    for key in in_fp8:
        scale = 448 / masters[key].abs().max()
        tensors[key] = ((masters[key] * scale).to(torch.float8_e4m3fn).float() / scale).bfloat16()
    for rank, stage in itertools.product(range(tp), range(pp)):
        buffers = []
        for parameters in by_stage[stage::pp]:
            for is_fp8 in dict.fromkeys(key in in_fp8 for key, *_ in parameters):
                buffers.append((is_fp8, [each for each in parameters if (each[0] in in_fp8) == is_fp8]))
        for buffer, (is_fp8, parameters) in enumerate(buffers):
            types = f"(torch.{'uint8' if is_fp8 else 'bfloat16'}, torch.float32)"
            for number, flat in enumerate(filled(parameters, masters, rank, tp, bucket_size, pp > 1)):
                key = f"optimizer.distributed.dp_group_idx_{rank + tp * stage}.gbuf_idx_{buffer}.dtype_{types}"
                kinds = {"param": flat, "exp_avg": -flat, "exp_avg_sq": flat**2}
                tensors |= {f"{key}.bucket_idx_{number}.{kind}": values for kind, values in kinds.items()}
    if change:
        change(tensors)
    args = ARGS | dict(tensor_model_parallel_size=tp, fp8_param_gather=bool(fp8)) | args
    optimizer = {"param_state_sharding_type": "dp_reshardable", "optimizer": {"param_groups": [{"step": 3}]}}
    for name, content in {"run": tensors, "masters": masters}.items():
        dcp.save(content, checkpoint_id=folder / name, no_dist=True)
        common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 5}
        torch.save(common | ({"optimizer": optimizer} if name == "run" else {}), folder / name / "common.pt")
    return stored_state(folder / "masters")


def masters_of(path):
    checkpoint = open_checkpoint(str(path))
    return {name: checkpoint.read(f"master/{name}", Box.whole(shape)) for name, shape in checkpoint.shapes().items()}


@pytest.mark.parametrize("order", [LOCAL, ENGINE], ids=["local", "engine"])
@pytest.mark.parametrize(
    "layout",
    [
        dict(),
        dict(tp=2, bucket_size=900),
        dict(pp=2, stages=(1, 3)),
        dict(tp=2, pp=2, stages=(1, 1, 1, 1), bucket_size=2000),
        dict(pp=3, stages=(0, 2, 2)),
        dict(tp=2, pp=2, stages=(2, 2), tensor_model_parallel_size=None),
        dict(tp=2, pp=2, stages=(1, 1, 1, 1), fp8=range(4)),
        dict(fp8=(1, 2), first_last_layers_bf16=True, bucket_size=900),
    ],
    ids=lambda layout: json.dumps(layout, default=list, separators=",="),
)
def test_every_value_gets_its_name(order, layout, tmp_path):
    masters = write(tmp_path, order, **layout)
    assert_identical(masters_of(tmp_path / "run"), masters)
    state = stored_state(tmp_path / "run")
    for moment, wanted in zip(MOMENTS, (torch.neg, torch.square), strict=True):
        assert_identical(
            {name: state[f"{moment}/{name}"] for name in masters}, {n: wanted(m) for n, m in masters.items()}
        )


def test_a_run_takes_the_masters_and_the_step_count(tmp_path):
    masters = write(tmp_path, ENGINE, tp=2)
    run = engines.build(RUN, "--load", tmp_path / "run")
    assert_identical(engines.masters(run), masters)
    assert (run.progress.iteration, run.progress.adam_steps) == (5, 3)


def altered(tensors):
    tensors["decoder.layers.2.mlp.linear_fc2.weight"][-1, -1] *= 1.01


def without_a_bucket(tensors):
    for key in [key for key in tensors if "bucket_idx_1." in key]:
        del tensors[key]


@pytest.mark.parametrize(
    ("written", "why"),
    [
        (dict(change=altered), "masters of decoder.layers.2.mlp.linear_fc2.weight do not round"),
        (dict(change=without_a_bucket, bucket_size=900), "bucket"),
        (dict(order="norm proj qkv k q mlp_norm fc1 fc2"), "_layernorm"),
        (dict(order="norm qkv proj q k mlp_norm fc1 fc2"), "linear_proj"),
        (dict(order="norm proj qkv q k mlp_norm fc2 fc1", fp8=range(4)), "linear_fc"),
        (dict(tp=2, tensor_model_parallel_size=1), "bucket"),
    ],
)
def test_what_cannot_be_proved_stops_a_resume_and_nothing_else(written, why, tmp_path, capsys):
    write(tmp_path, **written)
    with pytest.raises(UserError, match=f"does not fit its weights: .*{why}.*--no-load-optim"):
        engines.build(RUN, "--load", tmp_path / "run")
    for flag, step in ("--no-load-optim", 5), ("--finetune", 0):
        assert engines.build(RUN, flag, "--load", tmp_path / "run").progress.iteration == step
    assert "does not fit" in refusal(capsys, "inspect --verify", tmp_path / "run")


def test_a_mean_takes_the_weights_of_a_source_whose_masters_cannot_be_proved(tmp_path, capsys):
    masters = write(tmp_path / "sound")
    write(tmp_path / "altered", change=altered)
    weights = stored_state(tmp_path / "altered/run", moments=False)
    command("average", tmp_path / "sound/run", tmp_path / "altered/run", "-o", tmp_path / "mean")
    expected = {name: ((masters[name].double() + weights[name].double()) / 2).float() for name in masters}
    assert_identical(stored_state(tmp_path / "mean"), expected)
    assert "altered/run: its weights are taken, since the optimizer's masters do not fit" in capsys.readouterr().out


def test_remainders_are_not_taken_for_masters(tmp_path):
    def narrowed(tensors):
        tensors |= {key: flat.view(torch.int16)[::2].clone() for key, flat in tensors.items() if key.endswith(".param")}

    write(tmp_path, change=narrowed, use_precision_aware_optimizer=True)
    run = engines.build(RUN, "--load", tmp_path / "run")
    assert any("not restored" in note and "whole masters" in note for note in run.config.notes)


def test_megatron_s_three_forms_of_one_step_agree(golden):
    reshardable, *others = (
        stored_state(golden / f"ckpt/llama_distopt/torch_dist{form}") for form in ("_fully_reshardable", "", "_tp2")
    )
    assert sum(name.startswith("exp_avg") for name in reshardable) == 42
    for other, name in itertools.product(others, reshardable):
        assert (other[name] - reshardable[name]).norm() < 1e-4 * reshardable[name].norm(), name


def test_megatron_s_bf16_run_goes_on_from_its_masters(golden, tmp_path):
    name = "llama_bf16_distopt/torch_dist"
    run, masters = engines.build(*flags(golden, name, tmp_path)), masters_of(golden / "ckpt" / name)
    assert run.progress.adam_steps == 4
    assert_identical(engines.masters(run), masters)
    assert all(not torch.equal(master, master.bfloat16().float()) for master in masters.values())
    command("inspect --verify", golden / "ckpt" / name)
