"""What is timed beside which baseline. Each task yields rows of one of `TABLES`."""

import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice, product
from operator import eq
from pathlib import Path

from benchmarks.speed.process import (
    REPOSITORY,
    Measurement,
    Row,
    Workspace,
    build_command,
    measure_median,
    run_command,
    run_function,
    run_process,
    time_function,
)

type TimingTask = Callable[[Workspace], Iterator[Row]]

_DEFAULT_BACKBONE = "siglip-base"
_RESNET = "timm/resnet50.a1_in1k"
_FEATURE_COUNT, _CLASS_COUNT, _LABEL_COUNT = 768, 31, 50
_BACKBONE_IMAGE_COUNTS = {_DEFAULT_BACKBONE: 96, "dinov2-small": 192, "resnet50": 320}
_CHECKPOINT_IMAGE_COUNTS = {
    "microsoft/resnet-50": 256,
    "timm/efficientnet_b0.ra_in1k": 512,
    "timm/convnext_tiny.in12k_ft_in1k": 192,
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k": 192,
    "google/vit-base-patch16-224": 96,
}
_ADJECTIVES = "red", "green", "blue", "black", "white", "small", "large", "old", "new", "broken"
_NOUNS = "mug", "kettle", "lamp", "chair", "bottle", "phone", "bag", "pen", "bicycle", "clock"


def time_backbones(workspace: Workspace) -> Iterator[Row]:
    """Convert and run each named backbone. It must be the first task to convert them."""
    for name, image_count in _BACKBONE_IMAGE_COUNTS.items():
        yield Row(f"convert `{name}` to int8, once", _convert_backbone(name))
        if name == _DEFAULT_BACKBONE:
            yield Row("convert its text tower, once", _convert_backbone(name, "text"))
        _convert_backbone(name, "fp32")
        count = workspace.scale_count(image_count)
        directory = workspace.write_photographs(count)
        result = time_function("library.time_cold_embedding", name, directory)
        baseline = time_function("backbone_baselines.time_torch_loop", name, directory)
        yield Row(f"embed {count} photographs, `{name}`", result, "PyTorch fp32", baseline)
        for module, title in ("onnxruntime", "ONNX Runtime fp32"), ("openvino", "OpenVINO"):
            if find_spec(module):
                baseline = time_function(f"backbone_baselines.time_{module}_loop", name, directory)
                yield Row("the same", replace(result, note=""), title, baseline)


def time_large_jpegs(workspace: Workspace) -> Iterator[Row]:
    """Embed images whose decoding takes longer than the network."""
    _convert_backbone("resnet50")
    count = workspace.scale_count(32)
    directory = workspace.write_photographs(count, (4000, 3000))
    result = time_function("library.time_cold_embedding", "resnet50", directory)
    baseline = time_function("backbone_baselines.time_torch_loop", "resnet50", directory)
    yield Row(f"embed {count} 12-megapixel JPEGs, `resnet50`", result, "PyTorch fp32", baseline)


def time_one_image(workspace: Workspace) -> Iterator[Row]:
    """Measure the latency of a whole process."""
    model, write_photographs = workspace.make_path("model.safetensors"), workspace.write_photographs
    run_command("train", write_photographs(8), "-o", model)
    result = measure_median(lambda: run_command("predict", model, write_photographs(1)), 3)
    script = "backbone_baselines.embed_one_image", _DEFAULT_BACKBONE, write_photographs(1)
    baseline = measure_median(lambda: run_function(*script), 3)
    yield Row("`bnc predict`, one new image", result, "PyTorch script", baseline)


def time_cached_features(workspace: Workspace) -> Iterator[Row]:
    """Embed a large directory for the second time."""
    sample_count, count = workspace.scale_count(100), workspace.scale_count(100_000)
    _convert_backbone(_DEFAULT_BACKBONE)
    sample = workspace.write_photographs(sample_count, (32, 32))
    baseline = time_function("library.time_cold_embedding", _DEFAULT_BACKBONE, sample)
    seconds = baseline.seconds * count / sample_count
    baseline = replace(baseline, seconds=seconds, note=f"projected from {sample_count} images")
    directory = workspace.write_photographs(count, (32, 32))
    run_function("library.fill_cache", directory)
    result = time_function("library.time_warm_embedding", directory)
    yield Row(f"embed {count:,} images again", result, "first run", baseline)
    result = run_command("embed", directory, "-o", workspace.make_path("f.npz"), "--device", "cpu")
    yield Row("the same with `bnc embed`", result, "first run", baseline)
    workspace.remove_paths(directory)


