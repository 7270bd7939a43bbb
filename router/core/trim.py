"""A dict keeps its largest size for ever, and clients can make thousands of dicts large in turn."""

from typing import Any

_size = dict.__sizeof__  # for an OrderedDict too, leaving out its links


def trim(table: dict[Any, Any]) -> None:
    """Rebuild `table` in place if it has become sparse. To be called after removing from it."""
    if _size(table) > 1_024 + 200 * len(table):  # one that has just grown has under 130 an entry
        items = list(table.items())
        table.clear()
        table.update(items)
