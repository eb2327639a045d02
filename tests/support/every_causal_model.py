"""`make transformers-models`: compares every causal model of the installed transformers with eager attention.

It prints a line for each, and the counts. It fails on a disagreement, and on a model that cannot be judged unless
`UNJUDGED` gives the reason. Arguments name the only kinds to compare.
"""

import gc
import sys
import warnings
from collections import Counter

import transformers

from support.causal_models import KINDS, UNJUDGED, compare


def report(kinds):
    counts = Counter()
    for kind in kinds:
        try:
            outcome, reasons = compare(kind)
        except Exception as error:  # noqa: BLE001 - one model must not hide the next
            outcome, reasons = "FAILED", {"tileway": f"{type(error).__name__}: {error}"}
        if outcome in ("not built", "fails under eager"):
            outcome, reasons = (outcome, {"known": UNJUDGED[kind]}) if kind in UNJUDGED else ("FAILED", reasons)
        elif outcome.startswith("matches") and reasons:
            outcome += ", but eager attention cannot make every run"
        counts[outcome] += 1
        print(f"{kind}: {outcome}", *(f"    {run}: {why}" for run, why in reasons.items()), sep="\n", flush=True)
    print(f"\n{len(kinds)} causal models of transformers {transformers.__version__}")
    print(*(f"{count:5} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    gc.freeze()
    sys.exit(report(sys.argv[1:] or KINDS))