def time_ray(workspace: Workspace) -> Iterator[Row]:
    """Measure the overhead of a local Ray cluster, if Ray is installed."""
    if not find_spec("ray"):
        return
    _convert_backbone(_DEFAULT_BACKBONE)
    count = workspace.scale_count(256)
    first, second = workspace.write_photographs(count), workspace.write_photographs(count)
    result = run_command("embed", first, "-o", workspace.make_path("shards"), "--ray", "local")
    baseline = run_command("embed", second, "-o", workspace.make_path("features.parquet"))
    result = replace(result, note="memory of the driver alone")
    yield Row(f"`bnc embed --ray local`, {count} photographs", result, "without Ray", baseline)


def time_sampling(workspace: Workspace) -> Iterator[Row]:
    """Run the commands that sample, on a large directory and on one a tenth of its size."""
    counts = [max(workspace.scale_count(count), 30) for count in (300, 1000, 5000, 50_000)]
    source, held_out, small, large = directories = [workspace.make_path("digits") for _ in counts]
    for seed, (directory, count) in enumerate(zip(directories, counts, strict=True)):
        run_function("inputs.write_digits", directory, count, directory != source, seed)
    model, adapted, page = map(workspace.make_path, ("m.safetensors", "a.safetensors", "r.html"))
    # The faster the backbone, the more any other per-file work shows.
    run_command("train", source, "-o", model, "--backbone", "timm/resnet18.a1_in1k")
    yield Row(f"list {counts[3]:,} images", time_function("library.time_listing", large))
    options = {"adapt": ["-o", adapted], "check": [], "suggest": ["-n", 20], "report": ["-o", page]}
    for command in options:
        results = []
        for directory in large, small:
            result = _run_with_empty_cache(command, model, directory, *options[command])
            if command == "adapt":
                scores = time_function("library.score_models", held_out, model, adapted)
                result = replace(result, note=scores.note)
            results.append(result)
        title = f"`bnc {command}`, {counts[3]:,} new images, `resnet18`"
        yield Row(title, results[0], f"{counts[2]:,} images", results[1])
    workspace.remove_paths(*directories)


def time_checkpoint_prediction(workspace: Workspace) -> Iterator[Row]:
    """Predict with each checkpoint at both precisions."""
    for name, image_count in _CHECKPOINT_IMAGE_COUNTS.items():
        count = workspace.scale_count(image_count)
        model, directory = _import_checkpoint(name, workspace), workspace.write_photographs(count)
        files = workspace.make_path("bnc.txt"), workspace.make_path("baseline.txt")
        baseline = time_function("checkpoint_baselines.time_prediction", name, directory, files[1])
        titles = {"auto": f"`predict`, {count} photographs, `{name}`", "int8": "the same in int8"}
        for precision, title in titles.items():
            result = time_function("library.time_prediction", model, directory, files[0], precision)
            yield Row(
                title, _note_agreement(result, *files), f"{_get_library(name)} loop", baseline
            )


def time_checkpoint_adaptation(workspace: Workspace) -> Iterator[Row]:
    """Adapt a ResNet-50, including the teacher's pass over the images and 1,000 class names."""
    count = workspace.scale_count(2000)
    model, directory = _import_checkpoint(_RESNET, workspace), workspace.write_photographs(count)
    if workspace.is_smoke_test:
        classes = workspace.write_lines("classes.txt", ["laptop", "backpack", "coffee mug"])
        run_command("import", _RESNET, "-o", model, "--classes", classes)
    _convert_default_backbone()
    result = _run_with_empty_cache("adapt", model, directory, "-o", model.with_stem("adapted"))
    baseline = run_function("checkpoint_baselines.run_tent", _RESNET, directory)
    yield Row(f"`bnc adapt`, {count:,} photographs, `{_RESNET}`", result, "Tent", baseline)


