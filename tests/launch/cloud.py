"""Enough of the Cloud TPU API, on loopback, for the real gcloud. A pod's hosts are folders and local processes."""

import contextlib
import functools
import json
import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

from tests.launch.launching import kill, marked_processes

HOSTS_IN_A_SLICE = {"v6e-8": 1, "v6e-16": 2}

# A host's outer address is 127.0.1.N, and its inner one 127.0.0.N. Neither ssh nor scp opens a connection.
_SSH = r"""#!/bin/bash
while [[ $1 = -* ]]; do
  case $1 in -i) key=${2/#\~/$HOME}; shift ;; -o) shift ;; esac
  shift
done
address=${1#*@}; shift
[ "$1" != -- ] || shift
export HOME=$CLOUD/host-${address##*.} POD_HOST=$CLOUD/host-${address##*.}
if [[ $address = 127.0.0.* ]] && ! grep -qF "$(ssh-keygen -yf "$key")" "$HOME/.ssh/authorized_keys"; then
  echo "Permission denied (publickey)." >&2; exit 255
fi
cd "$HOME" || exit 255
unset HF_TOKEN PYTHONPATH
bash -c "$*"
status=$?
if [[ $* = *"tpu_controller.sh start" ]] && rm "$CLOUD/cut-ssh" 2>/dev/null; then exit 255; fi
exit $status
"""
_SCP = r"""#!/bin/bash
destination=${*: -1} && address=${destination%%:*}
cp "${*: -2:1}" "$CLOUD/host-${address##*.}/${destination#*:}"
"""
# `python3 -m pip install --quiet --target FOLDER uv`, and then uv, which lends out the tests' own environment.
# Any other use, such as gcloud's search for a Python, gets the real one.
_PYTHON = f"""#!/bin/bash
[ "$1 $2" = "-m pip" ] || exec {sys.executable} "$@"
mkdir -p "$6/bin" && cp "$CLOUD/bin/fake-uv" "$6/bin/uv"
"""
_UV = f"""#!/bin/bash
if [ "$1" = venv ]; then
  mkdir -p "${{@: -1}}/bin"
  printf '#!/bin/sh\\nexec {sys.executable} "$@"\\n' | install /dev/stdin "${{@: -1}}/bin/python"
elif [ -e "$CLOUD/full-$(basename "$HOME")" ]; then
  echo "error: No space left on device"; exit 2
fi
"""


