"""What `tileway bench` is asked to time: operations, and the suites of integrations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tileway.cli.arguments import UsageError, operations
from tileway.routing import Operation

if TYPE_CHECKING:
    from tileway.measure.suites import Suite


def subjects(text: str | None) -> tuple[list[Operation[Any]], dict[str, Suite]]:
    """Those of these names, separated by commas. With none: every operation, and on a GPU every suite too."""
    from tileway.measure.site import default_device
    from tileway.measure.suites import suite_names, suite_of

    offered = suite_names()
    if text is None:
        named, wanted = operations(), offered if default_device().type == "cuda" else []
    else:
        names = dict.fromkeys(each.strip().lower() for each in text.split(","))
        wanted, rest = [name for name in names if name in offered], [name for name in names if name not in offered]
        try:
            named = operations(",".join(rest)) if rest else []
        except UsageError as error:
            if not offered:
                raise
            raise UsageError(f"{error}. The integrations are {', '.join(offered)}") from error
    return named, {name: suite_of(name) for name in wanted}
