"""The commands that write a model file."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from bnc._utils.logging import logger
from bnc.cli import options as o
from bnc.cli.formatting import format_adaptation, format_calibration, format_json
from bnc.errors import BncError
from bnc.estimation.wording import format_estimate
from bnc.methods import DEFAULT_METHOD


def run_train(
    source: Annotated[list[Path] | None, o.declare_argument("SOURCE...", o.LABELLED_HELP)] = None,
    *,
    output: o.ModelOutput,
    backbone: o.Backbone,
    labels: o.Labels = None,
    classes: o.Classes = None,
    method: Annotated[str, o.declare_method()] = DEFAULT_METHOD,
    target: Annotated[
        Path | None,
        Option(metavar="DATA", help="Unlabelled data to adapt to at once. cotrained needs it."),
    ] = None,
    names: o.Names = True,
    seed: o.Seed = 0,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Train a classifier on labelled images or features, or on names alone.

    \b
    bnc train photos/studio -o studio.safetensors
    bnc train scans -o scans.safetensors --labels classes.xlsx --exclude "*_mask.png"
    bnc train labels.csv -o studio.safetensors --backbone resnet50 --method bnc
    bnc train --classes classes.txt -o named.safetensors
    """
    from bnc.backbones import resolve_backbone
    from bnc.history import LabelHistory
    from bnc.inputs import read_classes
    from bnc.model import TrainingRecord
    from bnc.outputs.overwrite import check_output
    from bnc.pipeline import training, transfer, zero_shot
    from bnc.serialization import check_labels_kept, save_model

    check_output(output, "model")
    check_labels_kept(LabelHistory(), output)
    target_data = reading.apply_to(target) if target else None
    if source:
        model, adaptation = training.train_on_data(
            reading.apply_to(source),
            TrainingRecord(method=method, seed=seed, use_names=names),
            backbone,
            runtime.config,
            labels=labels,
            target=target_data,
            classes=classes,
        )
    elif not classes:
        raise BncError("give labelled data as SOURCE, or class names with --classes")
    elif labels or method != DEFAULT_METHOD or not names:
        raise BncError("--labels, --method and --no-names need a SOURCE to train on")
    else:
        model = zero_shot.import_names(read_classes(classes), resolve_backbone(backbone), seed)
        adaptation = None
        if target_data:
            model, adaptation = transfer.adapt_to_data(model, target_data, runtime.config)
    save_model(model, output)
    logger.info("Trained on %d classes. Wrote %s", len(model.classes), output)
    if adaptation:
        print(format_adaptation(adaptation))


