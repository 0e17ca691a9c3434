"""Annotations that declare the valid range of a constructor argument. Config values are validated against them."""

from typing import Annotated

from pydantic import Field

Fraction = Annotated[float, Field(ge=0, le=1)]
