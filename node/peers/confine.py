"""Starts a program whose outgoing connections must be approved: `confine.py SOCKET PROGRAM ...`.

It puts a seccomp filter on itself, sends the filter's listener to the Unix socket, and becomes the
program. `dial_guard.py` is the other end. This is run as a script, and so imports none of muster.
"""

import ctypes
import errno
import os
import re
import socket
import struct
import sys

_SYSTEM_CALLS = {"x86_64": (317, 41, 42), "aarch64": (277, 198, 203)}
"""The numbers of seccomp, socket and connect."""
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _SECOND_ARGUMENT, _THIRD_ARGUMENT = 0, 24, 32
_ALLOW, _ASK, _REFUSE = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.EACCES
_IPV4_ADDRESS_BYTES, _IPV6_ADDRESS_BYTES = 16, 28
_NO_NEW_PRIVILEGES, _SET_FILTER, _WITH_LISTENER = 38, 1, 8


def _program(socket_call: int, connect_call: int) -> bytes:
    """Refuses UDP, which would carry QUIC and DNS, and asks about each connection over IP.

    A step is an operation, the steps to skip if its test holds and if it does not, and a value.
    """
    steps = [
        (_LOAD, 0, 0, _NUMBER),
        (_IF_EQUAL, 0, 4, socket_call),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_AND, 0, 0, 0xF),
        (_IF_EQUAL, 0, 6, socket.SOCK_DGRAM),
        (_RETURN, 0, 0, _REFUSE),
        (_IF_EQUAL, 0, 4, connect_call),
        (_LOAD, 0, 0, _THIRD_ARGUMENT),
        (_IF_EQUAL, 1, 0, _IPV4_ADDRESS_BYTES),
        (_IF_EQUAL, 0, 1, _IPV6_ADDRESS_BYTES),
        (_RETURN, 0, 0, _ASK),
        (_RETURN, 0, 0, _ALLOW),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def _install_filter() -> int:
    """Returns the listener. Raises OSError if this system cannot do it."""
    system = os.uname()
    version = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if system.machine not in _SYSTEM_CALLS or version < (5, 5):
        raise OSError("it takes Linux 5.5 or later, on x86-64 or ARM64")
    seccomp, *filtered = _SYSTEM_CALLS[system.machine]
    steps = ctypes.create_string_buffer(program := _program(*filtered))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    if (listener := int(libc.syscall(seccomp, _SET_FILTER, _WITH_LISTENER, header))) < 0:
        raise OSError(f"seccomp: {os.strerror(ctypes.get_errno())}")
    return listener


def main(path: str, *command: str) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as guard:
        guard.connect(path)
        try:
            socket.send_fds(guard, [b"ready"], [_install_filter()])
        except OSError as error:
            guard.send(str(error).encode())
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
