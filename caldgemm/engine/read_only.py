"""This module makes arrays read-only for blocks that may nest, or overlap on several threads."""

from contextlib import suppress

from caldgemm.arrays import Matrix
from caldgemm.system.lifecycle import RUNTIME

# These were writable, and are listed by their ids with the blocks that hold each.
_locked: dict[int, tuple[Matrix, set[object]]] = {}


def make_read_only(array: Matrix, block: object) -> None:
    with RUNTIME.lock:
        if id(array) in _locked or (array.flags.writeable and _make_writable(array)):
            _locked.setdefault(id(array), (array, set()))[1].add(block)
            array.flags.writeable = False


def restore_writable(block: object) -> None:
    """End a block. Its arrays become writable again, unless another block holds them."""
    with RUNTIME.lock:
        for _, blocks in _locked.values():
            blocks.discard(block)
        # A view can be writable only once its base is, so it may have to wait for that.
        while free := [key for key, (one, by) in _locked.items() if not by and _make_writable(one)]:
            for key in free:
                del _locked[key]


def _make_writable(array: Matrix) -> bool:
    """Set the flag if NumPy allows that, which it never does for some foreign memory."""
    with suppress(ValueError):
        array.flags.writeable = True
        return True
    return False
