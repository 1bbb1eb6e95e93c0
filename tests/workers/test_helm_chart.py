"""The Helm chart in deploy/, as far as it can be checked without a cluster."""

import shutil
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

import kubernetes_validate
import pytest
import yaml

from benchmarks.farm_rig import GRAPHKILN, free_port, until

CHART = Path(__file__).parents[2] / "deploy/graphkiln"
LEAST = "--set=image=graphkiln:1,store.url=s3://bucket/kiln"
MOST = (
    "--set=image=graphkiln:1,store.claim=store,scheduler.modelsClaim=models",
    f"--values={CHART / 'cpu-pools.yaml'}",
)

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")


def helm(*words):
    return subprocess.run(["helm", *words], capture_output=True, text=True)


def render(*flags):
    result = helm("template", "farm", CHART, *flags)
    assert result.returncode == 0, result.stderr
    return {(r["kind"], r["metadata"]["name"]): r for r in yaml.safe_load_all(result.stdout)}


def pod(resource):
    return resource["spec"]["template"]["spec"]


@pytest.mark.parametrize("flags", [[LEAST], MOST], ids=["least", "most"])
def test_the_chart_fits_the_schemas_of_kubernetes(flags):
    assert helm("lint", "--strict", CHART, *flags).returncode == 0
    for resource in render(*flags).values():
        if not resource["apiVersion"].startswith("keda.sh/"):
            kubernetes_validate.validate(resource, "1.37", strict=True)


def test_a_pool_overrides_the_defaults():
    changes = "worker.slots=8,pools.amx.minReplicas=0,pools.amx.drainSeconds=60,pools.general=null"
    resources = render(*MOST, f"--set={changes}")
    amx, zen = (pod(resources["Deployment", f"farm-worker-{name}"]) for name in ("amx", "zen"))
    assert [each["terminationGracePeriodSeconds"] for each in (amx, zen)] == [60, 3600]
    assert amx["nodeSelector"] == {"feature.node.kubernetes.io/cpu-cpuid.AMXBF16": "true"}
    assert amx["containers"][0]["resources"]["limits"]["cpu"] == "8"
    scaler = resources["ScaledObject", "farm-worker-amx"]["spec"]
    assert (scaler["minReplicaCount"], scaler["triggers"][0]["metadata"]["targetValue"]) == (0, "8")
    assert ("Deployment", "farm-worker-general") not in resources


def test_a_lone_pool_grows_for_the_tasks_that_need_its_cpu_too():
    def metrics(*flags):
        triggers = render(*flags)["ScaledObject", "farm-worker-general"]["spec"]["triggers"]
        return [trigger["metadata"]["valueLocation"] for trigger in triggers]

    assert metrics(LEAST) == ["graphkiln_tasks"]
    assert metrics(*MOST) == ['graphkiln_backlog{target="any"}']


def test_without_autoscaling_it_needs_no_keda():
    resources = render(LEAST, "--set=autoscaling=false,worker.minReplicas=3")
    assert {kind for kind, _ in resources} == {"Deployment", "StatefulSet", "Service"}
    assert resources["Deployment", "farm-worker-general"]["spec"]["replicas"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set=store.url=s3://bucket"], "Set image"),
        (["--set=image=graphkiln:1"], "Set either store.url or store.claim"),
        ([LEAST, "--set=store.claim=store"], "Set either store.url or store.claim"),
        ([LEAST, "--set=pools.general.slot=2"], "slot"),
        ([LEAST, "--set=worker.minReplicas=11"], "minReplicas over maxReplicas"),
    ],
)
def test_wrong_values_are_refused(flags, message):
    result = helm("template", "farm", CHART, *flags)
    assert result.returncode and message in result.stderr


def test_its_containers_make_a_farm_with_the_metrics_that_it_scales_on(rig):
    resources, port = render(*MOST, "--set=worker.slots=1"), str(free_port())
    for name in [("Deployment", "farm-worker-general"), ("StatefulSet", "farm-scheduler")]:
        (container,) = pod(resources[name])["containers"]
        probe = container["readinessProbe"]["exec"]["command"][1:]
        rig.start(*GRAPHKILN, *container["command"][1:])
        until(lambda: rig.command(*probe).returncode == 0, pause=1)  # noqa: B023

    (dashboard,) = pod(resources["Deployment", "farm-dashboard"])["containers"]
    here = {"8700": port, "0.0.0.0": "127.0.0.1"}
    words = [here.get(word, word) for word in dashboard["command"][1:]]
    rig.start(*GRAPHKILN, *words, GRAPHKILN_TOKEN="hush-hush")
    until(lambda: "Serving on" in rig.log())
    headers = {"Authorization": "Bearer hush-hush"}
    with urlopen(Request(f"http://127.0.0.1:{port}/metrics", headers=headers)) as reply:
        series = {line.partition(" ")[0] for line in reply.read().decode().splitlines()}
    scalers = [r["spec"] for (kind, _), r in resources.items() if kind == "ScaledObject"]
    read = {trigger["metadata"]["valueLocation"] for s in scalers for trigger in s["triggers"]}
    assert read and {*read, "graphkiln_tasks"} <= series
