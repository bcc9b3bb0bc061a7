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

NORM_ROWS: int

def forms() -> list[str]:
    """The instruction sets that this CPU has kernels for, the fastest first."""

def is_amd() -> bool: ...

class Kernels:
    """Each writes into its last arrays. ``native/tree/kernels.h`` says what it computes."""

    def __init__(self, threads: int, form: str | None = None) -> None: ...
    def matmul(self, a: _Floats, b: _Floats, out: _Floats, add: bool, /) -> None: ...
    def attend(
        self,
        query: _Floats,
        keys: _Floats,
        values: _Floats,
        path: _Ints,
        offsets: _Ints,
        scale: float,
        out: _Floats,
        /,
    ) -> None: ...
    def rms_norm(self, x: _Floats, weight: _Floats, epsilon: float, out: _Floats, /) -> None: ...
    def rms_norm_backward(
        self,
        x: _Floats,
        weight: _Floats,
        epsilon: float,
        grad: _Floats,
        x_grad: _Floats,
        weight_grads: _Floats,
        /,
    ) -> None: ...
    def rotate(
        self, x: _Floats, cos: _Floats, sin: _Floats, direction: float, out: _Floats, /
    ) -> None: ...
    def swiglu(self, gate: _Floats, up: _Floats, out: _Floats, /) -> None: ...
    def swiglu_backward(
        self, gate: _Floats, up: _Floats, grad: _Floats, gate_grad: _Floats, up_grad: _Floats, /
    ) -> None: ...