def run_import(
    classifier: Annotated[
        str,
        o.declare_argument(
            "CLASSIFIER",
            "A .pth, .ckpt, .safetensors or .onnx file, a checkpoint's hub name or directory, "
            "or a table of predictions.",
        ),
    ],
    output: o.ModelOutput,
    classes: o.Classes = None,
    mixed: o.Mixed = False,
    names: o.Names = True,
    seed: o.Seed = 0,
    *,
    network: o.NetworkOptions,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Make a model of a classifier that you already have.

    \b
    bnc import microsoft/resnet-50 -o theirs.safetensors
    bnc import my-checkpoint -o theirs.safetensors --classes classes.txt
    bnc import my.pth -o MODEL --architecture resnet18 --image-size 224 --mean 0 --std 1
    bnc import my.onnx -o MODEL --mean 0.5 --std 0.5 --classes classes.txt
    bnc import their-predictions.csv -o theirs.safetensors
    """
    from bnc.backbones import DEFAULT_BACKBONE, resolve_backbone
    from bnc.backbones.checkpoint import read_checkpoint
    from bnc.history import LabelHistory
    from bnc.inputs import read_classes
    from bnc.inputs.predictions import is_table, read_predictions
    from bnc.model import TrainingRecord
    from bnc.outputs.overwrite import check_output
    from bnc.pipeline.importers import import_checkpoint, import_predictions
    from bnc.serialization import check_labels_kept, save_model

    check_output(output, "model")
    check_labels_kept(LabelHistory(), output)
    listed = read_classes(classes) if classes else None
    training = TrainingRecord(seed=seed, use_names=names)
    if is_table(classifier):
        if network != o.NetworkOptions():
            raise BncError("--architecture and preprocessing describe a network, and not a table")
        table = read_predictions(reading.apply_to(classifier), listed)
        backbone = resolve_backbone(DEFAULT_BACKBONE)
        model = import_predictions(
            table, listed, backbone, training, runtime.config, is_mixed=mixed
        )
    elif mixed:
        raise BncError("--mixed describes images: for a checkpoint, give it to `bnc adapt`")
    else:
        checkpoint = read_checkpoint(classifier, None, network.architecture, network.preprocessing)
        model = import_checkpoint(checkpoint, listed, training)
    save_model(model, output)
    logger.info("Imported %d classes. Wrote %s", len(model.classes), output)


def run_adapt(
    model: o.ModelFile,
    data: o.Data,
    output: o.ModelOutput,
    method: Annotated[
        str | None, o.declare_method("By default, the one the model was trained for.")
    ] = None,
    labels: o.Labels = None,
    unknown: Annotated[
        bool, Option("--unknown", help="Label images of no known class `unknown`.")
    ] = False,
    classes: o.Classes = None,
    class_prior: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table of label,share: roughly how common each class is."),
    ] = None,
    mixed: o.Mixed = False,
    seed: o.ModelSeed = None,
    as_json: o.Json = False,
    backbone: o.NewBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Adapt a model to unlabelled data, and estimate its accuracy.

    \b
    bnc adapt studio.safetensors photos/field -o field.safetensors
    bnc adapt studio.safetensors photos/field -o field.safetensors --labels labels.csv
    bnc adapt studio.safetensors photos/field -o field.safetensors --class-prior shares.csv
    bnc adapt studio.safetensors photos/field -o quick.safetensors --backbone dinov2-small
    """
    from bnc.outputs.overwrite import check_output
    from bnc.pipeline.transfer import adapt_to_data
    from bnc.serialization import load_model, save_model

    check_output(output, "model")
    _enable_huge_pages()
    adapted, result = adapt_to_data(
        load_model(model),
        reading.apply_to(data),
        runtime.config,
        method=method,
        labels=labels,
        unknown=unknown,
        classes=classes,
        backbone=backbone,
        class_prior=class_prior,
        mixed=mixed,
        seed=seed,
    )
    save_model(adapted, output)
    print(format_json(result.to_json()) if as_json else format_adaptation(result))
    logger.info("Wrote %s", output)


def run_calibrate(
    model: o.ModelFile,
    data: o.Data,
    output: o.ModelOutput,
    labels: o.Labels = None,
    min_recall: o.MinRecall = None,
    min_precision: o.MinPrecision = None,
    miss_cost: Annotated[
        list[str] | None,
        Option(metavar="CLASS=N", help="Missing that class costs as much as N false alarms."),
    ] = None,
    as_json: o.Json = False,
    backbone: o.MovedBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Set how readily a model predicts a class: for a recall, a precision or a cost.

    It uses --labels, or else the labels in DATA, less those that the model has learnt from.

    \b
    bnc calibrate line.safetensors labelled-cells --min-recall defective=0.9 -o safe.safetensors
    bnc calibrate line.safetensors labelled-cells --miss-cost defective=20 -o cheap.safetensors
    """
    from bnc.outputs.overwrite import check_output
    from bnc.pipeline.calibration import calibrate_data, select_objective
    from bnc.serialization import load_model, save_model

    objective = select_objective(*map(o.parse_class_values, (min_recall, min_precision, miss_cost)))
    check_output(output, "model")
    loaded, source = load_model(model, backbone), reading.apply_to(data)
    calibrated = calibrate_data(loaded, source, objective, runtime.config, labels)
    save_model(calibrated, output)
    point = calibrated.operating_point
    assert point
    print(format_json(point.to_json()) if as_json else format_calibration(point))
    logger.info("Wrote %s", output)


def run_review(
    model: o.ModelFile,
    data: o.Data,
    output: o.ModelOutput,
    labels: Annotated[
        Path | None,
        Option(metavar="FILE", help="The CSV to add labels to. By default, one beside the output."),
    ] = None,
    port: Annotated[
        int,
        Option(metavar="N", min=0, max=65535, show_default=False, help="By default, any free one."),
    ] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the address.")] = False,
    backbone: o.MovedBackbone = None,
    *,
    runtime: o.RuntimeOptions,
    reading: o.ReadOptions,
) -> None:
    """Label images in a browser, as the model learns from them.

    \b
    bnc review studio.safetensors photos/field -o field.safetensors
    bnc review studio.safetensors photos/field -o field.safetensors --labels labels.csv
    """
    from bnc.web import server

    estimate = server.run_review(
        model,
        reading.apply_to(data),
        output,
        runtime.config,
        labels_file=labels,
        backbone=backbone,
        port=port,
        open_browser=not no_browser,
    )
    print(f"Accuracy  {format_estimate(estimate)}")


def _enable_huge_pages() -> None:
    """Avoid the page faults that otherwise take a quarter of the time for batch norm statistics.

    It is PyTorch's setting for the whole process, so the library leaves it to its caller.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # PyTorch warns where Linux lacks it.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
