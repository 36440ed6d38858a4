"""Turns a user's files into training and validation sets. Every row that is cut or dropped is counted."""

from puretune.prepare.producing import Draft, Reading
from puretune.prepare.readings import PAIRS, PROMPTS, SCORED_PAIRS, Encode
from puretune.prepare.sets import load_sets
from puretune.prepare.summary import describe, fingerprint, preview, show, statistics
from puretune.rows.shapes import pair_of
