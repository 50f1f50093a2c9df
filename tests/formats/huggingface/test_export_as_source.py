"""In `transformers`, an export splits text, writes prompts and generates as its source does, whatever that was.

Each source comes with a Hugging Face twin, which no code of megafp8's has written. For a Hugging Face source that is
the source itself.
"""

import argparse
import functools
import json

import pytest
import tokenizers
import torch

from tests.checkpoint.models import command, edit_json, load_with_transformers, random_model
from tests.formats.huggingface.test_published_models import downloaded
from tests.formats.test_meta import write_meta
from tests.tokenizer import folders
from tests.tokenizer.folders import END, PROSE, SIZE, TURN, write_json

TEXTS = [PROSE[:2000], " a  b \n\n12 3456", f"naïve e\u0301 東京<turn>x</s> y{END}z<|eot_id|>", ""]
TEMPLATE = "{{ bos_token or '' }}{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}assistant:"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The object is"
UNTOUCHED = (
    "--use-checkpoint-args --mock-data --seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 0 --eval-iters 0"
)


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def greedy(model, ids, length=12):
    return model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=length)[0, len(ids) :].tolist()


def make_it_say(model, token, twin):
    """Have `token` come in the answer to `PROMPT`, by trading its output row with that of the answer's fourth token."""
    ids = auto_tokenizer(twin)(PROMPT).input_ids
    for _ in range(4):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    model.lm_head.weight[[token, ids[-1]]] = model.lm_head.weight[[ids[-1], token]]


def with_model(folder, family="Llama", eos=0, **settings):
    """It stops at <turn> too, which only its generation settings say."""
    model = random_model(family, vocab_size=SIZE + 4, eos_token_id=eos, pad_token_id=SIZE + 1, **settings)
    model.config.save_pretrained(folder)
    make_it_say(model, SIZE, folder)
    model.generation_config.update(eos_token_id=[eos, SIZE], do_sample=True, temperature=0.6, repetition_penalty=1.01)
    model.save_pretrained(folder)
    return model


def tokenizer_json(source):
    folders.write_tokenizer_json(source, {"tokenizer_class": "PreTrainedTokenizerFast", **TURN})
    (source / "chat_template.jinja").write_text(TEMPLATE)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("tools")
    return with_model(source)


def llama_2_json(source):
    """Its tokenizer.json puts a space after each special token, and its class does not."""
    folders.write_sentencepiece(source, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **TURN})
    model = auto_tokenizer(source).backend_tokenizer
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    model.normalizer, model.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    model.save(str(source / "tokenizer.json"))
    edit_json(source / "tokenizer_config.json", chat_template=TEMPLATE)
    return with_model(source, eos=2)


def sentencepiece(source, family="Llama", **settings):
    """Mistral without a window leaves as a Llama, under which transformers would read its class otherwise."""
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": "documents"}]
    named = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": templates}
    folders.write_sentencepiece(source, named | TURN)
    return with_model(source, family, eos=2, **settings)


def gpt2_merges(source):
    """As old folders are: its added tokens are apart, and its stops are in config.json."""
    folders.write_merges(source, {"chat_template": TEMPLATE})
    write_json(source / "added_tokens.json", {"<turn>": SIZE})
    with_model(source, "GPT2", tie_word_embeddings=False, n_positions=128)
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", eos_token_id=[0, SIZE])


def qwen_merges(source):
    folders.write_merges(source, {"tokenizer_class": "Qwen2Tokenizer", "chat_template": TEMPLATE, **TURN})
    with_model(source, "Qwen2")


