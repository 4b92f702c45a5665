"""The hub's real client, against a mirror on this machine that is a commit behind the hub."""

import hashlib
import http.server
import json
import threading

import pytest

NAME = "someone/model"
HELD, NEWEST = "a" * 40, "b" * 40
DESCRIPTION = f"/api/models/{NAME}/revision/main"


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        page = self.server.pages.get(self.path.partition("?")[0], b"")
        self.send_response(200 if page else self.server.status_of_the_rest)
        self.send_header("Content-Length", len(page))
        self.send_header("ETag", hashlib.sha1(page).hexdigest())
        self.send_header("X-Repo-Commit", HELD)
        self.end_headers()
        return page

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def pages_of(folder):
    """The model's description is the hub's latest, but its files are those that were copied."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    listing = [{"type": "file", "path": name, "size": 0, "oid": HELD} for name in files]
    return {
        DESCRIPTION: json.dumps({"id": NAME, "sha": NEWEST}).encode(),
        f"/api/models/{NAME}/tree/{HELD}": json.dumps(listing).encode(),
        **{f"/{NAME}/resolve/main/{name}": data for name, data in files.items()},
        **{f"/{NAME}/resolve/{HELD}/{name}": data for name, data in files.items()},
    }


@pytest.fixture
def mirror(folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.pages = pages_of(folder)
        server.status_of_the_rest = 404
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def inspect(command, mirror, tmp_path):
    """As a user who has that mirror, and an empty cache."""
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
    }

    def run(model, offline="0"):
        return command("inspect", model, "--json", HF_HUB_OFFLINE=offline, **environment)

    return run


def test_takes_the_whole_commit_that_the_mirror_holds(inspect, folder, tmp_path):
    expected = json.loads(inspect(folder).stdout)
    for offline in "01":
        result = inspect(NAME, offline)
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout) == expected
    arrived = tmp_path.glob(f"cache/*/snapshots/{HELD}/*")
    assert {path.name for path in arrived} == {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("status", [500, 503])
def test_asks_a_failing_mirror_for_no_file(inspect, mirror, status):
    """The client would try again for each, with long waits."""
    del mirror.pages[DESCRIPTION]
    mirror.status_of_the_rest = status
    assert f"the hub did not supply it (Server error '{status}" in inspect(NAME).stderr
    assert not any("/resolve/" in path for path in mirror.asked)
