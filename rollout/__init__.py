"""The toolkit for a feed of your own: sample episodes, score them, and ask a model about rows.

A feed runs on every rank, and must return the same rows on each. So each function here is called by all ranks together
with the same arguments, shares the work out among them, and gives every rank the whole result. docs/toolkit.md is the
guide, and examples/kto.py, examples/ppo.py and recipes/grpo.py use it.

To read this folder, begin with `play` in _playing.py and `scorer` in _rewards.py.
"""

from job import rows_at
from rollout._calls import Limits
from rollout._environments import Environment, load_environment
from rollout._episodes import Episode, seeds
from rollout._figures import figures, pass_rates, shown
from rollout._forms import Reward
from rollout._models import forward, reference
from rollout._playing import check, play
from rollout._rewards import Score, load_rewards, reward_models, rewards_of, scorer
