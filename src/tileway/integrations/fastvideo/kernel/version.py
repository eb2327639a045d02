"""The release whose interface this is, marked as tileway's."""

import tileway

__version__ = f"0.3.5+tileway.{tileway.__version__}"
