"""The GPU's attention backends: on stand-ins for their libraries, and on the real ones where there is a card."""

import gc
import re
import sys
import weakref

import pytest
import torch

from megafp8.errors import UserError
from megafp8.kernels import Kernels
from megafp8.kernels.attention import selection
from megafp8.kernels.attention.check import Needs, Trial
from megafp8.kernels.attention.definition import Mask
from megafp8.kernels.attention.libraries import LIBRARIES, LibraryAttention
from megafp8.kernels.attention.selection import generation, obstacle, select_attention, survey
from tests import engines, reference
from tests.kernels.attention import attention_stand_ins as stand_ins
from tests.runs import LLAMA, config, relative_error

CPU, BF16 = torch.device("cpu"), torch.bfloat16
BY_NAME = {library.name: library for library in LIBRARIES}
PLAIN = Needs(BF16, batch=2, length=48, heads=4, kv_heads=2, head_size=16)
CASES = {
    "grouped": PLAIN,
    "ungrouped": PLAIN._replace(kv_heads=4),
    "window": PLAIN._replace(window=5),
    "itself alone": PLAIN._replace(window=0),
    "documents": PLAIN._replace(documents=True),
    "window and documents": PLAIN._replace(documents=True, window=5),
    "odd head": PLAIN._replace(head_size=12),
    "dropout": PLAIN._replace(dropout=0.1),
    "dropout in sixteenths": PLAIN._replace(dropout=0.0625),
    "dropout in documents": PLAIN._replace(dropout=0.1, documents=True, head_size=12),
    "deterministic": PLAIN._replace(deterministic=True),
    "fp16": PLAIN._replace(dtype=torch.float16),
    "fp32": PLAIN._replace(dtype=torch.float32),
}
ALLOWED = [(name, case) for name in BY_NAME for case in CASES if not obstacle(BY_NAME[name], CASES[case], 9)]


@pytest.fixture
def hopper():
    with stand_ins.hopper() as uninstall:
        yield uninstall


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "stand-in":
        request.getfixturevalue("hopper")
    return torch.device("cuda", 0) if request.param == "real" else CPU


def backend(name, needs, device):
    if device.type == "cuda" and (reason := obstacle(BY_NAME[name], needs, generation(device))):
        pytest.skip(f"{name} {reason}")
    try:
        return LibraryAttention(BY_NAME[name], needs.deterministic)
    except ModuleNotFoundError:
        pytest.skip(f"{name} is not installed")


def trial_of(needs, device):
    """On a card, large enough for several tiles and a ragged last one."""
    if device.type == "cuda":
        needs = needs._replace(length=328, head_size=needs.head_size * 7 + 16)
    return Trial(needs, device)


def chosen(*flags, dtype=BF16):
    return select_attention(config(LLAMA, *flags), CPU, dtype, Kernels.select(CPU, "reference")).name


@pytest.mark.parametrize(("name", "case"), ALLOWED)
def test_output_and_gradients_match_float64_and_pass_the_check(device, name, case):
    trial = trial_of(CASES[case], device)
    attention, mask = backend(name, trial.needs, device), trial.mask
    out, *gradients = trial.run(attention)
    exact = trial.qkv.cpu().double().requires_grad_()
    starts = None if mask.starts is None else mask.starts.cpu()
    expected = reference.attention(*exact.split(trial.counts, dim=2), mask.window, starts)
    expected.backward(trial.grad.cpu().double())
    tolerance = max(1e-5, torch.finfo(trial.needs.dtype).eps)  # Two roundings.
    assert out.is_contiguous() and not out.requires_grad
    assert relative_error(out.cpu(), expected.detach()) < tolerance
    assert relative_error(torch.cat(gradients, dim=2).cpu(), exact.grad) < tolerance
    assert trial.mismatch(attention, selection.BlockedAttention(Kernels.select(device, "reference"))) == ""


@pytest.mark.parametrize("name", BY_NAME)
def test_a_document_is_blind_to_the_one_before_it_or_the_backend_refuses(device, name):
    attention = backend(name, PLAIN, device)
    mask = Mask(None, torch.tensor([0, 7, 16], dtype=torch.int32, device=device), 9)
    qkv = torch.randn(1, 16, 3, 64, dtype=BF16, device=device)
    changed = qkv.clone()
    changed[0, 2] += 1
    if not BY_NAME[name].masks:
        assert obstacle(BY_NAME[name], CASES["documents"], 9) == "cannot mask documents"
        with pytest.raises(ValueError, match="cannot honour"):
            attention(*qkv.split(1, dim=2), mask, 0.0, 0, False)
        return
    before, after = (attention(*x.split(1, dim=2), mask, 0.0, 0, False)[0][0] for x in (qkv, changed))
    assert torch.equal(before[7:], after[7:]) and not torch.equal(before[3:7], after[3:7])


