"""The hot loop: routing the base protocol's Send frames.

It is dense on purpose. An object and a call for each frame would make it several times slower.
For the same reason it writes the fields of Output and Connection itself.
"""

import struct
from collections.abc import Callable
from mmap import mmap

from router.core.connections.connection import Connection
from router.core.connections.output import UNLIMITED, Output
from router.core.counters import Counters
from router.wire import frames
from router.wire.limits import MAX_BODY, MIN_SEND_BODY

_ACCEPTED = frames.ACCEPTED.pack()
_BUSY = frames.BUSY.pack()
_UNAVAILABLE = frames.UNAVAILABLE.pack()
_SEND = frames.SEND.type
_MAX_FRAME = 4 + MAX_BODY

_HEAD = struct.Struct(">I13s")  # the length; the type and the id as one key
_peek, _poke = _HEAD.unpack_from, _HEAD.pack_into


def route_sends(
    source: Connection,
    memory: mmap,
    find_route: Callable[[bytes], Output | None],
    dirty: dict[Output, None],
    counters: Counters,
) -> bool:
    """Route the complete Sends at the start of `source`'s input, and answer each.

    A Send and its Deliver differ only in type and id. Those are patched in place, and a run of
    frames for one destination is copied at once. `peek` may look past the input's end, but never
    past the slot's buffers, and a frame that ends beyond `end` is not touched.

    Return False if a destination has to be written to before the next frame can be answered.
    """
    peek, poke, move, stamp = _peek, _poke, memory.move, source.stamp
    at = source.start
    end = min(source.end, at + _MAX_FRAME)  # so a frame that ends by `end` is not too long
    answers = source.output.answers
    dirty[source.output] = None
    targets: dict[bytes, Output] = {}
    accepted = 0  # and not yet answered
    finished = True

    length, route = peek(memory, at)
    stop = at + length + 4
    while stop <= end and length >= MIN_SEND_BODY:
        target = targets.get(route)
        if target is None and (target := find_route(route)) is not None:
            dirty[target] = None
            target.spare = target.direct_room(False)
            if target.max_queued == UNLIMITED:
                targets[route] = target
            else:  # its places must be counted again after each frame
                target.spare = min(target.spare, stop - at)

        if target is not None and stop <= (limit := at + target.spare):
            if limit > end:
                limit = end
            run, run_route, count = at, route, 0
            while True:
                poke(memory, at, length, stamp)
                count += 1
                at = stop
                length, route = peek(memory, at)
                stop = at + (length + 4)
                if route != run_route or stop > limit or length < MIN_SEND_BODY:
                    break
            size = at - run
            move(target.end, run, size)
            target.end += size
            target.credit -= size
            target.spare -= size
            target.queued += count
            accepted += count
            continue

        if target is None:
            if route[0] != _SEND:
                break
            refusal = _UNAVAILABLE
            counters.unavailable += 1
        elif target.credit_room(False) < stop - at:
            refusal = _BUSY
            counters.busy += 1
            target.note_starved()
        elif target.can_flush() or target.direct_room(False) >= stop - at:
            finished = False
            break
        else:
            refusal = _BUSY
            counters.busy += 1
        answers += _ACCEPTED * accepted + refusal
        counters.accepted += accepted
        accepted = 0
        at = stop
        length, route = peek(memory, at)
        stop = at + length + 4

    answers += _ACCEPTED * accepted
    counters.accepted += accepted
    source.start = at
    return finished
