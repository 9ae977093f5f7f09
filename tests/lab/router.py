"""A router on a tun device, which leads one address and port to another. Runs as a program inside a lab.

`router.py PORT TO_PORT SHIFT`: callers of FRONT:PORT reach this host's TO_PORT, and seem to come from BACK.
It adds SHIFT to their sequence numbers. With any but 0 the two ends no longer look like one connection, just
as if the server were on another host.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

HOST, FRONT, BACK = "198.51.100.1", "198.51.100.10", "198.51.100.20"
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
ENDS = struct.Struct("!4s4sHHII")  # addresses, ports and sequence numbers, from byte 12 on


def checksum(data):
    return struct.pack("!H", -int.from_bytes(data + bytes(len(data) % 2), "big") % 0xFFFF)


def main(port, to_port, shift):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", b"router", TUN_WITHOUT_HEADER))
    setup = f"link set router up\naddress add {HOST}/24 dev router\n"
    subprocess.run(["ip", "-batch", "-"], input=setup, text=True, check=True)
    host, front, back = map(socket.inet_aton, (HOST, FRONT, BACK))
    print("ready", flush=True)
    while packet := bytearray(os.read(device, 65536)):
        if (packet[0], packet[9]) != (0x45, socket.IPPROTO_TCP):
            continue
        _, target, from_port, target_port, sequence, acknowledged = ENDS.unpack_from(packet, 12)
        if (target, target_port) == (front, port):
            ENDS.pack_into(
                packet, 12, back, host, from_port, to_port, (sequence + shift) % 2**32, acknowledged
            )
        elif target == back:
            ENDS.pack_into(
                packet, 12, front, host, port, target_port, sequence, (acknowledged - shift) % 2**32
            )
        else:
            continue
        packet[10:12] = packet[36:38] = bytes(2)
        packet[10:12] = checksum(packet[:20])
        pseudo_header = packet[12:20] + struct.pack("!HH", socket.IPPROTO_TCP, len(packet) - 20)
        packet[36:38] = checksum(pseudo_header + packet[20:])
        os.write(device, packet)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
