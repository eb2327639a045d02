"""What every host shares when `tileway.attention` takes over a model's attention. It imports no host.

A host makes `Settings` and a `Report`. For each attention call it builds a `Call` and asks for its `obstacle`. If there
is one, the host runs the call and notes that with `Tally.leave`, and otherwise it calls `attend`. After a run it calls
`Report.warn_if_unused`.
"""

from tileway.integrations.takeover.calls import FLOAT_MASK, Call, attend, obstacle
from tileway.integrations.takeover.report import Report, Row, Tally
from tileway.integrations.takeover.settings import Settings

__all__ = ["FLOAT_MASK", "Call", "Report", "Row", "Settings", "Tally", "attend", "obstacle"]
