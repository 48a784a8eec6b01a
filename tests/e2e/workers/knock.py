"""Prints whether the store at HOST PORT serves each of its protocols. A third argument is the user id to call as."""

import os
import socket
import struct
import sys

KEY = struct.pack("<Q", 2) + b"/k"
REQUESTS = [
    b"\x00\xce\xf7\x85\x3c\x0dping",
    b"\x00" + KEY + KEY + b"\x02" + KEY,  # PyTorch 2.1's set and get
    b"GET /scope/key HTTP/1.1\r\n\r\n",
]

"".encode("idna")  # the other user may not be able to read this Python's library
if len(sys.argv) > 3:
    os.setuid(int(sys.argv[3]))
for request in REQUESTS:
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as client:
        client.sendall(request)
        try:
            print("served" if client.recv(1) else "refused")
        except ConnectionResetError:
            print("refused")
