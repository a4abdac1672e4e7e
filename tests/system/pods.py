"""Stands in for Kubernetes: runs rendered manifests as processes, each on a loopback address.

Only addresses and volumes' paths are mapped. No image is used, and no limit is enforced.
"""

import base64
import os
import random
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.services import Service, status_of, wait_until
from tests.system import gated, image


def expanded(text, variables):
    """Kubernetes replaces `$(NAME)` if it knows the name, and `$$` with `$`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def selects(selector, labels):
    return bool(selector) and selector.items() <= labels.items()


class Pod(Service):
    def __init__(self, cluster, template):
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        [self.container] = self.spec["containers"]
        self.name = f"{self.container['name']}-{len(cluster.pods)}"
        self.address = f"{cluster.network}.{len(cluster.pods) + 2}"
        self._cluster = cluster
        self._mounts = {
            mount["mountPath"]: self._volume(mount["name"])
            for mount in self.container.get("volumeMounts", [])
        }
        variables = self._variables()
        words = [*self.container.get("command", image.ENTRYPOINT), *self.container["args"]]
        command = [self._mapped(expanded(word, variables)) for word in words]
        variables = {"HOME": "/home/graphmill", "TMPDIR": "/tmp"} | image.VARIABLES | variables
        environment = {name: self._mapped(text) for name, text in variables.items()}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        log = cluster.folder / f"{self.name}.log"
        super().__init__(command, log, env=environment | cluster.plugins, cwd=cluster.folder)
        self.ready = lambda: self.passes("readinessProbe")

    def port(self, name):
        [port] = [port["containerPort"] for port in self.container["ports"] if port["name"] == name]
        return port

    def passes(self, probe):
        if request := self.container[probe].get("httpGet"):
            address = f"{self.address}:{self.port(request['port'])}"
            return status_of(f"http://{address}{request['path']}") == 200
        with suppress(OSError):
            port = self.port(self.container[probe]["tcpSocket"]["port"])
            socket.create_connection((self.address, port)).close()
            return True
        return False

    def wait_until_live(self):
        wait_until(lambda: self.passes("startupProbe") or not self.running, f"{self.name} to start")
        assert self.passes("livenessProbe"), self.output()

    def delete(self):
        if hook := self.container.get("lifecycle", {}).get("preStop"):
            subprocess.run(hook["exec"]["command"], check=True, **self.options)
        self.process.terminate()

    def _variables(self):
        variables = {}
        if self.spec.get("enableServiceLinks", True):
            variables["GRAPHMILL_PORT"] = "tcp://a-service-named-graphmill:80"
        for source in self.container.get("envFrom", []):
            variables |= self._cluster.secret(source["secretRef"]["name"])
        for variable in self.container.get("env", []):
            if source := variable.get("valueFrom", {}).get("secretKeyRef"):
                variables[variable["name"]] = self._cluster.secret(source["name"])[source["key"]]
            else:
                variables[variable["name"]] = expanded(variable["value"], variables)
        return variables

    def _volume(self, name):
        [volume] = [volume for volume in self.spec["volumes"] if volume["name"] == name]
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        (folder := self._cluster.folder / (claim or f"{self.name}-{name}")).mkdir(exist_ok=True)
        return folder

    def _mapped(self, text):
        if text.startswith("/"):
            return image.mounted(text, self._mounts)
        return self._cluster.routed(text.replace("0.0.0.0", self.address))


class Cluster:
    """It holds one release, named `lab`."""

    def __init__(self, objects, folder):
        self.objects, self.folder, self.pods = objects, folder, []
        self.network = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self.plugins = gated.environment(folder)

    def of_kind(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def named(self, kind, name):
        [found] = [each for each in self.of_kind(kind) if each["metadata"]["name"] == name]
        return found

    def secret(self, name):
        encoded = self.named("Secret", name)["data"]
        return {key: base64.b64decode(data).decode() for key, data in encoded.items()}

    def create(self, component):
        """The pods of that Deployment, which are not yet started."""
        spec = self.named("Deployment", f"lab-graphmill-{component}")["spec"]
        assert selects(spec["selector"]["matchLabels"], spec["template"]["metadata"]["labels"])
        for _ in range(count := spec.get("replicas", 1)):
            self.pods.append(Pod(self, spec["template"]))
        return self.pods[-count:]

    def routed(self, text):
        """With each Service's name and port replaced by those of the first pod that it selects."""
        for service in self.of_kind("Service"):
            name, namespace = (service["metadata"][key] for key in ("name", "namespace"))
            [port] = service["spec"]["ports"]
            pods = [pod for pod in self.pods if selects(service["spec"]["selector"], pod.labels)]
            for pod in pods[:1]:
                address = f"{pod.address}:{pod.port(port['targetPort'])}"
                text = re.sub(rf"\b{name}(\.{namespace}\.svc)?:{port['port']}\b", address, text)
        assert not re.search(r"-(redis|scheduler)\b.*:\d", text), f"no Service leads to {text}"
        return text

    def close(self):
        for pod in reversed(self.pods):
            pod.kill()
            if pod.log.exists():
                print(f"--- {pod.name}\n{pod.output()[-4000:]}")
