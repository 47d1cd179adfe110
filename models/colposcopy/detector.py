"""This module has Yuan et al.'s HSIL detector, whose three most confident boxes become biopsy sites."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork

from models.card import Architecture
from models.colposcopy.ranking import MAX_SITES
from models.nets.encoder import Encoder
from models.nets.inference import ConvertibleNetwork, for_inference
from models.runtime import Runtime

CLASSES = 2
"""The classes are background and HSIL."""


class Pyramid(nn.Module):
    """A pyramid is an encoder with a feature pyramid network, as torchvision's detectors expect."""

    def __init__(self, encoder: Encoder, pyramid: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.pyramid = pyramid
        self.out_channels = encoder.architecture.width

    def forward(self, pictures: Tensor) -> dict[str, Tensor]:
        levels = OrderedDict(
            (str(level), feature_map) for level, feature_map in enumerate(self.encoder(pictures))
        )
        return OrderedDict(self.pyramid(levels))


class Detector(ConvertibleNetwork):
    """A detector is torchvision's Mask R-CNN on an encoder.

    At width 256 its heads and numbers of proposals are the usual ones, and they shrink with the width.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.threshold = nn.Buffer(torch.tensor(0.0))
        encoder = Encoder(architecture)
        width = architecture.width
        side = min(architecture.input_size)
        levels = len(architecture.blocks)
        # The coarsest level's anchors span about half of the picture.
        sizes = tuple(
            (side / 2 ** (levels - level), side / 2 ** (levels - level - 0.5)) for level in range(levels)
        )
        self.network = MaskRCNN(
            Pyramid(encoder, FeaturePyramidNetwork(encoder.widths, width)),
            min_size=side,
            max_size=max(architecture.input_size),
            image_mean=[0, 0, 0],  # The encoder normalises.
            image_std=[1, 1, 1],
            rpn_anchor_generator=AnchorGenerator(sizes, ((0.5, 1, 2),) * levels),
            rpn_pre_nms_top_n_train=8 * width,
            rpn_post_nms_top_n_train=8 * width,
            rpn_pre_nms_top_n_test=4 * width,
            rpn_post_nms_top_n_test=4 * width,
            box_head=TwoMLPHead(width * 7 * 7, 4 * width),
            box_predictor=FastRCNNPredictor(4 * width, CLASSES),
            box_batch_size_per_image=2 * width,
            box_nms_thresh=0.3,
            box_detections_per_img=MAX_SITES,
            mask_head=MaskRCNNHeads(width, [width] * 4, dilation=1),
            mask_predictor=MaskRCNNPredictor(width, width, CLASSES),
        )

    def convert_for_inference(self, runtime: Runtime) -> None:
        # Boxes are decoded between these parts, and their coordinates need float32.
        for name in "backbone.pyramid", "rpn.head", "roi_heads.box_head", "roi_heads.mask_head":
            part = self.network.get_submodule(name)
            self.network.set_submodule(name, for_inference(part, runtime.device, runtime.precision))

    @property
    def encoder(self) -> Encoder:
        encoder: Encoder = self.network.backbone.encoder
        return encoder
