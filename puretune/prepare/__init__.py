"""From a user's files to training and validation sets, with every row kept, cut or dropped, and counted."""

from puretune.prepare.drafts import Draft, Reading
from puretune.prepare.pairs import PAIRS, SCORED_PAIRS
from puretune.prepare.prompts import PROMPTS
from puretune.prepare.replies import Encode
from puretune.prepare.sets import load_sets
from puretune.prepare.summary import describe, fingerprint, preview, show, statistics
from puretune.rows.pairs import pair_of
