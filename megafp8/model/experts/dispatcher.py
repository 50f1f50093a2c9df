"""Take each (token, expert) pair's row to its expert, and bring the result back.

With one rank, sorting the pairs by expert is all there is to do. The number of rows is then a bound that the shapes
give, so the host never learns the counts.

Across ranks, the pairs are sorted without padding, which leaves each rank's rows side by side, and one all-to-all sends
them. They arrive in the order of their senders, so the receiver sorts them again, into padded runs. The way back undoes
that. An all-to-all takes its sizes from the host, which therefore reads the counts, once in a layer's forward pass.

An expert that is split over several ranks counts here as that many experts, and a token that chooses it, chooses all.
Their partial results are then just further terms of the weighted sum.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megafp8.arithmetic import ceil_div, round_up
from megafp8.fp8 import Amaxes, Recipe, Source
from megafp8.fp8.recipes import Role
from megafp8.kernels import Fp8Tensor
from megafp8.model.experts.grouped import Rows
from megafp8.model.experts.pairs import Pairs
from megafp8.model.experts.runs import Runs
from megafp8.model.runtime import Runtime
from megafp8.parallel import Group, Pending
from megafp8.parallel.copies import to_host

# What a rank receives is rounded up to one of so many steps of an even load. So the same few sizes recur, which the
# allocator can reuse and the products have plans for, at the price of half a step of zero rows on average.
SIZE_STEPS = 32
Arrival = Callable[[], Rows]  # Waits for rows that are on their way, and gives them in runs. It is called once.


class Journey:
    """One microbatch's way to this rank's experts and back. As it stands, for a rank that holds all of them."""

    def __init__(self, pairs: Pairs, runs: Runs) -> None:
        self.pairs = pairs  # Of this rank's tokens.
        self.runs = runs  # Of the rows that its experts get.

    def send(self, rows: Source, role: Role, recipe: Recipe | None, amaxes: Amaxes) -> Arrival:
        """`rows` are in the order of `pairs`. Given a `recipe`, which has one scale, they travel as it casts them."""
        return lambda: rows

    def send_back(self, rows: Tensor) -> Pending:
        """From rows in runs to the order of `pairs`."""
        return Pending(rows)


class Exchange(Journey):
    """The same across ranks. They all make the same calls in the same order, whether or not they have rows."""

    def __init__(
        self, pairs: Pairs, runs: Runs, arrivals: Pairs, sent: list[int], received: list[int], group: Group
    ) -> None:
        """`arrivals` takes what was received for its tokens. `sent` and `received` count the rows by rank."""
        super().__init__(pairs, runs)
        self._arrivals, self._sent, self._received, self._group = arrivals, sent, received, group

    def send(self, rows: Source, role: Role, recipe: Recipe | None, amaxes: Amaxes) -> Arrival:
        """Rows from all ranks meet in one product, so the ranks agree on their amax. That raises `rows.amax`."""
        room = len(self._arrivals.places)
        if recipe is None:
            transfer = self._transfer(rows.stored(), self._sent, room, self._received)
            return lambda: self._arrivals.permuted(transfer.wait())
        amax = rows.amax if role == "input again" else recipe.amax(role, rows, amaxes)
        assert amax is not None
        if recipe.measures and role != "input again":
            self._group.all_reduce_amax(amax).wait()
        cast, _ = recipe.cast(role, rows, amax, rows=True, columns=False)
        assert isinstance(cast, Fp8Tensor)
        return partial(self._cast_in_runs, self._transfer(cast.data, self._sent, room, self._received), cast.scales)

    def send_back(self, rows: Tensor) -> Pending:
        by_sender = self._gathered(rows, self._arrivals.places.view(-1))
        return self._transfer(by_sender, self._received, len(self.pairs.pairs), self._sent)

    def _cast_in_runs(self, transfer: Pending, scale: Tensor) -> Fp8Tensor:
        return Fp8Tensor(self._gathered(transfer.wait(), self._arrivals.pairs), scale)

    def _gathered(self, x: Tensor, index: Tensor) -> Tensor:
        out = x.new_empty(len(index), x.shape[1])
        self.pairs.kernels.gather_rows(x, index, out)
        return out

    def _transfer(self, x: Tensor, sent: list[int], room: int, received: list[int]) -> Pending:
        """The result has `room` rows. Those beyond the received ones are unset, and no table points to them."""
        width = x.shape[1]
        out = x.new_empty(room, width)
        sent, received = ([count * width for count in counts] for counts in (sent, received))
        return Pending(out, [self._group.all_to_all_uneven(x.view(-1), sent, out.view(-1), received)])


class Dispatcher:
    def __init__(self, experts: int, runtime: Runtime) -> None:
        """`experts` is their number in the whole layer."""
        grid = runtime.grid
        self._runtime = runtime
        self._group = grid.experts
        self._own = experts // grid.ep.size
        self._shares = grid.etp.size
        self._shares_of: Tensor | None = None
        if self._shares > 1:
            # Each expert's shares, numbered rank by rank. The last row is where -1, a dropped pair, finds itself.
            numbers = torch.arange(experts * self._shares, dtype=torch.int32, device=runtime.device)
            by_expert = numbers.view(grid.ep.size, self._shares, self._own).mT.reshape(experts, self._shares)
            self._shares_of = F.pad(by_expert, (0, 0, 0, 1), value=-1)

    def for_shares(self, weights: Tensor) -> Tensor:
        """The router's `[tokens, k]`, with a column for each share of each choice."""
        return weights if self._shares == 1 else weights.repeat_interleave(self._shares, dim=1)

    def over_shares(self, weights_grad: Tensor) -> Tensor:
        """The backward pass of `for_shares`."""
        return weights_grad if self._shares == 1 else weights_grad.unflatten(1, (-1, self._shares)).sum(dim=2)

    def plan(self, chosen: Tensor, alignment: int, training: bool) -> Callable[[], Journey]:
        """Sort the router's choices. The result waits for the counts, so queue other work before calling it."""
        group, kernels = self._group, self._runtime.kernels
        if group.size == 1:
            # Where the products allow it, an idle expert gets no row. In generation most are, and so are never read.
            is_padded = training or alignment > 1
            rows = Runs.most_rows(chosen.numel(), self._own, alignment) if is_padded else chosen.numel()
            pairs, _, ends = Pairs.sorted(chosen, self._own, rows, alignment if is_padded else 0, kernels)
            return partial(Journey, pairs, Runs(ends, rows, alignment))
        if self._shares_of is not None:
            chosen = self._shares_of[chosen].flatten(1)
        pairs, sent, _ = Pairs.sorted(chosen, group.size * self._own, chosen.numel(), alignment=0, kernels=kernels)
        received = group.all_to_all(sent).wait()
        counts = to_host(torch.stack([sent, received]), group.traffic)
        return partial(self._exchange, pairs, received, counts, alignment)

    def _exchange(self, pairs: Pairs, received: Tensor, on_host: Pending, alignment: int) -> Exchange:
        """`received` counts the rows from each rank for each own expert, and lies on the device."""
        even_load, own, device = len(pairs.pairs), self._own, received.device
        sent, by_rank, by_expert = self._counts(on_host.wait(), even_load)
        total = sum(by_rank)
        room = round_up(max(total, 1), ceil_div(even_load, SIZE_STEPS))
        experts = torch.arange(len(received) + 1, dtype=torch.int32, device=device) % own
        experts[-1:].fill_(-1)  # For the room that is left over.
        chosen = experts.repeat_interleave(F.pad(received, (0, 1), value=room - total), output_size=room)
        runs = Runs.of_counts(by_expert, alignment, device, rows=Runs.most_rows(room, own, alignment))
        arrivals, _, _ = Pairs.sorted(chosen.unsqueeze(1), own, runs.rows, alignment, pairs.kernels)
        return Exchange(pairs, runs, arrivals, sent, by_rank, self._group)

    def _counts(self, both: Tensor, even_load: int) -> tuple[list[int], list[int], list[int]]:
        """The rows that go to each rank, that come from each, and that each own expert gets."""
        ranks = self._group.size
        if both.is_meta:
            load = math.ceil(even_load * min(self._runtime.imbalance, self._runtime.grid.ep.size))
            return _even_parts(even_load, ranks), _even_parts(load, ranks), _even_parts(load, self._own)
        sent, received = both.numpy().reshape(2, ranks, self._own)
        return sent.sum(axis=1).tolist(), received.sum(axis=1).tolist(), received.sum(axis=0).tolist()


def _even_parts(total: int, count: int) -> list[int]:
    return [(total + part) // count for part in range(count)]
