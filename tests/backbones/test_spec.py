"""The identity of a backbone, and its serialization."""

import ast
import json
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest

import bnc
from bnc._utils.arrays import normalize_rows
from bnc.backbones import (
    CATALOGUE,
    Backbone,
    infer_view_widths,
    relocate_backbone,
)
from bnc.backbones.onnx_runtime import get_cache_key
from bnc.errors import BncError


def test_preprocessing_is_part_of_the_key(tiny):
    other = replace(tiny, preprocessing=replace(tiny.preprocessing, interpolation="nearest"))
    assert other.key != tiny.key


def test_identity_round_trips_through_json(tiny):
    for backbone in [tiny, *(entry.backbone for entry in CATALOGUE.values())]:
        restored = Backbone.from_dict(json.loads(json.dumps(backbone.to_dict())))
        assert (restored, restored.key, restored.views) == (backbone, backbone.key, backbone.views)
    with pytest.raises(BncError, match="damaged"):
        Backbone.from_dict({"name": "x"})


def test_catalogue_cache_keys_are_stable():
    keys = [get_cache_key(entry.backbone, "int8") for entry in CATALOGUE.values()]
    assert keys == [
        "siglip-base-bcf68c462dbb2616-int8-v2-views-7423c33d",
        "dinov2-small-26c988309cd352d0-int8-v2-views-c18f323e",
        "resnet50-d5f736a31f8c778e-int8-v2.1-views-95292aed",
    ]


def test_views_change_the_cache_key_of_images_only():
    backbone = CATALOGUE["siglip-base"].backbone
    variants = [backbone, backbone.drop_views(), replace(backbone, views=backbone.views[:2])]
    assert len({get_cache_key(variant, "int8") for variant in variants}) == 3
    assert len({get_cache_key(variant, "text") for variant in variants}) == 1


@pytest.mark.parametrize("name", CATALOGUE)
def test_record_without_views_is_a_pooled_catalogue_backbone(name):
    backbone = CATALOGUE[name].backbone
    record = {key: value for key, value in backbone.to_dict().items() if key != "views"}
    pooled = Backbone.from_dict(record)
    assert backbone.view_widths[0] == CATALOGUE[name].feature_count
    assert (pooled, pooled.view_widths, pooled.to_dict()) == (backbone, (), record)
    assert pooled.restore_views().views == backbone.views
    assert relocate_backbone(pooled, name).to_dict() == record


@pytest.mark.parametrize("name", CATALOGUE)
def test_view_widths_are_inferred_only_from_equal_norms(name):
    widths, random = CATALOGUE[name].backbone.view_widths, np.random.default_rng(0)
    views = [normalize_rows(random.normal(size=(100, width))) for width in widths]
    features = np.hstack(views) * random.uniform(5, 50, (100, 1))
    for rows in (features, features[:1], features.astype("f2"), normalize_rows(features)):
        assert infer_view_widths(rows) == widths
    noise = random.normal(size=features.shape)
    for rows in (noise, views[0], features[:0], features[:, 1:], np.zeros_like(features)):
        assert infer_view_widths(rows) == ()


def test_package_has_no_import_cycles():
    directory, imports = Path(bnc.backbones.__file__).parent, {}
    for file in directory.rglob("*.py"):
        name = ".".join(file.relative_to(directory.parents[1]).with_suffix("").parts)
        nodes = [n for n in ast.walk(ast.parse(file.read_bytes())) if type(n) is ast.ImportFrom]
        imports[name.removesuffix(".__init__")] = {
            target for n in nodes for a in n.names for target in (n.module, f"{n.module}.{a.name}")
        }
    order = list(TopologicalSorter(imports).static_order())  # Raises on a cycle.
    assert "bnc.backbones.quantize_cnn" in order
    assert not [name for name in order if name.startswith("bnc.features")]
