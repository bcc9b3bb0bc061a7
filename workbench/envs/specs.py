"""Specs say what a value may be. They describe one row: the env's batch size is not in them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict
from tensordict.utils import is_non_tensor
from torch import Generator, Tensor

from workbench._base.arguments import as_count
from workbench.envs.records import Key, is_group, objects, path

Shape = Sequence[int]


class Spec(ABC):
    """The values that one entry may take."""

    @abstractmethod
    def rand(self, batch_size: Shape = (), generator: Generator | None = None) -> Any:
        """A random value for each row of a batch."""

    @abstractmethod
    def problems(self, value: Any, batch_size: Shape = (), key: Key = ()) -> Iterator[str]:
        """Each way in which `value`, found at `key`, departs from the spec."""

    def is_in(self, value: Any, batch_size: Shape = ()) -> bool:
        """Whether `value` is a batch of allowed values."""
        return next(self.problems(value, batch_size), None) is None


def _named(key: Key) -> str:
    parts = path(key)
    return repr(parts[0] if len(parts) == 1 else parts) if parts else "the value"


class Unbounded(Spec):
    """A tensor of any finite values. Samples are normal, or small for whole numbers."""

    def __init__(self, shape: Shape | int = (), dtype: torch.dtype = torch.float32) -> None:
        self.shape = torch.Size([shape] if isinstance(shape, int) else shape)
        self.dtype = dtype

    def rand(self, batch_size: Shape = (), generator: Generator | None = None) -> Tensor:
        size = (*batch_size, *self.shape)
        if self.dtype.is_floating_point:
            return torch.randn(size, generator=generator, dtype=self.dtype)
        return torch.randint(100, size, generator=generator).to(self.dtype)

    def _allowed(self, value: Tensor) -> Tensor:
        return value.isfinite()

    def problems(self, value: Any, batch_size: Shape = (), key: Key = ()) -> Iterator[str]:
        name, shape = _named(key), [*batch_size, *self.shape]
        if not isinstance(value, Tensor):
            yield f"{name} is a {type(value).__name__}, but the spec says a tensor"
            return
        if value.dtype != self.dtype:
            yield f"{name} has dtype {value.dtype}, but the spec says {self.dtype}"
        if list(value.shape) != shape:
            yield f"{name} has shape {list(value.shape)}, but the spec says {shape}"
        elif len(wrong := (~self._allowed(value.cpu())).nonzero()):
            at = wrong[0].tolist()
            yield f"{name} is {value[tuple(at)].item()} at index {at}, outside {self}"

    def __repr__(self) -> str:
        return f"Unbounded(shape={list(self.shape)}, dtype={self.dtype})"


class Bounded(Unbounded):
    """A tensor from `low` to `high`, both included. Bounds broadcast and may be infinite."""

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Shape | int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        low, high = (torch.as_tensor(bound, dtype=dtype) for bound in (low, high))
        super().__init__(
            torch.broadcast_shapes(low.shape, high.shape) if shape is None else shape, dtype
        )
        self.low, self.high = low.expand(self.shape).clone(), high.expand(self.shape).clone()
        if not (self.low.double() <= self.high.double()).all():
            raise ValueError(f"low must be at most high, but got low={low} and high={high}.")
        self._low, self._high = self.low.double(), self.high.double()
        self._finite = bool((self._high - self._low).isfinite().all())

    def rand(self, batch_size: Shape = (), generator: Generator | None = None) -> Tensor:
        size, low, high = (*batch_size, *self.shape), self._low, self._high
        unit = torch.rand(size, generator=generator, dtype=torch.float64)
        if not self.dtype.is_floating_point:
            return (low + unit * (high - low + 1)).floor().to(self.dtype)
        value = torch.lerp(low, high, unit)
        if not self._finite:
            normal = torch.randn(size, generator=generator, dtype=torch.float64)
            tail = torch.where(high.isfinite(), high - normal.abs(), normal)
            tail = torch.where(low.isfinite(), low + normal.abs(), tail)
            value = torch.where(value.isfinite(), value, tail)
        return value.to(self.dtype)

    def _allowed(self, value: Tensor) -> Tensor:
        return (value.double() >= self._low) & (value.double() <= self._high)

    def __repr__(self) -> str:
        def brief(bound: Tensor) -> str:
            values = bound.flatten().tolist()
            if len(set(values)) == 1:
                return f"{values[0]:g}"
            return f"[{', '.join(f'{v:.4g}' for v in values[:6])}{', ...' * (len(values) > 6)}]"

        bounds = f"{brief(self.low)}, {brief(self.high)}"
        return f"Bounded({bounds}, shape={list(self.shape)}, dtype={self.dtype})"


class Categorical(Unbounded):
    """One of `n` choices, as an index from 0 to `n - 1`."""

    def __init__(self, n: int, shape: Shape | int = (), dtype: torch.dtype = torch.int64) -> None:
        super().__init__(shape, dtype)
        self.n = as_count(int(n), "A Categorical's number of choices")

    def rand(self, batch_size: Shape = (), generator: Generator | None = None) -> Tensor:
        size = (*batch_size, *self.shape)
        return torch.randint(self.n, size, generator=generator, dtype=self.dtype)

    def _allowed(self, value: Tensor) -> Tensor:
        return (value.long() >= 0) & (value.long() < self.n)

    def __repr__(self) -> str:
        return f"Categorical({self.n}, shape={list(self.shape)}, dtype={self.dtype})"


class NonTensor(Spec):
    """A Python object of type `kind`. Samples are `example`, or what `sample()` returns."""

    def __init__(
        self, kind: type = object, example: Any = None, sample: Callable[[], Any] | None = None
    ) -> None:
        self.kind, self.example, self.sample = kind, example, sample

    def rand(self, batch_size: Shape = (), generator: Generator | None = None) -> Any:
        def draw(size: Shape) -> Any:
            if size:
                return [draw(size[1:]) for _ in range(size[0])]
            if self.sample:
                return self.sample()
            return self.example if isinstance(self.example, self.kind) else self.kind()

        if batch_size:
            return objects(draw(batch_size), len(batch_size))
        return NonTensorData(data=draw(()), batch_size=())

    def problems(self, value: Any, batch_size: Shape = (), key: Key = ()) -> Iterator[str]:
        if isinstance(value, Tensor):
            yield f"{_named(key)} is a tensor, but the spec says a non-tensor value"
            return
        items = [value.tolist() if is_non_tensor(value) else value]
        for _ in batch_size:
            items = [item for row in items for item in row]
        for item in [item for item in items if not isinstance(item, self.kind)][:1]:
            yield f"{_named(key)} holds {item!r}, but the spec says a {self.kind.__name__}"

    def __repr__(self) -> str:
        return f"NonTensor({self.kind.__name__})"


class Composite(Spec, Mapping[Key, Any]):
    """Specs by name, as in `Composite(observation=Unbounded(4))`. It takes nested keys."""

    def __init__(self, specs: Mapping[Key, Any] | None = None, /, **named: Any) -> None:
        self._specs: dict[str, Any] = {}
        for key, spec in [*(specs or {}).items(), *named.items()]:
            self[key] = spec

    def __getitem__(self, key: Key) -> Any:
        spec: Any = self
        for part in path(key):
            if not isinstance(spec, Composite) or part not in spec._specs:
                raise KeyError(f"There is no spec for {key!r}, only for {list(self)}.")
            spec = spec._specs[part]
        return spec

    def __setitem__(self, key: Key, spec: Any) -> None:
        first, *rest = path(key)
        if not isinstance(spec, Spec | Mapping):
            raise TypeError(f"The spec for {key!r} must be a Spec such as Unbounded, not {spec!r}.")
        if rest:
            self._specs.setdefault(first, Composite())[tuple(rest)] = spec
        else:  # Groups are copied, so that changing a copy leaves the original alone.
            self._specs[first] = Composite(spec) if isinstance(spec, Mapping) else spec

    def __delitem__(self, key: Key) -> None:
        *group, last = path(key)
        del self[tuple(group)]._specs[last]
        if group and not self[tuple(group)]:
            del self[tuple(group)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def rand(self, batch_size: Shape = (), generator: Generator | None = None) -> TensorDict:
        values = {key: spec.rand(batch_size, generator) for key, spec in self._specs.items()}
        return TensorDict(values, batch_size)

    def problems(self, value: Any, batch_size: Shape = (), key: Key = ()) -> Iterator[str]:
        if not is_group(value):
            yield f"{_named(key)} is a {type(value).__name__}, but the spec says a TensorDict"
            return
        entries = dict(value.items())
        for name, spec in self._specs.items():
            if name in entries:
                yield from spec.problems(entries.pop(name), batch_size, (*path(key), name))
            else:
                yield f"{_named((*path(key), name))} is in the spec, but missing"
        for name in entries:
            yield f"{_named((*path(key), name))} is there, but has no spec"

    def __repr__(self) -> str:
        return f"Composite({', '.join(f'{key}={spec}' for key, spec in self._specs.items())})"
