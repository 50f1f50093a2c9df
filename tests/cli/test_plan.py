"""What `megafp8 plan` takes, prints and refuses."""

import json
import math
import os
import re
import subprocess

import pytest

from megafp8.errors import UserError
from megafp8.hardware import GPUS, gpu_like, gpu_named, memory_bytes
from megafp8.model.outline import logical_shapes
from megafp8.planner.assumptions import without_launcher
from megafp8.planner.shapes import shape_advice
from tests.planner.plans import MEMORY_FIELDS, NARROW, SMALL, needed, planned, printed, settled
from tests.runs import LLAMA, ROOT, config, layout, rows, train, words


@pytest.mark.slow
def test_llama_2_7b_takes_at_most_62_gb_of_one_h100():
    plan = planned("--model llama2-7b --seq-length 2048 --global-batch-size 64 --fp8-format hybrid --gpu h100", NARROW)
    assert plan["peak_bytes"] <= 62e9 and plan["fits"]


def test_resident_state_is_megatrons_less_two_bytes_of_each_master():
    sizes = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --group-query-attention --num-query-groups 8"
    rest = "--seq-length 4096 --vocab-size 131073 --untie-embeddings-and-output-weights --bf16"
    plan = planned(sizes, rest, "--tensor-model-parallel-size 4 --use-distributed-optimizer --gpus 8")
    masters = plan["parameter_bytes"] // 2  # 2 bytes a parameter, sharded over 2 replicas.
    resident = plan["parameter_bytes"] + plan["gradient_bytes"] + plan["optimizer_bytes"]
    print(f"resident {resident + masters:,}")
    assert resident + masters == pytest.approx(20_663_519_232, rel=0.02)  # Measured in Megatron-LM's CI.


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.sh")), ids=lambda path: path.name)
def test_an_example_fits_the_hardware_that_it_names(script, tmp_path):
    count, card = re.search(r"^# Hardware: (\d+) x (\w+)", script.read_text(), re.M).groups()
    files = {name: str(tmp_path / name) for name in ("DATA", "VOCAB", "MERGES", "TOKENIZER", "SAVE")}
    environment = {"PATH": os.environ["PATH"], "RUN_WITH": "echo", "MASTER_ADDR": "127.0.0.1", "NODE_RANK": "0"}
    command = subprocess.check_output([script, "--gpu", card], env=environment | files, text=True)
    plan = planned(command)
    assert plan["fits"] and plan["gpus"] == int(count) and not plan["shape_advice"]
    if plan["expert_imbalance"]:  # Its loads may be worse than planned, and its products must not take the loop.
        assert needed(plan) <= 0.95 * plan["gpu_memory_bytes"] and plan["parameters"] == 30_532_122_624
        assert ["in one launch" in line for line in plan["expert_products"]] == [True]
    assert not list(tmp_path.iterdir())


