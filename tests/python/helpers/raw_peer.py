"""Speaks the peer protocol, as a released library would."""

import contextlib
import hashlib
import hmac
import socket
import struct

HELLO, PROOF, LOOKUP, GRANT = 1, 2, 3, 4
WRITE, READ, NOTIFY, REPLY, ATOMIC, PING, PONG, ASK_KEY = 10, 11, 12, 13, 16, 18, 19, 23
BUNDLE, LARGE_PUT, RECEIPT, KINDS = 32, 33, 34, 35


def header(kind, size, grant=1, value=0, count=0):
    return struct.pack("<HHIQQQ", kind, 0, size, grant, value, count)


class RawPeer:
    def __init__(self, address):
        self.address = address
        self.local = address.startswith("@")
        if self.local:
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(f"\0{address[1:]}")
            self.socket.settimeout(30)
            return
        host, port = address.split(":")
        self.socket = socket.create_connection((host, int(port)), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, kind, body=b"", grant=1, value=0, count=0):
        self.socket.sendall(header(kind, len(body), grant, value, count) + body)

    def _take(self, size):
        taken = b""
        while len(taken) < size:
            if not (part := self.socket.recv(size - len(taken))):
                raise ConnectionError
            taken += part
        return taken

    def receive(self):
        """Gives the kind, status and body; or None if the engine has hung up."""
        with contextlib.suppress(ConnectionError):
            kind, status, size = struct.unpack_from("<HHI", self._take(32))
            return kind, status, self._take(size)
        return None

    def shake_hands(self, secret=b"a secret for tests", version=1, extra=b"", flags=0, link=b""):
        fields = b"carpool", version, self.local, 5, b"nonce", b"raw", flags, 8, link
        hello = struct.pack("<8sIIQ32s272sII32s", *fields) + extra
        self.send(HELLO, hello)
        digests = (hashlib.sha256(each).digest() for each in (hello, self.receive()[2]))
        self.transcript = hashlib.sha256(b"".join(digests)).digest()
        key = hashlib.sha256(secret).digest()
        self.send(PROOF, hmac.digest(key, b"\1" + self.transcript, "sha256"))
        return self.receive()

    def look_up(self, name, grant=1):
        self.send(LOOKUP, name, grant)
        return self.receive()

    def stream(self):
        joined = RawPeer(self.address)
        assert joined.shake_hands(flags=1, link=self.transcript)[:2] == (PROOF, 0)
        return joined

    def access(self, kind, offset, length, grant=1, ticket=0):
        data = b"x" * length if kind == WRITE else b""
        self.send(kind, struct.pack("<QQ", offset, length) + data, grant, ticket, count=1)
        return self.receive()

    def add(self, offset, width=8, grant=1, follows=False):
        """Adds 1, and gives the status."""
        self.send(ATOMIC, struct.pack("<QQQBBB5x", offset, 1, 0, 1, width, follows), grant)
        return self.receive()[1]
