"""Generate the text that examples/scratch.toml trains on: short tales, from model-written sentences and words.

    python examples/tales.py > examples/demo/tales.txt

Its vocabulary is small and its grammar regular, so a model with a token for each byte learns both in a minute.
"""

import random

WORDS = {
    "kind": ["little", "old", "brave", "sleepy", "clever", "hungry", "quiet", "young"],
    "hero": ["fox", "owl", "bear", "mouse", "frog", "hare", "crow", "goat"],
    "friend": ["miller", "baker", "sailor", "shepherd", "queen", "weaver"],
    "home": ["by the river", "in the forest", "under a hill", "near the sea", "behind the mill", "in a green valley"],
    "thing": ["silver key", "red boat", "golden bell", "warm coat", "torn map", "blue lantern"],
    "place": ["bridge", "market", "tower", "garden", "harbour", "meadow"],
    "time": ["morning", "evening", "winter night", "rainy day"],
    "weather": ["The wind was cold", "The moon was bright", "The road was long", "The snow was deep"],
}
# A tale takes one sentence from each group.
SENTENCES = [
    ["Once upon a time, a {kind} {hero} lived {home}.", "Long ago there was a {kind} {hero} who lived {home}."],
    [
        "One {time} the {hero} found a {thing} at the {place}.",
        "One {time} the {hero} went to the {place} and saw a {thing}.",
        "The {hero} had a {thing}, but lost it one {time}.",
    ],
    ["{weather}, but the {hero} walked on.", "{weather}, so the {hero} sat down to rest.", "Nobody was there."],
    [
        'Then the {friend} came by and said, "What a fine {thing} that is!"',
        '"Who left a {thing} here?" asked the {friend}.',
        'The {friend} smiled and said, "Come, I will help you."',
    ],
    [
        "So they carried the {thing} home together.",
        "They shared some bread and talked until dark.",
        "The {hero} thanked the {friend} and ran home.",
    ],
    [
        "From that day on they were good friends.",
        "And the {hero} was never lonely again.",
        "That night all slept well.",
    ],
]


def tale(rng: random.Random) -> str:
    words = {part: rng.choice(choices) for part, choices in WORDS.items()}
    text = " ".join(rng.choice(group) for group in SENTENCES).format(**words)
    return text.replace("a old ", "an old ")


if __name__ == "__main__":
    seeded = random.Random(0)
    print("\n\n".join(tale(seeded) for _ in range(300)))
