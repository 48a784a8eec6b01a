"""Makes every kind of TCPStore call, on the launcher's server and on PyTorch's own, and prints what each answered."""

import json
import os
import threading
from datetime import timedelta

from torch.distributed import TCPStore

SHORT = timedelta(milliseconds=100)
LONG = timedelta(seconds=120)


def outcome(call, *arguments, **options):
    try:
        return repr(call(*arguments, **options))
    except Exception as error:
        return type(error).__name__


def while_blocked(blocking, release):
    results = []
    thread = threading.Thread(target=lambda: results.append(outcome(blocking)))
    thread.start()
    release()
    thread.join()
    return results[0]


def calls(port):
    store = TCPStore("127.0.0.1", port, timeout=LONG)
    other = store.clone()
    large = bytes(range(256)) * (8 << 12)
    yield "set", outcome(store.set, "k", b"\x00\xffv")
    yield "get", outcome(store.get, "k")
    yield "empty value", [outcome(store.set, "", ""), outcome(store.get, "")]
    yield "largest value", [outcome(store.set, "large", large), store.get("large") == large]
    for expected in ["wrong", "", "one"]:
        yield f"compare_set {expected!r}", [outcome(store.compare_set, "c", expected, to) for to in ("one", "two")]
    yield "add", [outcome(store.add, "n", amount) for amount in (5, -7, 1 << 40)] + [outcome(store.get, "n")]
    yield "add to text", [outcome(store.set, "m", "40"), outcome(store.add, "m", 2)]
    yield "check", [outcome(store.check, keys) for keys in (["k"], ["k", "absent"], [])]
    yield "wait", outcome(store.wait, ["k", "n", "k"])
    yield "wait, cancelled", [outcome(store.wait, ["k", "never"], SHORT), outcome(store.get, "k")]
    yield "late key", [outcome(other.set, "never", "now"), outcome(store.get, "never"), outcome(store.get, "k")]
    yield (
        "wait for set",
        while_blocked(lambda: store.multi_get(["a", "b"]), lambda: other.multi_set(["a", "b"], ["1", "2"])),
    )
    yield "wait for add", while_blocked(lambda: store.get("sum"), lambda: other.add("sum", 3))
    yield "wait for append", while_blocked(lambda: store.get("log"), lambda: other.append("log", "x"))
    yield "wait for compare_set", while_blocked(lambda: store.get("d"), lambda: other.compare_set("d", "", "y"))
    yield "append", [outcome(store.append, "log", "yz"), outcome(store.get, "log")]
    yield "delete_key", [outcome(store.delete_key, "a"), outcome(store.delete_key, "a"), outcome(store.check, ["a"])]
    yield "queue", [outcome(store.queue_push, "q", item) for item in "ab"] + [outcome(store.queue_len, "q")]
    yield (
        "queue is no key",
        [outcome(store.delete_key, "q"), outcome(store.check, ["q"]), outcome(store.queue_len, "z")],
    )
    yield "num_keys", outcome(store.num_keys)
    if hasattr(store, "list_keys"):
        yield "list_keys", sorted(store.list_keys())
    yield "queue_pop", [outcome(store.queue_pop, "q", block=False) for _ in range(3)]
    yield "blocking pop", while_blocked(lambda: store.queue_pop("q"), lambda: other.queue_push("q", "late"))
    if hasattr(store, "barrier"):
        yield "barrier", while_blocked(lambda: store.barrier("both", 2), lambda: other.barrier("both", 2))
        yield "barrier, cancelled", [outcome(store.barrier, "alone", 2, SHORT), outcome(store.barrier, "alone", 2)]
    yield "add to a word", [outcome(other.add, "log", 1), outcome(store.get, "log")]


reference = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
print(json.dumps({"ours": dict(calls(int(os.environ["MASTER_PORT"]))), "pytorch": dict(calls(reference.port))}))
