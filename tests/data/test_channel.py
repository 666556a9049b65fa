"""The channel over a socket that behaves as macOS's does."""

import contextlib
import errno
import os
import socket
import sys

import pytest

from structops.data._transport.channel import Channel, close_all


class Crowded:
    """A socket whose first sends fail with these errors."""

    def __init__(self, sock, codes):
        self.sock, self.codes = sock, list(codes)

    def __getattr__(self, name):
        return getattr(self.sock, name)

    def sendmsg(self, *arguments):
        if self.codes and (code := self.codes.pop(0)):
            raise OSError(code, os.strerror(code))
        return self.sock.sendmsg(*arguments)


@contextlib.contextmanager
def channels(codes=()):
    ours, theirs = socket.socketpair()
    with contextlib.closing(Channel(Crowded(ours, codes))) as a, contextlib.closing(theirs):
        yield a, Channel(theirs)


@pytest.mark.parametrize("code", [errno.ENOBUFS, errno.EMSGSIZE])
def test_a_full_socket_is_tried_again(code):
    stalls, message = [], bytes(range(256)) * 16
    with channels([code, code, 0, code]) as (a, b), open(os.devnull) as file:
        a.send(message, [file.fileno()], lambda: stalls.append(None))
        got, fds = b.receive()
        assert (got, len(fds), len(stalls)) == (message, 1, 3)
        close_all(fds)


def test_other_errors_are_raised():
    with channels([errno.EPIPE]) as (a, _), pytest.raises(BrokenPipeError):
        a.send(b"x")


@pytest.mark.parametrize("acknowledged", [True, False])
def test_on_macos_a_descriptor_stays_open_until_it_is_acknowledged(acknowledged, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as pipe:
        is_open = lambda: pipe.read(1) is None
        with channels() as (a, b):
            b.send(b"sent before the descriptor came")
            a.send(b"", [writer])
            os.close(writer)
            close_all(b.receive()[1])
            a.receive()
            assert is_open()
            if acknowledged:
                b.send(b"")
                a.receive()
                assert not is_open()
        assert not is_open()
