"""A table that cannot grow without end."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Recent(OrderedDict[Key, Item]):
    """It forgets what was put in first. Unlike with `lru_cache`, looking up is a dict's, and needs no lock."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def put(self, key: Key, item: Item) -> Item:
        self[key] = item
        if len(self) > self._capacity:
            self.popitem(last=False)
        return item
