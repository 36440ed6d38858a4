"""Chat templates: where they are found, what reaches them, and the limits of their sandbox."""

import json
import random
import shutil
from pathlib import Path

import kit
import pytest
from kit_data import make
from kit_runs import dry_run_counts

import hooks
from puretune import chat
from puretune.template import encode, sandbox
from safeio import UserError


def test_a_templates_date_stays_as_it_was_when_the_run_began(flags):
    Path("dated.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + kit.CHATML)
    flags += ["--data.template", "dated.jinja"]
    kit.run(*flags, "--data.date", "2001-02-03", hooks=[kit.at(1, hooks.Request.SUSPEND)])
    before = kit.lines("run/preview.jsonl")
    assert kit.run(*flags).step == 3 and kit.lines("run/preview.jsonl") == before


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.json", "named"])
def test_the_template_is_found_wherever_the_folder_keeps_it(place, flags, models):
    folder = Path(shutil.copytree(models(), "model"))
    (folder / "chat_template.jinja").unlink()
    named = [
        {"name": "tool_use", "template": "tools\n" + kit.CHATML},
        {"name": "default", "template": "\nplain" + kit.CHATML},
    ]
    path = folder / ("tokenizer_config.json" if place == "named" else place)
    template = named if place == "named" else named[1]["template"]
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {"chat_template": template}))
    rows = [
        kit.chat_rows(1)[0] | {"tools": tools} for tools in (None, [{"type": "function", "function": {"name": "f"}}])
    ]
    flags += ["--data.allow-hidden"]  # neither template writes the tools
    dry_run_counts(*flags, "--model.source", folder, "--data.train", kit.write_rows("two.jsonl", rows))
    texts = [kit.make_tokenizer().decode(entry["tokens"]) for entry in kit.lines("run/preview.jsonl")]
    assert [text.partition("<")[0] for text in texts] == ["\nplain", "tools\n" if place == "named" else "\nplain"]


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
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    with pytest.raises(UserError, match=r"chat template .*the limit of"):
        make(runaway + kit.CHATML)
