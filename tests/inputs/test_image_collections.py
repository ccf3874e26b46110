"""Every container of images gives the same pixels, labels and class names."""

import io
import pickle
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils import data as torch_data
from torchvision import transforms
from torchvision.datasets import FakeData, ImageFolder

import bnc
from bnc.errors import BncError
from bnc.inputs import Data, read
from bnc.inputs.images import open_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), np.uint8)
TARGETS, NAMES = [0, 0, 0, 1, 1, 1], ["cat", "dog"]
LABELS = [NAMES[target] for target in TARGETS]
NORMALIZE = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])


def encode_png(array):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def load_pixels(dataset):
    return np.stack([np.asarray(open_image(image)) for image in dataset.images])


class PairDataset(torch_data.Dataset):
    classes = NAMES
    read_count = 0

    def __len__(self):
        return len(PIXELS)

    def __getitem__(self, index):
        self.read_count += 1
        return transforms.ToTensor()(PIXELS[index]), torch.tensor(TARGETS[index])


class RecordStream(torch_data.IterableDataset):
    def __iter__(self):
        return ({"id": 1, "image": x, "label": y} for x, y in zip(PIXELS, LABELS, strict=True))


def build_image_folder():
    for index, (array, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        Path("tree", label).mkdir(parents=True, exist_ok=True)
        Path("tree", label, f"{index}.png").write_bytes(encode_png(array))
    return ImageFolder("tree", transform=NORMALIZE)


def build_hugging_face(targets=TARGETS):
    features = {"label": datasets.ClassLabel(names=NAMES), "scan": datasets.Image()}
    columns = {"label": targets, "scan": list(map(encode_png, PIXELS))}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def write_shards():
    Path("data").mkdir()
    for index in range(2):
        shard = build_hugging_face().shard(2, index)
        shard.to_parquet(f"data/train-0000{index}-of-00002.parquet", batch_size=2)
    return "data"


UNLABELLED = {
    "batch": lambda: PIXELS,
    "list of arrays": lambda: list(PIXELS),
    "floats in [0, 1]": lambda: PIXELS / 255,
    "floats in [0, 255]": lambda: PIXELS.astype("f4"),
    "int64": lambda: PIXELS.astype(int),
    "channels first": lambda: torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255,
    "bytes": lambda: list(map(encode_png, PIXELS)),
    "series": lambda: pd.Series(map(encode_png, PIXELS), range(10, 16)),
    "generator": lambda: (array for array in PIXELS),
    "npy": lambda: np.save("x.npy", PIXELS) or "x.npy",
    "Hugging Face column": lambda: build_hugging_face()["scan"],
    "Hugging Face images": lambda: build_hugging_face().select_columns("scan"),
}
LABELLED = {
    "pairs": lambda: list(zip(PIXELS, LABELS, strict=True)),
    "npz": lambda: np.savez("x.npz", X=PIXELS, y=LABELS) or "x.npz",
    "frame": lambda: pd.DataFrame({"image": list(PIXELS), "label": LABELS}),
    "ImageFolder": build_image_folder,
    "Dataset": PairDataset,
    "IterableDataset": RecordStream,
    "Hugging Face": build_hugging_face,
    "Hugging Face files": lambda: datasets.Dataset.from_dict(
        {"image": [path for path, _ in build_image_folder().samples], "label": LABELS}
    ).cast_column("image", datasets.Image()),
    "Hugging Face transform": lambda: build_hugging_face().with_transform(lambda _: 1 / 0),
    "Hugging Face stream": lambda: build_hugging_face().to_iterable_dataset(),
    "shards": write_shards,
    "list of shards": lambda: sorted(Path(write_shards()).iterdir()),
}


@pytest.mark.parametrize("kind", UNLABELLED | LABELLED)
def test_every_container_gives_the_same_pixels(kind):
    dataset = read((UNLABELLED | LABELLED)[kind](), labelled=kind in LABELLED)
    np.testing.assert_array_equal(load_pixels(dataset), PIXELS)
    assert len(set(dataset.paths)) == len(PIXELS)
    assert kind in UNLABELLED or dataset.labels.tolist() == LABELS


def test_one_image_is_one_row():
    for image in PIXELS[0], encode_png(PIXELS[0]), torch.tensor(PIXELS[0]).permute(2, 0, 1):
        np.testing.assert_array_equal(load_pixels(read(image, labelled=False)), PIXELS[:1])


def test_grey_batch_and_deep_images_are_read():
    grey = PIXELS[..., 0]
    for batch in grey, grey[..., None], grey.astype(np.uint16) * 257:
        np.testing.assert_array_equal(load_pixels(read(batch, labelled=False))[..., 2], grey)


def test_subsets_keep_their_order_and_class_names():
    subsets = [torch_data.Subset(x, [4, 1]) for x in (build_image_folder(), PairDataset())]
    for subset in *subsets, build_hugging_face().select([4, 1]):
        dataset = read(subset, labelled=True)
        np.testing.assert_array_equal(load_pixels(dataset), PIXELS[[4, 1]])
        assert dataset.labels.tolist() == ["dog", "cat"]


def test_torchvision_transform_is_bypassed_without_changing_the_dataset():
    source = FakeData(2, (3, 8, 8), transform=NORMALIZE)
    expected = [np.asarray(image) for image, _ in (FakeData(2, (3, 8, 8))[i] for i in range(2))]
    np.testing.assert_array_equal(load_pixels(read(source, labelled=False)), expected)
    assert source.transform is NORMALIZE


def test_class_label_minus_one_is_no_label():
    dataset = read(build_hugging_face([0, -1, -1, -1, -1, 1]), labelled=True)
    assert (dataset.paths, dataset.labels.tolist()) == (["0", "5"], NAMES)


def test_several_image_columns_require_path_column():
    source = build_hugging_face().map(lambda row: {"mask": row["scan"].convert("L")})
    with pytest.raises(BncError, match=r"'scan', 'mask'.*--path-column"):
        read(source, labelled=False)
    dataset = read(Data(source, path_column="scan"), labelled=False)
    np.testing.assert_array_equal(load_pixels(dataset), PIXELS)


def test_reading_fetches_no_more_than_the_first_item():
    source = PairDataset()
    read(source, labelled=False)
    assert source.read_count == 1


def test_stream_is_not_held_in_memory():
    class LargeStream(torch_data.IterableDataset):
        def __iter__(self):
            return (bytes(1 << 20) for _ in range(20))

    tracemalloc.start()
    try:
        assert len(read(LargeStream(), labelled=False).images) == 20
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_pickled_image_excludes_its_container():
    content = pickle.dumps(read(np.tile(PIXELS, (99, 1, 1, 1)), labelled=False).images[1])
    assert len(content) < PIXELS.nbytes
    np.testing.assert_array_equal(open_image(pickle.loads(content)), PIXELS[1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PIXELS[:3, ..., 0], "one image or several"),
        (lambda: [NORMALIZE(PIXELS[0])], "before any normalization"),
        (lambda: torch_data.DataLoader(PairDataset()), "pass its dataset"),
        (lambda: torch_data.TensorDataset(torch.ones(3, 9)), "hold no image"),
        (lambda: datasets.DatasetDict(train=build_hugging_face()), "pass one of 'train'"),
        (lambda: Path(write_shards(), "test-00000-of-00001.parquet").touch() or "data", "splits"),
    ],
)
def test_invalid_collection_raises_with_remedy(build, message):
    with pytest.raises(BncError, match=message):
        load_pixels(read(build(), labelled=False))


def test_cache_is_keyed_by_content(tiny_backbone, network_inputs):
    def embed(source):
        return bnc.embed(source, backbone=tiny_backbone).features

    expected = embed(build_image_folder())
    np.testing.assert_array_equal(embed(PIXELS), expected)
    network_inputs.clear()
    for source in (
        build_hugging_face(),
        write_shards(),
        list(map(encode_png, PIXELS)),
        PairDataset(),
    ):
        np.testing.assert_array_equal(embed(source), expected)
    assert not network_inputs


def test_classifier_takes_a_dataset_in_every_method(tiny_backbone, caplog):
    source = build_hugging_face()
    model = bnc.Classifier(backbone=tiny_backbone).fit(source)
    assert model.classes_.tolist() == NAMES
    assert model.adapt(PIXELS, labels={0: "cat", 5: "dog"}).score(source) > 0.5
    model.report(source, "report.html")
    assert "data:image/webp" in Path("report.html").read_text()
    assert len(model.suggest(PairDataset(), 2)) == 2
    model.write_predictions([b"damaged", encode_png(PIXELS[0])], "out.csv")
    assert pd.read_csv("out.csv")["label"].isna().tolist() == [True, False]
    assert "cannot read image 0" in caplog.text
