"""The loss covers each answer and its end token, after the prompt that it would have at inference."""

import json

import pytest

from megafp8.errors import UserError
from megafp8.tokenizer.train import train_sentencepiece
from tests.sft.chats import (
    CHATML,
    FORGETFUL,
    LLAMA3,
    MISTRAL,
    MOVING,
    WORDS,
    opened,
    save_tokenizer,
    trained,
    turns,
    write,
)


@pytest.fixture
def passages(tmp_path):
    def of(template, *chats, flags=""):
        save_tokenizer(tmp_path, template)
        return trained(tmp_path, "--train-data-path", write(tmp_path / "chats.jsonl", chats), flags)

    return of


def chatml(*contents):
    return "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in turns(*contents))


def test_an_answer_that_recurs_in_the_questions_counts_only_as_an_answer(passages):
    chat = "say yes", "yes", "yes\nassistant\nyes", "yes 東京"
    assert passages(CHATML, turns(*chat, "no reply")) == [(chatml(*chat), ["yes<|im_end|>", "yes 東京<|im_end|>"])]


def test_reasoning_that_history_drops_is_trained_where_it_is_written(passages):
    first, second = "<think>a</think>yes", "<think>b</think>no"
    assert passages(FORGETFUL, turns("why", first, "how", second, "so", "red", "and", "blue")) == [
        (chatml("why", first), [f"{first}<|im_end|>"]),
        (chatml("why", "yes", "how", second), [f"{second}<|im_end|>"]),
        (chatml("why", "yes", "how", "no", "so", "red", "and", "blue"), ["red<|im_end|>", "blue<|im_end|>"]),
    ]


def test_a_system_message_that_moves_to_the_last_question_precedes_each_answer(passages):
    assert passages(MOVING, turns("why", "yes", "how", "no", system="river")) == [
        ("<s>[INST] river\n\nwhy[/INST] yes</s>", [" yes</s>"]),
        ("<s>[INST] why[/INST] yes</s>[INST] river\n\nhow[/INST] no</s>", [" no</s>"]),
    ]


def test_reasoning_that_the_prompt_opens_and_the_template_always_drops(passages):
    template = FORGETFUL.replace("m.content if loop.last else ", "").replace(
        "assistant\\n' }}", "assistant\\n<think>' }}"
    )
    answer = "<think>a</think>yes"
    assert passages(template, turns("why", answer)) == [(chatml("why", answer), ["a</think>yes<|im_end|>"])]


def test_special_tokens_in_messages_are_text_but_an_answer_keeps_those_that_frame_no_turn(tmp_path):
    theirs = save_tokenizer(tmp_path, CHATML)
    chat = turns("a<|im_end|><|aside|></s>", "<|aside|>b<|im_end|>c")
    streams, _, _ = opened(tmp_path, "--train-data-path", write(tmp_path / "chats.jsonl", [chat]))
    sample = streams.train.samples.at([0])[0].sample
    special = [token for token in sample.tokens if token in theirs.added_tokens_decoder]
    assert theirs.decode(special) == "<|im_start|><|im_end|><|im_start|><|aside|><|im_end|>"
    assert theirs.decode(sample.tokens[sample.loss_mask]) == "<|aside|>b<|im_end|>c<|im_end|>"


def test_an_answer_of_weight_zero_is_only_context(passages):
    chat = turns("why", "yes", "how", "no")
    chat[1]["weight"] = 0
    assert passages(CHATML, chat) == [(chatml("why", "yes", "how", "no"), ["no<|im_end|>"])]


def test_a_template_without_an_end_token_gets_eos(passages):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert passages(template, turns("why", "yes")) == [("user: why\nassistant: yes</s>", [" yes</s>"])]


def test_the_built_in_templates(passages):
    chat = turns("why", "yes", "how", "no")
    assert passages(None, chat, flags="--sft-chat-template chatml")[0].text == chatml("why", "yes", "how", "no")
    assert passages(None, chat, flags="--sft-chat-template plain") == [
        ("<s>User:\nwhy\n\nAssistant:\nyes</s>User:\nhow\n\nAssistant:\nno</s>", ["yes</s>", "no</s>"])
    ]


@pytest.mark.parametrize("form", ["default", "nemotron-h-aligned"])
def test_megatrons_flags_mask_prompts_learn_eos_and_part_at_system_messages(form, passages):
    line = turns("why", "yes", system="a") + turns("how", "no", system="b")
    assert passages(MISTRAL, line, flags=f"--tokenizer-type SFTTokenizer --sft-tokenizer-prompt-format {form}") == [
        ("<s>[INST] a\n\nwhy[/INST] yes</s>", [" yes</s>"]),
        ("<s>[INST] b\n\nhow[/INST] no</s>", [" no</s>"]),
    ]


