"""A list whose items are computed when they are first read."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import overload


class LazyList[T](Sequence[T]):
    """Slicing thousands of results out of a batch would take longer than a GPU trains them."""

    def __init__(self, factories: Iterable[Callable[[], T]]) -> None:
        self._factories = list(factories)
        self._items: dict[int, T] = {}

    def set_factory(self, index: int, function: Callable[..., T], *arguments: object) -> None:
        self._factories[index] = functools.partial(function, *arguments)
        self._items.pop(index, None)

    def __len__(self) -> int:
        return len(self._factories)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        if index not in self._items:
            self._items[index] = self._factories[index]()
        return self._items[index]

    def __repr__(self) -> str:
        return repr(self[:])
