"""Transformer graphs built from weights. test_onnx_runtime.py covers the image towers."""

import numpy as np
import pytest
import torch
import transformers

from bnc.backbones.onnx_session import create_session
from bnc.backbones.quantize_vit import _resize_bicubic, build_text_graph


@pytest.mark.parametrize(("old", "new"), [(37, (16, 16)), (4, (9, 6)), (5, (5, 5))])
def test_position_interpolation_matches_pytorch(old, new):
    grid = np.random.default_rng(0).normal(size=(old, old, 8)).astype("f")
    expected = torch.tensor(grid).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(expected, new, mode="bicubic")[0].permute(1, 2, 0)
    np.testing.assert_allclose(_resize_bicubic(grid, *new), expected, atol=1e-5)


def test_text_graph_matches_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config=sizes | {"num_hidden_layers": 4, "vocab_size": 50},
        vision_config=sizes | {"num_hidden_layers": 1},
    )
    model = transformers.SiglipModel(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.02)
    model.save_pretrained(tmp_path)
    tokens = torch.randint(50, (5, 64))
    session = create_session(build_text_graph(tmp_path), 1)
    actual = np.concatenate([session.run(None, {"tokens": row})[0] for row in tokens.numpy()])
    expected = model.text_model(tokens).pooler_output.numpy()
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)
