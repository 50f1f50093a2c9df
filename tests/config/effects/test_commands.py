"""The options of the commands other than `train`, and the training flags that show in `samples`."""

import re

import pytest

from tests.config.effects.tables import each_change

pytestmark = pytest.mark.slow

HF = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model ../bpe"
GPT2 = "--vocab-file ../bpe/vocab.json --merge-file ../bpe/merges.txt"
TIKTOKEN = "--tokenizer-type TikTokenizer --tokenizer-model ../tiktoken.json --tiktoken-num-special-tokens 8"
NULL = "--tokenizer-type NullTokenizer --vocab-size 67"
WORDS, IDS = "--input ../words.jsonl", "--data-path ../a/ids"
OTHER_TOKENIZER = "--tokenizer-model ../other --tokenizer-type HuggingFaceTokenizer"

PREPROCESS = "preprocess --output-prefix out --workers 1 --append-eod"
TRAIN_TOKENIZER = f"train-tokenizer {WORDS} --output out --vocab-size 320"
SAMPLES = "samples --seq-length 16 --micro-batch-size 2 --train-iters 8 --eval-iters 1"
OF_IDS = f"{SAMPLES} {NULL} {IDS} --split 1,1"
OF_WORDS = f"{SAMPLES} {HF} --data-path ../words_text_document --split 1 --seq-length 64"
FIM = f"{OF_WORDS} --fim-data"
OF_CHATS = f"{SAMPLES} {HF} --data-path ../chats.jsonl --split 1 --seq-length 128 --data-cache-path ../cache"
CHATML = f"{OF_CHATS} --sft --sft-chat-template chatml"
PLAN = f"plan --num-layers 1 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --micro-batch-size 1 {NULL}"
CONVERT, TO_MEGATRON = "convert ../model out", "convert ../model out --to megatron"
AVERAGE = "average ../model/iter_0000001 ../model/iter_0000002 --output out"
EVAL, AUDIT = "eval ../model", "audit ../model --microbatches 1"
GENERATE = "generate ../model --max-new-tokens 6"
CHAT = f"{GENERATE} --prompt the --chat-template ../one.jinja"