def test_megatrons_example_is_planned_as_it_stands(golden, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = json.loads((golden / "example-argv.json").read_text())["llama3_fp8"]
    plan = planned(*flags, "--gpus 8")
    assert plan["fits"] and plan["estimated_days"] > 1000 and not list(tmp_path.iterdir())


def test_the_table_adds_up_and_agrees_with_the_json():
    flags = SMALL, layout(pp=2), "--global-batch-size 4"
    text, plan = printed(*flags), planned(*flags)
    units = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
    table = {
        label: [float(number) * units[unit] for number, unit in re.findall(r"([\d.]+) (\w?B)", cells)]
        for label, cells in re.findall(r"^  ([a-z ]+?)  +(.*B)$", text, re.M)
    }
    parts = [table[label] for label in ("weights", "gradients", "optimizer state", "activations", "temporaries")]
    assert [sum(column) for column in zip(*parts, strict=True)] == pytest.approx(table["peak"], rel=1e-3)
    assert max(table["peak"]) == pytest.approx(plan["peak_bytes"], rel=1e-3)
    assert max(table["needed"]) == pytest.approx(needed(plan), abs=0.05e9)
    assert re.search(r"bytes a parameter +16.00 +16.00", text) and "Fits, with" in text and "Estimated" in text
    assert all(type(plan[field]) is int for field in (*MEMORY_FIELDS, "margin_bytes")) and "layouts" not in plan


def test_the_verdict_turns_at_the_peak_plus_the_margin():
    megabytes = needed(planned(SMALL)) / 1e6
    assert planned(SMALL, f"--gpu-memory {math.ceil(megabytes)}MB")["fits"] is True
    assert planned(SMALL, f"--gpu-memory {math.floor(megabytes)}MB")["fits"] is False


def test_a_budget_and_a_price_give_days_and_cost():
    plan = planned(SMALL, "--gpus 4 --tokens 1.5T --price 2.5")
    assert plan["estimated_days"] * 86400 * plan["estimated_tokens_per_second"] == pytest.approx(1.5e12)
    assert plan["estimated_cost"] == pytest.approx(plan["estimated_days"] * 24 * 4 * 2.5)
    own_length = planned(SMALL, "--train-iters 1000")
    assert own_length["estimated_days"] * 86400 == pytest.approx(1000 * own_length["estimated_step_seconds"])


def test_a_card_without_fp8_gemms_keeps_fp8_storage_and_no_cache():
    wide, plan = (planned(SMALL, "--gpu a6000", flags) for flags in ("", "--fp8-format hybrid --fp8-weight-cache"))
    assert plan["activation_bytes"] < wide["activation_bytes"] and plan["parameter_bytes"] == wide["parameter_bytes"]
    assert any("no FP8 GEMMs" in line for line in plan["assumptions"])


def test_a_run_from_a_checkpoint_is_planned_with_its_architecture(corpus, tmp_path):
    train(LLAMA, corpus, "--train-iters 1 --save", tmp_path / "run", "--metrics-file", tmp_path / "metrics")
    batch = "--seq-length 16 --micro-batch-size 2 --global-batch-size 4 --device cpu"
    plan = planned(batch, "--hidden-dropout 0 --use-checkpoint-args --load", tmp_path / "run")
    assert plan["peak_bytes"] == rows(tmp_path / "metrics", "memory")[0]["peak_bytes"]


def test_a_hugging_face_folder_needs_only_its_config(tmp_path):
    sizes = dict(hidden_size=4096, intermediate_size=11008, num_attention_heads=32, num_hidden_layers=32)
    rest = dict(model_type="llama", vocab_size=32000, max_position_embeddings=4096, tie_word_embeddings=False)
    (tmp_path / "config.json").write_text(json.dumps(sizes | rest))
    small = "--num-layers 2 --seq-length 512"
    theirs, preset = planned("--model", tmp_path, small), planned("--model Llama-2-7B", small)
    assert [theirs[field] for field in MEMORY_FIELDS] == [preset[field] for field in MEMORY_FIELDS]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("gpt2", 124_439_808),
        ("gpt2-xl", 1_557_611_200),
        ("llama2-7b", 6_738_415_616),
        ("llama2-13b", 13_015_864_320),
        ("llama2-70b", 68_976_648_192),
        ("llama3-1b", 1_235_814_400),
        ("llama3-3b", 3_212_749_824),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("qwen2.5-0.5b", 494_032_768),
        ("qwen2.5-1.5b", 1_543_714_304),
        ("qwen2.5-3b", 3_085_938_688),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen2.5-14b", 14_770_033_664),
        ("qwen2.5-32b", 32_763_876_352),
        ("qwen2.5-72b", 72_706_203_648),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-1.7b", 1_720_574_976),
        ("qwen3-4b", 4_022_468_096),
        ("qwen3-8b", 8_190_735_360),
        ("qwen3-14b", 14_768_307_200),
        ("qwen3-32b", 32_762_123_264),
        ("mistral-7b", 7_241_732_096),
        ("mistral-7b-v0.3", 7_248_023_552),
        ("mistral-nemo-12b", 12_247_782_400),
        ("ministral-8b", 8_019_808_256),
        ("smollm3-3b", 3_075_098_624),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen3-30b-a3b", 30_532_122_624),
    ],
)
def test_a_preset_has_its_models_parameters(name, published):
    shapes = logical_shapes(settled("--model", name).model)
    assert sum(map(math.prod, shapes.values())) == published


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("", None),
        ("python pretrain_gpt.py", None),
        ("torchrun --nproc-per-node 8 a/pretrain_gpt.py", 8),
        ("torchrun --nnodes=2:4 --nproc_per_node=4 --node_rank 1 -m megafp8.pretrain", 8),
        ("megafp8 pretrain", None),
        ("venv/bin/megafp8 train", None),
        ("torchrun --nnodes 2 --nproc-per-node 8 -m megafp8 train", 16),
    ],
)
def test_a_launcher_before_the_flags_gives_the_gpus(launcher, ranks):
    assert without_launcher(words(launcher, "--save pretrain")) == (["--save", "pretrain"], ranks)


