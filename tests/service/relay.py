"""A TCP relay on loopback, which stands for the network between the service and one of its servers."""

import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer


@contextmanager
def relaying(port, alter):
    """`alter` maps the chunks that the server sends on a connection to those that arrive. Yields the relay's port."""

    def forward(chunks, receiver):
        with suppress(OSError):
            for chunk in chunks:
                receiver.sendall(chunk)
            receiver.shutdown(socket.SHUT_WR)

    def chunks_from(sender):
        return iter(lambda: sender.recv(1 << 16), b"")

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                threading.Thread(target=forward, args=(chunks_from(self.request), upstream), daemon=True).start()
                forward(alter(chunks_from(upstream)), self.request)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
