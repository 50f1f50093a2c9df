"""`megafp8 generate --chat`, against transformers with the same template."""

from pathlib import Path

import pytest
import torch

from tests.checkpoint.models import refusal
from tests.cli.test_checkpoint_commands import printed
from tests.inference.text_model import CHATML, save_text_model

QUESTION = {"role": "user", "content": "Where does the river rise?"}
GREEDY = "--chat --device cpu --temperature 0 --max-new-tokens 12 --prompt", Path(QUESTION["content"])


def their_answer(model, tokenizer, messages, template=None):
    prompt = tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)["input_ids"]
    ends = tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=ends)
    return [token for token in tokens[0, len(prompt) :].tolist() if token not in ends]


@pytest.mark.slow
def test_the_answer_is_that_of_transformers(tmp_path, capsys):
    model, tokenizer = save_text_model(tmp_path, adds_bos=True, positions=128)
    system, template = {"role": "system", "content": "Briefly."}, "<s>Talk.\n" + CHATML
    (tmp_path / "other.jinja").write_text(template)
    cases = [
        ((), [QUESTION], None),
        (("--system Briefly.",), [system, QUESTION], None),
        (("--chat-template", tmp_path / "other.jinja"), [QUESTION], template),
    ]
    ours = [printed(capsys, "generate", tmp_path, *GREEDY, *flags) for flags, *_ in cases]
    assert ours == [f"{tokenizer.decode(their_answer(model, tokenizer, *rest))}\n" for _, *rest in cases]
    assert len(set(ours)) == len(cases)


@pytest.mark.slow
def test_the_answer_ends_with_the_turn(tmp_path, capsys):
    model, tokenizer = save_text_model(tmp_path, adds_bos=False, positions=128)
    whole = their_answer(model, tokenizer, [QUESTION])
    rows = [whole[5], tokenizer.convert_tokens_to_ids("<|im_end|>")]
    model.lm_head.weight[rows] = model.lm_head.weight[rows[::-1]]  # It now ends the turn where it wrote that token.
    model.save_pretrained(tmp_path)
    assert printed(capsys, "generate", tmp_path, *GREEDY) == f"{tokenizer.decode(whole[: whole.index(rows[0])])}\n"


def test_a_chat_needs_a_message_and_its_flags_need_a_chat(tmp_path, capsys):
    assert "--prompt" in refusal(capsys, "generate", tmp_path, "--chat")
    assert "--system (without --chat)" in refusal(capsys, "generate", tmp_path, "--system a")
