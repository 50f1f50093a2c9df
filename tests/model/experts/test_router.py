"""A router by itself, against float64 autograd."""

import pytest
import torch

from megafp8.config.checks import checked
from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import DryAttention, Mask
from megafp8.model import Inputs, Runtime
from megafp8.model.experts.ledger import Ledger
from megafp8.model.experts.router import Router
from megafp8.model.init import initial_weights
from megafp8.parallel import Box
from tests.reference import assert_tensors_close
from tests.reference_routing import auxiliary, routed
from tests.runs import GPT, config

CPU = torch.device("cpu")
MICROBATCHES, BATCH, LENGTH, HIDDEN, EXPERTS = 3, 2, 16, 32, 8
ALL_LOSSES = """--moe-router-load-balancing-type global_aux_loss aux_loss seq_aux_loss --moe-aux-loss-coeff 3 5 7
    --moe-z-loss-coeff 0.5"""
GROUPS = "--moe-router-topk 4 --moe-router-num-groups 4 --moe-router-group-topk 2"
BIASED = "--moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5 --moe-router-score-function"
ROUTINGS = [
    "",
    "--moe-aux-loss-coeff 4 --disable-bias-linear",
    "--moe-z-loss-coeff 0.5 --moe-router-load-balancing-type none",
    "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 4",
    f"{ALL_LOSSES} --moe-router-pre-softmax --moe-router-topk 1",
    f"{ALL_LOSSES} {GROUPS}",
    f"{ALL_LOSSES} {GROUPS} --moe-router-pre-softmax",
    f"{ALL_LOSSES} {GROUPS} {BIASED} sigmoid",
    f"{ALL_LOSSES} --moe-router-topk 3 {BIASED} sqrtsoftplus",
    f"{ALL_LOSSES} --moe-router-topk 1 {BIASED} sigmoid",
    f"{ALL_LOSSES} --moe-expert-capacity-factor 0.7",
    f"{BIASED} sigmoid --moe-expert-capacity-factor 1 --moe-token-drop-policy position",
    "--moe-router-load-balancing-type sinkhorn --moe-z-loss-coeff 0.5 --moe-router-topk-scaling-factor 3",
    "--moe-router-load-balancing-type sinkhorn --moe-router-topk 1",
]


def make_router(flags, device=CPU, dtype=torch.float32, mode="reference"):
    settings = checked(config(GPT, f"--num-experts {EXPERTS}", flags).replace(world_size=1))
    runtime = Runtime(device, dtype, Kernels.select(device, mode, dtype=dtype), DryAttention())
    router, generator = Router("", settings, runtime), torch.Generator().manual_seed(0)
    for parameter in router.parameters:
        parameter.data = (0.2 * torch.randn(parameter.shape, generator=generator)).to(device, parameter.type_in(dtype))
        parameter.grad = torch.full(parameter.shape, torch.nan, device=device)
        parameter.begin_step(MICROBATCHES, rounding=None)
    return router, settings, runtime


def inputs_of(ledger=None, training=True):
    ids = torch.zeros(BATCH * LENGTH, dtype=torch.int64)
    return Inputs(BATCH, ids, ids, ids, Mask(), ids, ids.float(), training=training, ledger=ledger)


def dense(routing):
    """Each token's weight for every expert."""
    weights = routing.weights.cpu()
    return weights.new_zeros(len(weights), EXPERTS + 1).scatter_(1, routing.chosen.cpu().long() + 1, weights)[:, 1:]


def assert_step_follows_the_equations(flags, tolerance=1e-5, **where):
    """The layer after the router is a fixed random worth for each pair."""
    router, settings, runtime = make_router(flags, **where)
    generator, device, loss_scale = torch.Generator().manual_seed(1), runtime.device, 8.0
    x = torch.randn(MICROBATCHES, BATCH * LENGTH, HIDDEN, generator=generator).to(runtime.dtype)
    worth, earlier = (0.02 * torch.randn(*x.shape[:2], width, generator=generator) for width in (EXPERTS, HIDDEN))
    ledger = Ledger(settings, ["router"], runtime.grid, device, (MICROBATCHES, BATCH, LENGTH), loss_scale)
    x_grad, weights = (loss_scale * earlier).to(device, runtime.dtype), []
    for index, own in enumerate(x.to(device)):
        unrecorded = router.forward(own, inputs_of(ledger), recorded=False)
        routing = router.forward(own, inputs_of(ledger), recorded=True)
        assert torch.equal(unrecorded.chosen, routing.chosen) and torch.equal(unrecorded.weights, routing.weights)
        weights.append(dense(routing))
        upstream = worth[index].to(device).gather(1, routing.chosen.long().clamp(min=0))
        routing.backward(loss_scale * upstream, own, x_grad[index])
    balance = ledger.balance(ledger.table.flatten().tolist())

    typed = config(GPT, f"--num-experts {EXPERTS}", flags)
    exact = {each.name: each.data.cpu().double().requires_grad_() for each in router.parameters}
    exact["x"] = x.double().requires_grad_()
    z = exact["x"] @ exact["router.weight"].T + exact.get("router.bias", 0)
    wanted, taken = zip(*(routed(typed, each, exact.get("router.expert_bias", 0)) for each in z), strict=True)
    objective, logged = auxiliary(typed, z.view(MICROBATCHES, 1, BATCH, LENGTH, EXPERTS))
    (objective + (torch.stack(wanted) * worth).sum() + (exact["x"] * earlier).sum()).backward()

    torch.testing.assert_close(torch.stack(weights), torch.stack(wanted).detach().float())
    assert balance.loads.tolist() == [torch.stack(taken).sum((0, 1)).tolist()]
    assert balance.mean_losses == pytest.approx(logged, rel=1e-5)
    ours = {each.name: each.grad for each in router.parameters if each.trains} | {"x": x_grad}
    ours = {name: grad.cpu() / loss_scale for name, grad in ours.items()}
    assert_tensors_close(ours, {name: exact[name].grad for name in ours}, tolerance)
    assert all(each.is_complete for each in router.parameters if each.trains)