def meta_llama_2(source):
    twin = source.with_name("twin")
    folders.write_sentencepiece(twin, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    model = write_meta(source, files=2, vocab_size=SIZE, prepare=lambda model: make_it_say(model, 2, twin))
    (source / "tokenizer.model").write_bytes(folders.sentencepiece_model())
    save_twin(model, twin, bos=1, eos=2)


def meta_llama_3(source, scaled):
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    folders.write_ranks(source / "tokenizer.model")
    twin, first = source.with_name("twin"), len(folders.ranks())
    names = ["begin_of_text", "end_of_text", "0", "1", "2", "3", "start_header_id", "end_header_id", "4", "eot_id"]
    if scaled:
        names[4:6] = ["finetune_right_pad_id", "2"]
        names[8:] = ["eom_id", "eot_id", "python_tag"]
    names += map(str, range(3, 248) if scaled else range(5, 251))
    special = [f"<|reserved_special_token_{name}|>" if name.isdigit() else f"<|{name}|>" for name in names]
    core = TikTokenConverter(str(source / "tokenizer.model"), extra_special_tokens=special).converted()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        f"{special[0]} $A", special_tokens=[(special[0], first)]
    )
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token=special[0], eos_token=special[1]).save_pretrained(twin)
    says_eot = functools.partial(make_it_say, token=first + 9, twin=twin)
    model = write_meta(source, files=2, embedding_axis=0, scaled=scaled, vocab_size=first + 256, prepare=says_eot)
    save_twin(model, twin, bos=first, eos=first + 1, also=[first + 8, first + 9] if scaled else [first + 9])


def save_twin(model, twin, bos, eos, also=()):
    model.config.bos_token_id, model.config.eos_token_id = bos, eos
    model.generation_config.update(bos_token_id=bos, eos_token_id=[eos, *also] if also else eos)
    model.save_pretrained(twin)


def megatron(source, kind):
    """With the tokenizer's flags in its arguments."""
    twin = source.with_name("twin")
    if kind == "HuggingFaceTokenizer":
        model, flags = tokenizer_json(twin), dict(tokenizer_model=str(twin))
    else:
        model = random_model("Llama", vocab_size=SIZE)
        if kind == "GPT2BPETokenizer":
            folders.write_merges(twin, {"tokenizer_class": "GPT2Tokenizer"})
            bos, eos, flags = 0, 0, dict(vocab_file=str(twin / "vocab.json"), merge_file=str(twin / "merges.txt"))
        else:
            folders.write_sentencepiece(twin, {"tokenizer_class": "PreTrainedTokenizerFast"})
            bos, eos, flags = 1, 2, dict(tokenizer_model=str(twin / "tokenizer.model"))
        make_it_say(model, eos, twin)
        save_twin(model, twin, bos, eos)
    write_megatron(source, model, tokenizer_type=kind, **flags)


