"""Each fault is a function of that name in faulty.py, or an entry in faulty.cpp. Ranks 0-1 run on n1, and 2 on n2."""

from typing import NamedTuple


class Fault(NamedTuple):
    language: str
    kind: str
    name: str
    culprit: int
    what: str
    shown: str  # a pattern that idistrun's report must match as well

    @property
    def id(self):
        return f"{self.language}-{self.name}"


NAN = r"in check_loss\n.*\n    FloatingPointError: loss is nan"
LEFT = "exited with code 0 while other ranks still needed it"
BUCKET = r"is in read_from_bucket \(faulty\.(py|cpp):\d+\)"
LOADER = r"DataLoader's worker \(pid \d+\), which " + BUCKET + r"\n.*\n +__getitem__"
CRASH = r"SIGSEGV.*\n    its Python stack.*\n.*string_at\n.*faulty.py\", line \d+ in crash"
GAVE_UP = r"kept the others waiting until rank \d gave up\n    rank \d " + BUCKET

PYTHON = {
    "error": [
        ("exception", 2, "An exception", NAN),
        ("slow_to_exit", 1, "An exception; the rank closes its group, and exits last", NAN),
        ("noise_at_exit", 2, "An exception, then errors in __del__ and atexit on all ranks", NAN),
        ("long_exception", 0, "An exception of 110 kB", r"RuntimeError: Error\(s\) in loading state_dict"),
        ("live_thread", 2, "An exception; a thread keeps the rank alive", NAN),
        ("own_excepthook", 1, "The same, with the script's own sys.excepthook", NAN),
        ("hidden_stderr", 2, "An exception, with stderr sent to /dev/null", NAN),
        ("exit_code", 1, "sys.exit(3)", "exited with code 3"),
        ("caught_and_printed", 2, "An exception that is printed, then sys.exit(1)", NAN),
        ("caught_with_live_thread", 1, "The same; a thread keeps the rank alive", NAN),
        ("wrapped_by_framework", 0, "Every rank's exception is wrapped in the same other", NAN),
        ("failed_download", 2, "A download fails with 'Connection reset by peer'", "ConnectionResetError"),
        ("missing_module", 2, "A module is missing, before init_process_group", "ModuleNotFoundError"),
        ("error_in_backward", 1, "An error inside DDP's backward pass", "RuntimeError: inconsistent tensor size"),
        ("error_under_fsdp", 0, "An exception under FSDP2", NAN),
        ("error_in_loader", 2, "An exception in a DataLoader's worker", "FloatingPointError: loss is nan"),
        ("killed_loader", 1, "A DataLoader's worker is killed", r"DataLoader worker \(pid"),
    ],
    "error on all ranks": [
        ("full_disk_at_checkpoint", 2, "A full disk in torch.distributed.checkpoint", "No space left on device"),
        ("other_model", 2, "DDP gets a model with fewer parameters", "DDP expects same model"),
        ("shared_failure", 1, "The ranks share a failure by all_reduce, and all raise", NAN),
    ],
    "crash": [
        ("segfault", 2, "A segmentation fault", CRASH),
        ("segfault_in_thread", 0, "The same, in another thread", CRASH),
        ("abort", 1, "abort()", r"SIGABRT.*\n    its Python stack.*\n.*in train"),
        ("killed", 2, "SIGKILL", "was killed by SIGKILL"),
    ],
    "early exit": [
        ("quick_exit", 1, "os._exit(0)", LEFT),
        ("exit_while_others_handle", 2, "The same, while the others are in an except block", LEFT),
        ("fewer_batches", 2, "One batch fewer than the others", LEFT),
        ("exit_before_joining", 2, "sys.exit(0) before init_process_group", LEFT),
    ],
    "hang": [
        ("stuck", 2, "Blocked before an all_reduce", BUCKET),
        ("stuck_before_joining", 1, "Blocked before init_process_group", BUCKET),
        ("stuck_before_ddp", 0, "Blocked before DDP's constructor", BUCKET),
        ("stuck_under_ddp", 1, "Blocked under DDP", BUCKET),
        ("stuck_under_fsdp", 2, "Blocked under FSDP2", BUCKET),
        (
            "stuck_on_shm",
            1,
            "Blocked under DDP, on the shm backend",
            r"all_reduce #\d+ \(float32\[20\]\).*\n.*" + BUCKET,
        ),
        ("stuck_stage", 1, "The middle stage of a pipeline is blocked", BUCKET),
        ("stuck_before_setting_key", 2, "Blocked before it sets a key in the store", r"Store\.get.*\n.*" + BUCKET),
        ("stuck_in_subgroup", 2, "Blocked in a subgroup, whose other member the rest wait for", BUCKET),
        ("stuck_loader", 0, "A DataLoader's worker is blocked", LOADER),
        ("stuck_spawned_loader", 2, "The same, in a spawned worker", LOADER),
        ("endless_loop", 1, "An endless loop", r"is in search \(faulty"),
        ("holding_the_gil", 2, "Blocked in native code that holds the GIL", r"is in call_extension \(faulty"),
        ("stopped", 0, "SIGSTOP", "rank 0 is stopped"),
        ("stray_call", 0, "A barrier that the others do not call", r"barrier #\d+.*called in log_metrics \(faulty"),
        ("barrier_in_finally", 1, "An exception, and a barrier in finally", "handled FloatingPointError: loss is nan"),
        ("stray_asynchronous_call", 2, "A stray asynchronous broadcast", r"called in send_metrics \(faulty"),
    ],
    "timeout": [
        ("timeout_of_collective", 2, "Blocked until the others' all_reduce times out", GAVE_UP),
        ("timeout_of_monitored_barrier", 1, "Blocked until monitored_barrier times out", GAVE_UP),
    ],
}

CPP = {
    "error": [
        ("exception", 2, "An exception", "std::domain_error: loss is nan"),
        ("without_parallel", 1, "The same, outside Parallel::run", "std::domain_error: loss is nan"),
        ("slow_to_exit", 0, "An exception; the rank exits last", "std::domain_error: loss is nan"),
        ("exit_code", 2, "_exit(3)", "exited with code 3"),
    ],
    "error on all ranks": [("stray_call", 2, "A barrier that the others do not call", "rank 2 called barrier")],
    "crash": [
        ("segfault", 1, "A segmentation fault", "was killed by SIGSEGV"),
        ("killed", 2, "SIGKILL", "was killed by SIGKILL"),
    ],
    "early exit": [("quick_exit", 2, "_exit(0)", LEFT)],
    "hang": [
        ("stuck", 1, "Blocked before an all_reduce", BUCKET),
        ("stuck_stage", 0, "The first stage of a pipeline is blocked", BUCKET),
        ("stuck_before_joining", 2, "Blocked before it initializes", BUCKET),
        ("stopped", 2, "SIGSTOP", "rank 2 is stopped"),
    ],
    "timeout": [("timeout_of_collective", 2, "Blocked until the others' all_reduce times out", GAVE_UP)],
}

FAULTS = [
    Fault(language, kind, *row)
    for language, kinds in [("Python", PYTHON), ("C++", CPP)]
    for kind, rows in kinds.items()
    for row in rows
]
