import numpy as np
from numpy.typing import NDArray

_Ints = NDArray[np.int64]
_Floats = NDArray[np.float32]

class PrefixTree:
    """One node for each distinct prefix, numbered in the order of creation."""

    def __len__(self) -> int: ...
    def insert(self, tokens: _Ints, /) -> _Ints:
        """Add a sequence, and return the node of each of its tokens."""
    def child(self, parent: int, token: int, /) -> int:
        """The node for ``token`` after ``parent`` (-1 is the root), made if it is new."""
    def tokens(self, start: int, stop: int, /) -> _Ints: ...
    def depths(self, start: int, stop: int, /) -> _Ints: ...
    def parents(self, start: int, stop: int, /) -> _Ints: ...
    def paths(self, start: int, stop: int, /) -> tuple[_Ints, _Ints]:
        """Each node's path from the root, end to end, and the offsets between them."""
    def block(self, start: int, stop: int, /) -> tuple[_Ints, _Ints, NDArray[np.bool_]]:
        """All nodes on these nodes' paths, their depths, and which node sees which."""

def has_avx2() -> bool: ...
def linear(x: _Floats, weight: _Floats, threads: int, portable: bool = False) -> _Floats: ...
def attend(
    query: _Floats,
    keys: _Floats,
    values: _Floats,
    path: _Ints,
    offsets: _Ints,
    scale: float,
    threads: int,
    portable: bool = False,
) -> _Floats: ...
