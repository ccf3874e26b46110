"""The main job from start to end: train on printed digits, and adapt to handwritten ones."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from bnc._utils.files import PathLike, atomic_write
from bnc._utils.logging import logger
from bnc.cli import options as o
from bnc.cli.formatting import format_adaptation
from bnc.errors import BncError

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_SIZE = 64
_PRINTED_STEP, _HANDWRITTEN_STEP = 6, 2


def run_demo(
    *,
    directory: Annotated[Path, o.declare_output("DIR", "Where to write.")] = Path("bnc-demo"),
    full: Annotated[
        bool, Option("--full", help="Use all 900 images, which takes twice as long.")
    ] = False,
    backbone: o.Backbone,
    runtime: o.RuntimeOptions,
) -> None:
    """Train on printed digits, and adapt to handwritten ones.

    \b
    bnc demo
    bnc demo -o digits --backbone dinov2-small
    """
    from bnc.model import TrainingRecord
    from bnc.pipeline import evaluation, training, transfer
    from bnc.serialization import save_model
    from bnc.web.paths import Invocation
    from bnc.web.report import write_report

    (printed, handwritten), config = write_digits(directory, full=full), runtime.config
    logger.info("Training on the printed digits in %s", printed)
    model, _ = training.train_on_data(printed, TrainingRecord(seed=0), backbone, config)
    save_model(model, directory / "printed.safetensors")

    logger.info("Adapting to the handwritten digits in %s, without their labels", handwritten)
    adapted, adaptation = transfer.adapt_to_data(model, handwritten, config)
    adapted_file, page = directory / "handwritten.safetensors", directory / "report.html"
    save_model(adapted, adapted_file)
    print(format_adaptation(adaptation))

    print("\nAccuracy on the handwritten digits, by the labels that adapting never saw:")
    before, after = (evaluation.score_data(x, handwritten, config) for x in (model, adapted))
    print(f"  before  {before:.1%}\n  after   {after:.1%}")
    write_report(adapted, handwritten, page, config, Invocation(adapted_file, [handwritten]))
    command = shlex.join(["bnc", "evaluate", str(adapted_file), str(handwritten)])
    print(f"\nOpen {page} in a browser, or try:\n  {command}")


def write_digits(directory: PathLike, *, full: bool = False) -> tuple[Path, Path]:
    """Write `printed/<digit>/*.png` and `handwritten/<digit>/*.png`, and return both roots.

    Unless `full`, it writes every sixth printed image of each digit, and every second handwritten.
    """
    printed, handwritten = Path(directory, "printed"), Path(directory, "handwritten")
    _write_tree(printed, _read_printed(), 1 if full else _PRINTED_STEP)
    _write_tree(handwritten, _read_handwritten(), 1 if full else _HANDWRITTEN_STEP)
    return printed, handwritten


def _write_tree(root: Path, digits: Iterator[tuple[int, Image]], step: int) -> None:
    by_digit = defaultdict(list)
    for index, (digit, image) in enumerate(digits):
        by_digit[digit].append((root / str(digit) / f"{index:03}.png", image))
    for file, image in (pair for pairs in by_digit.values() for pair in pairs[::step]):
        if not file.exists():
            with atomic_write(file) as temporary_path:
                image.save(temporary_path)
        elif not _has_pixels(file, image):
            raise BncError(f"will not replace {file}: it is not the demo's; choose another -o")


def _has_pixels(file: Path, image: Image) -> bool:
    from PIL import Image

    with suppress(OSError), Image.open(file) as existing:
        return existing.size == image.size and existing.tobytes() == image.tobytes()
    return False


def _read_printed() -> Iterator[tuple[int, Image]]:
    """Yield the tiles of `printed_digits.png`, from the top. Tile n shows the digit n % 10.

    Pillow drew each in white on black, centred, in a random font at a random size of 48 to 63
    pixels, and rotated it by up to 12 degrees. The fonts were those in matplotlib that have the ten
    digits: DejaVu Sans, Sans Mono and Serif, STIXGeneral, and BaKoMa's cmr10, cmss10, cmtt10 and
    cmb10.
    """
    from PIL import Image

    with Image.open(Path(__file__).with_name("printed_digits.png")) as sheet:
        for index, top in enumerate(range(0, sheet.height, _IMAGE_SIZE)):
            yield index % 10, sheet.crop((0, top, _IMAGE_SIZE, top + _IMAGE_SIZE))


def _read_handwritten() -> Iterator[tuple[int, Image]]:
    """Yield the first 600 of scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).

    A row is 8 by 8 ink counts up to 16, then the digit. Reading them from scikit-learn would add
    its import to the demo's time.
    """
    import numpy as np
    from PIL import Image

    for row in np.loadtxt(Path(__file__).with_name("handwritten_digits.csv.gz"), delimiter=","):
        image = Image.fromarray((row[:-1].reshape(8, 8) * 255 / 16).astype(np.uint8))
        yield int(row[-1]), image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC)
