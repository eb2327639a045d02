"""Random valid calls of every operation.

A family's `CALLS` gives each operation's generator, which makes a `Trial` from `Dice`, and its share of the calls.
"""

from support.stress import attention, decode, draft, qat, vdn, vsa

FAMILIES = (vsa.CALLS, attention.CALLS, qat.CALLS, decode.CALLS, draft.CALLS, vdn.CALLS)
GENERATORS = {name: generate for family in FAMILIES for name, (generate, _) in family.items()}
SHARES = {
    name: share / sum(each for _, each in family.values()) for family in FAMILIES for name, (_, share) in family.items()
}
