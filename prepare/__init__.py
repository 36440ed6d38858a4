"""From a user's files to training and validation sets, with every row kept, cut or dropped, and counted."""

from data import DataConfig, Dataset, Prepared
from pack import Tokens
from prepare._pairs import PAIRS, SCORED_PAIRS
from prepare._prompts import PROMPTS
from prepare._reading import Draft, Reading
from prepare._replies import Encode
from prepare._sets import load_sets
from prepare._summary import describe, fingerprint, preview, show, statistics
from rows._pairs import pair_of
from rows._prompts import prompt_of
from safeio.errors import UserError, require
from template import Chat, decode
