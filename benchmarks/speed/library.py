"""Time bnc's library calls. Like the baselines, they exclude imports and loading the network."""

import importlib
import resource
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import bnc
from benchmarks.speed.inputs import generate_features
from benchmarks.speed.process import RSS_UNIT_BYTES, Timing, list_photographs, time_call
from benchmarks.speed.sklearn_scripts import time_estimator
from bnc import inputs
from bnc._utils.runtime import count_available_cores
from bnc.backbones import CATALOGUE, DEFAULT_BACKBONE, RuntimeConfig
from bnc.backbones.extractor import Extractor
from bnc.backbones.onnx_runtime import prepare_graph
from bnc.features import embedding
from bnc.features.cache import clear_cache

_FEATURE_COUNT = 768
_SCORED_ROW_COUNT = 20_000


def time_conversion(name: str, variant: str) -> Timing:
    """Convert a backbone to ONNX, unless it is in the cache."""
    return time_call(lambda: prepare_graph(CATALOGUE[name].backbone, variant)), ""


def time_cold_embedding(name: str, directory: str, device: str = "cpu") -> Timing:
    """Embed `directory` with an empty feature cache."""
    backbone, runtime = CATALOGUE[name].backbone, RuntimeConfig(device=device)
    paths = list_photographs(directory)
    clear_cache()
    embedding.embed_images(_build_warmup_images(), backbone, runtime)
    seconds = time_call(lambda: embedding.embed_images(paths, backbone, runtime))
    return seconds, f"{len(paths) / seconds:.1f} a second"


def fill_cache(directory: str) -> None:
    """Cache random features for `directory`, since embedding 100,000 images takes an hour."""
    rng, entry = np.random.default_rng(0), CATALOGUE[DEFAULT_BACKBONE]

    def extract_random(_: Extractor, images: Iterable[bytes], *__: int) -> Iterator[np.ndarray]:
        return (rng.random(sum(entry.backbone.view_widths), np.float32) for _ in images)

    with patch.object(Extractor, "extract_features", extract_random):
        runtime = RuntimeConfig(device="cpu")
        embedding.embed_images(list_photographs(directory), entry.backbone, runtime)


def time_warm_embedding(directory: str) -> Timing:
    """Embed `directory` from the cache, and count the image files that are read."""
    backbone, runtime = CATALOGUE[DEFAULT_BACKBONE].backbone, RuntimeConfig(device="cpu")
    paths = list_photographs(directory)
    with patch.object(embedding, "_read_file", wraps=embedding._read_file) as read_file:
        seconds = time_call(lambda: embedding.embed_images(paths, backbone, runtime))
    return seconds, f"{read_file.call_count} files read"


def time_prediction(
    model_file: str, directory: str, output_file: str, precision: str, device: str = "cpu"
) -> Timing:
    """Predict with an empty feature cache, and write each image's class index to `output_file`."""
    model = bnc.load(model_file, precision=precision, device=device)
    paths, predicted = list_photographs(directory), []
    clear_cache()
    model.predict(_build_warmup_images())
    seconds = time_call(lambda: predicted.extend(model.predict_proba(paths).argmax(axis=1)))
    Path(output_file).write_text(" ".join(map(str, predicted)))
    return seconds, ""


def time_listing(directory: str) -> Timing:
    """List a directory's images without decoding them."""
    return time_call(lambda: inputs.read(directory, labelled=False)), ""


def time_constructor(name: str, argument: str, *module_names: str) -> Timing:
    """Call `Classifier.<name>(argument)`, after importing `module_names`."""
    for module_name in module_names:
        importlib.import_module(module_name)
    constructor = getattr(bnc.Classifier, name)
    return time_call(lambda: constructor(argument)), ""


def time_classifier(method_name: str, source_file: str, target_file: str) -> Timing:
    """Call `fit` or `predict_proba` on features."""
    return time_estimator(bnc.Classifier(), method_name, source_file, target_file)


def time_fit_and_adapt(method: str, source_file: str, target_file: str) -> Timing:
    """Train and adapt on features."""
    source, labels = np.load(source_file)["X"], np.load(source_file)["y"]
    target, model = np.load(target_file)["X"], bnc.Classifier(method=method)
    return time_call(lambda: model.fit(source, labels).adapt(target), repeat_count=5), ""


def time_large_fit(row_count: int, class_count: int, model_file: str) -> Timing:
    """Train on generated features, and save the model."""
    source = generate_features(row_count, _FEATURE_COUNT, class_count, is_shifted=False)
    model = bnc.Classifier()
    seconds = time_call(lambda: model.fit(*source))
    model.save(model_file)
    return seconds, ""


def time_large_adapt(row_count: int, model_file: str) -> Timing:
    """Adapt to generated features. The note gives the extra memory and the accuracy."""
    models = [bnc.load(model_file)]
    target, labels = generate_features(row_count, _FEATURE_COUNT, len(models[0].classes_), True)
    seconds = time_call(lambda: models.append(models[0].adapt(target)))
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT_BYTES
    memory = f"{(peak_bytes - target.nbytes) / 1e6:,.0f} MB beyond the input"
    scored = target[:_SCORED_ROW_COUNT], labels[:_SCORED_ROW_COUNT]
    before, after = (model.score(*scored) for model in models)
    return seconds, f"{memory}; accuracy {before:.1%} to {after:.1%}"


def time_load_and_save(model_file: str) -> Timing:
    """Read a model file and write it back."""
    return time_call(lambda: bnc.load(model_file).save(model_file), repeat_count=3), ""


def score_models(directory: str, *model_files: str) -> Timing:
    """Return no time, and each model's accuracy on `directory` as the note."""
    accuracies = (f"{bnc.load(file).score(directory):.1%}" for file in model_files)
    return 0, f"accuracy on other images {' to '.join(accuracies)}"


def _build_warmup_images() -> list[Image.Image]:
    """Return one image for each core, so that every inference stream is loaded."""
    return [Image.new("L", (8, 8), shade) for shade in range(count_available_cores())]
