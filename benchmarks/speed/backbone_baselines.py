"""Embed images and run the paper's method as a competent user would without bnc."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from benchmarks.speed.process import Timing, list_photographs, time_best_batch_size, time_call
from bnc._utils.runtime import count_available_cores
from bnc.backbones import CATALOGUE
from bnc.backbones.onnx_runtime import prepare_graph

if TYPE_CHECKING:
    from torch import Tensor


def time_torch_loop(name: str, directory: str) -> Timing:
    """Decode and embed in one loop."""
    import torch

    forward, load_image = _load_torch_backbone(name)

    @torch.inference_mode()
    def embed_batch(paths: list[str]) -> None:
        forward(torch.stack(list(map(load_image, paths))))

    return time_best_batch_size(embed_batch, list_photographs(directory))


def time_cuda_data_loader(name: str, directory: str) -> Timing:
    """Embed on a GPU, with a `DataLoader` worker on each core."""
    import torch
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    forward, load_image = _load_torch_backbone(name, "cuda")
    images = ImageFolder(directory, loader=load_image)
    batches = DataLoader(images, 128, num_workers=count_available_cores(), pin_memory=True)
    with torch.inference_mode():
        forward(images[0][0][None].cuda())
        return time_call(lambda: [forward(batch.cuda()).cpu() for batch, _ in batches]), ""


def embed_one_image(name: str, directory: str) -> None:
    """Load the backbone and embed the first image."""
    import torch

    forward, load_image = _load_torch_backbone(name)
    with torch.inference_mode():
        forward(load_image(list_photographs(directory)[0])[None])


def time_text_embedding(name: str, class_names: list[str]) -> Timing:
    """Load the text encoder and embed two prompts for each class, as bnc does."""
    import torch
    from transformers import AutoTokenizer, SiglipTextModel

    backbone = CATALOGUE[name].backbone
    prompts = [f"a photo of {article}{each}" for each in class_names for article in ("a ", "")]

    @torch.inference_mode()
    def embed_prompts() -> None:
        tokenizer = AutoTokenizer.from_pretrained(backbone.location, revision=backbone.revision)
        encoder = SiglipTextModel.from_pretrained(backbone.location, revision=backbone.revision)
        tokens = tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
        for batch in tokens.split(16):
            encoder(batch)

    return time_call(embed_prompts), ""


def time_onnxruntime_loop(name: str, directory: str) -> Timing:
    """Embed with the fp32 graph in ONNX Runtime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_available_cores()
    session = onnxruntime.InferenceSession(prepare_graph(CATALOGUE[name].backbone, "fp32"), options)
    return _time_graph(name, directory, lambda pixels: session.run(None, {"pixels": pixels})), ""


def time_openvino_loop(name: str, directory: str) -> Timing:
    """Embed with the fp32 graph in OpenVINO. The note is the precision that it chose."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO otherwise sends telemetry on import.
    import openvino

    model = openvino.compile_model(prepare_graph(CATALOGUE[name].backbone, "fp32"), "CPU")
    precision = model.get_property("INFERENCE_PRECISION_HINT").to_string()
    return _time_graph(name, directory, model), precision


def time_paper_recipe(source_file: str, target_file: str) -> Timing:
    """Train and adapt the paper's head in plain PyTorch."""
    import torch
    from torch import nn

    source, target = (torch.from_numpy(np.load(file)["X"]) for file in (source_file, target_file))
    classes, labels = np.unique(np.load(source_file)["y"], return_inverse=True)
    labels = torch.from_numpy(labels)

    def train_and_adapt() -> None:
        head = nn.Sequential(
            nn.Linear(source.shape[1], 512),
            nn.LeakyReLU(0.2),
            nn.BatchNorm1d(512),
            nn.Dropout(),
            nn.Linear(512, len(classes)),
            nn.BatchNorm1d(len(classes)),
        )
        for features in source, target:
            optimizer = torch.optim.Adam(head.parameters())
            for _ in range(5):
                for batch in torch.randperm(len(features)).split(256):
                    if len(batch) == 1:  # Batch norm needs two rows.
                        continue
                    logits = head(features[batch])
                    targets = labels[batch] if features is source else logits.softmax(1)
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(logits, targets).backward()
                    optimizer.step()

    return time_call(train_and_adapt, repeat_count=5), ""


def _load_torch_backbone(
    name: str, device: str = "cpu"
) -> tuple[Callable[[Tensor], Tensor], Callable[[str], Tensor]]:
    """Return a function from a batch to its features, and one from a path to its tensor."""
    from torchvision import transforms

    backbone = CATALOGUE[name].backbone
    preprocessing = backbone.preprocessing
    size = preprocessing.resize[0] if preprocessing.keep_aspect else preprocessing.resize
    transform = transforms.Compose(
        [
            transforms.Resize(size, transforms.InterpolationMode(preprocessing.interpolation)),
            transforms.CenterCrop(preprocessing.crop),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )

    def load_image(path: str) -> Tensor:
        return transform(Image.open(path).convert("RGB"))

    if name == "resnet50":
        import timm

        network = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=0)
        return network.to(device).eval(), load_image
    from transformers import AutoModel, SiglipVisionModel

    model_class = SiglipVisionModel if name == "siglip-base" else AutoModel
    network = model_class.from_pretrained(backbone.location, revision=backbone.revision).to(device)
    return lambda batch: network(batch).pooler_output, load_image


def _time_graph(name: str, directory: str, run_graph: Callable[[np.ndarray], object]) -> float:
    preprocessing, paths = CATALOGUE[name].backbone.preprocessing, list_photographs(directory)

    def run_loop(paths: list[str]) -> None:
        for path in paths:
            run_graph(preprocessing.apply(Image.open(path).convert("RGB"))[None])

    run_loop(paths[:2])
    return time_call(lambda: run_loop(paths))
