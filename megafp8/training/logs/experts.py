"""What the metrics say of each layer of experts. A step has these figures anyway, so they cost the device nothing."""

from typing import Any

from megafp8.model.experts.ledger import Balance

FIGURES = "peak_load", "idle_experts", "dropped"


def layer_rows(balance: Balance) -> list[dict[str, Any]]:
    """The fields of the rows of kind `experts`. `peak_load` is the busiest expert's load over an even share."""
    even_share = balance.pairs / balance.loads.shape[1]
    return [
        {
            "layer": router.removesuffix(".router"),
            "peak_load": float(loads.max()) / even_share,
            "idle_experts": int((loads == 0).sum()),
            "dropped": 1 - float(loads.sum()) / balance.pairs,
            **{name: float(values[row]) for name, values in balance.losses.items()},
            "loads": loads.astype(int).tolist(),
        }
        for row, (router, loads) in enumerate(zip(balance.routers, balance.loads, strict=True))
    ]


def expert_series(balance: Balance, by_layer: bool) -> dict[str, float]:
    """For TensorBoard: each figure in its worst layer, and if asked in every layer, with the losses."""
    rows = layer_rows(balance)
    series = {f"moe/{name}": max(row[name] for row in rows) for name in FIGURES}
    for row in rows if by_layer else ():
        number = row["layer"].removeprefix("layers.")
        series |= {f"moe/{name}_layer_{number}": row[name] for name in (*balance.losses, *FIGURES)}
    return series
