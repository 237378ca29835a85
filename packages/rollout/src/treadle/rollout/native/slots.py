"""Which token lies in which slot of the KV cache."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible

# Holds no token. It is the root of the tree, and takes the writes that nobody reads.
SCRATCH = 0


class SlotTree:
    """A prefix tree with one slot for each node, so that a shared prefix is stored once.

    A slot that nobody uses keeps its token until the space is needed, least recently used first.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._slot_of: dict[tuple[int, int], int] = {}  # by parent slot and token
        self._key_of: list[tuple[int, int]] = [(SCRATCH, -1)]
        self._users = [0]
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self._size + 1 - len(self._users) + len(self._idle)

    def match(self, tokens: Iterable[int]) -> list[int]:
        """Takes the slots of the longest stored prefix of `tokens`."""
        slots, slot = [], SCRATCH
        for token in tokens:
            if not (slot := self._slot_of.get((slot, token), SCRATCH)):
                break
            self._use(slot)
            slots.append(slot)
        return slots

    def extend(self, parent: int, token: int) -> tuple[int, bool]:
        """Takes the slot of `token` after `parent`, and says if it is new. One must be free."""
        key = (parent, token)
        if slot := self._slot_of.get(key, SCRATCH):
            self._use(slot)
            return slot, False
        if len(self._users) <= self._size:
            slot = len(self._users)
            self._users.append(1)
            self._key_of.append(key)
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slot_of[self._key_of[slot]]
            self._users[slot], self._key_of[slot] = 1, key
        self._slot_of[key] = slot
        return slot, True

    def release(self, slots: Reversible[int]) -> None:
        for slot in reversed(slots):  # so that a slot is always evicted before its parent
            self._users[slot] -= 1
            if not self._users[slot]:
                self._idle[slot] = None

    def _use(self, slot: int) -> None:
        if not self._users[slot]:
            del self._idle[slot]
        self._users[slot] += 1
