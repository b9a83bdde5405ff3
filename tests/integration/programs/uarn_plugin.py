"""A plug-in that extends UARN's settings."""

from trainables.method import Method
from trainables.uarn.method import Uarn, UarnSettings


class ExtendedSettings(UarnSettings):
    gain: float = 2
    tau = 0.7
    mode: str = "A"
    transform = "scale"


class Entropy(Uarn, Method[ExtendedSettings]):
    pass