def time_import_and_export(workspace: Workspace) -> Iterator[Row]:
    """Read and write a checkpoint of each library."""
    modules = {
        _RESNET: "timm",
        "google/vit-base-patch16-224": "transformers.models.auto.modeling_auto",
    }
    for name, module in modules.items():
        model, library = workspace.make_path("model.safetensors"), _get_library(name)
        run_function("checkpoint_baselines.time_loading", name)  # Downloads the checkpoint.
        result = run_command("import", name, "-o", model)
        baseline = run_function("checkpoint_baselines.time_loading", name)
        yield Row(f"`bnc import {name}`", result, f"{library} script", baseline)
        result = time_function("library.time_constructor", "from_pretrained", name, module)
        yield Row("`from_pretrained`, the same", result, library, baseline.parse_timing())
        outputs = workspace.make_path("bnc"), workspace.make_path("baseline")
        result = run_command("export", model, "-o", outputs[0], "--checkpoint")
        baseline = run_function("checkpoint_baselines.save_checkpoint", name, outputs[1])
        yield Row("`bnc export --checkpoint`, the same", result, f"{library} script", baseline)
        workspace.remove_paths(*outputs)


def time_fit_and_adapt(workspace: Workspace) -> Iterator[Row]:
    """Run `auto` and the paper's method on the features of one shift."""
    if workspace.office31:
        title, files = "amazon to webcam", []
        for domain in "amazon", "webcam":
            files.append(workspace.make_path("features.npz"))
            run_command(
                "embed", workspace.office31 / domain, "-o", files[-1], "--backbone", "resnet50"
            )
    else:
        title = "2,817 to 795 rows"
        files = [
            workspace.write_features(2817, 2048, False),
            workspace.write_features(795, 2048, True),
        ]
    baseline = time_function("backbone_baselines.time_paper_recipe", *files)
    for method in "auto", "bnc":
        result = time_function("library.time_fit_and_adapt", method, *files)
        yield Row(
            f"`fit` and `adapt`, {title}, `{method}`", result, "the recipe in PyTorch", baseline
        )


def time_many_classes(workspace: Workspace) -> Iterator[Row]:
    """Train and adapt with up to the maximum number of classes."""
    for counts in (1000, 20_000), (10_000, 100_000):
        class_count, row_count = map(workspace.scale_count, counts)
        model = workspace.make_path("model.safetensors")
        shape = f"{class_count:,} classes, {row_count:,} × {_FEATURE_COUNT}"
        result = time_function("library.time_large_fit", row_count, class_count, model)
        yield Row(f"`fit`, {shape}", result)
        yield Row(f"`adapt`, {shape}", time_function("library.time_large_adapt", row_count, model))


