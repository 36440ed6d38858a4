"""A model learns to stop where its template ends a reply, with no flag."""

import shutil
from pathlib import Path

import kit
import peft
import pytest
import torch
import transformers
from kit_adapters import assert_same_logits, edit, plan, without_option
from kit_models import edit_weights

from hooks import Request

LORA = ["--lora.rank", 4]
END = 2  # the id of <|im_end|>


@pytest.fixture
def base(models):
    """A base model. It has the template's markers as tokens, but has never been trained on them."""
    folder = Path(shutil.copytree(models("llama3"), "base"))
    edit_weights(folder, lambda weights: weights["lm_head.weight"][END].zero_())
    edit(folder / "generation_config.json", eos_token_id=0)
    edit(folder / "tokenizer_config.json", eos_token="<s>")
    return folder


def new_marker(text="<|done|>"):
    Path("chat.jinja").write_text(kit.CHATML.replace("<|im_end|>", text))
    return ["--data.template", "chat.jinja"]


@pytest.mark.parametrize("case", ["unused", "new", "new, in full"])
def test_transformers_stops_at_the_marker_after_the_reply(case, base, flags, capsys):
    chats = [[{"role": "user", "content": word}, {"role": "assistant", "content": "cat"}] for word in kit.WORDS[:4]]
    flags += ["--model.source", base, "--data.train", kit.write_rows("cats.jsonl", [{"messages": c} for c in chats])]
    flags += ["--data.val", "--max-steps", 30, "--ckpt.every-epochs", 0, "--optim.lr", 3e-2]
    kit.run(*flags, *LORA * ("full" not in case), *new_marker() * ("new" in case))
    marker = "<|done|>" if "new" in case else "<|im_end|>"
    assert f"--model.add-tokens '{marker}'" in capsys.readouterr().out

    tokenizer, model = transformers.AutoTokenizer.from_pretrained("run/export"), kit.reference("run/export")
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
        reply = model.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)[0, len(prompt) :]
        assert tokenizer.decode(reply) == "cat" + marker
    if case == "unused":
        assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"), "run/export")


def test_a_marker_is_added_only_where_the_model_could_not_learn_it_otherwise(base, flags, models):
    def added(*more):
        return plan(*flags, "--model.source", base, *more).config.model.add_tokens

    Path("tale.txt").write_text("the cat runs " * 9)
    assert added(*LORA, "--model.add-tokens", "cat runs") == ("cat runs", "<|im_end|>")
    assert added(*LORA, "--model.add-tokens", "<|im_end|>") == added("--model.freeze", "lm_head*") == ("<|im_end|>",)
    assert added() == added(*LORA, "--lora.also-train", "lm_head*") == added(*LORA, "--model.no-learn-stop") == ()
    assert added(*LORA, "--data.train", "tale.txt", "--data.val") == added(*LORA, "--model.source", models()) == ()
    assert added(*new_marker("###")) == added(*new_marker(), "--data.train", "tale.txt", "--data.val") == ()
    edit(base / "generation_config.json", eos_token_id=[0, END])  # named as a stop, but its row is still untrained
    assert added(*LORA) == ("<|im_end|>",)


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_a_run_resumes_as_it_began(is_of_an_earlier_release, base, flags):
    flags += ["--model.source", base, *LORA]
    began = [*flags, *["--model.no-learn-stop"] * is_of_an_earlier_release]
    kit.run(*began, "--out", "whole")
    kit.run(*began, hooks=[kit.at(1, Request.SUSPEND)])
    if is_of_an_earlier_release:
        without_option("run", "learn_stop")
    kit.run(*flags, hooks=[kit.at(2, Request.SUSPEND)])
    state = kit.run("--config", "run/config.toml")
    kit.assert_identical("run", "whole")
    assert ("lm_head.rows" in state.params) != is_of_an_earlier_release
