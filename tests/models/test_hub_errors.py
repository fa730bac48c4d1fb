"""A hub that cannot give a file must not pass for one that has no such file."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers
from huggingface_hub import constants

from pyvil.models import load_backbone


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """On loopback, it serves one small model under any name. ``busy`` fails on the processor."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, patch_size=16, intermediate_size=8, **sizes)
    transformers.ViTModel(config).save_pretrained(model := tmp_path / "model")
    transformers.ViTImageProcessor(image_mean=[0.5] * 3, image_std=[0.5] * 3).save_pretrained(model)

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = model / self.path.rpartition("/")[2]
            status = 200 if file.is_file() else 404
            status = 503 if "/busy/" in self.path and "processor" in file.name else status
            content = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield
        server.shutdown()


def test_a_busy_hub_gives_a_message_and_never_another_normalisation(hub):
    assert load_backbone("made-up/well", 32).spec["mean"] == [0.5] * 3
    with pytest.raises(ValueError, match="did not say whether it has preprocessor_config"):
        load_backbone("made-up/busy", 32)
