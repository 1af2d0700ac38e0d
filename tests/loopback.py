"""Runs a command in a network that has only loopback, where Linux allows that.

TensorFlow's server, and the store of a torchrun that a test starts, open on every interface.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

SET_FLAGS, UP = 0x8914, 1

# With more threads than cores, one that gloo wakes would push aside the one whose lock it needs.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

if sys.argv[1] == "--inside":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    command = sys.argv[2:]
else:
    inside = ["unshare", "-n", sys.executable, __file__, "--inside"]
    works = shutil.which("unshare") and not subprocess.call([*inside, "true"])
    command = [*(inside if works else []), *sys.argv[1:]]
os.execvp(command[0], command)
