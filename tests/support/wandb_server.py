"""A stand-in for W&B's server on a loopback port, which the real client talks to."""

import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Server(ThreadingHTTPServer):
    """It accepts any run and any file, and keeps all that it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.files = [], {}
        self.runs, self.history = defaultdict(dict), defaultdict(list)
        self.deleted, self.is_failing = set(), False

    def graphql(self, given):
        project = {"name": "lightprobe", "entity": {"name": "team"}}
        name = given.get("name")
        if given.get("jobType"):
            if name in self.deleted:
                return 409, {"errors": [{"message": f"run {name} was created and deleted"}]}
            self.runs[name] |= given
        files = [
            {"name": file, "uploadUrl": f"{self.address}/file/{file}"}
            for file in given.get("files") or []
        ]
        data = {
            "viewer": {"id": "1", "entity": "team", "flags": '{"code_saving_enabled": true}'},
            "model": project | {"id": "1", "bucket": None},
            "upsertBucket": {"bucket": {"id": "1", "name": name or "run", "project": project}},
            "project": {"artifact": None},
            "createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}},
            "createRunFiles": {"files": files},
        }
        return 200, {"data": data}

    def receive(self, path, body):
        if self.is_failing:
            return 500, {}
        if path == "/graphql":
            return self.graphql(json.loads(body).get("variables") or {})
        if path.endswith("/file_stream"):
            lines = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            self.history[path.split("/")[-2]] += map(json.loads, lines.get("content", []))
        else:
            self.files[path] = body
        return 200, {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
        self.server.requests.append(f"{self.path} {self.headers}".encode() + body)
        status, answer = self.server.receive(self.path, body)
        encoded = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb_server(monkeypatch):
    """The test is logged in to it."""
    import wandb

    with Server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.address)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.delenv("WANDB_MODE", raising=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.is_failing = False
        wandb.teardown()
        server.shutdown()