@pytest.mark.parametrize("case", ["grouped", "ungrouped", "documents", "odd head"])
@pytest.mark.parametrize("name", BY_NAME)
def test_only_the_inputs_the_output_and_a_number_a_row_are_held_and_then_freed(device, name, case):
    trial = trial_of(CASES[case]._replace(documents=CASES[case].documents and BY_NAME[name].masks), device)
    attention, saved = backend(name, trial.needs, device), []
    qkv = trial.qkv.clone()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        out, backward = attention(*qkv.split(trial.counts, dim=2), trial.mask, 0.0, 0, True)
    ours = {x.untyped_storage().data_ptr() for x in (qkv, out)}
    others = [x.nbytes for x in saved if x.untyped_storage().data_ptr() not in ours]
    assert sum(others) < 1.1 * 4 * out[..., 0].numel() + 64
    storages = [weakref.ref(x.untyped_storage()) for x in (qkv, out)]
    gc.disable()
    try:
        del qkv, out, saved[:]
        backward(trial.grad)
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", [library.name for library in LIBRARIES if library.dropout])
def test_dropout_has_its_rate_follows_its_key_and_leaves_the_generator_alone(device, name):
    attention = backend(name, PLAIN, device)
    qkv = torch.zeros(8, 64, 12, 64, dtype=BF16, device=device)
    qkv[:, :, 8:] = torch.eye(64, device=device).unsqueeze(1)  # So that the output is the weights.
    generator = torch.cuda.default_generators[0] if device.type == "cuda" else torch.default_generator
    outputs = []
    for key in 2**62 + 1, 2**62 + 1, 2:
        torch.rand(1, device=device)
        state = generator.get_state()
        outputs.append(attention(*qkv.split(4, dim=2), Mask(), 0.25, key, True)[0])
        assert torch.equal(generator.get_state(), state)
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])
    weights = outputs[0].float()
    assert int(weights.count_nonzero()) / (8 * 4 * 64 * 65 / 2) == pytest.approx(0.75, abs=0.01)
    assert float(weights.sum(dim=3).mean()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", [*stand_ins.MODULES, "PyTorch flash"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_determinism_reaches_the_library_and_does_not_outlast_the_call(hopper, name, deterministic):
    Trial(PLAIN, CPU).run(LibraryAttention(BY_NAME[name], deterministic))
    assert stand_ins.Flash.deterministic is deterministic
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("flags", "with_flash_attn", "without"),
    [
        ("", "flash-attn 3", "cuDNN"),
        ("--attention-dropout 0.1", "flash-attn 2", "PyTorch flash"),
        ("--attention-dropout 0.0625", "cuDNN", "cuDNN"),
        ("--attention-dropout 0.1 --reset-attention-mask", "flash-attn 2", "PyTorch flash"),
        ("--dataloader-inter-document-masking", "flash-attn 3", "PyTorch flash"),
        ("--window-size 4,0", "flash-attn 3", "PyTorch flash"),
        ("--deterministic-mode", "flash-attn 3, deterministic", "PyTorch flash, deterministic"),
        ("--kv-channels 264", "PyTorch efficient", "PyTorch efficient"),
        ("--attention-backend flash", "flash-attn 3", "PyTorch flash"),
        ("--attention-backend fused", "cuDNN", "cuDNN"),
        ("--attention-backend unfused", "blocked PyTorch", "blocked PyTorch"),
    ],
)
def test_the_first_backend_that_honours_the_flags_is_chosen(hopper, flags, with_flash_attn, without):
    assert chosen(flags) == with_flash_attn
    hopper()
    assert chosen(flags) == without


def test_flash_attn_3_is_found_under_its_older_name_and_never_tried_off_hopper(hopper, monkeypatch):
    hopper("flash-attn 3")
    assert chosen() == "flash-attn 4"
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_ins.MODULES["flash-attn 3"][1])
    assert chosen() == "flash-attn 3"
    monkeypatch.setattr(selection, "generation", lambda device: 8)
    assert chosen("--attention-backend flash") == "flash-attn 2"


@pytest.mark.parametrize(
    ("flags", "dtype", "reason"),
    [
        ("fused --reset-attention-mask", BF16, "cuDNN cannot mask documents"),
        ("fused --window-size 4,0", BF16, "cuDNN cannot honour --window-size"),
        ("fused --attention-dropout 0.1", BF16, "cuDNN needs an --attention-dropout that is a multiple of 1/16.*0.125"),
        ("fused --deterministic-mode", BF16, "cuDNN cannot honour --deterministic-mode"),
        ("flash --kv-channels 264", BF16, "PyTorch flash takes no head wider than 256"),
        ("flash", torch.float32, "PyTorch flash needs --bf16 or --fp16"),
    ],
)
def test_an_explicit_choice_that_cannot_comply_is_refused(hopper, flags, dtype, reason):
    with pytest.raises(UserError, match=f"{reason}. Pass --attention-backend auto"):
        chosen("--attention-backend", flags, dtype=dtype)


def test_falling_back_to_the_definition_is_said_with_its_reasons(hopper):
    name = chosen("--reset-attention-mask", dtype=torch.float32)
    assert re.match("blocked PyTorch, which is slow, since .* PyTorch efficient cannot mask documents", name)


