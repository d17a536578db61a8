"""Solutions for chapter 6. Try the exercises first."""


class PendingDict:
    def __init__(self, real):
        self.real, self.stored, self.removed = real, {}, set()

    def __contains__(self, key):
        return key in self.stored or (key not in self.removed and key in self.real)

    def __getitem__(self, key):
        if key not in self:
            raise KeyError(key)
        return self.stored[key] if key in self.stored else self.real[key]

    def __setitem__(self, key, value):
        self.stored[key] = value  # If it was removed it stays so, and so moves to the end.

    def __delitem__(self, key):
        if key not in self:
            raise KeyError(key)
        self.stored.pop(key, None)
        self.removed.add(key)

    def replay(self):
        for key in self.removed:
            self.real.pop(key, None)
        self.real.update(self.stored)


def bisect_right(items, wanted, *, key):
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        if wanted < key(items[middle]):
            high = middle
        else:
            low = middle + 1
    return low
