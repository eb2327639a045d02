"""Which frames lie in a frame's window."""

from __future__ import annotations

from typing import NamedTuple

from tileway.ops import validate

ANCHORS = ("both", "rows", "columns", "none")
BRIDGES = ("alpha", "none")  # what decays a state between the edge of a window and the frame that reads it


class Window(NamedTuple):
    """Frames come in chunks, and a frame's window is its own chunk and `radius` more on each side."""

    chunk: int  # at least 1
    radius: int
    dropped: int = 0  # frames that came before frame 0, and still count towards the first chunk

    def bounds(self, frame: int) -> tuple[int, int]:
        """Inclusive, and not clamped."""
        own = (frame + self.dropped) // self.chunk
        return (own - self.radius) * self.chunk - self.dropped, (own + self.radius + 1) * self.chunk - 1 - self.dropped

    def within(self, frames: int) -> Window:
        """The same windows of a video of so many frames, in numbers that fit an operator's integers."""
        return Window(min(self.chunk, frames), min(self.radius, frames), self.dropped)


def checked_window(chunk: object, radius: object) -> Window:
    """A chunk of 0 means no chunks, which is the same as chunks of one frame."""
    return Window(max(validate.integer("chunk", chunk, least=0), 1), validate.integer("radius", radius, least=0))


def window_bounds(frames: int, chunk: int, radius: int) -> list[tuple[int, int]]:
    """Each frame's window as inclusive `(lo, hi)`, not clamped to the video.

    It is the frame's chunk and `radius` chunks on each side. With `chunk=0` it is `radius` frames on each side.
    """
    window = checked_window(chunk, radius)
    return [window.bounds(frame) for frame in range(validate.integer("frames", frames, least=0))]
