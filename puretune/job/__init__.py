"""From a config to a `Job`: the model and the data, opened and checked against each other. No weight is loaded."""

from puretune.job.planning import BuildModel, as_before, decoder, plan
from puretune.job.values import Job, Schedule