@pytest.mark.parametrize("flags", ROUTINGS)
def test_choices_weights_losses_and_gradients_follow_the_equations(flags):
    assert_step_follows_the_equations(flags)


def test_in_bf16_only_the_gradients_are_rounded():
    assert_step_follows_the_equations(ROUTINGS[7], tolerance=5e-3, dtype=torch.bfloat16, mode="auto")


@pytest.mark.parametrize("topk", [1, 2])
def test_outside_training_sinkhorn_s_model_routes_without_its_flag(topk):
    flags = f"--moe-router-load-balancing-type sinkhorn --moe-router-topk {topk} --moe-router-topk-scaling-factor 3"
    trained, settings, runtime = make_router(flags)
    alone = Router("", type(settings).of_model(settings.model, settings.user_code), runtime)
    alone.weight.data, alone.bias.data = trained.weight.data, trained.bias.data
    x = torch.randn(BATCH * LENGTH, HIDDEN, generator=torch.Generator().manual_seed(2))
    wanted, _ = routed(settings, x @ trained.weight.data.T + trained.bias.data, training=False)
    for router in trained, alone:
        torch.testing.assert_close(dense(router.forward(x, inputs_of(training=False), recorded=False)), wanted)
    assert not torch.equal(dense(trained.forward(x, inputs_of(), recorded=False)) > 0, wanted > 0)


@pytest.mark.parametrize("mode", ["reference", "auto"])
def test_a_logit_whose_exponential_overflows_does_not_upset_sinkhorn(mode):
    router, settings, _ = make_router("--moe-router-load-balancing-type sinkhorn --disable-bias-linear", mode=mode)
    x = torch.randn(BATCH * LENGTH, HIDDEN, generator=torch.Generator().manual_seed(2))
    x[0] *= 100
    logits = x.double() @ router.weight.data.double().T
    assert logits.float().exp().isinf().any()
    chosen = router.forward(x, inputs_of(), recorded=False).chosen
    _, taken = routed(settings, logits)
    assert torch.equal(torch.zeros_like(taken).scatter_(1, chosen.long(), 1), taken)


@pytest.mark.parametrize("flags", ROUTINGS)
def test_ties_go_to_the_first_and_no_logit_gives_an_index_out_of_range(flags):
    router, settings, _ = make_router(f"{flags} --disable-bias-linear --moe-expert-capacity-factor -1")
    k = settings.model.moe_router_topk
    if router.expert_bias:
        router.expert_bias.data.zero_()
    x = torch.zeros(BATCH * LENGTH, HIDDEN)
    assert (router.forward(x, inputs_of(), recorded=False).chosen == torch.arange(k)).all()
    x[0, 0], x[1, 0], x[2, :2], x[3, 0] = torch.nan, torch.inf, -torch.inf, 3e38
    routing = router.forward(x, inputs_of(), recorded=False)
    assert all(len(set(row)) == k and set(row) <= set(range(EXPERTS)) for row in routing.chosen.tolist())
    assert routing.weights[0].isnan().all()  # So that the step is skipped.


def test_the_bias_starts_as_noise_of_the_matrices_size_and_the_expert_bias_at_zero():
    router, _, _ = make_router(f"--num-experts 1000 {BIASED} sigmoid")
    read = initial_weights(router.parameters, seed=1, device=CPU)
    bias = read("router.bias", Box.whole((1000,)))
    assert float(bias.std()) == pytest.approx(0.1, rel=0.1)
    assert torch.equal(read("router.bias", Box((500,), (100,))), bias[500:600])
    assert not read("router.expert_bias", Box.whole((1000,))).any()
