"""Validation, between a run's steps or on its own: the loss, token accuracy, replies and their rewards."""

from puretune.validation.sets import check, validate
from puretune.validation.standalone import alone