def test_without_a_gpu_an_explicit_choice_is_reported_as_having_no_effect():
    assert "--attention-backend flash has no effect" in chosen("--attention-backend flash")
    assert "no effect" not in chosen()


def test_a_cpu_takes_the_native_kernel_unless_it_fails_its_check(monkeypatch):
    def name(*flags):
        return select_attention(config(LLAMA, "--window-size 4,0", *flags), CPU, BF16, kernels).name

    def without_the_window(call):
        kernel((*call[:3], call[1], *call[4:]))

    kernels = Kernels.select(CPU, "native", experts=False)
    kernel = selection.cpu_attention(kernels.workspace)
    assert (name(), name("--attention-backend unfused")) == ("native", "blocked PyTorch")
    monkeypatch.setattr(selection, "cpu_attention", lambda workspace: without_the_window)
    with pytest.warns(RuntimeWarning, match="native attention failed its check: its output differs"):
        assert name() == "blocked PyTorch"
    with pytest.raises(UserError, match="--kernels native: native attention failed its check"):
        name("--kernels native")


def test_generation_at_any_length_avoids_cudnn(hopper):
    hopper()
    with torch.inference_mode():
        verdicts = survey(PLAIN._replace(length=None), CPU, Kernels.select(CPU, "reference"))
        assert next(verdict.name for verdict in verdicts if verdict.attention) == "PyTorch flash"


def without_documents(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    return stand_ins.func_2(*(x.unflatten(0, (2, -1)) for x in (q, k, v)), **options)


def with_a_longer_window(q, k, v, window_size, **options):
    return stand_ins.func_2(q, k, v, window_size=(window_size[0] + 1, 0), **options)


def always_with_a_window(q, k, v, window_size=(5, 0), **options):
    return stand_ins.func_2(q, k, v, window_size=window_size, **options)


def with_a_larger_gradient(q, k, v, **options):
    return stand_ins.func_2(q, k + 0.05 * (k - k.detach()), v, **options)


def with_other_dropout_in_backward(q, k, v, **options):
    out, other = (stand_ins.func_2(q, k, v, **options) for _ in range(2))
    return out.detach() + (other - other.detach())


def with_one_dropout(q, k, v, **options):
    torch.manual_seed(0)
    return stand_ins.func_2(q, k, v, **options)


@pytest.mark.parametrize(
    ("faulty", "flags", "problem"),
    [
        (without_documents, "--reset-attention-mask", "its output differs"),
        (with_a_longer_window, "--window-size 60,0", "its output differs"),
        (always_with_a_window, "--window-size 5,0 --window-attn-skip-freq 2", "its output differs"),
        (with_a_larger_gradient, "", "its gradient of K differs"),
        (with_other_dropout_in_backward, "--attention-dropout 0.01", "drops other weights"),
        (with_one_dropout, "--attention-dropout 0.1", "the same for every key"),
    ],
)
def test_a_library_that_is_wrong_is_caught_at_start_up(hopper, monkeypatch, faulty, flags, problem):
    hopper()
    monkeypatch.setitem(sys.modules, stand_ins.MODULES["flash-attn 2"][0], stand_ins.module(faulty, faulty))
    with pytest.warns(RuntimeWarning, match=f"flash-attn 2 failed its check: .*{problem}"):
        assert chosen("--attention-backend flash --seq-length 128", flags) == "PyTorch flash"


def test_a_library_that_raises_is_passed_over_with_its_reason(hopper, monkeypatch):
    def refuse(*inputs, **options):
        raise AssertionError("This build has no such head size.\nRebuild it.")

    monkeypatch.setitem(sys.modules, stand_ins.MODULES["flash-attn 3"][0], stand_ins.module(refuse, refuse))
    first, second, *_ = survey(PLAIN, CPU, Kernels.select(CPU, "reference"))
    assert first.reason == "does not run here (AssertionError: This build has no such head size)"
    assert second.attention


@pytest.mark.parametrize("recompute", ["", "--recompute-granularity full"])
def test_a_step_through_a_library_has_the_gradients_of_the_definition(hopper, corpus, recompute):
    flags = LLAMA, corpus, "--fp16 --loss-scale 64 --reset-attention-mask --window-size 5,0", recompute
    runs = [engines.build(*flags, f"--attention-backend {choice}") for choice in ("flash", "unfused")]
    assert runs[0].engine.runtime.attention.name == "flash-attn 3"
    ours, theirs = (engines.gradients(run, engines.step(run, apply=False)) for run in runs)
    assert relative_error(ours, theirs) < 2e-3  # Both round the same FP16 results, and now and then one tips.


@pytest.mark.parametrize("layout", [(1, 1, 8, 2), (2, 1, 4, 1), (4, 1, 2, 1), (1, 4, 2, 1), (2, 2, 2, 1)])
def test_the_check_takes_the_heads_of_one_rank(layout):
    flags = "--num-attention-heads 8 --tensor-model-parallel-size {} --context-parallel-size {}".format(*layout)
    needs = Needs.of(config(LLAMA, flags), BF16)
    assert (needs.heads, needs.kv_heads) == layout[2:]
