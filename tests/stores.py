"""A store that counts what is asked of it, by Python and by gloo's C++ alike."""

from collections import Counter

import torch.distributed as dist


class CountingStore(dist.Store):
    """`operations` counts keys, so a request for many keys counts many times. `polled` holds those of `check`."""

    def __init__(self, store):
        super().__init__()
        self._store = store
        self.operations = Counter()
        self.polled = set()

    def clone(self):
        self.operations["clone"] += 1
        self._clone = CountingStore(self._store.clone())  # C++ does not keep the Python half alive.
        self._clone.operations, self._clone.polled = self.operations, self.polled
        return self._clone

    def set(self, key, value):
        self.operations["set"] += 1
        self._store.set(key, value)

    def get(self, key):
        self.operations["get"] += 1
        return self._store.get(key)

    def multi_get(self, keys):
        self.operations["get"] += len(keys)
        return self._store.multi_get(keys)

    def add(self, key, amount):
        self.operations["add"] += 1
        return self._store.add(key, amount)

    def append(self, key, value):
        self.operations["append"] += 1
        self._store.append(key, value)

    def wait(self, keys, *timeout):
        self.operations["wait"] += len(keys)
        self._store.wait(keys, *timeout)

    def check(self, keys):
        self.operations["check"] += len(keys)
        self.polled.update(keys)
        return self._store.check(keys)
