"""Runs in a new network namespace: opens its only port, hands that to the test, and becomes the command."""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP

channel, port, *command = sys.argv[1:]
with socket.socket(fileno=int(channel)) as test, socket.socket() as listener:
    fcntl.ioctl(listener, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
    listener.bind(("127.0.0.1", int(port)))
    listener.listen(64)
    socket.send_fds(test, [b"."], [listener.fileno()])
os.execv(command[0], command)
