"""Records a computation on the CPU and repeats it without its Python, as a CUDA graph does on a GPU."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_NO_WORK = [getattr(torch.ops.aten, name) for name in ("empty", "empty_like", "new_empty", "_unsafe_view")]
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_PRODUCTS = ("aten::mm", "mkldnn::_linear_pointwise")
_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # no operator shows these


def record(step: Callable[[], Tensor]) -> tuple[Tensor, Callable[..., Tensor] | None]:
    """The result of `step`, and what computes it again, in place, from what its inputs then hold.

    The second is None if the values of a tensor decide a shape or reach Python. Call it in inference mode.
    If the result's rows are computed apart, `replay(rows)` gives the first so many, and the rest cost little.
    """
    tape = _Tape()
    token = _recording.set(tape)
    try:
        with tape, _HostReads(tape):
            result = step()
    finally:
        _recording.reset(token)

    def replay(rows: int | None = None) -> Tensor:
        tape.wanted.clear()
        if rows is not None:
            tape.wanted[len(result)] = rows
        for each in (*tape.first, *tape.calls):
            each()
        return result if rows is None else result[:rows]

    return result, replay if tape.repeatable else None


def call(kernel: Callable[..., object], *args: Any) -> None:
    """Runs what writes to memory behind torch's back, so that a recording repeats it."""
    kernel(*args)
    if tape := _recording.get():
        tape.calls.append(functools.partial(kernel, *args))


def call_on_rows(product: Callable[[int], object], rows: int) -> None:
    """`call` for a matrix product, which takes how many of its `rows` are wanted."""
    product(rows)
    if tape := _recording.get():
        tape.calls.append(functools.partial(_on_rows, tape.wanted, product, rows))


def _on_rows(wanted: dict[int, int], product: Callable[[int], object], rows: int) -> None:
    product(wanted.get(rows, rows))


def before_each(forget: Callable[[], object]) -> None:
    """In a recording, makes each replay begin with one call of `forget`."""
    if tape := _recording.get():
        tape.first.add(forget)


class _Tape(TorchDispatchMode):
    """Every tensor stays where it is, so views and allocations need no repeating."""

    def __init__(self) -> None:
        super().__init__()
        self.first: set[Callable[[], object]] = set()
        self.calls: list[Callable[[], object]] = []
        self.wanted: dict[int, int] = {}  # how many rows of a product, by how many it has
        self.repeatable = True
        self._kept: list[object] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):  # only its parts tell whether it copies
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        self._kept.append(result)
        if func.is_view or func.overloadpacket in _NO_WORK:
            return result
        again = functools.partial(func, *args, **kwargs)
        if _depends_on_data(func, args) or not isinstance(result, Tensor | tuple):
            self.repeatable = False
        elif func._schema.is_mutable:
            self.calls.append(again)
        elif isinstance(result, tuple):
            self.calls.append(lambda: torch._foreach_copy_(result, again()))
        elif func.name() in _PRODUCTS and result.dim() > 1:

            def product(rows: int) -> None:
                result[..., :rows, :] = func(args[0][..., :rows, :], *args[1:], **kwargs)

            self.calls.append(functools.partial(_on_rows, self.wanted, product, result.shape[-2]))
        elif func is torch.ops.aten.add.Tensor:  # twice in each block, so it is spared the copy
            self.calls.append(functools.partial(torch.add, *args, **kwargs, out=result))
        else:
            self.calls.append(lambda: result.copy_(again()))
        return result


class _HostReads(TorchFunctionMode):
    def __init__(self, tape: _Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            self._tape.repeatable = False
        return func(*args, **kwargs or {})


@functools.cache
def _is_composite(func: Any) -> bool:
    return bool(func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def _depends_on_data(func: Any, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:  # it has the tag for the sake of masks
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return not _DATA_DEPENDENT.isdisjoint(func.tags)


_recording: ContextVar[_Tape | None] = ContextVar("recording", default=None)
