"""What the Hub is asked, by whom, and what comes of it when it refuses or changes."""

import json
import threading

import pytest
import tokenizers
import torch.distributed as dist

import megafp8
from megafp8.config import TokenizerConfig
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.parallel.control import Control
from megafp8.tokenizer.tokenizers import build_tokenizer
from megafp8.training import downloads
from tests.checkpoint.models import RUN, assert_same_logits, edit_json, random_model
from tests.hub import NAME
from tests.ranks import run_ranks
from tests.runs import config, train

BY_NAME = TokenizerConfig("HuggingFaceTokenizer", NAME)
FLAGS = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {NAME}"
REFUSALS = [429, 503, None]


@pytest.fixture
def llama(mock_hub):
    """In shards. Its tokenizer ends a document with id 1, but its config.json says 0."""
    model = random_model("Llama")
    model.save_pretrained(mock_hub.model, max_shard_size="30KB")
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(67)}, unk_token="w2")
    tokenizers.Tokenizer(words).save(str(mock_hub.model / "tokenizer.json"))
    (mock_hub.model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "w1"}))
    return model


@pytest.mark.parametrize("status", REFUSALS)
@pytest.mark.parametrize("file", ["tokenizer_config.json", "model.safetensors.index.json"])
def test_a_refused_file_is_not_taken_for_an_absent_one(file, status, llama, mock_hub):
    mock_hub.refusals[file] = status
    with pytest.raises(UserError, match=f"did not give its {file} .*{status or 'Error'}"):
        open_checkpoint(NAME)
    mock_hub.refusals.clear()
    assert open_checkpoint(NAME).tokenizer()[1].eod == 1


@pytest.mark.parametrize("status", REFUSALS)
def test_half_a_cache_is_no_tokenizer_while_the_hub_refuses(status, llama, mock_hub):
    from huggingface_hub import hf_hub_download

    for file in "tokenizer.json", "config.json":
        hf_hub_download(NAME, file)
    mock_hub.refusals[""] = status
    with pytest.raises(UserError, match=r"--tokenizer-model .* did not give its tokenizer_config.json"):
        build_tokenizer(BY_NAME)


@pytest.mark.parametrize("status", REFUSALS)
def test_a_whole_cache_does_without_the_hub(status, llama, mock_hub):
    open_checkpoint(NAME)
    mock_hub.refusals[""] = status
    assert_same_logits(NAME, llama)
    assert build_tokenizer(BY_NAME).eod == 1


def test_a_mirror_may_forbid_a_file_that_does_not_exist(llama, mock_hub):
    mock_hub.refusals = {"special_tokens_map.json": 403, "/model.safetensors": 404}
    assert_same_logits(NAME, llama)


def test_offline_the_cache_need_hold_only_the_weights(llama, mock_hub, monkeypatch):
    open_checkpoint(NAME)
    mock_hub.cached("tokenizer_config.json")[0].unlink()
    mock_hub.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_logits(NAME, llama)
    mock_hub.cached("model-00002-*")[0].unlink()
    with pytest.raises(UserError, match=r"did not give its model-00002-.*HF_HUB_OFFLINE is set"):
        megafp8.load_model(NAME)
    assert not mock_hub.requests


def test_all_files_are_of_one_commit_though_the_model_changes(llama, mock_hub):
    mock_hub.after_request = lambda request: edit_json(mock_hub.model / "tokenizer_config.json", eos_token="w5")
    assert open_checkpoint(NAME).tokenizer()[1].eod == 1


def join(address, ranks_a_node):
    rank = dist.get_rank()
    address.use(caller=f"rank{rank}", node=f"node{rank // ranks_a_node}")
    return Control(rank, dist.get_world_size(), dist.new_group(backend="gloo"))


def fetched_by_a_job(address):
    control = join(address, ranks_a_node=2)
    try:
        folder = downloads.fetch_checkpoint(NAME, control)
    except UserError as error:
        return str(error)
    with downloads.fetched_tokenizer(config(FLAGS), control):
        return folder, open_checkpoint(str(folder)).tokenizer()[1].eod, build_tokenizer(BY_NAME).eod


@pytest.mark.slow
def test_one_rank_resolves_and_one_a_node_downloads(llama, mock_hub):
    def change_upstream(request):
        if request.caller == "rank2":
            edit_json(mock_hub.model / "tokenizer_config.json", eos_token="w5")

    mock_hub.after_request = change_upstream
    folders, of_model, by_name = zip(*run_ranks(4, fetched_by_a_job, mock_hub.address), strict=True)
    assert folders[0] == folders[1] != folders[2] == folders[3] and folders[0].name == folders[2].name
    assert of_model == (1,) * 4 and by_name == (5,) * 4
    assert {request.caller for request in mock_hub.requests} == {"rank0", "rank2"}
    assert {request.caller for request in mock_hub.requests if request.path.startswith("api/")} == {"rank0"}


@pytest.mark.slow
def test_all_ranks_learn_that_another_node_was_refused(llama, mock_hub):
    mock_hub.after_request = lambda request: request.caller == "rank2" and mock_hub.refusals.update({"": 429})
    (message,) = set(run_ranks(3, fetched_by_a_job, mock_hub.address))
    assert "status 429" in message


def downloads_until_the_fifth_meeting():
    control = Control(dist.get_rank(), 2, dist.new_group(backend="gloo"))
    downloads._BEAT_SECONDS = 0.01
    meetings, enough = [], threading.Event()

    class Counting(Control):
        def any(self, flag):
            meetings.append(flag)
            if len(meetings) == 5:
                enough.set()
            return super().any(flag)

    counting = Counting(control.rank, control.size, control.handle)
    return downloads._patiently(lambda: enough.wait(60), counting, here=control.rank == 0)


@pytest.mark.slow
def test_the_ranks_keep_meeting_during_a_download():
    assert run_ranks(2, downloads_until_the_fifth_meeting) == [True, None]


def trains_from_the_hub(address):
    join(address, ranks_a_node=2)
    train(RUN, "--mock-data --pretrained-checkpoint", NAME, FLAGS)


@pytest.mark.slow
def test_in_a_run_only_the_first_rank_of_a_node_asks(llama, mock_hub):
    run_ranks(2, trains_from_the_hub, mock_hub.address)
    assert {request.caller for request in mock_hub.requests} == {"rank0"}


def test_a_folder_that_only_the_first_rank_sees_is_not_sought_on_the_hub(llama, mock_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / NAME).mkdir(parents=True)
    with downloads.fetched_tokenizer(config(FLAGS), Control()), pytest.raises(UserError, match="does not exist"):
        (tmp_path / NAME).rmdir()
        build_tokenizer(BY_NAME)
    assert not mock_hub.requests
