"""A relay in front of a server, which a test can cut as if the server had died."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Wire:
    def __init__(self, url):
        self.is_up, self._sockets, self._port = True, [], urlsplit(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        while self._sockets:
            _shut(self._sockets.pop())

    def close(self):
        _shut(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                client, _ = self._listener.accept()
                if not self.is_up:
                    client.close()
                    continue
                server = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += client, server
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=_relay, args=ends, daemon=True).start()


def _relay(source, destination):
    with suppress(OSError), source:
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while content := source.recv(1 << 16):
            destination.sendall(content)
    _shut(destination)


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
