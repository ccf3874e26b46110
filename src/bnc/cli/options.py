"""Arguments and options that several commands share."""

from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option
from typer.models import ArgumentInfo, OptionInfo

from bnc.errors import BncError
from bnc.methods import METHOD_NAMES

if TYPE_CHECKING:
    from bnc import backbones, inputs
    from bnc.backbones.preprocessing import PreprocessingOptions


def declare_argument(metavar: str, text: str) -> ArgumentInfo:
    """Declare a positional argument."""
    return Argument(metavar=metavar, help=text, hidden=True)


def declare_output(metavar: str, text: str) -> OptionInfo:
    """Declare `--output`."""
    return Option("--output", "-o", metavar=metavar, help=text)


def declare_method(default_text: str = "") -> OptionInfo:
    """Declare `--method`."""
    text = f"One of {', '.join(METHOD_NAMES)}. {default_text}"
    return Option(metavar="NAME", help=text.strip(), autocompletion=lambda: list(METHOD_NAMES))


def check_not_input(output: Path | None, *paths: Path) -> None:
    """Refuse to replace a file that the command reads."""
    if output and output.exists() and any(x.exists() and output.samefile(x) for x in paths):
        raise BncError(f"{output} is also an input: write the result somewhere else")


def parse_class_values(items: list[str] | None) -> dict[str, float]:
    """Parse options of the form CLASS=NUMBER. The class name may itself contain "="."""
    values: dict[str, float] = {}
    for item in items or ():
        name, _, number = item.rpartition("=")
        if name in values:
            raise BncError(f"the class {name} is given twice in one option")
        try:
            values[name] = float(number if name else "")
        except ValueError:
            raise BncError(f"expected CLASS=NUMBER, such as defective=0.9, got {item!r}") from None
    return values


# These three import NumPy, so they are deferred.
def _get_default_backbone() -> str:
    from bnc.backbones import DEFAULT_BACKBONE

    return DEFAULT_BACKBONE


def _list_backbones() -> list[str]:
    from bnc.backbones import CATALOGUE

    return list(CATALOGUE)


def _list_precisions() -> list[str]:
    from bnc.backbones import PRECISIONS

    return list(PRECISIONS)


LABELLED_HELP = "Class directories, or a list, table or features with labels."
ModelFile = Annotated[
    Path, declare_argument("MODEL", "A file from `bnc train`, `import` or `adapt`.")
]
Data = Annotated[
    list[Path], declare_argument("DATA...", "Directories, images, a list, a table or features.")
]
ModelOutput = Annotated[Path, declare_output("FILE", "The model file to write.")]
Backbone = Annotated[
    str,
    Option(
        default_factory=_get_default_backbone,
        show_default=False,
        metavar="NAME",
        help="A name from `bnc backbones` (the default is its first), a timm name, or a directory.",
        autocompletion=_list_backbones,
    ),
]
NewBackbone = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="What the result runs on; by default, the model's own. Or its weights' new path.",
        autocompletion=_list_backbones,
    ),
]
MovedBackbone = Annotated[
    Path | None, Option(metavar="PATH", help="The new path of the model's weights.")
]
Labels = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="A table of path,label. May repeat: later ones correct earlier."),
]
MinRecall = Annotated[
    list[str] | None,
    Option(metavar="CLASS=X", help="The fraction of that class's images that must be found."),
]
MinPrecision = Annotated[
    list[str] | None,
    Option(metavar="CLASS=X", help="The fraction of that class's predictions that must be right."),
]
Classes = Annotated[
    Path | None,
    Option(metavar="FILE", help="A class name per line, or a table with label and description."),
]
Mixed = Annotated[
    bool,
    Option("--mixed", help="The classes are about equally common: the uniform class prior."),
]
Names = Annotated[
    bool,
    Option(help="With --no-names, the model never reads the class names: for ones that mislead."),
]
Seed = Annotated[int, Option(metavar="N", help="The same seed gives the same model.")]
ModelSeed = Annotated[int | None, Option(metavar="N", help="By default, the model's.")]
Precision = Annotated[
    str,
    Option(
        metavar="NAME",
        help="auto is half on a GPU, and int8 on a CPU, where an imported checkpoint stays in "
        "fp32. fp32 is the slower reference.",
        autocompletion=_list_precisions,
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on this Ray cluster, or `local`; -o is then a directory."),
]


@dataclass(frozen=True)
class RuntimeOptions:
    """The options of every command that runs a backbone."""

    precision: Precision = "auto"
    device: Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or mps.")] = "auto"

    @property
    def config(self) -> backbones.RuntimeConfig:
        """The options as the library takes them."""
        from bnc.backbones import RuntimeConfig

        return RuntimeConfig(self.precision, self.device)


@dataclass(frozen=True)
class NetworkOptions:
    """The options that describe an imported network."""

    architecture: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Of a .pth, .ckpt or the like: a timm name, or torchvision/NAME."
        ),
    ] = None
    image_size: Annotated[
        int | None,
        Option(metavar="N", help="Resize to N by N; with --crop-size, the shorter side to N."),
    ] = None
    crop_size: Annotated[int | None, Option(metavar="N", help="Crop the centre, N by N.")] = None
    mean: Annotated[
        str | None, Option(metavar="X[,Y,Z]", help="Subtract this from pixels in [0, 1].")
    ] = None
    std: Annotated[
        str | None, Option(metavar="X[,Y,Z]", help="Then divide by this; 1/255 gives [0, 255].")
    ] = None
    interpolation: Annotated[
        str | None,
        Option(metavar="NAME", help="Such as bicubic. Where none is recorded, bilinear."),
    ] = None

    @property
    def preprocessing(self) -> PreprocessingOptions:
        """The preprocessing options as the library takes them."""
        from bnc.backbones.preprocessing import PreprocessingOptions

        mean, std = _parse_numbers("--mean", self.mean), _parse_numbers("--std", self.std)
        return PreprocessingOptions(self.image_size, self.crop_size, mean, std, self.interpolation)


def _parse_numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(Fraction(x)) for x in text.strip("[]()").split(",")]
    except (ArithmeticError, ValueError) as error:
        raise BncError(f"{option} takes numbers separated by commas, got {text!r}") from error


@dataclass(frozen=True)
class ReadOptions:
    """The options of every command that reads data."""

    path_column: Annotated[
        str | None, Option(metavar="NAME", help="The column of images: its name, or number from 1.")
    ] = None
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="The column of labels: its name, or number from 1.")
    ] = None
    exclude: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Leave out files or directories, such as '*.png'. May repeat."),
    ] = None
    class_level: Annotated[
        int | None,
        Option(metavar="N", help="The directory level of the classes, from 1; -1 is the last."),
    ] = None

    def apply_to(self, source: inputs.DataSource) -> inputs.Data:
        """Attach the options to a data source."""
        from bnc.inputs import Data

        return Data(source, **{name: x for name, x in asdict(self).items() if x is not None})

    def format_arguments(self) -> list[str]:
        """Return the options as command-line arguments."""
        return [
            f"--{name.replace('_', '-')}={value}"
            for name, given in asdict(self).items()
            for value in (given if isinstance(given, list) else [given])
            if value is not None
        ]
