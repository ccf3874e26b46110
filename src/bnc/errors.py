"""The exception for errors that the caller can correct."""


class BncError(ValueError):
    """Invalid input from the caller. The message is one line and names the cause."""


def check_seed(seed: int | None) -> None:
    """Validate an optional random seed.

    Args:
        seed: The seed.

    Raises:
        BncError: If it is not an unsigned 32-bit integer.
    """
    if seed is not None and not 0 <= seed < 2**32:
        raise BncError(f"the seed must be from 0 to {2**32 - 1}, got {seed}")


def check_fraction(name: str, value: float | None) -> None:
    """Validate an optional parameter that is a probability or a proportion.

    Args:
        name: The parameter's name, for the message.
        value: Its value.

    Raises:
        BncError: If `value` is outside [0, 1].
    """
    if value is not None and not 0 <= value <= 1:
        raise BncError(f"{name} must be in [0, 1], such as 0.9, got {value}")