def write_megatron(folder, model, **flags):
    theirs = {key.removeprefix("model.").removesuffix(".weight"): value for key, value in model.state_dict().items()}
    tensors = {
        "embedding.word_embeddings": theirs["embed_tokens"],
        "decoder.final_layernorm": theirs["norm"],
        "output_layer": theirs["lm_head"],
    }
    for layer in ("layers.0", "layers.1"):
        groups = [theirs[f"{layer}.self_attn.{part}_proj"].view(2, -1, 32) for part in "qkv"]
        block = {
            "input_layernorm": theirs[f"{layer}.input_layernorm"],
            "self_attention.linear_qkv": torch.cat(groups, dim=1).view(-1, 32),
            "self_attention.linear_proj": theirs[f"{layer}.self_attn.o_proj"],
            "pre_mlp_layernorm": theirs[f"{layer}.post_attention_layernorm"],
            "mlp.linear_fc1": torch.cat([theirs[f"{layer}.mlp.{part}_proj"] for part in ("gate", "up")]),
            "mlp.linear_fc2": theirs[f"{layer}.mlp.down_proj"],
        }
        tensors |= {f"decoder.{layer}.{key}": tensor for key, tensor in block.items()}
    flags |= dict(num_layers=2, hidden_size=32, ffn_hidden_size=48, num_attention_heads=4, max_position_embeddings=128)
    flags |= dict(group_query_attention=True, num_query_groups=2, swiglu=True, add_bias_linear=False)
    flags |= dict(normalization="RMSNorm", norm_epsilon=1e-6, position_embedding_type="rope")
    flags |= dict(
        untie_embeddings_and_output_weights=True, tensor_model_parallel_size=1, pipeline_model_parallel_size=1
    )
    weights = {f"{key}.weight": tensor for key, tensor in tensors.items()}
    (folder / "release/mp_rank_00").mkdir(parents=True)
    content = {"args": argparse.Namespace(**flags), "model": weights, "checkpoint_version": 3.0}
    torch.save(content, folder / "release/mp_rank_00/model_optim_rng.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("release")


SOURCES = {
    "tokenizer.json": tokenizer_json,
    "Llama 2's tokenizer.json": llama_2_json,
    "tokenizer.model": sentencepiece,
    "Mistral's tokenizer.model": functools.partial(sentencepiece, family="Mistral", sliding_window=None),
    "GPT-2's merges": gpt2_merges,
    "Qwen's merges": qwen_merges,
    "Meta's Llama 2": meta_llama_2,
    "Meta's Llama 3": functools.partial(meta_llama_3, scaled=False),
    "Meta's Llama 3.1": functools.partial(meta_llama_3, scaled=True),
    **{
        f"Megatron's {kind}": functools.partial(megatron, kind=kind)
        for kind in ("HuggingFaceTokenizer", "GPT2BPETokenizer", "Llama2Tokenizer")
    },
}


def behaviour(folder, length=12):
    tokenizer, model = auto_tokenizer(folder), load_with_transformers(folder)
    prompts = {"text": tokenizer(PROMPT).input_ids}
    if tokenizer.chat_template:
        prompts["chat"] = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    answers = {kind: greedy(model, ids, length) for kind, ids in prompts.items()}
    generation = model.generation_config.to_diff_dict()
    chosen = ("eos_token_id", "bos_token_id", "do_sample", "temperature", "repetition_penalty")
    return {
        "vocabulary": tokenizer.get_vocab(),
        "ids": [tokenizer(text).input_ids for text in TEXTS],
        "templates": tokenizer.chat_template,
        "prompts": prompts,
        "answers": answers,
        "texts": {kind: tokenizer.decode(ids) for kind, ids in answers.items()},
        "special": [(each.bos_token_id, each.eos_token_id) for each in (tokenizer, model.config)],
        "padding": model.config.pad_token_id,
        "generation": {key: generation.get(key) for key in chosen},
    }


@pytest.mark.parametrize("route", ["directly", "after a run", "through Megatron"])
@pytest.mark.parametrize("kind", SOURCES)
def test_an_export_behaves_as_its_source(kind, route, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    source, twin = tmp_path / "source", tmp_path / "twin"
    SOURCES[kind](source)
    expected = behaviour(twin if twin.exists() else source)
    assert len(expected["answers"]["text"]) <= 4, "it should end at a stop token, and not at the limit"
    if route == "after a run":
        command("pretrain", UNTOUCHED, "--pretrained-checkpoint", source, "--save", tmp_path / "run")
        source = source.rename(tmp_path / "gone").with_name("run")
    if route == "through Megatron":
        command("convert", source, tmp_path / "megatron", "--to megatron")
        source.rename(tmp_path / "gone")
        source = (tmp_path / "megatron").rename(tmp_path / "moved")
    command("convert", source, tmp_path / "export", "--to hf")
    assert behaviour(tmp_path / "export") == expected


@pytest.mark.slow
def test_a_published_chat_model_behaves_as_its_source(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = behaviour(downloaded(name), length=24)
    print(expected["texts"]["chat"])
    assert expected["texts"]["chat"].endswith("<|im_end|>")
    command("convert", name, tmp_path, "--to hf")
    assert behaviour(tmp_path, length=24) == expected
    (tmp_path / "model.safetensors").unlink()


def exported_generation(source, out, *flags):
    command("convert", source, out, *flags)
    return json.loads((out / "generation_config.json").read_text())


def test_the_model_s_generation_settings_stay_under_other_flags(tmp_path):
    tokenizer_json(source := tmp_path / "source")
    theirs = json.loads((source / "generation_config.json").read_text())
    assert exported_generation(source, tmp_path / "none", "--no-tokenizer") == theirs
    named = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "named"
    folders.write_tokenizer_json(tmp_path / "named", TURN)
    assert exported_generation(source, tmp_path / "same", *named) == theirs
    assert json.loads((tmp_path / "same/config.json").read_text())["pad_token_id"] == SIZE + 1
    folders.write_tokenizer_json(tmp_path / "named", TURN | {"eos_token": "<end>"})
    assert exported_generation(source, tmp_path / "eos", *named) == theirs | {"eos_token_id": [0, SIZE, SIZE + 1]}


def test_the_stops_of_another_vocabulary_are_left_behind(tmp_path):
    tokenizer_json(tmp_path / "source")
    folders.write_sentencepiece(tmp_path / "named", {})
    named = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "named"
    assert exported_generation(tmp_path / "source", tmp_path / "out", *named) == {"bos_token_id": 1, "eos_token_id": 2}


def test_a_base_model_s_template_adds_a_stop_only_once_it_is_learned(tmp_path):
    tokenizer_json(source := tmp_path / "source")
    edit_json(source / "generation_config.json", eos_token_id=[0, 7])
    assert exported_generation(source, tmp_path / "base")["eos_token_id"] == [0, 7]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [CHAT[1], {"role": "assistant", "content": "A."}]}))
    data = "--sft --split 1,0,0 --seq-length 64 --data-cache-path", tmp_path, "--data-path", tmp_path / "chats.jsonl"
    flags = UNTOUCHED.replace("--mock-data", "")
    command("pretrain", flags, *data, "--pretrained-checkpoint", source, "--save", tmp_path / "tuned")
    command("pretrain", UNTOUCHED, "--pretrained-checkpoint", tmp_path / "tuned", "--save", tmp_path / "later")
    command("average", source, tmp_path / "later", "--output", tmp_path / "mean")
    for name in ("later", "mean"):
        assert exported_generation(tmp_path / name, tmp_path / f"{name}-hf")["eos_token_id"] == [0, 7, SIZE]


