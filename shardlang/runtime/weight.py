"""A module's parameter or buffer on a mesh, with its names."""

from __future__ import annotations

import attrs

from shardlang.language.types import Type
from shardlang.runtime.blank import is_blank
from shardlang.runtime.sharded import Sharded


@attrs.frozen(eq=False)
class Weight:
    """A parameter or a buffer."""

    names: tuple[str, ...]
    """More than one if it is tied."""
    value: Sharded
    uses: tuple[Type, ...]
    """The types that take it, one after another, from how it is stored to how the module sees it."""
    is_buffer: bool
    saved_as: tuple[str, ...]
    """Those of its names that a state dict has."""
    from_meta: bool

    @property
    def is_blank(self) -> bool:
        """Whether it came from the meta device, and nothing has been written into it since."""
        return self.from_meta and is_blank(self.value)
