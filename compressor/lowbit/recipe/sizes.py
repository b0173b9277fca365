"""Sizes as people write them."""

import re
from typing import Annotated

from pydantic import ByteSize, Field, TypeAdapter


class _Size(ByteSize):
    byte_string_pattern = rf"{ByteSize.byte_string_pattern}\s*$"  # pydantic's own would read 2,5GB as 2 bytes
    byte_string_re = re.compile(byte_string_pattern)
    byte_sizes = ByteSize.byte_sizes | {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def byte_size(size: object) -> int:
    """Bytes, from a number or from text such as `500MB` or `2 GiB`."""
    try:
        return int(TypeAdapter[int](Annotated[_Size, Field(gt=0, lt=2**63)]).validate_python(str(size)))
    except (ValueError, OverflowError):
        raise ValueError(f"'{size}' is no size. Write it like 2GB or 500MB.") from None