def test_generate_stops_where_transformers_does(tmp_path, capsys):
    tokenizer_json(tmp_path)
    edit_json(tmp_path / "generation_config.json", repetition_penalty=1.0)
    expected = behaviour(tmp_path)["texts"]["text"]
    capsys.readouterr()
    command("generate", tmp_path, "--temperature 0 --device cpu", "--prompt", type(tmp_path)(PROMPT))
    assert capsys.readouterr().out == PROMPT + expected.removesuffix("<turn>") + "\n"


def test_a_hub_model_brings_all_its_templates_and_its_stops(mock_hub, tmp_path):
    tokenizer_json(mock_hub.model)
    command("convert", "owner/model", tmp_path)
    assert behaviour(tmp_path) == behaviour(mock_hub.model)


def test_what_transformers_will_read_otherwise_gets_a_warning(tmp_path, capsys):
    random_model("Qwen2", vocab_size=SIZE).save_pretrained(tmp_path / "source")
    folders.write_sentencepiece(tmp_path / "named", {"auto_map": {"AutoTokenizer": ["code.Own", None]}})
    named = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path / "named"
    command("convert", tmp_path / "source", tmp_path / "out", *named)
    warnings = capsys.readouterr().err
    assert "auto_map names is not exported" in warnings and "as a Qwen2Tokenizer" in warnings
    assert type(auto_tokenizer(tmp_path / "out")).__name__ == "Qwen2Tokenizer"
    qwen_merges(tmp_path / "qwen")
    command("convert", tmp_path / "qwen", tmp_path / "quiet")
    assert "warning" not in capsys.readouterr().err
