"""Disjoint sets, for sizes that must be equal."""

from collections.abc import Hashable


class Groups:
    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, name: Hashable) -> Hashable:
        """The name that stands for the group of `name`."""
        path = []
        while name in self._parents:
            path.append(name)
            name = self._parents[name]
        self._parents.update(dict.fromkeys(path, name))
        return name

    def join(self, first: Hashable, second: Hashable) -> None:
        """The name that stood for `first` stands for both."""
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parents[second] = first