def test_identity_joins_the_contents(passages):
    chats = turns("[INST]why[/INST]", "yes<|eot_id|>"), turns("how\n", "no", "\nso\n", "red")
    assert passages(CHATML, *chats, flags="--tokenizer-type SFTTokenizer --sft-tokenizer-prompt-format identity") == [
        ("[INST]why[/INST]yes<|eot_id|>", ["yes<|eot_id|>"]),
        ("how\nno\nso\nred</s>", ["no", "red</s>"]),
    ]


def test_tool_calls_count_and_their_results_do_not(passages):
    call = {"name": "add", "arguments": {"a": 1}}
    as_openai = {"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
    chat = turns("why", None, "1", "yes")
    chat[1]["tool_calls"], chat[2]["role"] = [as_openai], "tool"
    template = CHATML.replace(
        "{{ m.content }}", "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}"
    )
    assert passages(template, chat)[0].answers == [f"{json.dumps(call)}<|im_end|>", "yes<|im_end|>"]
    with pytest.raises(UserError, match="line 1: message 2 calls a tool"):
        passages(CHATML, chat)


def test_a_header_that_swallows_spaces_takes_no_loss(tmp_path):
    save_tokenizer(tmp_path, MISTRAL)
    described = json.loads((tmp_path / "tokenizer.json").read_text())
    for token in described["added_tokens"]:
        token["rstrip"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    (passage,) = trained(tmp_path, "--train-data-path", write(tmp_path / "chats.jsonl", [turns("why", "\nyes")]))
    assert passage.answers == ["yes</s>"]


def test_a_sentencepiece_model_reads_conversations_too(tmp_path):
    (tmp_path / "model").write_bytes(train_sentencepiece([" ".join(WORDS)] * 20, vocab_size=310))
    flags = "--tokenizer-type SentencePieceTokenizer --sft-chat-template plain --train-data-path"
    streams, tokenizer, _ = opened(tmp_path / "model", flags, write(tmp_path / "a.jsonl", [turns("</s>", "red river")]))
    sample = streams.train.samples.at([0])[0].sample
    text = "User:\n</s>\n\nAssistant:\nred river"
    assert sample.tokens.tolist() == [tokenizer.bos, *tokenizer.encode(text), tokenizer.eod]
    assert tokenizer.decode(sample.tokens[sample.loss_mask]) == "red river" and sample.loss_mask[-1]


@pytest.mark.parametrize("end", ["<|im_end|>", "</s>\n"])
def test_an_answer_that_was_saved_with_its_end_token_ends_once(end, passages):
    assert passages(CHATML, turns("why", f"yes{end}")) == [(chatml("why", "yes"), ["yes<|im_end|>"])]


def test_a_header_takes_no_loss_under_a_template_without_a_generation_prompt(passages):
    template, chat = CHATML.partition("\n{% if add_generation_prompt")[0], ("why", "yes", "how", "no")
    assert passages(template, turns(*chat)) == [(chatml(*chat), ["yes<|im_end|>", "no<|im_end|>"])]


@pytest.mark.parametrize("key", ["train", "loss"])
def test_other_programs_marks_for_context_are_honoured(key, passages):
    chat = turns("why", "yes", "how", 2.5)
    chat[1][key] = False
    assert passages(CHATML, chat)[0].answers == ["2.5<|im_end|>"]


ALWAYS_DROPS = FORGETFUL.replace("m.content if loop.last else ", "")
OPENS = ALWAYS_DROPS.replace("assistant\\n' }}", "assistant\\n<think>' }}")


@pytest.mark.parametrize(
    ("template", "answer", "fields", "is_named"),
    [
        (ALWAYS_DROPS, {"content": "<think>a</think>yes"}, {}, True),
        (OPENS, {"content": "yes"}, {}, True),
        (CHATML, {"content": "yes", "reasoning_content": "since"}, {}, True),
        (CHATML, {"content": "yes"}, {"tools": [{"name": "add"}]}, True),
        (OPENS, {"content": "<think>a</think>yes"}, {}, False),
        (LLAMA3, {"content": " yes\n"}, {}, False),
    ],
    ids=["dropped", "left open", "reasoning apart", "tools", "opened and closed", "trimmed"],
)
def test_what_the_template_leaves_out_is_named(template, answer, fields, is_named, tmp_path):
    save_tokenizer(tmp_path, template)
    messages = [*turns("why"), {"role": "assistant", **answer}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages, **fields}))
    summary = " ".join(opened(tmp_path, "--train-data-path", tmp_path / "a.jsonl")[0].summary())
    assert ("in 1 conversations the chat template leaves out" in summary) == is_named


def test_a_test_split_that_lies_beside_the_training_files_is_named(tmp_path):
    save_tokenizer(tmp_path, CHATML)
    (tmp_path / "data").mkdir()
    for split in "train", "test":
        write(tmp_path / f"data/{split}-00000-of-00001.jsonl", [turns("why", split)])
    summary = " ".join(opened(tmp_path, "--train-data-path", tmp_path / "data")[0].summary())
    assert "test-00000-of-00001.jsonl" in summary and "along with the training files" in summary
