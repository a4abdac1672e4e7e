"""`deploy/helm`, with no cluster: Helm renders it, and its pods run as processes."""

import json
import math
import re
import shutil
import subprocess
import tempfile
from contextlib import closing
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

import graphmill
from graphmill_models.settings import WorkerSettings
from tests.services import require, tool, wait_until
from tests.system import drains, image, toys
from tests.system.pods import Cluster, selects

CHART = Path(__file__).parents[2] / "deploy/helm"
SECRETS = {
    "GRAPHMILL_TOKEN": "the $(operator's): token",
    "GRAPHMILL_WORKER_TOKEN": "the-workers-token",
    "GRAPHMILL_DATABASE": "postgresql://127.0.0.1/unused",
    "REDIS_PASSWORD": "0123456789",
}
LEAST = {
    "image": {"repository": "registry.example/graphmill"},
    "secret": {"values": SECRETS},
    "blobs": {"claim": "blobs"},
}
SCALING = {"enabled": True, "prometheus": "http://prometheus.example:9090"}
MOST = {
    "image": {"repository": "registry.example/graphmill", "pullSecrets": ["registry"]},
    "secret": {"name": "mine"},
    "blobs": {"url": "s3://bucket/graphmill"},
    "scheduler": {"strategy": "RollingUpdate", "serviceAccountName": "bucket", "env": {"A": 1}},
    "worker": {
        "gpus": 2,
        "runtimeClassName": "nvidia",
        "nodeSelector": {"card": "large"},
        "podAnnotations": {"team": "search"},
        "resources": {"limits": {"cpu": "4500m"}},
        "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
        "volumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
    },
    "redis": {"enabled": False},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": SCALING,
}
PROBES = ("livenessProbe", "readinessProbe")
CUSTOM_KINDS = ("PodMonitor", "ScaledObject")
LENT = {"blobs": {}, "scheduler": {"enabled": False}, "worker": {"url": "https://fleet.example"}}


def helm(*arguments, **values):
    """Its home is empty, so it has no kubeconfig and no repository."""
    command = [tool("helm"), *arguments, CHART, "--namespace", "ml", "--values", "-"]
    with tempfile.TemporaryDirectory() as home:
        options = {"env": {"HOME": home}, "capture_output": True, "text": True}
        return subprocess.run(command, input=json.dumps(LEAST | values), **options)


def render(**values):
    done = helm("template", "lab", **values)
    assert (done.returncode, done.stderr) == (0, "")
    return list(filter(None, yaml.safe_load_all(done.stdout)))


@pytest.fixture
def install(tmp_path):
    clusters = []

    def install(**values):
        (folder := tmp_path / str(len(clusters))).mkdir()
        clusters.append(Cluster(render(**values), folder))
        return clusters[-1]

    yield install
    for cluster in clusters:
        cluster.close()


@pytest.mark.parametrize("values", [LEAST, MOST, LENT], ids=["least", "most", "lent"])
def test_the_chart_passes_lint_and_kubernetes_schemas(values):
    linted = helm("lint", "--strict", **values)
    assert linted.returncode == 0, linted.stdout
    require(find_spec("kubernetes_validate"), "kubernetes-validate")
    from kubernetes_validate import utils

    built_in = [each for each in render(**values) if each["kind"] not in CUSTOM_KINDS]
    assert built_in
    for each in built_in:
        # The schemas come with the package.
        utils.validate(each, utils.latest_version(), strict=True)


