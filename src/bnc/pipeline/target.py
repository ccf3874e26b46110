"""Read, sample and embed the data that a model is adapted to or checked on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from bnc._utils.arrays import sample_adaptation_indices
from bnc._utils.logging import logger
from bnc.backbones import RuntimeConfig
from bnc.features import FeatureSet
from bnc.features.sampling import SamplingPlan
from bnc.inputs import (
    Dataset,
    DataSource,
    Label,
    LabelledDataset,
    LabelSource,
    attach_labels,
    set_feature_columns,
)
from bnc.methods import DEFAULT_METHOD, get_method
from bnc.model import Model


def read_target(
    model: Model, data: DataSource, labels: LabelSource | None = None
) -> LabelledDataset:
    """List the rows of some data and match labels to them, without opening an image.

    Args:
        model: The model whose feature columns to expect.
        data: The data. Its own labels are not read.
        labels: Labels of some rows, or of images elsewhere.

    Returns:
        The rows and their labels.
    """
    return attach_labels(set_feature_columns(data, model.feature_columns), labels)


def sample_target(
    model: Model, labelled: LabelledDataset, *, method: str = DEFAULT_METHOD, min_size: int = 0
) -> SamplingPlan:
    """Choose the images to embed: a random sample, and those that have or had labels.

    Args:
        model: The model, whose seed fixes the sample.
        labelled: The rows and their labels. Of the rows that have labels in the dataset itself,
            at most as many are added as the sample has.
        method: The method that the sample is for.
        min_size: The minimum number of readable images in the sample.

    Returns:
        The plan.
    """
    dataset, row_count = labelled.dataset, labelled.appended.start
    size = compute_sample_size(row_count, len(model.classes), method)
    plan = SamplingPlan(
        dataset, size, model.training.seed, len(labelled.appended), min_readable=min_size
    )
    if plan.is_exhaustive or not dataset.images:
        return plan
    if (learnt := model.seen_labels.find_files(dataset.images[:row_count])) is None:
        logger.info(
            "Using every image, since only features can tell which the model has labels for"
        )
        return replace(plan, size=row_count)
    required = [*labelled.labels, *learnt]
    if dataset.labels is not None:
        has_label = dataset.labels.astype(str) != ""
        required += plan.order[has_label[plan.order]][:size].tolist()
    return replace(plan, required_rows=sorted(set(required)))


def embed_target(
    model: Model, plan: SamplingPlan, labels: Mapping[int, Label], runtime: RuntimeConfig
) -> tuple[FeatureSet, dict[int, int]]:
    """Embed a sample.

    Args:
        model: The model whose backbone and classes to use.
        plan: The rows to embed.
        labels: Labels by row of the plan's dataset.
        runtime: The backbone's precision and device.

    Returns:
        The readable rows, and the class index or `UNKNOWN_INDEX` of the labelled ones, by row.
    """
    target = plan.embed_sample(partial(model.embed, runtime=runtime))
    class_indices = model.find_class_indices(list(labels.values())).tolist()
    return target, target.reindex(dict(zip(labels, class_indices, strict=True)))


def compute_sample_size(row_count: int, class_count: int, method: str) -> int:
    """Compute how many rows a method needs.

    Args:
        row_count: The number of rows in the data.
        class_count: The number of classes.
        method: The method's name. One that trains its own head counts epochs over every row.

    Returns:
        At most `row_count`.
    """
    if not get_method(method).uses_statistics:
        return row_count
    return len(sample_adaptation_indices(row_count, class_count, seed=0))


def drop_unusable_labels(dataset: Dataset, model: Model) -> Dataset:
    """Drop a dataset's labels if none is a class, as with directories named after dates.

    Args:
        dataset: The data.
        model: The model whose classes to compare with.

    Returns:
        `dataset`, with or without its labels.
    """
    if dataset.labels is not None and (model.find_class_indices(dataset.labels) >= 0).any():
        return dataset
    return replace(dataset, labels=None)
