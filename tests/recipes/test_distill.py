"""Distillation, against TRL's trainer."""

import datasets
import kit
import pytest
import torch
import trl
import trl.rewards
from kit_peers import EXACT, assert_same_as, our_gradients, peer_options
from kit_recipes import prompts, run
from torch.utils._python_dispatch import TorchDispatchMode

import model as model_file
from hooks import Request
from safeio import UserError


def test_another_teacher_is_another_run(setups, models):
    run("distill", *setups["distill"], hooks=[kit.at(1, Request.SUSPEND)])
    with pytest.raises(UserError, match="objective: was distill"):
        run("distill", *setups["distill"], "--distill.teacher", models("qwen2"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "beta"), [("forward", 0.0), ("jsd", 0.5), ("reverse", 1.0)])
def test_distillation_equals_trls_on_the_same_samples(kind, beta, setups, models, sampled):
    flags, seen = [*setups["distill"], *EXACT, "--data.train", "prompts.jsonl", "--micro-tokens", 70], []
    run("distill", *flags, "--distill.divergence", kind, hooks=[our_gradients(seen)])

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *others, **options):
            prompts, replies = sampled.pop(0)
            assert prompts == prompt_ids
            return replies

    peer = Replaying(
        kit.reference(models()),
        kit.reference(models("qwen3")),
        trl.DistillationConfig(**peer_options(beta=beta, max_completion_length=6, shuffle_dataset=False)),
        train_dataset=datasets.Dataset.from_list(prompts(8)),
        processing_class=kit.make_tokenizer(),
    )
    assert_same_as(peer, seen, {"loss": "loss"})


@pytest.mark.slow
def test_distillation_on_the_files_replies_cuts_padding_and_holds_one_chunk(setups, tmp_path, monkeypatch, sampled):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[1:] == (400,) and result.shape[0] != 32:
                self.rows = max(self.rows, len(result))
            return result

    student = kit.save_model("llama", tmp_path / "student", vocab_size=400)
    teacher = kit.save_model("gpt2", tmp_path / "teacher", vocab_size=320)
    stages = model_file.stages
    monkeypatch.setattr("model.stages", lambda arch, lora, **others: stages(arch, lora, max_logits=400 * 20))
    flags = [*setups["distill"], *EXACT, "--model.source", student, "--distill.teacher", teacher, "--data.preview", 4]
    with Largest() as largest:
        run("distill", *flags, "--distill.on-policy", 0, "--max-steps", 1)
    terms = []
    for row in kit.lines("run/preview.jsonl"):
        ids, at = torch.tensor([row["tokens"]]), torch.tensor(row["trained"]).nonzero()[:, 0] - 1
        p, q = (kit.reference(model)(ids).logits[0, at, :301].log_softmax(-1) for model in (student, teacher))
        terms += torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).tolist()
    assert kit.curve("run")[1] == pytest.approx(sum(terms) / len(terms), rel=1e-4)
    assert largest.rows == 5 < len(terms) and not sampled
    run("distill", *flags, "--distill.on-policy", 0.5, "--out", "mixed", "--epochs", 4)
    drawn = [ids for _, replies in sampled for ids in replies]
    assert 10 < len(drawn) < 30 and max(map(max, drawn)) < 301
