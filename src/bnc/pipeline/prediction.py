"""Label every row of some data, in this process or on Ray."""

from functools import partial

from bnc import inputs
from bnc._utils.files import PathLike, check_writable_directory
from bnc.backbones import RuntimeConfig
from bnc.errors import BncError, check_fraction
from bnc.inputs import Dataset, DataSource
from bnc.model import Model
from bnc.outputs import directories, tables


def read_unlabelled(model: Model, data: DataSource) -> tuple[Model, Dataset]:
    """List the rows to predict.

    Args:
        model: The model whose feature columns to expect.
        data: The data. Its own labels are not read.

    Returns:
        The model, without any views that the rows lack, and the rows.
    """
    dataset = inputs.read(inputs.set_feature_columns(data, model.feature_columns), labelled=False)
    return model.match_views(dataset), dataset


def write_predictions(
    model: Model,
    data: DataSource,
    path: PathLike | None,
    runtime: RuntimeConfig,
    *,
    top_k: int = 1,
    min_confidence: float | None = None,
    sort_into: PathLike | None = None,
    copy: bool = False,
    ray: str | None = None,
) -> None:
    """Write a table with a row of predictions for each row of some data.

    Args:
        model: The model.
        data: The data.
        path: The table, a directory for shards with `ray`, or None for standard output.
        runtime: The backbone's precision and device.
        top_k: The number of classes in each row.
        min_confidence: If given, the threshold of a column `accepted`.
        sort_into: A directory in which to link each image under its label.
        copy: Whether `sort_into` gets copies in place of links.
        ray: The address of a Ray cluster, or "local".

    Raises:
        BncError: If the arguments conflict, no image is readable or `path` cannot be written.
    """
    check_fraction("min_confidence", min_confidence)
    directories.check_destination(path, "predictions", ray)
    (model, dataset), labels = read_unlabelled(model, data), model.output_labels
    if sort_into:
        if ray:
            raise BncError("a run on Ray does not sort images: leave out --sort-into or --ray")
        check_writable_directory(sort_into)
    elif copy:
        raise BncError("--copy requires --sort-into")
    if ray and path:
        from bnc.features.distributed import write_prediction_shards

        arguments = model.align_dataset(dataset), model.backbone, model.head, labels.tolist()
        write_prediction_shards(
            *arguments, ray, path, runtime, top_k=top_k, min_confidence=min_confidence
        )
        return
    target = model.embed(dataset, runtime)
    target.check_not_empty()
    if sort_into:
        predictions = target.expand_rows(labels[model.head.predict(target.features)], None)
        files = dataset.images or dataset.paths
        directories.sort_into_directories(sort_into, files, predictions, copy=copy)
    # Computed one slice at a time, because all rows by all classes may not fit in memory.
    probabilities = partial(target.compute_probabilities, model.head)
    tables.write_predictions(
        path, dataset.paths, probabilities, labels, top_k=top_k, min_confidence=min_confidence
    )
