"""Writes between two of Mooncake's transfer engines, and compares each as soon as it is reported done.

The target is memory that the two processes share, so that the comparison needs no further transfer.
"""

import ctypes
import mmap
import multiprocessing
import os
import sys

SIZES = [64, 4096, 1 << 20]
ROUNDS = 200
ADDRESS = sys.argv[1]


def start_engine(memory):
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert engine.initialize(ADDRESS, "P2PHANDSHAKE", "rdma", "iwarp0") == 0
    assert engine.register_memory(start, len(memory)) == 0
    return engine, start


target, source = mmap.mmap(-1, max(SIZES)), mmap.mmap(-1, max(SIZES))
near, far = multiprocessing.Pipe()
if os.fork() == 0:
    near.close()
    engine, start = start_engine(target)
    far.send((engine.get_rpc_port(), start))
    far.recv()
    sys.exit()

far.close()
engine, start = start_engine(source)
port, remote = near.recv()
for size in SIZES:
    for number in range(ROUNDS):
        source[:size] = sent = os.urandom(size)
        assert engine.transfer_sync_write(f"{ADDRESS}:{port}", start, remote, size) == 0
        assert target[:size] == sent, f"Write {number} of {size} bytes was reported before it landed"
near.send(None)
assert os.wait()[1] == 0