CHANGES = {
    f"{PREPROCESS} {HF} {WORDS}": """--input ../lines.txt; --json-keys title; --input-format text;
        --output-prefix elsewhere; --log-interval 1; --tokenizer-model ../other;
        --tokenizer-hf-no-include-special-tokens""",
    f"{PREPROCESS} {HF} --input ../lines.txt": "--text-unit line; --encoding latin-1",
    f"{PREPROCESS} {GPT2} {WORDS}": f"--vocab-file ../reversed.json; --merge-file ../other/merges.txt; {HF}",
    f"{PREPROCESS} {TIKTOKEN} --vocab-size 267 {WORDS}": """--tiktoken-pattern v1; --tiktoken-num-special-tokens 9;
        --vocab-size 264""",
    f"{PREPROCESS} {NULL} --input ../numbers.jsonl": "--null-tokenizer-eod-id 5",
    f"preprocess --output-prefix out --workers 1 {HF} {WORDS}": "--append-eod",
    "merge --input ../a --output-prefix out": "--input ../b; --output-prefix elsewhere",
    TRAIN_TOKENIZER: "--json-keys title; --output elsewhere; --vocab-size 321; --sample-chars 700",
    OF_IDS: "--which valid; --start 1; --count 1; --iteration 2; --decode; --data-cache-path cache",
    f"{OF_IDS} --iteration 2": "--data-parallel-size 2",
    f"{OF_IDS} --data-parallel-size 2 --dataloader-type cyclic": "--no-data-sharding",
    OF_WORDS: "--fim-data",
    FIM: """--fim-rate 1; --fim-spm-rate 1; --fim-no-prefix aB; --fim-prefix-token <spare>; --fim-middle-token <spare>;
        --fim-suffix-token <spare>; --fim-eod-token <file>""",
    f"{FIM} --fim-rate 1 --data-path ../bytes_text_document": "--fim-pad-token <spare>",
    f"{FIM} --fim-fragment-rate 1": "--fim-split-sample <file>",
    f"{FIM} --fim-fragment-rate 1 --fim-split-sample <file>": "--fim-fragment-rate 0",
    CHATML: "--sft-chat-template plain; --sft-no-packing",
    CHATML.replace("--train-iters 8", "--train-epochs 1"): "--train-epochs 2",
    PLAN: "--gpus 2; --gpu a100; --gpu-memory 20; --tokens 1T; --json",
    f"{PLAN} --tokens 1T": "--price 2",
    f"{PLAN} --gpus 2": "--gpus-per-node 1",
    "inspect ../model": "--verify; --tensors; --ckpt-step 1; --json",
    CONVERT: f"--to megatron; --dtype bf16; --ckpt-step 1; --max-shard-gb 1e-5; --no-tokenizer; {OTHER_TOKENIZER}",
    f"{CONVERT} --dtype fp8": "--bf16-layers down",
    TO_MEGATRON: "--no-load-optim; --use-distributed-optimizer; --adam-beta1 0.5; --adam-beta2 0.5; --adam-eps 1",
    "convert ../mixture out --to megatron --use-distributed-optimizer": "--expert-model-parallel-size 2",
    AVERAGE: f"--weights 1 3; --output elsewhere; {OTHER_TOKENIZER}",
    "average ../model --output out": "--last 2",
    f"{EVAL} {WORDS}": f"--json-keys title; {OTHER_TOKENIZER}",
    f"{EVAL} {IDS}": "--data-path ../b/ids; --seq-length 8; --limit 1; --ckpt-step 1; --dtype bf16; --json",
    f"{AUDIT} {WORDS}": f"--json-keys title; {OTHER_TOKENIZER}",
    f"{AUDIT} {IDS}": """--data-path ../b/ids; --seq-length 8; --micro-batch-size 2; --microbatches 2; --ckpt-step 1;
        --fp8-format e4m3; --fp8-recipe blockwise; --bf16-layers down; --no-fp8-activations; --no-fp8-wgrad;
        --json""",
    f"{AUDIT} {IDS} --fp8-recipe delayed": "--fp8-margin 12",
    GENERATE: f"""--prompt the; --max-new-tokens 2; --temperature 0; --top-k 1; --seed 1; --ckpt-step 1;
        {OTHER_TOKENIZER}""",
    CHAT: "--chat",
    f"{CHAT} --chat": "--system Hush; --chat-template ../two.jinja",
    "report ../metrics.jsonl --output out": "--output elsewhere; --x-axis tokens",
}
# Each of these commands is refused, until the change lets it run.
PERMISSIONS = {
    f"{PREPROCESS} {HF} --input ../broken.jsonl": "--skip-bad-lines",
    f"{PREPROCESS} {HF} {WORDS} --max-document-chars 9": "--max-document-chars 999",
    f"{OF_CHATS} --sft-chat-template chatml": "--sft",
    f"{OF_CHATS} --sft": "--sft-tokenizer-prompt-format identity",
    f"{CHATML} --data-path ../broken_chats.jsonl": "--sft-skip-bad-lines",
    f"audit ../gated --microbatches 1 {IDS}": "--extension tests.extension.zoo:EVERYTHING",
    f"eval ../gated {IDS}": "--extension tests.extension.zoo:EVERYTHING",
    "generate ../gated --max-new-tokens 1": "--extension tests.extension.zoo:EVERYTHING",
}
# Each of these changes asks for a GPU, where there is none.
ON_A_GPU = {f"{EVAL} {IDS}": "--device cuda", f"{AUDIT} {IDS}": "--device cuda", "doctor": "--device cuda"}
WITH_IDS = "history.json", "manifest.json"


def effects(outcome, run):
    """Without times and ids, which always differ, and without the words that only repeat a flag."""
    assert outcome.status == 0, outcome.printed
    printed = re.sub(r"No effect here.*\n|in [\d.]+ s\b", "", outcome.printed)
    if run.startswith(("eval", "audit")):
        return re.findall(r"\d\.\d+", printed)
    return printed, {name: data for name, data in outcome.files.items() if not name.endswith(WITH_IDS)}


@each_change(CHANGES, with_command=True)
def test_an_option_changes_what_a_command_prints_or_writes(outcome, run, change):
    assert effects(outcome(run, change), run) != effects(outcome(run), run)


@pytest.mark.parametrize("run", [*{run.split()[0]: run for run in CHANGES}.values(), TO_MEGATRON, FIM])
def test_nothing_else_does(outcome, run):
    assert effects(outcome.__wrapped__(run), run) == effects(outcome(run), run)


@each_change(PERMISSIONS, with_command=True)
def test_an_option_lets_a_command_run(outcome, run, change):
    assert (outcome(run).status, outcome(run, change).status) == (2, 0), outcome(run, change).printed


@each_change(ON_A_GPU, with_command=True)
def test_a_command_looks_for_the_device(outcome, run, change, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "sees no GPU" in outcome(run, change).printed
