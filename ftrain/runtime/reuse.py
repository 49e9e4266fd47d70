"""Device memory that is kept between calls only to save time, and gives way to work that may need it."""

from weakref import WeakSet

from ftrain.backends import Backend

# Work that fits only without so small a share of the free memory would be at the mercy of fragmentation anyway.
_HARMLESS_SHARE = 0.02


class Reusable[Value]:
    """A place for one idle value that holds device memory, such as a decoder between two calls of `ft.sample`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._value: Value | None = None
        self._nbytes = 0
        _places.add(self)

    def keep(self, value: Value, nbytes: int) -> None:
        """Keeps `value`, if all the work that this process has done so far would still fit beside its `nbytes`."""
        capturer = self._backend.capturer()
        if capturer is not None and capturer.has_room(nbytes):
            self._value = value
            self._nbytes = nbytes

    def take(self) -> Value | None:
        """Removes and returns the value, or None if there is none."""
        value = self._value
        self._value = None
        return value

    def drop_if_large(self) -> None:
        if self._value is not None and self._nbytes > _HARMLESS_SHARE * self._backend.free_memory():
            self._value = None


_places: WeakSet[Reusable] = WeakSet()


def make_way() -> None:
    """Frees the large idle values, ahead of work that has not run before and whose need for memory is unknown."""
    for place in list(_places):
        place.drop_if_large()
