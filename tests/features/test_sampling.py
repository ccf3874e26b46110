import numpy as np
import pytest

from bnc.errors import BncError
from bnc.features import FeatureSet
from bnc.features.sampling import SamplingPlan, compute_sample_order
from bnc.inputs.dataset import Dataset


def make_weekly_paths(root, numbers):
    """Repeat the same file names in each week's directory."""
    return [f"{root}week{week}/IMG_{n}.jpg" for week in numbers for n in range(1000)]


def draw_sample(paths, seed=0):
    return {paths[row] for row in compute_sample_order(paths, seed)[:1000]}


def test_order_depends_on_the_seed_and_not_on_the_common_directory():
    order = compute_sample_order(make_weekly_paths("", range(5)), 0)
    for root in "/mnt/elsewhere/", "C:\\photos\\":
        assert (compute_sample_order(make_weekly_paths(root, range(5)), 0) == order).all()
    assert (
        len(
            draw_sample(make_weekly_paths("", range(5)), seed=1)
            & draw_sample(make_weekly_paths("", range(5)))
        )
        < 250
    )


def test_growing_directory_changes_the_sample_only_by_new_images():
    earlier, later = (
        draw_sample(make_weekly_paths("field/", numbers)) for numbers in (range(1, 10), range(10))
    )
    assert all("week0/" in path for path in later - earlier)
    assert 70 < len(later - earlier) < 130


def test_images_with_the_same_name_are_drawn_independently():
    names = {path.partition("/")[2] for path in draw_sample(make_weekly_paths("", range(10)))}
    assert len(names) > 600  # 651 are expected, and drawing them together would give 100.


def test_undecodable_names_are_sampled_uniformly():
    paths = [f"caf\udce9/\udcff{number}.jpg" for number in range(5000)]
    assert 150 < len(draw_sample(paths) & set(paths[:1000])) < 250


def embed_numbers(sample, is_readable=lambda number: True, by_row=None):
    """Use each image's number as its only feature."""
    seen = []

    def embed_dataset(dataset):
        seen.extend(numbers := list(map(int, dataset.images)))
        indices = np.flatnonzero(list(map(is_readable, numbers)))
        paths = [dataset.paths[index] for index in indices]
        return FeatureSet(paths, np.array(numbers)[indices, None], indices)

    rows = sample.embed_sample(embed_dataset)
    return rows, rows.reindex(by_row or {}), seen


def make_numbered_dataset(count):
    paths = list(map(str, range(count)))
    return Dataset(paths, np.arange(count), paths)


def test_required_rows_follow_the_sample_and_keep_their_values():
    values = {row: -row for row in [*range(0, 1000, 50), 1000, 1001]}
    sample = SamplingPlan(
        make_numbered_dataset(1002), 100, 0, appended_count=2, required_rows=list(values)
    )
    rows, by_row, seen = embed_numbers(sample, lambda number: number != 1000, values)
    assert rows.paths[: rows.sample_count] == sample.select_sample().paths
    assert (rows.sample_count, rows.unsampled_count) == (100, 900)
    assert sorted(seen) == sorted({*map(int, sample.select_sample().paths), *values})
    assert len(by_row) == 21
    assert all(rows.features[row] == rows.labels[row] == -value for row, value in by_row.items())


def test_unreadable_images_are_replaced():
    rows, _, seen = embed_numbers(
        SamplingPlan(make_numbered_dataset(5000), 100, 0), lambda number: number % 10 == 0
    )
    assert 90 <= rows.sample_count < 200
    assert len(seen) == len(set(seen)) == 5000 - rows.unsampled_count
    rows, _, _ = embed_numbers(
        SamplingPlan(make_numbered_dataset(5000), 100, 0, min_readable=300),
        lambda number: number % 50 > 0,
    )
    assert 300 <= rows.sample_count < 320
    with pytest.raises(BncError, match="none of the 5000 images could be read"):
        embed_numbers(SamplingPlan(make_numbered_dataset(5000), 100, 0), lambda number: False)
