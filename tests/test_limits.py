"""Cost follows the job: large inputs are taken a piece at a time, and runaway ones meet a stated limit."""

import random
import tracemalloc
from pathlib import Path

import kit
import pytest
from kit_data import Spy, load, make, stored

from puretune import chat
from puretune.template import encode, limits
from safeio import UserError


def test_a_document_is_never_held_whole():
    tokenizer, _ = make()
    peaks = []
    for lines in (7000, 27_000):
        Path("a.txt").write_text("🙂\n" + "sleeps quickly sleeps\n" * lines)
        tracemalloc.start()
        dataset = load(tokenizer, "a.txt", cache=False, max_len=64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert stored(dataset)[-1].line > lines - 64
    assert peaks[1] < peaks[0] + 10**6  # the added text alone would take 1.8 MB


def test_what_is_tokenized_at_once_is_bounded_by_size():
    tokenizer, _ = make()
    spy = Spy(tokenizer.tokenizer)
    records = [{"q": "Q", "a": "sleeps " * 300_000}] + [{"q": "Q", "a": "sleeps " * 5000}] * 20
    dataset = load(tokenizer._replace(tokenizer=spy), records, max_len=64)
    assert dataset.column("cut").all() and max(spy.sizes) < 300_000 and sum(spy.sizes) < 900_000
    first, second = (row.sequences[0] for row in stored(dataset)[:2])
    assert first.ids.tolist() == second.ids.tolist() and first.trained.tolist() == second.trained.tolist()


def test_a_long_text_gets_the_same_tokens_in_pieces_as_whole():
    tokenizer, _ = make()
    text = "".join(random.Random(0).choices([*kit.WORDS, " ", "\n", "🙂", "<|im_end|>"], k=50_000))
    [(ids, trained)] = chat.tokenize(tokenizer, [chat.Marked(text, [(60_000, 140_000)])])
    assert ids.tolist() == encode(tokenizer, text)
    assert trained.tolist() == [
        end > 60_000 and start < 140_000 for start, end in tokenizer.tokenizer.encode(text).offsets
    ]


DOUBLING = "{% set ns = namespace(s='ab') %}{% for i in range(99) %}{% set ns.s = GROWN %}{% endfor %}"


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set s = 'a' * 10000000 %}{% for a in range(99999) %}{{ s }}{% endfor %}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ (['a' * 99999] * 999999) | string }}",
        "{{ 9 ** (9 ** 12) }}",
        "{{ 'a'.ljust(99999999999) }}",
        "{{ 'a' | center(99999999999) }}",
        "{{ '%99999999999s' % 'a' }}",
        "{{ '{:99999999999}'.format('a') }}",
        "{{ ('a' * 999999) | replace('a', 'b' * 999999) }}",
        "{{ range(99999) | join('b' * 9999999) }}",
        *(DOUBLING.replace("GROWN", grown) for grown in ("ns.s + ns.s", "ns.s ~ ns.s", "[ns.s, ns.s] | join")),
    ],
)
def test_a_runaway_template_meets_a_limit(runaway, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.2)
    with pytest.raises(UserError, match=r"chat template .*the limit of"):
        make(runaway + kit.CHATML)


def test_a_table_with_too_many_columns_is_refused():
    header = ",".join(["q", "a", *(f"c{i}" for i in range(40_000))])
    Path("a.csv").write_text(f"{header}\nQ,A\n")
    with pytest.raises(UserError, match=r"a.csv:1: 40,002 columns .*limit of 10,000"):
        load(make()[0], "a.csv")