def time_million_rows(workspace: Workspace) -> Iterator[Row]:
    """Adapt to a million rows, and to a tenth as many."""
    model, count = workspace.make_path("model.safetensors"), workspace.scale_count(1_000_000)
    run_function("library.time_large_fit", 3000, _CLASS_COUNT, model)
    baseline = time_function("library.time_large_adapt", count // 10, model)
    result = time_function("library.time_large_adapt", count, model)
    yield Row(f"`adapt`, {count:,} × {_FEATURE_COUNT}", result, f"{count // 10:,} rows", baseline)


def time_feature_commands(workspace: Workspace) -> Iterator[Row]:
    """Run every command on small and on large feature files."""
    for counts in (300, 100), (20_000, 100_000):
        source_count, target_count = (max(workspace.scale_count(count), 100) for count in counts)
        yield from _time_feature_commands(workspace, source_count, target_count)


def time_simple_commands(workspace: Workspace) -> Iterator[Row]:
    """Run the commands that have no comparable baseline."""
    result = measure_median(lambda: run_command("--help"), 9)
    baseline = measure_median(lambda: run_process([sys.executable, "-c", "import numpy"]), 9)
    yield Row("`bnc --help`", result, "`import numpy`", baseline)
    domains, model = workspace.make_path("domains"), workspace.make_path("model.safetensors")
    count = workspace.scale_count(32)
    for name in "ab":
        shutil.move(workspace.write_photographs(count), domains / name)
    _convert_default_backbone()
    result = run_command("train", domains / "a", "-o", model)
    yield Row(f"`bnc train`, {count} new photographs", result)
    result = run_command("benchmark", domains, "--seeds", 1)
    yield Row(f"`bnc benchmark`, {2 * count} photographs", result)
    yield Row("`bnc export`", run_command("export", model, "-o", model.with_suffix(".onnx")))
    yield Row("`load` and `save`", time_function("library.time_load_and_save", model))
    for arguments in ["info", model], ["backbones"], ["cache"]:
        yield Row(f"`bnc {arguments[0]}`", run_command(*arguments))


def time_class_names(workspace: Workspace) -> Iterator[Row]:
    """Build a zero-shot classifier."""
    _convert_default_backbone()
    for count in 5, workspace.scale_count(100):
        names, model = _generate_class_names(count), workspace.make_path("model.safetensors")
        file = workspace.write_lines("classes.txt", names)
        result = _run_with_empty_cache("train", "--classes", file, "-o", model)
        baseline = run_function("backbone_baselines.time_text_embedding", _DEFAULT_BACKBONE, names)
        yield Row(f"`bnc train --classes`, {count} names", result, "transformers script", baseline)
        run_command("cache", "--clear")
        result = time_function("library.time_constructor", "from_names", file)
        yield Row(f"`from_names`, {count} names", result, "transformers", baseline.parse_timing())


def time_teacher_commands(workspace: Workspace) -> Iterator[Row]:
    """Run the commands that use the teacher, beside embedding their images."""
    _convert_default_backbone()
    _convert_backbone("dinov2-small")
    names = _generate_class_names(5)
    classes = workspace.write_lines("classes.txt", names)
    for count in map(workspace.scale_count, (32, 320)):
        directory, model = workspace.write_photographs(count), workspace.make_path("m.safetensors")
        lines = sorted(f"{p},{names[int(p.parent.name[-1])]}" for p in directory.glob("*/*"))
        predictions = workspace.write_lines("predictions.csv", ["path,label", *lines])
        labels = workspace.write_lines("labels.csv", ["path,label", *lines[:: count // 8]])
        adapt = "adapt", model, directory, "-o", model.with_stem("adapted")
        commands = {
            "`bnc import` of predictions": ["import", predictions, "-o", model],
            "`bnc adapt --labels`": [*adapt, "--labels", labels],
            "`bnc adapt --classes`, adding one": [*adapt, "--classes", classes],
            "`bnc adapt --backbone dinov2-small`": [*adapt, "--backbone", "dinov2-small"],
        }
        baseline = _run_with_empty_cache("embed", directory, "-o", model.with_suffix(".npz"))
        for title, arguments in commands.items():
            result = _run_with_empty_cache(*arguments)
            yield Row(f"{title}, {count} photographs", result, "`bnc embed`", baseline)


def time_demo(workspace: Workspace) -> Iterator[Row]:
    """Run the demo with an empty bnc cache."""
    _convert_default_backbone()  # Downloads the weights.
    command = build_command("demo", "-o", workspace.make_path("demo"))
    result = run_process(command, {"BNC_CACHE_DIR": workspace.make_path("cache")})
    yield Row("`bnc demo`, weights already downloaded", result)


def time_fresh_clone(workspace: Workspace) -> Iterator[Row]:
    """Run `make demo` in a clone of the last commit, with every download done beforehand."""
    _convert_default_backbone()
    clone, wheels, cache = map(workspace.make_path, ("clone", "wheels", "cache"))
    run_process(["git", "clone", "--quiet", REPOSITORY, clone])
    build_tools = "hatchling", "editables"
    run_process([sys.executable, "-m", "pip", "download", "--dest", wheels, clone, *build_tools])
    environment = {
        "PIP_NO_INDEX": 1,
        "PIP_FIND_LINKS": wheels,
        "BNC_CACHE_DIR": cache,
        "PYTHONPYCACHEPREFIX": "",
    }
    command = ["make", "--directory", clone, "demo", f"PYTHON={sys.executable}"]
    yield Row("`make demo` in a fresh clone", run_process(command, environment))
    workspace.remove_paths(clone, wheels, cache)


def time_gpu_embedding(workspace: Workspace) -> Iterator[Row]:
    """Embed on a CUDA GPU, if there is one."""
    if not shutil.which("nvidia-smi"):
        return
    count = workspace.scale_count(4096)
    directory = workspace.write_photographs(count)
    for name in _BACKBONE_IMAGE_COUNTS:
        result = time_function("library.time_cold_embedding", name, directory, "cuda")
        baseline = time_function("backbone_baselines.time_cuda_data_loader", name, directory)
        yield Row(f"embed {count:,} photographs, `{name}`", result, "fp32 `DataLoader`", baseline)


def time_gpu_prediction(workspace: Workspace) -> Iterator[Row]:
    """Train and adapt on a CUDA GPU, and compare its predictions with the CPU's."""
    if not shutil.which("nvidia-smi") or not workspace.office31:
        return
    source, target = workspace.office31 / "amazon", workspace.office31 / "webcam"
    for name in _BACKBONE_IMAGE_COUNTS:
        model, *files = map(workspace.make_path, ("model.safetensors", "gpu.txt", "cpu.txt"))
        run_command("train", source, "-o", model, "--backbone", name, "--device", "cuda")
        run_command("adapt", model, target, "-o", model, "--device", "cuda")
        predict, title = ("library.time_prediction", model, target), f"`predict`, webcam, `{name}`"
        result = time_function(*predict, files[0], "auto", "cuda")
        for precision in "fp32", "int8":
            baseline = time_function(*predict, files[1], precision)
            yield Row(title, _note_agreement(result, *files), f"the CPU in {precision}", baseline)


def time_gpu_checkpoint(workspace: Workspace) -> Iterator[Row]:
    """Compare a checkpoint's predictions on a CUDA GPU with the CPU's."""
    if not shutil.which("nvidia-smi"):
        return
    name, count = "timm/resnet50.tv_in1k", workspace.scale_count(1024)
    model, *files = map(workspace.make_path, ("model.safetensors", "gpu.txt", "cpu.txt"))
    run_command("import", name, "-o", model)
    predict = "library.time_prediction", model, workspace.write_photographs(count)
    baseline = time_function(*predict, files[1], "fp32")
    for precision in "fp32", "fp16":
        result = _note_agreement(time_function(*predict, files[0], precision, "cuda"), *files)
        title = f"`predict`, {count:,} photographs, `{name}` in {precision}"
        yield Row(title, result, "the CPU in fp32", baseline)


def _time_feature_commands(
    workspace: Workspace, source_count: int, target_count: int
) -> Iterator[Row]:
    source = workspace.write_features(source_count, _FEATURE_COUNT, is_shifted=False)
    target = workspace.write_features(target_count, _FEATURE_COUNT, is_shifted=True)
    names = "m.safetensors", "a.safetensors", "m.pickle", "a.pickle", "p.csv", "r.html", "r.png"
    model, adapted, linear, refitted, csv, page, plot = map(workspace.make_path, names)
    lines = [f"{row},{row % _CLASS_COUNT}" for row in range(_LABEL_COUNT)]
    labels = workspace.write_lines("labels.csv", ["path,label", *lines])
    self_train = "self_train_model", linear, target, refitted
    # By command: its arguments, the baseline's title, and the baseline's function and arguments.
    commands = {
        "train": ([source, "-o", model], "train", ["train_model", source, linear]),
        "adapt": ([model, target, "-o", adapted], "self train", self_train),
        "adapt --labels": (
            [labels, model, target, "-o", adapted],
            "self train",
            [*self_train, _LABEL_COUNT],
        ),
        "predict": (
            [model, target, "-o", csv],
            "predict",
            ["write_predictions", linear, target, csv],
        ),
        "evaluate": ([model, target], "evaluate", ["score_model", linear, target]),
        "check": ([model, target], "evaluate", ["score_model", linear, target]),
        "suggest": (
            [model, target, "-n", 20],
            "least confident",
            ["select_least_confident", linear, target],
        ),
        "report": ([model, target, "-o", page], "plot", ["plot_tsne", linear, target, plot]),
    }
    results = {}
    for name, (arguments, baseline_name, (function, *files)) in commands.items():
        results[name] = run_command(*name.split(), *arguments)
        baseline = run_function(f"sklearn_scripts.{function}", *files)
        title = f"`bnc {name}`, {source_count if name == 'train' else target_count:,} rows"
        yield Row(title, results[name], f"scikit-learn script: {baseline_name}", baseline)
    review = build_command("review", model, target, "-o", adapted, "--no-browser")
    title = f"`bnc review`, {target_count:,} rows, until it serves"
    yield Row(title, run_process(review, until_first_line=True), "`bnc adapt`", results["adapt"])
    for name, count in ("fit", source_count), ("predict_proba", target_count):
        result = time_function("library.time_classifier", name, source, target)
        baseline = time_function("sklearn_scripts.time_logistic_regression", name, source, target)
        yield Row(f"`{name}`, {count:,} rows", result, "logistic regression", baseline)
    workspace.remove_paths(source, target)


def _run_with_empty_cache(*arguments: object) -> Measurement:
    run_command("cache", "--clear")  # Converted backbones remain.
    return run_command(*arguments)


def _convert_backbone(name: str, variant: str = "int8") -> Measurement:
    return time_function("library.time_conversion", name, variant)


def _convert_default_backbone() -> None:
    """Convert it beforehand, since a conversion happens once and has its own row."""
    _convert_backbone(_DEFAULT_BACKBONE)
    _convert_backbone(_DEFAULT_BACKBONE, "text")


def _import_checkpoint(name: str, workspace: Workspace) -> Path:
    """Return a model file whose network is already converted."""
    model = workspace.make_path("model.safetensors")
    run_command("import", name, "-o", model)
    run_command("predict", model, workspace.write_photographs(1))
    return model


def _note_agreement(result: Measurement, first_file: Path, second_file: Path) -> Measurement:
    first, second = first_file.read_text().split(), second_file.read_text().split()
    agreement = sum(map(eq, first, second, strict=True)) / len(first)
    return replace(result, note=f"{agreement:.1%} of labels agree")


def _get_library(name: str) -> str:
    return "timm" if name.startswith("timm/") else "transformers"


def _generate_class_names(count: int) -> list[str]:
    return [" ".join(words) for words in islice(product(_ADJECTIVES, _NOUNS), count)]


# By name: the table's method, as the docs state it, and its tasks.
TABLES: dict[str, tuple[str, list[TimingTask]]] = {
    "embedding": (
        "From image files to features, with an empty feature cache unless the row says otherwise.",
        [time_backbones, time_large_jpegs, time_one_image, time_cached_features, time_ray],
    ),
    "large_directory": (
        "Each command starts from an empty feature cache, and samples. The images are generated "
        "digits.",
        [time_sampling],
    ),
    "checkpoints": (
        "Imported checkpoints, beside the library that each came from. The int8 rows' memory "
        "includes the conversion. The time for adapting includes the teacher, and embedding "
        "ImageNet's 1,000 class names.",
        [time_checkpoint_prediction, time_checkpoint_adaptation, time_import_and_export],
    ),
    "methods": (
        "Library calls on features. Rows that do not name amazon and webcam use generated "
        "features. `--method bnc` also runs `auto`, for the accuracy estimate.",
        [time_fit_and_adapt, time_many_classes, time_million_rows],
    ),
    "feature_commands": (
        "Commands on generated features. The scikit-learn scripts do the least that the job needs: "
        "they give no estimate, and adapt with one round of self-training.",
        [time_feature_commands],
    ),
    "other_commands": (
        "Where the baseline is `bnc embed`, the ratio shows what a command adds to embedding its "
        "images.",
        [
            time_simple_commands,
            time_class_names,
            time_teacher_commands,
            time_demo,
            time_fresh_clone,
        ],
    ),
    "gpu": (
        "On a CUDA GPU, beside a plain PyTorch loop on it or bnc on the CPU.",
        [time_gpu_embedding, time_gpu_prediction, time_gpu_checkpoint],
    ),
}
