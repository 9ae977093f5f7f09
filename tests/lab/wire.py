"""Plays both ends of conversations on a Consul port, packet by packet. Runs as a program inside a lab.

Standard input holds a JSON list of conversations. The program takes each one's `name` as its command name
while it connects, so each has an owner of its own. A step is a word and, for some, text in Latin-1.
"""

import ctypes
import json
import socket
import struct
import sys
import time
from pathlib import Path

# This file runs by its path, in an interpreter that looks nowhere else.
sys.path.append(str(Path(__file__).parents[2]))
from tests.lab import lender

SO_ATTACH_FILTER, SO_DETACH_FILTER = 26, 27
IPV6_DSTOPTS = 59
RETRANSMISSIONS = struct.Struct("100xI")  # tcpi_total_retrans


def transfer(sender, receiver, data):
    for start in range(0, len(data), 32768):
        piece = data[start : start + 32768]
        sender.sendall(piece)
        assert receiver.recv(len(piece), socket.MSG_WAITALL) == piece


def transfer_after_loss(sender, receiver, data):
    """The receiver's own filter drops the segment, after the probes have seen it, until it is sent again."""

    def retransmissions():
        return RETRANSMISSIONS.unpack(
            sender.getsockopt(socket.SOL_TCP, socket.TCP_INFO, RETRANSMISSIONS.size)
        )

    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    receiver.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all)))
    before = retransmissions()
    sender.sendall(data)
    while retransmissions() == before:
        time.sleep(0.01)
    receiver.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0)
    assert receiver.recv(len(data), socket.MSG_WAITALL) == data


def play(listener, name, steps, host="127.0.0.1", extension_header=False):
    Path("/proc/self/comm").write_text(name)
    with socket.create_connection((host, 8500)) as caller, listener.accept()[0] as server:
        for end in (caller, server):
            end.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
            if extension_header:
                end.setsockopt(socket.IPPROTO_IPV6, IPV6_DSTOPTS, bytes([0, 0, 1, 4, 0, 0, 0, 0]))
        actions = {
            "ask": lambda data: transfer(caller, server, data),
            "answer": lambda data: transfer(server, caller, data),
            "ask-twice": lambda data: transfer_after_loss(caller, server, data),
            "answer-twice": lambda data: transfer_after_loss(server, caller, data),
            "answer-nobody": server.sendall,
            "half-close": lambda _: caller.shutdown(socket.SHUT_WR),
            "close": lambda _: caller.close(),
            "hang-up": lambda _: (server.close(), caller.recv(1)),
        }
        for word, *text in steps:
            actions[word]("".join(text).encode("latin-1"))


if __name__ == "__main__":
    with lender.borrow("::", 8500) as listener:
        for conversation in json.load(sys.stdin):
            play(listener, **conversation)