def test_the_chart_is_of_this_release_and_this_image(install):
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == graphmill.__version__
    pods = [each["spec"]["template"]["spec"] for each in install().of_kind("Deployment")]
    assert {pod["securityContext"]["runAsUser"] for pod in pods} == {image.USER}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "set image.repository"),
        ({"secret": {}}, "either secret.name or secret.values"),
        ({"secret": {"values": SECRETS | {"GRAPHMILL_DATABASE": ""}}}, "lacks GRAPHMILL_DATABASE"),
        ({"secret": {"values": dict.fromkeys(SECRETS, "same")}}, "would be an operator"),
        ({"secret": {"values": SECRETS | {"REDIS_PASSWORD": "a@b"}}}, "letters and digits"),
        ({"redis": {"enabled": False}}, "lacks GRAPHMILL_BROKER"),
        ({"blobs": {}}, "either blobs.url or blobs.claim"),
        ({"worker": {"gpu": 2}}, "gpu"),
        ({"worker": {"url": "https://fleet.example"}}, "set scheduler.enabled to false"),
        ({"worker": {"env": {"GRAPHMILL_DRAIN_SECONDS": 600}}}, "which the chart decides"),
        ({"worker": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "with worker.gpus"),
        ({"scheduler": {"enabled": False}}, "set worker.url"),
        ({"autoscaling": {"enabled": True}}, "set autoscaling.prometheus"),
        (LENT | {"autoscaling": SCALING}, "set autoscaling.series"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    done = helm("template", "lab", **values)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_gpu_pod_asks_for_its_gpus_and_fails_without_them(install):
    variables = {"CUDA_VISIBLE_DEVICES": "0", "TEXT": "$(GRAPHMILL_TOKEN)", "NUMBER": 2_000_000}
    worker = {"gpus": 2, "drainSeconds": 600, "resources": {"limits": {"cpu": "4500m"}}}
    cluster = install(worker=worker | {"env": variables})
    cluster.create("redis"), cluster.create("scheduler")
    [pod] = cluster.create("worker")
    environment = pod.options["env"]
    assert pod.container["resources"]["limits"] == {"cpu": "4500m", "nvidia.com/gpu": 2}
    assert [environment[name] for name in variables] == list(map(str, variables.values()))
    assert environment["OMP_NUM_THREADS"] == "3"
    drain_seconds = WorkerSettings.from_environment(environment).drain_seconds
    assert (drain_seconds, pod.spec["terminationGracePeriodSeconds"]) == (600, 615)
    assert pod.start(wait=False).wait() == 1
    assert "there is no device cuda:1" in pod.output()


@pytest.mark.parametrize(("limits", "limit"), [({}, "16Gi"), ({"memory": "20Gi"}, "20Gi")])
def test_a_cpu_pod_has_a_memory_limit_to_take_its_budget_from(install, limits, limit):
    cluster = install(worker={"gpus": 0, "resources": {"limits": limits}})
    [container] = cluster.named("Deployment", "lab-graphmill-worker")["spec"]["template"]["spec"][
        "containers"
    ]
    assert container["resources"]["limits"] == {"memory": limit}


def test_a_changed_secret_replaces_the_pods_that_hold_it():
    def pods(**changed):
        objects = render(secret={"values": SECRETS | changed})
        return {o["metadata"]["name"]: o["spec"] for o in objects if o["kind"] == "Deployment"}

    before = pods()
    for key, holders in [
        ("GRAPHMILL_TOKEN", {"scheduler"}),
        ("GRAPHMILL_WORKER_TOKEN", {"scheduler", "worker"}),
        ("REDIS_PASSWORD", {"scheduler", "redis"}),
    ]:
        replaced = {name for name, spec in pods(**{key: "new"}).items() if spec != before[name]}
        assert replaced == {f"lab-graphmill-{holder}" for holder in holders}


def pods_wanted(cluster, scrapes, folder, busy=0):
    """What KEDA would ask for, had each scheduler given its scrape for two minutes.

    Promtool only compares a result with what is expected, so the answer is read from its complaint.
    """
    [scaled] = cluster.of_kind("ScaledObject")
    [trigger] = (trigger["metadata"] for trigger in scaled["spec"]["triggers"])
    series = []
    for (namespace, pod), text in scrapes.items():
        for name, labels, value in re.findall(r"(?m)^(graphmill_\w+)(?:{(.*)})? (\S+)", text):
            growth = 15 * busy * (name == "graphmill_device_seconds_total")
            labelled = f'{name}{{namespace="{namespace}",pod="{pod}",{labels}}}'
            series.append({"series": labelled, "values": f"{float(value):f}+{growth}x12"})
    case = {"expr": trigger["query"], "eval_time": "3m", "exp_samples": []}
    tests = [{"interval": "15s", "input_series": series, "promql_expr_test": [case]}]
    (file := folder / "query.yml").write_text(json.dumps({"tests": tests}))
    done = subprocess.run([tool("promtool"), "test", "rules", file], capture_output=True, text=True)
    [answer] = re.findall(r"got: *\"?{} ([\dE.+-]+)", done.stdout + done.stderr)
    return math.ceil(round(float(answer) / float(trigger["threshold"]), 9))


def test_keda_is_asked_for_the_pods_that_this_fleets_work_needs(install, tmp_path):
    scrape = """
graphmill_waiting_device_seconds{device="any"} 90
graphmill_waiting_device_seconds{device="cuda"} 30
graphmill_waiting_device_seconds{device="cpu"} 6000
graphmill_device_seconds_total 7
graphmill_jobs{state="running"} 0
"""
    scrapes = {("ml", f"lab-graphmill-scheduler-{n}"): scrape for n in "ab"}
    scrapes["other", "lab-graphmill-scheduler-a"] = scrape.replace("90", "9000")
    for gpus, pods in [(1, 5), (2, 3), (0, 130)]:
        cluster = install(autoscaling=SCALING, worker={"gpus": gpus})
        assert pods_wanted(cluster, scrapes, tmp_path, busy=2) == pods
    [scaled] = cluster.of_kind("ScaledObject")
    workers = cluster.named("Deployment", scaled["spec"]["scaleTargetRef"]["name"])
    assert "replicas" not in workers["spec"]


def scrapes(cluster):
    """As the PodMonitor has Prometheus take them."""
    [monitor] = (each["spec"] for each in cluster.of_kind("PodMonitor"))
    [endpoint] = monitor["podMetricsEndpoints"]
    source = endpoint["authorization"]["credentials"]
    headers = {"Authorization": f"Bearer {cluster.secret(source['name'])[source['key']]}"}
    found = {}
    for pod in cluster.pods:
        if selects(monitor["selector"]["matchLabels"], pod.labels):
            with closing(HTTPConnection(pod.address, pod.port(endpoint["port"]))) as connection:
                connection.request("GET", endpoint["path"], headers=headers)
                found["ml", f"lab-graphmill-{pod.name}"] = connection.getresponse().read().decode()
    return found


@pytest.mark.slow
def test_the_pods_scale_from_zero_run_a_job_and_drain(install, postgres_url, tmp_path):
    require(shutil.which("redis-server"), "redis-server")
    cluster = install(
        secret={"values": SECRETS | {"GRAPHMILL_DATABASE": postgres_url}},
        worker={"gpus": 0, "resources": {"requests": {"cpu": 1}}},
        podMonitor={"enabled": True},
        autoscaling=SCALING,
    )
    [redis], schedulers, [worker] = map(cluster.create, ["redis", "scheduler", "worker"])
    for scheduler in schedulers:
        scheduler.start(wait=False)
    for scheduler in schedulers:
        scheduler.wait_until_live()
        scheduler.wait_ready()

    # The worker's Service leads to the first scheduler, and this client uses the second.
    url, token = f"http://{schedulers[1].address}:8470", SECRETS["GRAPHMILL_TOKEN"]
    with graphmill.connect(url, token) as client:
        assert pods_wanted(cluster, scrapes(cluster), tmp_path) == 0
        job = client.session("s").add_graph("g", toys.scale(), compile="never").submit(toys.row(21))
        assert pods_wanted(cluster, scrapes(cluster), tmp_path) == 1

        worker.start(wait=False).wait_until_live()
        wait_until(lambda: "broker" in worker.output(), "the worker to miss its broker")
        assert list(map(worker.passes, PROBES)) == [True, False]
        redis.start()
        worker.wait_ready()
        assert toys.values([job.result()]) == [42]

        with drains.checked(client, cluster.folder) as drain:
            drains.check_is_no_operator(drain.worker, url, token)
            assert pods_wanted(cluster, scrapes(cluster), tmp_path) == 1
            worker.delete()
            drain.wait_for_start()
            assert list(map(worker.passes, PROBES)) == [True, False]
        assert worker.wait() == 0
        schedulers[0].delete()
        assert schedulers[0].wait() == 0
        drain.check_saved()
    assert list(cluster.folder.glob("blobs/blobs/*/*"))
    assert list(cluster.folder.glob(f"{worker.name}-cache/blobs/*"))
    logs = "".join(pod.output() for pod in cluster.pods)
    assert not any(secret in logs for secret in SECRETS.values())
