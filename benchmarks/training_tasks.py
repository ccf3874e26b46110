"""Further tasks to fit `auto` on: variants of the image shifts, and shifts with no backbone."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

from benchmarks.shifts import Task
from bnc.methods.base import SourceData
from bnc.statistics import SHIFT_SCALE


def derive_class_subsets(task: Task) -> Iterator[Task]:
    """Yield tasks of two or three similar classes. In every other one, one class dominates.

    Inspection and screening jobs are like these, and whole data sets seldom are.
    """
    rng, class_count = np.random.default_rng(0), task.source.class_count
    sizes = (np.bincount(y, minlength=class_count) for y in (task.source.labels, task.labels))
    large_classes = np.flatnonzero(np.minimum(*sizes) >= 12)
    similarities = task.model.source.compute_logits(task.model.source.class_means)
    for count, is_skewed in product((2, 3), (True, False)):
        if len(large_classes) < count or (class_count == count and not is_skewed):
            continue
        ranking = np.argsort(-similarities[rng.choice(large_classes), large_classes])
        classes = large_classes[ranking[:count]]
        if not is_skewed:
            yield task.select_classes(classes)
            continue
        skewed = task.select_classes(classes, _sample_skewed(task.source.labels, classes, rng))
        rows = _sample_skewed(skewed.labels, np.arange(count), rng)
        name = f"{skewed.name}, skewed"
        yield replace(skewed, name=name, features=skewed.features[rows], labels=skewed.labels[rows])


def derive_mild_shifts(task: Task) -> Iterator[Task]:
    """If `task` has no shift, translate its target along directions in which its source varies.

    The source classifier is still near optimal there, so adapting has much to lose.
    """
    task = task.drop_views()
    statistics, rng = task.model.source, np.random.default_rng(0)
    inputs = statistics.prepare_inputs(task.features)
    if statistics.measure_shift(inputs) > SHIFT_SCALE:
        return
    source_inputs = statistics.prepare_inputs(task.source.features)
    residuals = source_inputs - statistics.class_means[task.source.labels]
    for size, count in product((0.05, 0.15, 0.5), (len(inputs), len(inputs) // 2)):
        offset = rng.normal(size=len(residuals)) @ residuals
        offset *= np.sqrt(size * statistics.variance) / np.linalg.norm(offset)
        rows = rng.permutation(len(inputs))[:count]
        name, features = f"{task.name}, {count} moved by {size}", inputs[rows] + offset
        yield replace(task, name=name, features=features.astype("f4"), labels=task.labels[rows])


def generate_synthetic_tasks() -> Iterator[Task]:
    """Yield Gaussian and raw-pixel shifts, with class counts and sizes that the images lack."""
    for class_count in 2, 5, 20, 100:
        for separation, shift in (5, 0), (5, 0.5), (8, 1), (11, 1.5), (11, 2.5):
            yield _generate_gaussian_task(class_count, separation, shift)
    digits, rng = load_digits(), np.random.default_rng(1)
    source, images = SourceData(digits.data[900:], digits.target[900:], 10), digits.images[:900]
    # The names seed the scenarios, so renaming a task changes the fit.
    for name, pixels in {
        "blurred": ndimage.gaussian_filter(images, (0, 1, 1)),
        "turned": ndimage.rotate(images, 15, (1, 2), reshape=False, order=1),
        "stained": 0.5 * images + rng.uniform(0, 8, (8, 8)),
    }.items():
        yield Task(
            f"pixels, {name}", source, pixels.reshape(-1, 64).astype("f4"), digits.target[:900]
        )


def _generate_gaussian_task(class_count: int, separation: int, shift: float) -> Task:
    """The shift contracts the class means, and translates them all towards some of the classes."""
    rng, feature_count = np.random.default_rng([class_count, separation]), 128
    means = rng.normal(size=(class_count, feature_count)) * separation / np.sqrt(2 * feature_count)
    offset = rng.normal(size=class_count) @ means / np.sqrt(class_count)
    offset += rng.normal(size=feature_count) * separation / np.sqrt(feature_count)
    labels = np.arange(max(300, 10 * class_count)) % class_count
    source, target = rng.normal(size=(2, len(labels), feature_count)).astype("f4")
    source += means[labels]
    target += (1 - 0.3 * shift) * means[labels] + shift * offset
    name = f"{class_count} Gaussians, shift {shift}"
    return Task(name, SourceData(source, labels, class_count), target, labels)


def _sample_skewed(labels: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keep every row of the first class, and about a sixth as many of each other."""
    first, *others = (np.flatnonzero(labels == index) for index in classes)
    count = max(6, len(first) // 6)
    return np.concatenate([first, *(rng.permutation(rows)[:count] for rows in others)])
