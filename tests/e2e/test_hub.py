"""Finding a model: in the Hugging Face cache, or on a hub that is a server on the loopback interface."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.models import CONFIGS, V3, write_snapshot

COMMIT = "0123456789abcdef" * 2 + "01234567"
QWEN = "Qwen/Qwen3-8B"


class Hub(BaseHTTPRequestHandler):
    """Like the real one, it names the commit and redirects to the file."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        body = self.server.body if self.path == "/file" else b""
        known = self.path.startswith(f"/{V3}/resolve/")
        self.send_response(200 if body else 307 if known else 404)
        if known:
            self.send_header("Location", "/file")
            self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(workspace):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.body = [], json.dumps(CONFIGS[V3]).encode()
        for name in [name for name in workspace.environment if name.startswith(("HF_", "HUGGINGFACE_"))]:
            del workspace.environment[name]
        workspace.environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def plan(workspace, model, **env):
    return workspace.run(["preheat", "plan", "--json", "--set", f"gemm.models='{model}:8'"], env=env)


def first_shape(result):
    return json.loads(result.expect(0).stdout)["gemm"]["shapes"][0]


def test_only_the_config_is_fetched_and_only_once(workspace, hub):
    expected = {"kind": "MASKED", "n": 512, "k": 7168, "groups": 257}
    assert first_shape(plan(workspace, V3, HF_TOKEN="a-test-token")) == expected
    assert hub.requests[0] == (f"/{V3}/resolve/main/config.json", "Bearer a-test-token")
    assert first_shape(plan(workspace, V3)) == expected
    assert len(hub.requests) == 2
    repository = workspace.root / "home/.cache/huggingface/hub/models--deepseek-ai--DeepSeek-V3"
    assert (repository / "refs/main").read_text() == COMMIT

    assert first_shape(plan(workspace, f"{V3}@refs/pr/1")) == expected
    assert hub.requests[2] == (f"/{V3}/resolve/refs%2Fpr%2F1/config.json", None)


def test_one_rank_fetches_for_all_and_for_the_model_section_too(workspace, hub):
    result = workspace.launch(3, "check", settings={"model.config": V3}).expect(2)
    assert "mixture-of-experts layers" in result.output
    assert len(hub.requests) == 2


def test_a_missing_model_is_a_failure(workspace, hub):
    assert "answers HTTP 404" in plan(workspace, "nobody/nothing").expect(2).output
    assert "HF_HUB_OFFLINE is set" in plan(workspace, V3, HF_HUB_OFFLINE="1").expect(2).output
    assert len(hub.requests) == 1
    hub.body = b"<html>Please log in</html>"
    assert "not valid JSON" in plan(workspace, V3).expect(2).output
    assert not list(workspace.root.rglob("config.json"))
    hub.shutdown()
    hub.server_close()
    assert "the download failed (curl:" in plan(workspace, V3).expect(2).output


@pytest.mark.parametrize(
    ("variable", "below"), [("HF_HUB_CACHE", "."), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_the_cache_is_read_at_refs_main_or_else_at_its_newest(workspace, hub, variable, below):
    cache = workspace.root / "elsewhere" / below
    main = write_snapshot(cache, "org/model", CONFIGS[V3], commit="f" * 40)
    os.utime(main, (1, 1))
    write_snapshot(cache, "org/model", CONFIGS[QWEN], commit="b" * 40, ref=None)
    env = {variable: str(workspace.root / "elsewhere")}
    assert first_shape(plan(workspace, "org/model", **env))["k"] == 7168
    (main.parents[1] / "refs/main").unlink()
    assert first_shape(plan(workspace, "org/model", **env))["k"] == 4096
    assert hub.requests == []
