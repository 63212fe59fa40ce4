"""docker-compose.yml. No Docker engine is used: its commands, settings and health checks run as plain processes."""

import json
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager

import httpx
import pytest

from tests.app.harness import PATIENCE, ROOT, environment, until
from tests.app.models import HOST, assert_computes
from tests.service.servers import COMPOSE, S3, free_port, program
from tests.service.setups import Setup

PASSWORDS = {"POSTGRES_PASSWORD": "secret1", "REDIS_PASSWORD": "secret2", "S3_PASSWORD": "secret3"}


def configure(folder, settings, *flags):
    """What Compose makes of the file, beside an .env with these settings."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    command = [program("docker-compose", ROOT / "build/tools/bin"), *flags, "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env={"HOME": folder}, capture_output=True, text=True)


def services_of(folder, settings, *flags):
    done = configure(folder, settings, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def test_it_is_valid_and_watches_every_server(tmp_path):
    services = services_of(tmp_path, PASSWORDS)
    assert [name for name, it in services.items() if "healthcheck" not in it] == []
    assert [name for name, it in services.items() if "ports" in it] == ["api"]
    assert [name for name, it in services.items() if "volumes" in it] == ["postgres", "s3", "s3-relay", "worker"]
    assert "\nUSER kiln\n" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(tmp_path, name):
    done = configure(tmp_path, PASSWORDS | {name: ""})
    assert done.returncode != 0 and name in done.stderr
    assert ".env" in (ROOT / ".gitignore").read_text().split()


def test_every_setting_in_the_env_file_arrives(tmp_path):
    settings = {"KILN_RETENTION_DAYS": "400", "KILN_WEBHOOK_HOSTS": "ci.invalid", "ACME_LICENCE": "for a plug-in"}
    services = services_of(tmp_path, PASSWORDS | settings)
    for name in "api", "worker":
        given = services[name]["environment"]
        assert given.items() >= settings.items()
        assert ":secret1@" in given["KILN_DATABASE_URL"] and ":secret2@" in given["KILN_BROKER_URL"]
        assert given["AWS_SECRET_ACCESS_KEY"] == "secret3"


@pytest.mark.parametrize(("settings", "gibibytes"), [({}, 8), ({"WORKER_MEMORY": "20g"}, 20)])
def test_each_worker_has_a_memory_limit(tmp_path, settings, gibibytes):
    assert int(services_of(tmp_path, PASSWORDS | settings)["worker"]["mem_limit"]) == gibibytes << 30


def test_no_log_gets_the_first_token(tmp_path):
    assert "first-token" not in services_of(tmp_path, PASSWORDS), "`up` would print it to nobody."
    assert services_of(tmp_path, PASSWORDS, "--profile", "*")["first-token"]["logging"] == {"driver": "none"}


def test_only_the_s3_port_of_seaweedfs_can_be_reached(tmp_path):
    services = services_of(tmp_path, PASSWORDS)
    store, relay = services["s3"], services["s3-relay"]
    assert store["network_mode"] == "none"
    assert f"-s3.localSocket={relay['command'][-1].removeprefix('UNIX-CONNECT:')}" in store["command"]
    assert [(it["source"], it["target"]) for it in relay["volumes"] + store["volumes"]] == [("files", "/data")] * 2
    assert services["api"]["environment"]["AWS_ENDPOINT"] == f"http://{relay['networks']['default']['aliases'][0]}:8333"


def test_the_image_is_given_every_package():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {f"!{it.split('/')[0]}" for it in wheel["only-include"]} <= set((ROOT / ".dockerignore").read_text().split())


class ImagesS3(S3):
    def command(self):
        """The image's entry point puts a flag of its own first. Smaller volumes keep a failure of the test cheap."""
        weed, verb, *flags = super().command()
        return [weed, verb, "-master.volumePreallocate", *flags, "-master.volumeSizeLimitMB=32"]


@contextmanager
def relay_to(s3):
    """Gives the relay's URL."""
    port, relay = free_port(), COMPOSE["s3-relay"]

    def local(words):
        return [it.replace("/data", str(s3.folder)).replace("8333", str(port)) for it in words]

    *flags, listen, connect = local(relay["command"])
    process = subprocess.Popen([program("socat"), *flags, f"{listen},bind=127.0.0.1", connect])
    try:
        check = local(relay["healthcheck"]["test"][1:])
        until(lambda: process.poll() is not None or subprocess.run(check, env=environment()).returncode == 0)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait(PATIENCE)


def test_its_services_come_up_and_compile(postgres, dense, tmp_path):
    with ImagesS3() as s3, relay_to(s3) as endpoint, Setup(tmp_path / "service", postgres, s3) as setup:
        assert sum(file.stat().st_blocks for file in s3.folder.glob("*.dat")) * 512 in range(1, 1 << 20)
        assert httpx.get(f"{endpoint}/kiln", trust_env=False).status_code == 403
        setup.settings["AWS_ENDPOINT"] = endpoint
        assert set(COMPOSE["worker"]["environment"]) <= set(setup.settings)

        first, again = (setup.kiln(*COMPOSE["first-token"]["command"]) for _ in range(2))
        assert (first.returncode, again.returncode, again.stdout) == (0, 0, "")
        one, other = (setup.api().using(first.stdout.strip()) for _ in range(2))
        *_, flag, script = COMPOSE["api"]["healthcheck"]["test"]
        script = script.replace("http://127.0.0.1:8000", one.url)
        subprocess.run([sys.executable, flag, script], env=environment(), check=True)

        _, _, *check = COMPOSE["worker"]["healthcheck"]["test"]
        assert setup.kiln(*check).returncode == 4
        setup.worker()
        job = other.wait(one.submit(dense, target=HOST))
        assert_computes(other.download(job, tmp_path / "bundle"), dense)
        until(lambda: setup.kiln(*check).returncode == 0)
        assert not list(setup.folder.rglob("*.db"))