def test_cards_answer_to_their_usual_names():
    names = ["H100", "A100-40GB", "a100", "RTX 4090", "RTX_A6000", "L40S"]
    keys = ["h100", "a100-40", "a100-80", "rtx4090", "a6000", "l40s"]
    assert list(map(gpu_named, names)) == [GPUS[key] for key in keys]
    assert gpu_like("NVIDIA GeForce RTX 4090") == GPUS["rtx4090"] and gpu_like("NVIDIA H200 NVL") == GPUS["h200"]
    assert list(map(memory_bytes, ["48", "24GiB", "0.5 gb"])) == [48 * 10**9, 24 << 30, 5 * 10**8]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SMALL} --gpu h1000", "not a known card.*h100"),
        (f"{SMALL} --gpu-memory lots", "not a size"),
        (f"{SMALL} --gpu-memory 0", "not a size"),
        (f"{SMALL} --gpus 0", "at least 1"),
        (f"{SMALL} --tokens many --search", "not a count of tokens"),
        (f"{SMALL} --price 2", "needs the run's length"),
        (f"{SMALL} --gpus 3 --tensor-model-parallel-size 2", "takes 2 ranks"),
        (f"{SMALL} --serach", "Did you mean --search"),
        (f"{SMALL} --keep-precision", "needs --search"),
        ("--model llama9", "none of the presets.*llama2-7b"),
        ("llama2-7b --gpus 2", "no flag"),
        (f"torchrun --nproc-per-node gpu pretrain_gpt.py {SMALL}", "Give --gpus"),
        ("--vocab-size 100 --search", "required: --num-layers"),
        ("", "--model"),
        ("--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --tokenizer-type HuggingFaceTokenizer",
         "Give --vocab-size"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_fix(flags, message):
    with pytest.raises(UserError, match=message):
        printed(flags)


def shapes(flags):
    return shape_advice(config(LLAMA, "--hidden-size 4096 --num-attention-heads 32 --seq-length 2048", flags))


def test_a_swiglu_width_of_eight_thirds_gets_the_nearest_good_ones():
    (line,) = shapes("--ffn-hidden-size 10922 --fp8-format hybrid")
    assert "no multiple of 16" in line and line.endswith("Use 10880 or 10944.")
    assert shapes("--ffn-hidden-size 10880") == shapes("--ffn-hidden-size 10944") == []


@pytest.mark.parametrize(
    ("flags", "advised"),
    [
        (layout(tp=8), "side of 1376.*Use 10752 or 11264"),
        (f"{layout(tp=4)} --fp8-format e4m3 --fp8-recipe blockwise", "multiple of 128.*Use 10752 or 11264"),
        ("--kv-channels 100", "Heads are 100 wide.*96 or 128"),
        ("--seq-length 1001", "no multiple of 8.*Use 960 or 1024"),
    ],
)
def test_sizes_are_judged_after_sharding(flags, advised):
    assert shapes(f"--ffn-hidden-size 11008 {layout(tp=4)}") == []
    (line,) = shapes(f"--ffn-hidden-size 11008 {flags}")
    assert re.search(advised, line)


def test_an_unpadded_vocabulary_is_pointed_out():
    (line,) = shape_advice(settled("--model gpt2 --make-vocab-size-divisible-by 1"))
    assert "50257" in line and "--make-vocab-size-divisible-by 128" in line
