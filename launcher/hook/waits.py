"""Turns frames and recorded calls into a Wait and a GroupProgress (rendezvous/protocol/rank_state.hpp). No effects."""

from __future__ import annotations

from frames import JOINING, MESSAGES
from recorders import operation_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from frames import Frame

    Record = dict[str, Any]

ARRIVALS_KEPT = 192
PEER_LIMIT = 4096
DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
DTYPES.update(Short="int16", Char="int8", Byte="uint8")


def data_of(entry: Record) -> str:
    if not entry.get("input_sizes"):
        return str(entry.get("data", ""))
    dtype, sizes = entry["input_dtypes"][0], entry["input_sizes"][0]
    return f"{DTYPES.get(dtype, dtype.lower())}[{','.join(map(str, sizes))}]"


class Group:
    def __init__(self, key: int, name: str, ranks: list[int], calls: int | None) -> None:
        self.key, self.name, self.ranks, self.calls = key, name, ranks, calls
        self.id = f"{name}@{ranks[0]}"

    def progress(self, entries: list[Record]) -> Record:
        collectives = [entry for entry in entries if not entry["is_p2p"]]
        # A group with the name of one that was destroyed finds that one's entries too.
        collectives = [entry for entry in collectives if entry["pg_id"] == collectives[-1]["pg_id"] and self.calls != 0]
        arrivals = {entry["collective_seq_id"]: entry["time_created_ns"] // 1000 for entry in collectives}
        entered = number = collectives[-1]["collective_seq_id"] if collectives else 0
        while number in arrivals and entered - number < ARRIVALS_KEPT:
            number -= 1
        recent = [arrivals[each] for each in range(number + 1, entered + 1)]
        size = len(self.ranks)
        return {"name": self.name, "first_rank": self.ranks[0], "size": size, "entered": entered, "arrivals": recent}

    def peer_of(self, entry: Record) -> int | None:
        """A message's name is such as "send 0->1" or "recv 1<-0", in the group's own ranks."""
        peer = operation_of(entry).replace("<-", "->").partition("->")[2]
        return self.ranks[int(peer)] if peer.isdigit() else None


def wait_by_entries(pending: list[tuple[Group, Record]]) -> Record:
    """The first of these calls is the one. Which message of several holds a rank up is not known, so all count."""
    group, entry = pending[0]
    if not entry["is_p2p"]:
        number = entry["collective_seq_id"]
        return {"operation": operation_of(entry), "data": data_of(entry), "group": group.id, "number": number}
    messages = [(group, entry) for group, entry in pending if entry["is_p2p"]]
    operation = "send" if all(operation_of(entry).startswith("send") for _, entry in messages) else "recv"
    peers = {group.peer_of(entry) for group, entry in messages}
    known = sorted(peer for peer in peers if peer is not None)[:PEER_LIMIT]
    return {"operation": operation, **({"anyone": True} if None in peers else {"peers": known})}


def group_of(call: Frame, groups: list[Group]) -> Group | None:
    """Nothing if the call names its group in a way that we cannot follow."""
    default = groups[0] if groups and call.group == id(None) else None
    return next((group for group in groups if group.key == call.group), default)


def wait_by_call(call: Frame, groups: list[Group]) -> Record:
    """For a call that no recorder has."""
    operation = MESSAGES.get(call.operation, call.operation)
    if operation in JOINING:
        return {"operation": operation, "joining": True}
    group = group_of(call, groups)
    # Without a counter, one long call cannot be told from many short ones.
    if not groups or (group or groups[0]).calls is None:
        return {}
    given: Record = call.given
    if operation in ("new_group", "split_group"):
        return {"operation": operation, "peers": [int(rank) for rank in given["ranks"] or []][:PEER_LIMIT]}
    end = {"send": "dst", "recv": "src"}.get(operation, "")
    if isinstance(given.get(end), int):
        return {"operation": operation, "peers": [given[end]]}
    if group and isinstance(given.get("group_" + end), int):
        return {"operation": operation, "peers": [group.ranks[given["group_" + end]]]}
    if group is None or operation == "batch_isend_irecv":
        return {"operation": operation, "anyone": True}
    return {"operation": operation, "group": group.id, "anyone": bool(end)}
