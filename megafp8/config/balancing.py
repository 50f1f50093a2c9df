"""How training spreads the tokens over a mixture's experts."""

from dataclasses import dataclass

from megafp8.config.flags import flag

BALANCING_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")
WITHOUT_EXPERTS = "without --num-experts"  # Why a flag has no effect. megatron.toml has the same words.


@dataclass(frozen=True)
class BalancingConfig:
    """MoE load balancing."""

    moe_router_load_balancing_type: tuple[str, ...] | None = flag(
        None,
        "Auxiliary losses over a microbatch, a sequence or the step, or else sinkhorn or none; aux_loss if unset.",
        choices=[*BALANCING_LOSSES, "sinkhorn", "none"],
        may_be_empty=True,
    )
    moe_aux_loss_coeff: tuple[float, ...] | None = flag(
        None,
        "The coefficient of each auxiliary loss, in the order of their types; 0 if unset.",
        at_least=0,
        may_be_empty=True,
    )
    moe_z_loss_coeff: float | None = flag(
        None, "Add a router z-loss: X times the square of the router's logsumexp.", at_least=0
    )
    moe_router_bias_update_rate: float = flag(1e-3, "How far an expert's bias moves in a step.", at_least=0)
    moe_expert_capacity_factor: float | None = flag(
        None, "Drop an expert's tokens beyond X times its even share of a microbatch; dropless if unset or negative."
    )
    moe_token_drop_policy: str = flag(
        "probs",
        "Which tokens an expert at capacity keeps: those with the largest weights, or the earliest.",
        choices=["probs", "position"],
    )
    moe_planned_imbalance: float | None = flag(
        None,
        "Plan memory for a rank's experts to get X times their even share; the capacity, or 1.5, if unset.",
        at_least=1,
    )
    moe_per_layer_logging: bool = flag(
        False, "Also log each layer's auxiliary losses and loads to TensorBoard and W&B."
    )

    @property
    def types(self) -> tuple[str, ...]:
        return self.moe_router_load_balancing_type or ("aux_loss",)

    @property
    def uses_sinkhorn(self) -> bool:
        return "sinkhorn" in self.types

    @property
    def coefficients(self) -> dict[str, float]:
        """Of the balancing losses that are listed."""
        given = dict(zip(self.types, self.moe_aux_loss_coeff or (), strict=False))
        return {name: given.get(name, 0.0) for name in BALANCING_LOSSES if name in self.types}

    @property
    def capacity_factor(self) -> float | None:
        factor = self.moe_expert_capacity_factor
        return None if factor is None or factor < 0 else factor
