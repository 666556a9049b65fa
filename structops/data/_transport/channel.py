"""Messages, with descriptors attached, over a Unix socket."""

import collections
import contextlib
import errno
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence

# Far below the kernel's limit for one message, and any usual limit on open files.
MOST_DESCRIPTORS = 32
# A message's size, and how many descriptors its sender has received so far.
_HEADER = struct.Struct("QQ")
_PATIENCE_SECONDS = 0.1
# Where Linux waits for room in a socket, macOS may refuse. A short piece is tried after a pause.
_NO_ROOM = (errno.ENOBUFS, errno.EMSGSIZE)
_PAUSE_SECONDS, _PIECE = 0.001, 1024


class Channel:
    """One end of a socket pair. A closed other end gives `EOFError` or a `ConnectionError`."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(_PATIENCE_SECONDS)
        self._socket = sock
        # macOS can lose a descriptor that is closed on its way. There a duplicate stays open, until
        # a message from the other end acknowledges it.
        self._holds = sys.platform == "darwin"
        self._held: collections.deque[tuple[int, int]] = collections.deque()
        self._sent = self._received = 0

    def send(
        self, message: bytes, fds: Sequence[int] = (), stalled: Callable[[], None] = lambda: None
    ) -> None:
        """Send a message, calling `stalled` now and then while the other end takes nothing.

        The caller may close `fds` afterwards.
        """
        self._sent += len(fds)
        for fd in fds if self._holds else ():
            self._held.append((self._sent, os.dup(fd)))
        parts = [memoryview(_HEADER.pack(len(message), self._received)), memoryview(message)]
        refused = False
        while parts:
            try:
                if fds:
                    sent, fds = socket.send_fds(self._socket, parts[:1], fds), ()
                else:
                    sent = self._socket.sendmsg([parts[0][:_PIECE]] if refused else parts)
                refused = False
            except OSError as error:
                if refused := error.errno in _NO_ROOM:
                    time.sleep(_PAUSE_SECONDS)
                elif not isinstance(error, TimeoutError):
                    raise
                stalled()
                continue
            while parts and sent >= len(parts[0]):
                sent -= len(parts.pop(0))
            if parts:
                parts[0] = parts[0][sent:]

    def receive(self, stalled: Callable[[], None] = lambda: None) -> tuple[bytearray, list[int]]:
        """The next message and its descriptors, calling `stalled` now and then until it's here."""
        fds: list[int] = []
        try:
            size, acknowledged = _HEADER.unpack(self._read(_HEADER.size, fds, stalled))
            self._release(acknowledged)
            message = self._read(size, fds, stalled)
            self._received += len(fds)
            return message, fds
        except BaseException:
            close_all(fds)
            raise

    def _release(self, acknowledged: int) -> None:
        while self._held and self._held[0][0] <= acknowledged:
            os.close(self._held.popleft()[1])

    def _read(self, size: int, fds: list[int], stalled: Callable[[], None]) -> bytearray:
        buffer = bytearray(size)
        rest = memoryview(buffer)
        room = socket.CMSG_SPACE(MOST_DESCRIPTORS * struct.calcsize("i"))
        while rest:
            try:
                count, attached, flags, _ = self._socket.recvmsg_into([rest], room)
            except TimeoutError:
                stalled()
                continue
            for _, _, data in attached:
                fds.extend(memoryview(data).cast("i"))
            if flags & socket.MSG_CTRUNC:
                raise OSError("too many open files to receive a segment of shared memory")
            if count == 0:
                raise EOFError
            rest = rest[count:]
        return buffer

    def fileno(self) -> int:
        return self._socket.fileno()

    def hang_up(self) -> None:
        """End all traffic. Unlike `close`, this is safe while another thread uses the channel."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._release(self._sent)
        self._socket.close()


def close_all(fds: list[int]) -> None:
    """Close the descriptors, and empty the list."""
    while fds:
        os.close(fds.pop())
