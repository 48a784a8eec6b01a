"""Runs a command for which the kernel has no sock_diag, as under gVisor."""

import ctypes
import os
import platform
import struct
import sys

SOCKET_CALL = {"x86_64": 41, "aarch64": 198}[platform.machine()]
LOAD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
# socket(AF_NETLINK, any type, NETLINK_SOCK_DIAG) fails with EPROTONOSUPPORT.
FILTER = [
    (LOAD, 0, 0, 0),
    (IF_EQUAL, 0, 5, SOCKET_CALL),
    (LOAD, 0, 0, 16),
    (IF_EQUAL, 0, 3, 16),
    (LOAD, 0, 0, 32),
    (IF_EQUAL, 0, 1, 4),
    (RETURN, 0, 0, 0x50000 | 93),
    (RETURN, 0, 0, 0x7FFF0000),
]
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2

code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in FILTER))
program = struct.pack("HP", len(FILTER), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
