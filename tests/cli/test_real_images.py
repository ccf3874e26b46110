"""The main job on Office-31, with real weights on the default CPU path."""

import json
from pathlib import Path


def test_dslr_to_webcam(bnc, real_data):
    for domain in "dslr", "webcam":
        Path(domain).symlink_to(real_data / "office31" / domain)
    bnc("train dslr -o dslr.safetensors --backbone resnet50")
    adapted = json.loads(bnc("adapt dslr.safetensors webcam -o webcam.safetensors --json").out)
    before, after = (
        json.loads(bnc(f"evaluate {model}.safetensors webcam --json").out)
        for model in ("dslr", "webcam")
    )
    assert after["n"] == 795
    assert after["accuracy"] >= max(0.95, before["accuracy"] - 0.01)
    assert abs(adapted["estimated_accuracy"] - after["accuracy"]) < 0.1

    bnc("predict webcam.safetensors webcam -o predictions.csv")
    rows = [line.split(",") for line in Path("predictions.csv").read_text().splitlines()[1:]]
    assert (
        sum(Path(path).parent.name == label for path, label, _ in rows) / 795 == after["accuracy"]
    )
