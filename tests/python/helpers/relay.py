"""A relay on the loopback, which records what it passes on, and may alter it."""

import contextlib
import socket
import threading


class Relay:
    """`streams[n, upward]` has the bytes of the n-th connection, toward the target or from it.

    With `by_record`, it passes on whole TLS records. `alter(n, upward, record)` then gives what to
    send for each, or a pair of that and True to end the connection afterwards."""

    def __init__(self, target, by_record=True):
        host, port = target.split(":")
        self._target, self._by_record = (host, int(port)), by_record
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.streams = {}
        self.alter = lambda n, upward, record: record
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                n = len(self.streams) // 2
                self._sockets += near, far
                self.streams |= {(n, True): bytearray(), (n, False): bytearray()}
                for way in (n, True, near, far), (n, False, far, near):
                    way[2].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=way, daemon=True).start()

    def _take(self, source):
        if not self._by_record:
            return source.recv(65536)
        head = source.recv(5, socket.MSG_WAITALL)
        return head and head + source.recv(int.from_bytes(head[3:]), socket.MSG_WAITALL)

    def _pump(self, n, upward, source, sink):
        with contextlib.suppress(OSError):
            while taken := self._take(source):
                self.streams[n, upward] += taken
                altered = self.alter(n, upward, taken)
                sink.sendall(altered[0] if isinstance(altered, tuple) else altered)
                if isinstance(altered, tuple):
                    break
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def has_seen(self, text):
        return any(text in each for each in self.streams.values())

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
