"""Lets the real megatron-core run on a CPU, in any process that has this file's parent folder on its path.

`megatron` is a namespace, so this runs first when anything of it is imported. It answers torch's CUDA calls.
"""

import contextlib
import pkgutil

import torch

__path__ = pkgutil.extend_path(__path__, __name__)


class _Stream:
    """Both a stream and an event, on a device where everything has already happened."""

    def wait_stream(self, _):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def _on_host(make):
    def made(*args, **options):
        return make(*args, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

    return made


def _all_to_all(output, given, output_split_sizes=None, input_split_sizes=None, **options):
    """Megatron turns the sizes into plain numbers only if they are on a GPU."""
    sizes = (None if x is None else list(map(int, x)) for x in (output_split_sizes, input_split_sizes))
    return _ALL_TO_ALL(output, given, *sizes, **options)


def _all_gather(outputs, given, group=None, **options):
    """Unlike NCCL, gloo takes only parts of one size, here and in `_reduce_scatter`."""
    if len({part.shape for part in outputs}) == 1:
        return _ALL_GATHER(outputs, given, group, **options)
    outputs[group.rank()].copy_(given)
    for rank, part in enumerate(outputs):
        torch.distributed.broadcast(part, group=group, group_src=rank)
    return None


def _reduce_scatter(output, parts, group):
    total = torch.cat(parts)
    torch.distributed.all_reduce(total, group=group)
    output.copy_(total.split([len(part) for part in parts])[group.rank()])


def _new_group(ranks=None, *args, **options):
    """Megatron names dozens of groups in a layout, and each has threads that poll. Equal ones are shared."""
    if not options.get("group_desc"):
        return _NEW_GROUP(ranks, *args, **options)
    if (key := (torch.distributed.group.WORLD, *ranks)) not in _GROUPS:
        _GROUPS[key] = _NEW_GROUP(ranks, *args, **options)
    return _GROUPS[key]


_GROUPS = {}
_ALL_TO_ALL, torch.distributed.all_to_all_single = torch.distributed.all_to_all_single, _all_to_all
_ALL_GATHER, torch.distributed.all_gather = torch.distributed.all_gather, _all_gather
torch.distributed.reduce_scatter = _reduce_scatter
_NEW_GROUP, torch.distributed.new_group = torch.distributed.new_group, _new_group
torch.cuda.current_device = lambda: torch.device("cpu")
torch.cuda.synchronize = lambda *_: None
torch.cuda.Stream = torch.cuda.current_stream = _Stream
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
torch.zeros = _on_host(torch.zeros)
