"""A file of the wrong kind for one way of training is often right for another. Say which."""

import rows
from rows._pairs import side_columns
from rows._prompts import has_prompt
from rows._values import Keys
from safeio.errors import UserError

REPLIES_FIT = "rows with one reply, and plain text, are for `python train.py`"
PAIRS_FIT = "pairs of chosen and rejected replies are for `python -m recipes.dpo` or `python -m recipes.reward`"
PROMPTS_FIT = "prompts with no reply are for `python -m recipes.grpo`"


def with_advice(error: UserError, row: Keys, fields: rows.Fields, tried: str) -> UserError:
    """The error, with the command that fits the row if that is not the one that was `tried`: "replies" or "pairs"."""
    has_reply, has_sides = rows.is_known(fields, row.names), side_columns(row.names, fields) or side_columns(row.names)
    is_the_right_kind = has_reply if tried == "replies" else has_sides
    if is_the_right_kind:
        return error
    if has_sides:
        return UserError(f"{error}; {PAIRS_FIT}")
    if rows.is_known(None, row.names) and tried == "pairs":
        return UserError(f"{error}; {REPLIES_FIT}")
    if has_prompt(None, row.names) and not rows.is_known(None, row.names):
        return UserError(f"{error}; {PROMPTS_FIT}")
    return error
