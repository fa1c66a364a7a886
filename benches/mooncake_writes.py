"""Prints the bytes a second that Mooncake's transfer engine writes to another on this host.

usage: mooncake_writes.py rdma|tcp SIZE SECONDS
"""

import ctypes
import mmap
import multiprocessing
import os
import sys
import time

protocol, size, seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
near, far = multiprocessing.Pipe()
is_target = os.fork() == 0

from mooncake.engine import TransferEngine

engine, memory = TransferEngine(), mmap.mmap(-1, size)
start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "iwarp0" * (protocol == "rdma")) == 0
assert engine.register_memory(start, size) == 0
if is_target:
    near.close()
    far.send((engine.get_rpc_port(), start))
    assert far.recv() == memory[:], "the data did not arrive"
    sys.exit()

far.close()
port, remote = near.recv()
peer, memory[:] = f"127.0.0.1:{port}", os.urandom(size)
# The first connects.
assert engine.transfer_sync_write(peer, start, remote, size) == 0
began, count = time.monotonic(), 0
while (elapsed := time.monotonic() - began) < seconds:
    assert engine.transfer_sync_write(peer, start, remote, size) == 0
    count += 1
near.send(memory[:])
assert os.wait()[1] == 0
print(count * size / elapsed)
