"""The hub's real client, against a mirror on this machine that is a commit behind the hub."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest

NAME = "someone/model"
HELD, NEWEST = "a" * 40, "b" * 40


def pages_of(repository):
    """Its description of the model is the hub's latest, but its files are those that it copied."""
    files = {path.name: path.read_bytes() for path in repository.iterdir()}
    tree = [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    return {
        f"/api/models/{NAME}/revision/main": json.dumps({"id": NAME, "sha": NEWEST}).encode(),
        f"/api/models/{NAME}/tree/{HELD}": json.dumps(tree).encode(),
        **{f"/{NAME}/resolve/main/{name}": data for name, data in files.items()},
        **{f"/{NAME}/resolve/{HELD}/{name}": data for name, data in files.items()},
    }


@pytest.fixture
def mirror(folder, tmp_path):
    """Gives the environment of a user who has it, and an empty cache."""
    pages = pages_of(folder)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = pages.get(urllib.parse.urlparse(self.path).path, b"")
            self.send_response(200 if page else 404)
            self.send_header("Content-Length", len(page))
            self.send_header("ETag", hashlib.sha1(page).hexdigest())
            self.send_header("X-Repo-Commit", HELD)
            self.end_headers()
            return page

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        server.shutdown()


def test_takes_the_commit_that_the_mirror_holds(command, folder, mirror):
    expected = json.loads(command("inspect", folder, "--json").stdout)
    for offline in "01":
        result = command("inspect", NAME, "--json", **mirror, HF_HUB_OFFLINE=offline)
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout) == expected


def test_names_a_model_that_the_mirror_lacks(command, mirror):
    result = command("inspect", "someone/other", **mirror, HF_HUB_OFFLINE="0")
    assert result.returncode != 0
    assert "someone/other is neither a folder" in result.stderr
