"""The commands of the fine-tuning page run as written."""

import json
import os
import re
import sys

import pytest
import transformers

from tests.runs import run_command
from tests.sft.chats import conversations, save_model, turns, write
from tests.test_docs import blocks

PAGE = "docs/fine-tuning.md"


@pytest.mark.slow
def test_from_a_base_model_to_an_export_in_five_commands(tmp_path):
    save_model(tmp_path / "HuggingFaceTB/SmolLM2-135M")  # A folder takes the place of the Hub's model.
    chats = write(tmp_path / "chats.jsonl", conversations(200))
    chats.write_text(blocks(PAGE, "json")[0] + chats.read_text())
    (tmp_path / "prose.txt").write_text("the small bird sings over the river\n" * 20)
    (script,) = blocks(PAGE, "sh")
    assert len(re.findall(r"^megafp8 ", script, re.MULTILINE)) <= 5
    program = f'set -e; megafp8() {{ {sys.executable} -m megafp8 "$@"; }}\n'
    done = run_command(["bash", "-c", program + script], cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(answer.endswith("<|im_end|>") for answer in json.loads(done.stdout.splitlines()[0])["answers"])
    assert "validation loss" in done.stdout and "perplexity" in done.stdout

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "chat-hf")
    ids = tokenizer.apply_chat_template(turns("the red river", "red river"), return_tensors="pt")["input_ids"]
    models = (tmp_path / "HuggingFaceTB/SmolLM2-135M", tmp_path / "chat-hf")
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(each)(ids).logits[0, -3] for each in models)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert ids[0, -2] == end and after.softmax(0)[end] > before.softmax(0)[end]
