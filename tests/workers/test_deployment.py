"""Farms as they are deployed: by docker-compose.yml, behind TLS, and on S3."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote
from urllib.request import Request, urlopen

import fsspec
import pytest

from benchmarks.farm_rig import GRAPHKILN, free_port, open_rig, until, warm_store
from graphkiln.store import open_store

PROJECT = Path(__file__).parents[2]
PASSWORD = "hush/@ #?%41+"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@needs("docker-compose")
def test_the_services_of_docker_compose_make_a_farm(tmp_path, warm):
    command = ["docker-compose", "--profile", "cli", "config", "--format", "json"]
    variables = {**os.environ, "REDIS_PASSWORD": PASSWORD, "DASHBOARD_TOKEN": "hush-hush"}
    services = json.loads(subprocess.check_output(command, cwd=PROJECT, env=variables))["services"]
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert [(port["host_ip"], port["target"]) for port in published] == [("127.0.0.1", 8700)]
    assert services["dashboard"]["environment"]["GRAPHKILN_TOKEN"] == "hush-hush"
    ours = [service for name, service in services.items() if name != "redis"]
    assert {(service["image"], service["pull_policy"]) for service in ours} == {
        ("graphkiln:local", "never")
    }
    # Only the network and the volumes differ from the containers'.
    port, settings = str(free_port()), services["worker"]["environment"]
    address = settings["GRAPHKILN_BROKER"].replace("redis:6379", f"127.0.0.1:{port}")
    url = address.replace("//", f"//:{quote(PASSWORD, safe='')}@")
    warm_store(tmp_path / "store", like=warm)
    options = "--appendfsync", "everysec", *services["redis"]["command"][1:], "--port", port
    with open_rig(tmp_path, *options, url=url) as rig:
        rig.settings["GRAPHKILN_BROKER"] = address
        rig.settings["GRAPHKILN_BROKER_PASSWORD"] = settings["GRAPHKILN_BROKER_PASSWORD"]
        for name in ("worker", "scheduler"):
            check = services[name]["healthcheck"]["test"][2:]
            assert rig.command(*check).returncode == 1
            rig.start(*GRAPHKILN, *services[name]["command"][1:])
            until(lambda: rig.command(*check).returncode == 0, pause=2)  # noqa: B023
        findings = rig.run(*services["cli"]["command"])["findings"]
        assert {finding["level"] for finding in findings if finding["subject"] != "store"} == {"ok"}
        assert rig.run("submit", rig.manifest([0]), "--wait")["state"] == "succeeded"
        check_dashboard(rig, services["dashboard"])
        assert "hush" not in rig.log()


def check_dashboard(rig, service):
    port, token = str(free_port()), service["environment"]["GRAPHKILN_TOKEN"]

    def here(words):
        return [word.replace("8700", port).replace("0.0.0.0", "127.0.0.1") for word in words]

    rig.start(*GRAPHKILN, *here(service["command"][1:]), GRAPHKILN_TOKEN=token)
    check = [sys.executable, *here(service["healthcheck"]["test"][2:])]
    until(lambda: subprocess.run(check, capture_output=True).returncode == 0, pause=0.5)
    url = f"http://127.0.0.1:{port}/api/batches/latest"
    with urlopen(Request(url, headers={"Authorization": f"Bearer {token}"})) as reply:
        assert json.load(reply)["state"] == "succeeded"


@needs("openssl")
def test_a_farm_works_behind_tls_and_checks_the_certificate(tmp_path, warm, cli):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=127.0.0.1 -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    options = f"--port 0 --tls-port {port} --tls-auth-clients no --requirepass hush/".split()
    options += ["--tls-cert-file", str(certificate), "--tls-key-file", str(key)]
    url = f"rediss://:hush%2F@127.0.0.1:{port}/1"
    warm_store(tmp_path / "store", like=warm)
    with open_rig(tmp_path, *options, url=f"{url}?ssl_ca_certs={certificate}") as rig:
        rig.start_worker()
        rig.redis.kill()
        until(lambda: "Trying again" in rig.log())
        rig.redis.start()
        with rig.environment():
            assert cli("submit", rig.manifest([0]), "--wait").status == 0
            os.environ["GRAPHKILN_BROKER"] = url
            refused = cli("status")
        assert refused.status == 3 and "certificate" in refused.err
        assert "hush" not in rig.log() + refused.err


@pytest.fixture
def bucket(rig):
    """Run SeaweedFS on loopback, and point the rig's store at it."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    keys = {"accessKey": "test", "secretKey": "secret"}
    identity = {
        "name": "farm",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (rig.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = "weed server -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3"
    command += " -master.volumeSizeLimitMB=64 -volume.max=32 -s3.port.iceberg=0"
    grpc = {name: free_port() for name in ports}
    command += "".join(f" -{n}.port={ports[n]} -{n}.port.grpc={grpc[n]}" for n in ports)
    with tempfile.TemporaryDirectory() as short:
        rig.start(*command.split(), f"-dir={short}", f"-s3.config={rig.folder}/s3.json")
        rig.settings |= {
            "GRAPHKILN_STORE": "s3://kiln/store",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_EC2_METADATA_DISABLED": "true",
            "XDG_CACHE_HOME": str(rig.folder / "submitter"),
        }
        with rig.environment():
            system = fsspec.filesystem("s3", skip_instance_cache=True)
            system.clear_instance_cache()  # An instance keeps the endpoint that it first saw.

            def made():
                with suppress(Exception):
                    system.makedirs("kiln", exist_ok=True)
                    system.pipe_file("kiln/probe", b"1" * 5000)
                    return True

            until(made, pause=0.5)
            yield system
        rig.stop()
    for name in ports:
        for socket in (f"{name}-grpc-{grpc[name]}", f"{name}-{ports[name]}"):
            Path(f"/tmp/seaweedfs-{socket}.sock").unlink(missing_ok=True)


@needs("weed")
def test_workers_with_no_folder_in_common_share_a_bucket(rig, bucket, cli, warm, tmp_path):
    store = open_store()
    for file in open_store(str(warm)).files.list(""):
        store.files.write(file.name, (warm / "v1" / file.name).read_bytes())
    # Each has only half of the stages, so every job must pass through the bucket.
    for name, stages in {"a": "check,placement,build", "b": "preprocess,fusion,verify"}.items():
        rig.start_worker("-c1", "--stages", stages, wait=False, XDG_CACHE_HOME=str(tmp_path / name))
    rig.manifest([0, 1, 2])
    bucket.put(str(rig.folder / "models"), "kiln/models", recursive=True)
    shutil.rmtree(rig.folder / "models")
    manifest = rig.manifest(["s3://kiln/models/*.onnx"])
    status = cli("submit", manifest, "-o", tmp_path / "out", "--json").json
    assert [job["verified"] for job in status["jobs"]] == [True] * 3
    assert len({event.worker for event in rig.events(status["batch"])[0]} - {""}) == 2
    assert len(list(tmp_path.glob("out/*/*.kiln"))) == 3
    assert cli("submit", manifest, "--json").json["counts"]["cached"] == 3
    assert cli("cache", "gc", "--max-size", "0", "--json").json["removed_objects"] == 0
    everything = "cache", "gc", "--max-size", "0", "--min-age", "0"
    until(lambda: cli(*everything, "--json").json["recent_bytes"] == 0)
    shutil.rmtree(rig.folder / "submitter")
    assert cli("fetch", status["batch"], "-o", tmp_path / "again").status == 0
    assert cli(*everything, "--keep-batches", "0").status == 0
    assert cli("cache", "stats", "--json").json["objects"] == 0
