"""The toolkit for a feed of your own: sample episodes, score them, and ask a model about rows.

A feed runs on every rank, and must return the same rows on each. So each function here is called by all ranks together
with the same arguments, shares the work out among them, and gives every rank the whole result. docs/toolkit.md is the
guide, and examples/kto.py, examples/ppo.py and recipes/grpo.py use it.

To read this folder, begin with `play` in playing.py and `scorer` in rewards.py.
"""

from puretune.rollout.calls import Limits
from puretune.rollout.environments import Environment, load_environment
from puretune.rollout.episodes import Episode, seeds
from puretune.rollout.forms import Reward
from puretune.rollout.logged import figures, pass_rates, shown
from puretune.rollout.models import forward, reference, rows_at
from puretune.rollout.playing import check, play
from puretune.rollout.rewards import Score, load_rewards, reward_models, rewards_of, scorer
