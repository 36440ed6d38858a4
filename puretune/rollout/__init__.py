"""The toolkit for a feed of your own: sample episodes, score them, and run the model on rows.

A feed runs on every rank, and must return the same rows on each. So all ranks call these functions together, with the
same arguments. The functions share the work out, and give every rank the whole result. docs/toolkit.md is the guide,
and examples/kto.py, examples/ppo.py and recipes/grpo.py are examples.

To read this folder, begin with `play` in playing.py and `scorer` in rewards.py.
"""

from puretune.feeds import encode_prompt, forward, reference, rows_at
from puretune.rollout.agents import Agent, open_agent
from puretune.rollout.calls import Limits
from puretune.rollout.environments import Environment, load_environment
from puretune.rollout.episodes import Episode, seeds
from puretune.rollout.forms import Reward
from puretune.rollout.logs import Monitor, figures, pass_rates, reward_figures, shown, table_entry
from puretune.rollout.playing import check, play
from puretune.rollout.rewards import Group, Sample, Score, load_rewards, reward_models, rewards_of, scorer, ties, totals
