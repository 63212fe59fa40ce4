"""Real PostgreSQL, Redis and S3 servers on loopback, with the commands and settings of docker-compose.yml."""

import os
import random
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import obstore.store
import psycopg
import redis
import yaml

from tests.app.harness import PATIENCE, ROOT, lacking, until

# Its only variables are the passwords.
COMPOSE = yaml.safe_load(re.sub(r"\$\{.*?\}", "secret", (ROOT / "docker-compose.yml").read_text()))["services"]


def free_port():
    """Below those that the system hands out, so that it stays free while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def program(name, *folders):
    return shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]])) or lacking(name)


class _Server:
    """It starts as the block is entered. `stop` is a crash, and what it has stored is there for the next `start`."""

    service = usual_port = user = None
    crash = signal.SIGKILL

    def __enter__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"kiln-{self.service}-"))
        self.env = os.environ | COMPOSE[self.service]["environment"] | {"no_proxy": "127.0.0.1"}
        self.process = None
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        name, *check = [
            it.replace(self.usual_port, str(self.port)) for it in COMPOSE[self.service]["healthcheck"]["test"][1:]
        ]
        command, check = self.command(), [self.program(name), *check]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, user=self.user, stdout=log, stderr=log
            )

        def is_healthy():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return subprocess.run(check, env=self.env, capture_output=True).returncode == 0

        until(is_healthy)

    def stop(self):
        if self.process:
            self.process.send_signal(self.crash)
            self.process.wait(PATIENCE)

    def program(self, name):
        return program(name)


class Redis(_Server):
    service, usual_port = "redis", "6379"

    def command(self):
        name, *flags = COMPOSE["redis"]["command"]
        return [program(name), *flags, "--bind", "127.0.0.1", "--port", str(self.port)]

    def ask(self, *words):
        with redis.Redis("127.0.0.1", self.port, password=self.env["REDISCLI_AUTH"]) as client:
            return client.execute_command(*words)

    def settings(self):
        return {"KILN_BROKER_URL": _setting("KILN_BROKER_URL").replace("redis:6379", f"127.0.0.1:{self.port}")}


class Postgres(_Server):
    service, usual_port = "postgres", "5432"
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    crash = signal.SIGQUIT  # As abrupt as SIGKILL, and it takes the server's other processes along.

    def program(self, name):
        return program(name, *sorted(Path("/usr/lib/postgresql").glob("*/bin")))

    def command(self):
        if not (self.folder / "data").exists():
            if self.user:
                shutil.chown(self.folder, self.user)
            (self.folder / "password").write_text(self.env["POSTGRES_PASSWORD"])
            flags = ["--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
            initdb = [self.program("initdb"), "--username", self.env["POSTGRES_USER"], *flags, "data"]
            subprocess.run(initdb, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)
        return [self.program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def settings(self):
        """Those of a new, empty database."""
        server, _, _ = _setting("KILN_DATABASE_URL").replace("postgres:5432", f"127.0.0.1:{self.port}").rpartition("/")
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'kiln_{secrets.token_hex(4)}')}")
        return {"KILN_DATABASE_URL": f"{server}/{name}"}


class S3(_Server):
    service, usual_port = "s3", "8333"

    def command(self):
        if not hasattr(self, "_ports"):
            others = [
                "s3.port.grpc",
                *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
            ]
            self._ports = [f"-s3.port={self.port}", *(f"-{name}={free_port()}" for name in others)]
        words = [it.replace("0.0.0.0", "127.0.0.1").replace("=/data", "=.") for it in COMPOSE["s3"]["command"]]
        sockets = [f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("s3", "filer")]
        return [program("weed", ROOT / "build/tools/bin"), *words, *self._ports, *sockets]

    def start(self):
        """The first writes to a new bucket take many seconds, which a test's short leases should not meet."""
        super().start()
        settings = self.settings()
        keys = {name.lower(): it for name, it in settings.items() if name.startswith("AWS_") and "HTTP" not in name}
        store = obstore.store.from_url(settings["KILN_FILES_URL"], config=keys, client_options={"allow_http": True})
        for name in "abc":
            store.put(name, b"warm")

    def settings(self):
        """Those of a new, empty prefix."""
        names = [name for name in COMPOSE["api"]["environment"] if name.startswith("AWS_")]
        aws = {name: _setting(name).replace("s3:8333", f"127.0.0.1:{self.port}") for name in names}
        return aws | {"KILN_FILES_URL": f"{_setting('KILN_FILES_URL')}-{secrets.token_hex(4)}"}


@contextmanager
def pgbouncer(postgres):
    """Pools in transaction mode, and takes its two connections to a database in turn. Yields its port."""
    port = free_port()
    (postgres.folder / "users").write_text('"{POSTGRES_USER}" "{POSTGRES_PASSWORD}"\n'.format_map(postgres.env))
    (postgres.folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
    )

    def is_listening():
        assert process.poll() is None
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [program("pgbouncer", "/usr/sbin"), "--quiet", "pgbouncer.ini"]
    with subprocess.Popen(command, cwd=postgres.folder, user=postgres.user) as process:
        try:
            until(is_listening)
            yield port
        finally:
            process.kill()


def _setting(name):
    return COMPOSE["api"]["environment"][name]
