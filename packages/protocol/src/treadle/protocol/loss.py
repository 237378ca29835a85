"""A loss, as an engine sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

Metrics = dict[str, float]


@dataclass(frozen=True)
class Loss:
    """A function of some rows of a batch. Its values over any split of the units add up to the loss.

    `function` gets `mask`, the engine's `outputs` and the batch's `fields`, by name. A token field
    is `[rows, tokens]` and holds only the tokens under `loss_mask`, from the left; a row field is
    `[rows]`. It returns the loss and its metrics. The engine adds up a scalar metric over the
    parts, and averages a `[rows, tokens]` one over the batch's tokens.

    A unit is `unit` consecutive rows, such as a preference pair. A call gets whole units, each with
    its rows in order. A unit with no token under `loss_mask` is left out.
    """

    function: Callable[[Mapping[str, Tensor]], tuple[Tensor, Mapping[str, Tensor]]]
    outputs: tuple[str, ...]
    fields: tuple[str, ...] = ()
    unit: int = 1