class Cloud:
    """Each look at a queued resource takes it one state further."""

    def __init__(self, folder):
        self.folder, self.lock = folder, threading.RLock()
        self.resources, self.created, self.deleted = {}, [], []
        self.has_quota, self.states = True, ["WAITING_FOR_RESOURCES", "ACTIVE"]

    def preempt(self, name):
        with self.lock:
            self.resources[name]["state"] = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}
            self.remove_hosts()

    def remove_hosts(self):
        while processes := marked_processes("POD_HOST", self.folder):
            kill(processes)
        for host in self.folder.glob("host-*"):
            shutil.rmtree(host)

    def answer(self, method, path, query, body):
        place, kind, name = re.fullmatch(r"/v2/(.*)/(\w+s)/?([\w:-]*)", path).groups() if "/v2/" in path else (0, 0, 0)
        done = {"name": f"{place}/operations/{name or 1}", "done": True}
        if not place:
            return 200, {"name": "project", "commonInstanceMetadata": {"items": []}}
        if kind == "operations" or (kind, method) == ("nodes", "PATCH"):
            return 200, done | {"response": {"name": f"{place}/nodes/{name}"}}
        if kind == "nodes" and name in (nodes := self._nodes()):
            return 200, nodes[name] | {"name": f"{place}/nodes/{name}"}
        if (kind, method) == ("queuedResources", "POST"):
            if not self.has_quota:
                message = "Quota limit 'TPUV6EPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0"
                return 200, done | {"error": {"code": 8, "message": message}}
            (name,) = query["queuedResourceId"]
            if name in self.resources:
                return _error(409, "ALREADY_EXISTS")
            self.resources[name] = body | {"name": f"{place}/{kind}/{name}", "state": {"state": "ACCEPTED"}}
            self.created.append(self.resources[name])
            self._ahead = list(self.states)
            return 200, done | {"response": {}}
        if kind != "queuedResources" or name not in self.resources:
            return _error(404, "NOT_FOUND")
        return self._delete(name, query, done) if method == "DELETE" else self._describe(name)

    def _describe(self, name):
        resource = self.resources[name]
        answer = dict(resource)
        if resource in self.created and self._ahead:
            resource["state"] = {"state": self._ahead.pop(0)}
            if resource["state"]["state"] == "FAILED":
                resource["state"]["failedData"] = {"error": {"code": 8, "message": "There is no more capacity"}}
            for node in self._nodes().values():
                for endpoint in node["networkEndpoints"]:
                    (self.folder / f"host-{endpoint['ipAddress'].rpartition('.')[2]}").mkdir(exist_ok=True)
        return 200, answer

    def _delete(self, name, query, done):
        state = self.resources[name]["state"]["state"]
        if state in ("PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and query.get("force") != ["True"]):
            return _error(400, "FAILED_PRECONDITION")
        self.deleted.append(self.resources.pop(name))
        self.remove_hosts()
        return 200, done | {"response": {}}

    def _nodes(self):
        nodes = {}
        for name, resource in self.resources.items():
            (spec,) = resource["tpu"]["nodeSpec"]
            count, size = (
                spec.get("multisliceParams", {}).get("nodeCount"),
                HOSTS_IN_A_SLICE[spec["node"]["acceleratorType"]],
            )
            for number, node in enumerate([f"{name}-{n}" for n in range(count)] if count else [spec["nodeId"]]):
                hosts = range(1 + number * size, 1 + (number + 1) * size)
                endpoints = [
                    {"ipAddress": f"127.0.0.{n}", "accessConfig": {"externalIp": f"127.0.1.{n}"}} for n in hosts
                ]
                if resource["state"]["state"] == "ACTIVE":
                    nodes[node] = {"id": "7", "apiVersion": "V2", "state": "READY", "networkEndpoints": endpoints}
        return nodes


def _error(code, status):
    return code, {"error": {"code": code, "status": status, "message": status.lower()}}


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, cloud, *arguments):
        self._cloud = cloud
        super().__init__(*arguments)

    def do_GET(self):
        url, body = urlparse(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self._cloud.lock:
            status, answer = self._cloud.answer(self.command, url.path, parse_qs(url.query), json.loads(body or "{}"))
        with contextlib.suppress(OSError):  # a pod that has deleted itself hears no answer
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_DELETE = do_PATCH = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving_cloud(folder, bucket, path):
    cloud = Cloud(folder)
    (folder / "bin").mkdir(parents=True)
    (folder / "laptop/.ssh").mkdir(parents=True)
    for name, script in {"ssh": _SSH, "scp": _SCP, "python3": _PYTHON, "fake-uv": _UV}.items():
        (folder / "bin" / name).write_text(script)
        (folder / "bin" / name).chmod(0o755)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, cloud)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        api = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "API_ENDPOINT_OVERRIDES_TPU": f"{api}/",
            "API_ENDPOINT_OVERRIDES_COMPUTE": f"{api}/compute/v1/",
            "API_ENDPOINT_OVERRIDES_STORAGE": f"{bucket.environment['STORAGE_EMULATOR_HOST']}/storage/v1/",
            "AUTH_DISABLE_CREDENTIALS": "true",
            "CORE_CHECK_GCE_METADATA": "false",
            "CORE_DISABLE_USAGE_REPORTING": "true",
            "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        }
        cloud.environment = bucket.environment | {f"CLOUDSDK_{name}": value for name, value in settings.items()}
        cloud.environment |= {"CLOUD": str(folder), "HOME": str(folder / "laptop"), "PATH": f"{folder}/bin:{path}"}
        try:
            yield cloud
        finally:
            server.shutdown()
            with cloud.lock:
                cloud.remove_hosts()
