"""Downloads, from a server on the loopback interface."""

import gzip
import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from backbones.static import backbone as named
from backbones.static.backbone import StaticBackbone
from lightprobe_core.downloads import fetch
from lightprobe_core.errors import UserError

SHA256 = hashlib.sha256(b"content").hexdigest()
NAME = "glove-twitter-25"
NAMED_SET = gzip.compress(b"1 25\ncat" + b" 0.5" * 25 + b"\n")
FILES = {"/file": b"content", f"/{NAME}/{NAME}.gz": NAMED_SET}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path not in FILES:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(FILES[self.path])))
        self.end_headers()
        self.wfile.write(FILES[self.path])


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GENSIM_DATA_DIR", str(tmp_path / "gensim-data"))
        monkeypatch.setattr(named, "URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("checksum", [SHA256, None])
def test_a_file_is_downloaded_once(server, cache, checksum):
    for _ in range(2):
        path = fetch("words/list.txt", f"{server.url}/file", checksum)
        assert path == cache / "downloads/words/list.txt"
        assert path.read_bytes() == b"content"
    assert server.requests == ["/file"]


@pytest.mark.parametrize("name", ["list.txt", "list.txt.gz"])
def test_the_data_folder_comes_first(server, tmp_path, monkeypatch, name):
    monkeypatch.setenv("LIGHTPROBE_DATA", str(tmp_path))
    (tmp_path / name).touch()
    assert fetch("list.txt", f"{server.url}/file", SHA256) == tmp_path / name
    assert not server.requests


@pytest.mark.parametrize("cause", ["wrong checksum", "HTTPError", "ConnectionError"])
def test_a_failure_keeps_nothing_and_says_where_to_put_the_file(server, cache, cause):
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))  # Ours, but not listening.
        url = {
            "wrong checksum": f"{server.url}/file",
            "HTTPError": f"{server.url}/absent",
            "ConnectionError": f"http://127.0.0.1:{down.getsockname()[1]}/file",
        }[cause]
        with pytest.raises(UserError, match=cause) as caught:
            fetch("list.txt", url, "0" * 64)
    for part in (url, str(cache / "downloads/list.txt"), "LIGHTPROBE_DATA"):
        assert part in str(caught.value)
    assert {path.suffix for path in (cache / "downloads").iterdir()} <= {".lock"}


def test_a_named_set_downloads_its_data_and_no_code(server, monkeypatch):
    monkeypatch.setitem(named.NAMES, NAME, hashlib.md5(NAMED_SET).hexdigest())
    backbone = StaticBackbone(NAME)
    assert backbone.widths == [25]
    assert not server.requests
    assert backbone.token_table().vectors.tolist() == [[0.5] * 25]
    assert server.requests == [f"/{NAME}/{NAME}.gz"]


def test_a_named_set_must_match_its_published_checksum():
    with pytest.raises(UserError, match="wrong checksum"):
        StaticBackbone(NAME).token_table()


def test_a_set_that_gensim_downloaded_is_reused(server, tmp_path):
    path = tmp_path / "gensim-data" / NAME / f"{NAME}.gz"
    path.parent.mkdir(parents=True)
    path.write_bytes(NAMED_SET)
    assert StaticBackbone(NAME).token_table().tokens == ["cat"]
    assert not server.requests
