"""Backbones of a site's own choice: from a file or the hub, into a bundle, and on to another machine."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch
from safetensors.torch import save_file

from models.card import BACKBONES, CARD_FILE, Bundle, copy_backbones
from models.nets.encoder import Encoder
from models.plugins import reference_folder
from tests.support.programs import BIN, run
from training.bundle_files import BACKBONE_FOLDER, pack, unpacked
from training.recipe import NetworkRecipe


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_local_file_is_an_encoder_and_travels_with_the_bundle(scopenode, tmp_path, monkeypatch):
    network = timm.create_model("test_resnet", num_classes=0).eval()
    save_file(network.state_dict(), file := tmp_path / "own.safetensors")
    assert scopenode("models", "install", file, "--as", "test_resnet.own").exit_code == 0
    architecture = NetworkRecipe(
        encoder="test_resnet.own", frozen=True, blocks=[1], input_size=[32, 32]
    ).architecture
    reference = Bundle.open(reference_folder("uc"))
    reference.copy_to(tmp_path / "bundle")
    card = reference.card.model_copy(update={"screen": architecture, "networks": {}})
    (tmp_path / "bundle" / CARD_FILE).write_text(card.model_dump_json())
    pack(Bundle.open(tmp_path / "bundle"), tmp_path / "bundle.zip")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    with unpacked(tmp_path / "bundle.zip") as bundle:
        copy_backbones(bundle.card.backbones, source=bundle.folder / BACKBONE_FOLDER)
    encoder = Encoder(bundle.card.screen)
    pictures = torch.rand(1, 3, 32, 32)
    mean, deviation = encoder.normalisation
    [expected] = network.forward_intermediates((pictures - mean) / deviation, [1], intermediates_only=True)
    assert torch.allclose(encoder(pictures)[0], expected, atol=1e-4)


def test_weights_that_do_not_fit_and_names_that_are_taken_are_refused(scopenode, tmp_path):
    def refusal(name):
        return scopenode("models", "install", file, "--as", name).stderr

    weights = timm.create_model("test_resnet").state_dict()
    save_file(
        {f"module.encoder.{name}": each for name, each in weights.items()}, file := tmp_path / "a.safetensors"
    )
    assert "does not hold the weights of a test_resnet" in refusal("test_resnet.own")
    assert "timm has no architecture endonet" in refusal("endonet.own")
    assert "architecture and a tag" in refusal("../test_resnet")
    assert "already names other weights" in refusal("resnet50.a1_in1k")
    assert "test_resnet.own" not in BACKBONES


@pytest.mark.slow
def test_a_hub_name_is_pinned_as_it_is_installed(scopenode):
    assert scopenode("models", "install", "resnet18.a1_in1k").exit_code == 0
    backbone = BACKBONES["resnet18.a1_in1k"]
    backbone.path.unlink()
    assert scopenode("models", "install", "resnet18.a1_in1k").exit_code == 0
    recipe = NetworkRecipe(encoder=backbone.name, frozen=True, blocks=[4], input_size=[64, 64])
    assert Encoder(recipe.architecture)(torch.rand(1, 3, 64, 64))[0].shape == (1, 512, 2, 2)


def test_a_timeout_that_is_meant_as_never_still_lets_the_hub_be_asked():
    asked = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_ETAG_TIMEOUT": "2000000000"}
        refused = run(BIN / "scopenode", "models", "install", env=env | {"HF_HUB_OFFLINE": "0"})
        hub.shutdown()
    assert "Cannot download" in refused.stderr
    assert asked[0].endswith("model.safetensors")
