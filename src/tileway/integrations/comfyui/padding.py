"""ComfyUI hides a padded prompt's keys with a float mask. It also has masks that weight keys, and only values tell."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.integrations.takeover import Call

_HIDDEN = torch.finfo(torch.float16).min  # Padding gets its dtype's lowest value, or minus infinity.


class Padding:
    """One forward's float mask of keys. Reading it waits for the GPU, so only the first one is read."""

    def __init__(self) -> None:
        self._source: Tensor | None = None
        self._only_hides = False

    def with_bool_mask(self, call: Call, source: Tensor | None) -> Call:
        """The call with a bool mask that does the same, if there is one, and otherwise as it is.

        `source` is the tensor from which the block has made the mask, if each block makes its own.
        """
        mask = call.mask
        if mask is None or mask.shape[1:].numel() != call.k.shape[1] or not mask.is_floating_point():
            return call
        source, is_seen = mask if source is None else source, mask == 0
        if self._source is None:
            # With every key hidden, a float mask still gives an average of the values, and a bool one gives zeros.
            self._source, self._only_hides = source, bool((is_seen | (mask <= _HIDDEN)).all() & is_seen.any(-1).all())
        return call._replace(mask=is_seen) if self._only_hides and source.is_set_to(self._source) else call
