"""What every pipeline does, and how one is loaded from its bundle."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import ClassVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from models.backbone import DEVICE, Encoder
from models.card import WEIGHTS_FILE, Bundle, BundleError
from models.findings import Finding, NotAssessed, Outcome, Picture, Summary
from models.gate import Gate
from models.view import View


class Pipeline(ABC):
    """A frozen encoder, a gate and a trained head. Each package under `models` names its own `PIPELINE`."""

    subject: ClassVar[str]
    head_type: ClassVar[type[nn.Module]]

    def __init__(self, encoder: Encoder, gate: Gate, head: nn.Module, threshold: float) -> None:
        self.encoder, self.gate, self.head, self.threshold = encoder, gate, head, threshold
        self.trained = nn.ModuleDict({"gate": gate, "head": head}).eval().to(DEVICE)

    @staticmethod
    @abstractmethod
    def prepare(picture: Picture, size: int) -> View | NotAssessed:
        """The preprocessing, which training calls too."""

    @abstractmethod
    def interpret(self, view: View, logits: Tensor, tissue: Tensor) -> Finding:
        """Turn the head's grid of logits, and each patch's share of tissue, into a finding."""

    @abstractmethod
    def summarise(self, findings: Sequence[Finding]) -> Summary:
        """Answer for a study from its findings, of which there is at least one."""

    @torch.inference_mode()
    def assess(self, pictures: Sequence[Picture]) -> list[Outcome]:
        prepared = [self.prepare(picture, self.encoder.input_size) for picture in pictures]
        views = [view for view in prepared if isinstance(view, View)]
        outcomes = map(self.judge, views, *encode(self.encoder, views)) if views else iter(())
        return [next(outcomes) if isinstance(view, View) else view for view in prepared]

    @torch.inference_mode()
    def judge(self, view: View, features: Tensor, tissue: Tensor) -> Outcome:
        if reason := self.gate.objection(view.sharpness(), tissue_mean(features, tissue), self.subject):
            return NotAssessed(reason=reason)
        return self.interpret(view, self.head(features[None])[0, 0].cpu(), tissue[0].cpu())


def encode(encoder: Encoder, views: Sequence[View]) -> tuple[Tensor, Tensor]:
    """Patch features, and the share of each patch that is tissue."""
    features = encoder([view.pixels for view in views])
    tissue = torch.from_numpy(np.stack([view.tissue for view in views])).to(features)
    return features, functional.adaptive_avg_pool2d(tissue[:, None], features.shape[-2:])


def tissue_mean(grid: Tensor, tissue: Tensor) -> Tensor:
    return (grid * tissue).sum(dim=(-2, -1)) / tissue.sum(dim=(-2, -1))


def load(bundle: Bundle) -> Pipeline:
    card = bundle.card
    kind: type[Pipeline] = import_module(f"models.{card.pipeline}.pipeline").PIPELINE
    encoder = Encoder(card.architecture)
    pipeline = kind(encoder, Gate(encoder.width), kind.head_type(encoder.width), card.threshold)
    try:
        pipeline.trained.load_state_dict(load_file(bundle.folder / WEIGHTS_FILE))
    except (RuntimeError, SafetensorError) as error:
        raise BundleError(f"The weights of {card.title} do not fit its network. Train it again.") from error
    return pipeline
