"""From a user's files to training and validation sets, with every row kept, cut or dropped, and counted."""

from _internal.rows.pairs import pair_of
from _internal.rows.prompts import prompt_of
from data import DataConfig, Dataset, Prepared
from pack import Tokens
from prepare._drafts import Draft, Reading
from prepare._pairs import PAIRS, SCORED_PAIRS
from prepare._prompts import PROMPTS
from prepare._replies import Encode
from prepare._sets import load_sets
from prepare._summary import describe, fingerprint, preview, show, statistics
from safeio.errors import UserError, require
from template import Chat, decode
