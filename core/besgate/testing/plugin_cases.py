"""The backend suite's cases for what the `launch`, `notify` and `policy` plugins add."""

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import entry_points
from typing import Any

import pytest

from besgate.model import Resources
from besgate.testing.aids import eventually, sh
from besgate.testing.rig import Rig

# The site's commands are `env`, since only their way to the node is the backend's affair.
LAUNCH = {
    "launchers": [{"variations": ["MPI"], "command": ["env", "LAUNCHED={processes}"]}],
    "containers": {"command": ["env", "IMAGE={image}"]},
}


class Receiver(HTTPServer):
    """Collects the events that are posted to it as webhooks."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.events: list[dict[str, Any]] = []

    @contextlib.contextmanager
    def serving(self) -> Iterator["Receiver"]:
        with self:
            threading.Thread(target=self.serve_forever, daemon=True).start()
            yield self
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.events.append(json.loads(body)["data"])
        self.send_response(204)
        self.end_headers()


def plugin_tables(receiver: Receiver) -> dict[str, Any]:
    tables = {
        "launch": LAUNCH,
        "notify": {"allow": [receiver.url]},
        "policy": {"licences": {"kit": 1}},
    }
    return {f"plugins.{name}": table for name, table in tables.items() if _is_installed(name)}


def _is_installed(plugin: str) -> bool:
    return plugin in entry_points(group="besgate.plugins").names


def needs_plugin(plugin: str) -> None:
    if not _is_installed(plugin):
        pytest.skip(f"besgate-{plugin} is not installed")


class PluginCases:
    def test_launcher_and_container(self, rig: Rig) -> None:
        needs_plugin("launch")
        extensions = {"spmd": {"variation": "MPI"}, "container": {"image": "/an image"}}
        with rig.needing("tasks"):
            job = rig.run(sh('printf %s "$LAUNCHED $IMAGE"', extensions=extensions))
        assert rig.client.output(job.id) == b"1 /an image", job.reason

    def test_notifications(self, rig: Rig, besgate_receiver: Receiver) -> None:
        needs_plugin("notify")
        job = rig.client.submit(sh("exit 3"))
        rig.client.request("POST", "/subscriptions", {"url": besgate_receiver.url, "job": job.id})
        history = [event.number for event in rig.client.events(rig.ended(job).id)]
        eventually(lambda: [event["number"] for event in besgate_receiver.events] == history)

    def test_counted_licence(self, rig: Rig) -> None:
        needs_plugin("policy")
        licensed = Resources(licences={"kit": 1})
        first = rig.client.submit(rig.gate.job(resources=licensed))
        second = rig.client.submit(sh("true", resources=licensed))
        rig.reach(first.id, "Executing")
        assert rig.client.get(second.id).waits_for == ("activation",)
        rig.gate.open()
        assert rig.ended(second).outcome == "succeeded"
