"""The four standard screening views."""

from enum import StrEnum


class Side(StrEnum):
    """The laterality of a breast."""

    LEFT = "L"
    RIGHT = "R"


class Projection(StrEnum):
    """Craniocaudal or mediolateral oblique."""

    CC = "CC"
    MLO = "MLO"


class View(StrEnum):
    """A side and a projection. The members are in the model's input order."""

    L_CC = "L-CC"
    R_CC = "R-CC"
    L_MLO = "L-MLO"
    R_MLO = "R-MLO"

    @classmethod
    def from_parts(cls, side: Side, projection: Projection) -> View:
        """Return the view with this `side` and `projection`."""
        return cls(f"{side}-{projection}")

    @property
    def side(self) -> Side:
        """The laterality of the view."""
        return Side(self[0])

    @property
    def projection(self) -> Projection:
        """The projection of the view."""
        return Projection(self[2:])
