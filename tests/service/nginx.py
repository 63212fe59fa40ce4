"""A real nginx on loopback, in front of a service."""

import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.app.harness import PATIENCE, until
from tests.service.servers import free_port, program

_CONFIG = """
daemon off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen 127.0.0.1:{port};
        {locations}
    }}
}}
"""


@contextmanager
def nginx(locations):
    """Gives its URL. When root starts it, its workers run as `nobody`."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="kiln-nginx-") as folder:
        Path(folder).chmod(0o755)
        Path(folder, "nginx.conf").write_text(_CONFIG.format(port=port, locations=locations))
        process = subprocess.Popen([program("nginx", "/usr/sbin"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"])

        def is_listening():
            assert process.poll() is None, "nginx did not start."
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            until(is_listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait(PATIENCE)
